import h5py
import numpy as np
import pandas as pd
import pytest
import torch

from h5feed import Attr, Field, ItemDataset, Mask, Origin, RowDataset
from oracle import assert_equal, assert_samples, bytes_read, numbers, write_h5

pytestmark = pytest.mark.filterwarnings("ignore::h5feed.FallbackWarning")

TRACK = np.dtype([("pt", ">f8"), ("id", "i2"), ("name", "S4"), ("hits", "u1", (2,))])


@pytest.fixture
def episodes(tmp_path):
    arrays = [numbers((length, 2), seed=length) for length in (7, 2, 0, 11)]
    path = write_h5(tmp_path / "demos.h5", {f"ep_{i}/a": a for i, a in enumerate(arrays)})
    return path, arrays


@pytest.mark.filterwarnings("ignore:2 of 4 groups are too short")
@pytest.mark.parametrize("stride", [1, 3])
@pytest.mark.parametrize(("window", "shift"), [(range(3), 0), ([-2, 0], 0), ([4, 1, 1], -2)])
def test_windows_fit_inside_their_group(episodes, native, window, shift, stride):
    path, arrays = episodes
    fields = (Field("a", window=window, shift=shift), Origin("key"), Origin("row"))
    steps, expected = np.array(window) + shift, []
    for i, a in enumerate(arrays):
        fitting = [r for r in range(len(a)) if r + steps.min() >= 0 and r + steps.max() < len(a)]
        expected += [(a[r + steps], f"ep_{i}", np.int64(r)) for r in fitting[::stride]]
    ds = RowDataset(path, fields, groups="ep_*", stride=stride, native=native)
    assert_samples(ds, expected)
    assert ds.locate(-1) == (str(path), "ep_3", expected[-1][2])
    assert ds.keys == ["ep_0", "ep_1", "ep_2", "ep_3"]


@pytest.mark.parametrize("pad", ["edge", -1, 0.5, float("nan")])
def test_padding_keeps_every_position(episodes, native, pad):
    path, arrays = episodes
    window, expected = range(-2, 9), []
    for a in filter(len, arrays):
        mode = {"mode": "edge"} if pad == "edge" else {"constant_values": pad}
        padded, real = np.pad(a, ((2, 8), (0, 0)), **mode), np.pad(np.ones(len(a), bool), (2, 8))
        expected += [(padded[r : r + 11], padded[r + 3], real[r : r + 11]) for r in range(len(a))]
    fields = (Field("a", window=window, pad=pad), Field("a", shift=1, pad=pad), Mask(window))
    assert_samples(RowDataset(path, fields, groups="*", native=native), expected)


def test_a_pad_must_fit_the_dtype_that_comes_out(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"x": np.array([5, 6], "u1")})
    for pad in (-1, 256, 0.5, float("nan"), 1j):
        with pytest.raises(ValueError, match=r"a\.h5.*uint8 cannot hold"):
            RowDataset(path, Field("x", shift=1, pad=pad))
    assert RowDataset(path, Field("x", shift=1, pad=-1, dtype="i2"))[:].tolist() == [6, -1]


def test_a_window_that_fits_nowhere_names_the_file(episodes):
    with pytest.raises(ValueError, match=r'demos\.h5: "ep_3/a" has 11 rows.*spans 12'):
        RowDataset(episodes[0], Field("a", window=range(12)), groups="*")


@pytest.mark.parametrize("chunks", [None, (4, 2, 3)])
@pytest.mark.parametrize(
    "select",
    [1, (2, 4), np.s_[[2, 0], :3], np.s_[::-1, None], np.s_[..., [True, False] * 2 + [True]]],
)
def test_select_indexes_each_row(tmp_path, native, chunks, select):
    x = numbers((9, 3, 5))
    path = write_h5(tmp_path / "a.h5", {"x": x}, chunks=chunks)
    fields = (Field("x", select=select), Field("x", select=select, window=[1, 0]))
    expected = [(x[r][select], np.stack([x[r + 1][select], x[r][select]])) for r in range(8)]
    assert_samples(RowDataset(path, fields, native=native), expected)


def test_a_crop_reads_little_more_than_it_returns(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"x": numbers((3, 1024, 1024))})
    ds = RowDataset(path, Field("x", select=np.s_[100:110, 200:456]))
    before = bytes_read()
    crop = ds[1]
    assert bytes_read() - before < 5 * crop.nbytes


@pytest.mark.parametrize("stored", ["?", "i1", ">u2", "u4", "Q", "q", "f2", ">f8", ">c8"])
def test_numbers_come_as_native_tensors(tmp_path, native, stored):
    x = numbers((5, 2), stored)
    np.savez(tmp_path / "a.npz", x=x)
    write_h5(tmp_path / "b.h5", {"x": x})
    expected = x.astype(np.dtype(stored).newbyteorder("=").str)
    assert_samples(RowDataset(tmp_path, native=native), [*expected, *expected])


@pytest.mark.parametrize(
    ("dtype", "result"),
    [("f8", torch.float64), (int, torch.int64), (">i2", torch.int16), (torch.bfloat16,) * 2],
)
def test_dtype_settles_files_that_disagree(tmp_path, dtype, result):
    x = numbers((6, 400), "u1")
    write_h5(tmp_path / "a.h5", {"x": x[:2]})
    write_h5(tmp_path / "b.h5", {"x": x[2:].astype("f4")})
    with pytest.raises(ValueError, match=r"b\.h5.*float32, but .*a\.h5.*uint8"):
        RowDataset(tmp_path)
    assert_samples(RowDataset(tmp_path, Field("x", dtype=dtype)), list(torch.tensor(x).to(result)))


@pytest.mark.parametrize(("stored", "dtype"), [("M8[s]", "i8"), (np.longdouble, "f8")])
def test_what_torch_lacks_needs_a_dtype(tmp_path, stored, dtype):
    np.save(tmp_path / "a.npy", numbers(4, stored))
    with pytest.raises(TypeError, match=r"a\.npy.*dtype='(datetime64|f8)"):
        RowDataset(tmp_path)
    assert_samples(RowDataset(tmp_path, Field(None, dtype=dtype)), list(numbers(4, dtype)))


def test_text_comes_as_str_or_raw(tmp_path, native):
    words = ["naïve", "", "b"]
    raw = [word.encode() for word in words]
    write_h5(tmp_path / "a.h5", {"t": np.array(words, h5py.string_dtype())})
    write_h5(tmp_path / "b.h5", {"t": np.array(raw)})
    np.savez(tmp_path / "c.npz", t=np.array(words, ">U7"))
    ds = RowDataset(tmp_path, ("t", {"raw": Field("t", dtype=bytes)}), native=native)
    assert_samples(ds, [(word, {"raw": word.encode()}) for word in words] * 3)
    pairs = RowDataset(tmp_path, Field("t", window=[0, 1]), native=native)
    assert_samples(pairs, [words[:2], words[1:]] * 3)


def test_text_that_is_not_utf8_names_its_row(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"t": np.array([b"ok", b"caf\xe9"])})
    with pytest.raises(UnicodeDecodeError, match=r'a\.h5: "t" has text at row 1.*dtype=bytes'):
        RowDataset(path)[:]


def test_opaque_data_keeps_its_trailing_zeros(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"v": np.array([b"a\0\0", b"\xff\0b"], "V3")})
    assert_samples(RowDataset(path), [b"a\0\0", b"\xff\0b"])


def test_variable_length_rows_stay_a_list(tmp_path):
    rows = [numbers(n, "i2", n) for n in (3, 0, 3)]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("v", (3,), h5py.vlen_dtype("i2"))
        for i, row in enumerate(rows):
            dataset[i] = row
    ds = RowDataset(tmp_path)
    assert_samples(ds, rows, collate=list)
    twice = ds[[0, 0]]
    twice[0].zero_()
    assert_equal(twice[1], rows[0])


def test_a_compound_row_is_a_dict_or_stacked_columns(tmp_path, native):
    tracks = np.array([(i / 2, i, b"t%d" % i, (i, 9)) for i in range(5)], TRACK)
    path = write_h5(tmp_path / "a.h5", {"tracks": tracks})
    rows = [{name: t[name] for name in TRACK.names} | {"name": t["name"].decode()} for t in tracks]
    assert_samples(RowDataset(path, native=native), rows)
    columns = RowDataset(path, Field("tracks", columns=["id", "pt"]), native=native)
    assert_samples(columns, [np.array([t["id"], t["pt"]]) for t in tracks])
    assert_samples(RowDataset(path, Field("tracks", select="hits")), list(tracks["hits"]))
    with pytest.raises(KeyError, match=r"a\.h5.*no member .eta..*pt, id"):
        RowDataset(path, Field("tracks", columns=["eta"]))
    with pytest.raises(TypeError, match="not all numbers"):
        RowDataset(path, Field("tracks", columns=["pt", "name"]))


def test_rows_that_differ_between_files_come_as_a_list(tmp_path, native):
    a, b = numbers((2, 3, 4)), numbers((3, 5, 4), seed=1)
    write_h5(tmp_path / "a.h5", {"x": a})
    write_h5(tmp_path / "b.h5", {"x": b})
    assert_samples(RowDataset(tmp_path, native=native), [*a, *b], collate=list)
    windows = RowDataset(tmp_path, Field("x", window=[0, 1]), native=native)
    assert_samples(windows, [a, b[:2], b[1:]], collate=list)
    for select in (np.s_[:2], np.s_[-2:]):
        crops = RowDataset(tmp_path, Field("x", select=select), native=native)
        assert_samples(crops, [row[select] for row in (*a, *b)])
    with pytest.raises(IndexError, match=r"a\.h5.*index 4 is out of range"):
        RowDataset(tmp_path, Field("x", select=4))


def test_attributes_of_any_object(tmp_path):
    for name, scale, title in (("a.h5", 1, "é"), ("b.h5", 0.5, np.bytes_("longer"))):
        with h5py.File(tmp_path / name, "w") as file:
            file["g/x"] = [1]
            file.attrs["title"], file["g"].attrs["scale"] = title, scale
            file["g/x"].attrs["axes"] = ["t", "z"]
    fields = (Attr("title", of="/"), Attr("scale"), Attr("axes", of="x"))
    expected = [("é", np.float64(1), ["t", "z"]), ("longer", np.float64(0.5), ["t", "z"])]
    assert_samples(ItemDataset(tmp_path, fields, keys="g"), expected)
    with pytest.raises(KeyError, match=r'a\.h5: "g" has no attribute "size" .it has scale'):
        ItemDataset(tmp_path, Attr("size"), keys="g")


@pytest.mark.parametrize(
    ("column", "entries"),
    [
        ([3, 1, 4, 1, 5], np.array([3, 1, 4, 1, 5])),
        (range(5), np.arange(5)),
        (numbers((5, 2), ">f4")[::-1], numbers((5, 2))[::-1]),
        (torch.arange(5, dtype=torch.bfloat16), torch.arange(5, dtype=torch.bfloat16)),
        (torch.ones(5, requires_grad=True), torch.ones(5)),
        (pd.Series([5, 6, 7, 8, 9], index=[4, 3, 2, 1, 0]), np.arange(5, 10)),
        (pd.Series(list("abcab"), dtype="category"), "abcab"),
        (list("abçde"), "abçde"),
        (np.array(list("abçde")), "abçde"),
    ],
)
def test_a_column_is_taken_by_source_row(tmp_path, column, entries):
    write_h5(tmp_path / "a.h5", {"x": [0, 1, 2]})
    write_h5(tmp_path / "b.h5", {"x": [3, 4]})
    ds = RowDataset(tmp_path, ("x", column), stride=2)
    assert_samples(ds, [(np.int64(i), entries[i]) for i in (0, 2, 3)])


def test_a_column_of_sequences_or_objects_stays_a_list(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"x": [0, 1, 2]})
    boxes, notes = [[1, 2], [], [3]], [{"a": [1]}, None, {}]
    ds = RowDataset(path, ("x", boxes, notes))
    ds[0][2]["a"].clear()
    assert_equal(ds[:][1:], [[np.array(box, "i8") for box in boxes], [{"a": [1]}, None, {}]])


def test_other_files_must_match_one_to_one(train):
    with pytest.raises(ValueError, match=r"`file` names 2 files.*has 1"):
        RowDataset(train.path, ("x", Field("y", file=[train.path] * 2)))


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda: Field("x", window=3), TypeError),
        (lambda: Field("x", window=[]), ValueError),
        (lambda: Field("x", window=[0.5]), TypeError),
        (lambda: Field("x", shift=2**70), ValueError),
        (lambda: Field("x", pad="wrap"), ValueError),
        (lambda: Field("x", whole=True, shift=1), ValueError),
        (lambda: Field("x", columns="pt"), TypeError),
        (lambda: Field("x", columns={"pt", "eta"}), TypeError),
        (lambda: RowDataset("a.h5", index_cache=True), TypeError),
        (lambda: RowDataset(""), FileNotFoundError),
        (lambda: Field(0), TypeError),
        (lambda: Mask(3), TypeError),
        (lambda: Origin("group"), ValueError),
        (lambda: RowDataset("a.h5", stride=0), ValueError),
        (lambda: RowDataset("a.h5", transform="crop"), TypeError),
        (lambda: ItemDataset("a.h5", Field("x", window=[0])), ValueError),
        (lambda: ItemDataset("a.h5", Origin("row")), ValueError),
    ],
)
def test_bad_options_are_refused(make, error):
    with pytest.raises(error):
        make()


@pytest.mark.parametrize("columns", [None, ["v"]])
def test_compound_members_must_agree_in_shape(tmp_path, columns):
    for name, width in (("a.h5", 3), ("b.h5", 1)):
        write_h5(tmp_path / name, {"t": np.ones(2, [("v", "f4", (width,))])})
    with pytest.raises(ValueError, match=r"b\.h5.*but .*a\.h5"):
        RowDataset(tmp_path, Field("t", columns=columns))


def test_large_integers_are_never_rounded(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"t": np.ones(2, [("a", "i8"), ("b", "u8")])})
    assert RowDataset(path, ("t", [2**63 + 1, 1]))[:][1].tolist() == [2**63 + 1, 1]
    assert RowDataset(path, ("t", [2**63 + 1, -1]))[:][1] == [2**63 + 1, -1]
    with pytest.raises(TypeError, match="no integer type holds"):
        RowDataset(path, Field("t", columns=["a", "b"]))
