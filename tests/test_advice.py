"""Each case meets a message, follows its remedy as a user would, and checks the values."""

import os
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset

import h5feed
from h5feed import Column, Field, ItemDataset, Origin, PatchDataset, RowDataset, Stack, cli
from h5feed.transforms import CenterCrop, Normalize, Pad, RandomFlip, Resize
from oracle import assert_equal, numbers, write_h5

ad, pd, sparse, hdf5storage = map(
    pytest.importorskip, ("anndata", "pandas", "scipy.sparse", "hdf5storage")
)
pytestmark = pytest.mark.filterwarnings(
    "ignore::h5feed.FallbackWarning", "ignore:serializing objects with pickle"
)
REFUSALS = (ValueError, TypeError, LookupError, OSError)

X, IDS, GRID = np.arange(6), np.array([0, 0, 0, 2, 2, 2]), np.arange(6.0).reshape(2, 3)
IMAGES, ROWS = numbers((2, 6, 6, 3), "u1"), [X[:2], X[2:3], X[3:]]
PAIRS, LAST = np.array([[0, 1], [1, 2], [3, 4], [4, 5]]), X % 3 == 2
BOTH, GENES, CLASSES = ["a.h5", "b.h5"], ["abc.h5ad", "bcd.h5ad"], ["ab.h5ad", "ba.h5ad"]
SECONDS = np.array([0, 86400, 0, 3600])


def write_cells(path, genes="abc", values=GRID, **obs):
    frames = pd.DataFrame(obs, index=["0", "1"]), pd.DataFrame(index=list(genes))
    ad.AnnData(values, *frames).write_h5ad(path)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds the files that the tables below read."""
    folder = tmp_path_factory.mktemp("advice")
    arrays = {"x": X, "short": X[:5], "ids": IDS, "scalar": 7, "images": IMAGES, "z": X * 1j}
    arrays |= {"starts": [0, 2, 3], "ends": [2, 3, 6], "counts": [2, 1, 3], "large": X * 100}
    arrays |= {"latin": [b"\xe9"], "flags": np.ones((1, 4), bool), "unsigned": X.astype("u8")}
    arrays |= {"enum": np.array([5, 1], h5py.enum_dtype({"a": 1, "b": 5}, "i1")), "scaled": GRID}
    arrays |= {"g0/v": X[:2], "g1/v": X[2:], "time": [0, 1], "heat": [1.0], "labels": [b"b", b"a"]}
    arrays |= {"bits": np.array([0x3FC0], "u2").view("V2"), "m0/d": "None", "m1/d": 1.5}
    write_h5(folder / "a.h5", arrays)
    write_h5(folder / "b.h5", {"x": X.astype("i2"), "time": [0, 1], "heat": [2.0]})
    for name, step, unit in (("a.h5", "days", "K"), ("b.h5", "hours", "degC")):
        with h5py.File(folder / name, "a") as file:
            file["time"].attrs["units"] = f"{step} since 1970-01-01"
            file["heat"].attrs["units"] = unit
    with h5py.File(folder / "a.h5", "a") as file:
        file["scaled"].attrs["scale_factor"] = [1.0, 2.0, 3.0]
        file.create_dataset("unwritten", (4,), "i8", chunks=(2,))[:2] = 1
    np.savez(folder / "t.npz", t=X.astype("M8[m]"), gaps=np.array([1, "NaT"], "m8[s]"))
    write_cells(folder / "abc.h5ad", values=sparse.csr_matrix(GRID))
    write_cells(folder / "bcd.h5ad", "bcd", sparse.csr_matrix(GRID))
    for order in ("ab", "ba"):
        write_cells(folder / f"{order}.h5ad", c=pd.Categorical([*"ab"], [*order], ordered=True))
    hdf5storage.savemat(str(folder / "m.mat"), {"x": GRID}, store_python_metadata=False)
    return folder


def read(ds):
    return next(iter(h5feed.Loader(ds, batch_size=100)))


def follow(words, mistake, remedy, expected):
    with pytest.raises(REFUSALS, match=words):
        read(mistake())
    assert_equal(read(remedy()), expected)


def table(cases):
    return pytest.mark.parametrize("case", cases, ids=[case[0] for case in cases])


def rows(fields="x", files="a.h5", **options):
    return RowDataset(files, fields, **options)


def one(key, files="a.h5", **options):
    return RowDataset(files, Field(key, **options))


def joined(key, files, **options):
    return ConcatDataset([one(key, each, **options) for each in files])


# fmt: off
# A case has the remedy's words, a key, the files, the options that fail, the options that the
# remedy adds or replaces, and the batch.
FIELD_OPTIONS = [
    ("dtype=bytes", "latin", "a.h5", {}, {"dtype": bytes}, [b"\xe9"]),
    ('dtype="f8"', "large", "a.h5", {"dtype": "u1"}, {"dtype": "f8"}, X * 100.0),
    ("missing number is NaN", "gaps", "t.npz", {"dtype": "i8"}, {"dtype": "f8"},
     np.array([1, np.nan])),
    ("to one, as in .*'i8'", "x", BOTH, {}, {"dtype": "i8"}, np.tile(X, 2)),
    ("drop `dtype` and give", "z", "a.h5", {"dtype": "f4"}, {"dtype": None, "transform": abs},
     X * 1.0),
    ("pass `dtype=torch.bfloat16`", "bits", "a.h5", {"dtype": "f4"}, {"dtype": torch.bfloat16},
     torch.tensor([1.5], dtype=torch.bfloat16)),
    ("drop `categories`", "x", "a.h5", {"counts": "counts", "categories": [0]},
     {"categories": None, "decode": False}, ROWS),
    (r"dtype='datetime64\[s\]'", "t", "t.npz", {}, {"dtype": "datetime64[s]"}, X * 60),
    ("Count them alike", "time", BOTH, {}, {"dtype": "datetime64[s]"}, SECONDS),
    ("Use a complex `dtype`", "z", "a.h5", {"dtype": "f4"}, {"dtype": "c8"}, (X * 1j).astype("c8")),
    ('pad with "edge"', "unsigned", "a.h5", {"dtype": "u1", "shift": 1, "pad": -1},
     {"pad": "edge"}, np.array([1, 2, 3, 4, 5, 5], "u1")),
    ("or give `pad`", "x", "a.h5", {"shift": 9}, {"pad": 0}, X * 0),
    ("accept them with", "unwritten", "a.h5", {}, {"default": 0}, np.array([1, 1, 0, 0])),
    ("only the starts", "x", "a.h5", {"offsets": "starts"}, {"offsets": ("starts", None)}, ROWS),
    ("only their ends", "x", "a.h5", {"offsets": "ends"}, {"offsets": (None, "ends")}, ROWS),
    ("Any other ranges", "x", "a.h5", {"offsets": "ends"}, {"offsets": ("starts", "ends")}, ROWS),
    ("lengths are `counts", "x", "a.h5", {"offsets": "counts"},
     {"offsets": None, "counts": "counts"}, ROWS),
    ("use `Pad` or a crop", "x", "a.h5", {"counts": "counts", "select": np.s_[:2]},
     {"select": None, "transform": Pad(2)}, np.array([[0, 1], [2, 0], [3, 4]])),
    ("`decode=False` for the stored", "scaled", "a.h5", {}, {"decode": False}, GRID),
    ("`decode=False` joins", "heat", BOTH, {}, {"decode": False}, np.array([1.0, 2.0])),
    ("List every class", "labels", "a.h5", {"categories": ["a"]}, {"categories": ["a", "b"]},
     np.array([1, 0])),
    ("List the classes in their order", "obs/c", CLASSES, {}, {"categories": ["a", "b"]},
     np.array([0, 1, 0, 1])),
    ("Name the genes to read", "X", GENES, {}, {"columns": ["b", "c"]},
     np.vstack([GRID[:, 1:], GRID[:, :2]])),
    ("fill the others in", "X", GENES, {"columns": ["a"]}, {"default": 0},
     np.array([[0.0], [3], [0], [0]])),
    ("Use `axis=0`", "X", "abc.h5ad", {"axis": 1}, {"axis": 0}, GRID),
    ("`axis=0` for samples", "x", "m.mat", {}, {"axis": 0}, GRID),
    ("`axis=-1` along its last", "x", "m.mat", {}, {"axis": -1}, GRID.T),
    ("gives the stored order", "x", "m.mat", {}, {"decode": False}, GRID.T),
    ("`axis=-2` for the width", "images", "a.h5", {"transform": RandomFlip(p=1)},
     {"transform": RandomFlip(-2, p=1)}, IMAGES[:, :, ::-1]),
    ("Name the `axes`", "images", "a.h5", {"transform": CenterCrop((4, 4))},
     {"transform": CenterCrop((4, 4), axes=(-3, -2))}, IMAGES[:, 1:5, 1:5]),
    ("If they are right as they are", "images", "a.h5",
     {"transform": Normalize([0.5] * 3, [0.5] * 3)}, {"dtype": "f4"}, IMAGES.astype("f4") * 2 - 1),
    ("or cast first", "images", "a.h5", {"transform": Pad(7, fill=-1)}, {"dtype": "i2"},
     np.insert(IMAGES.astype("i2"), 6, -1, axis=1)),
    ('`interpolation="nearest"` for a mask', "flags", "a.h5", {"transform": Resize(2)},
     {"interpolation": "nearest"}, np.ones((1, 2), bool)),
    ("or cast with", "flags", "a.h5", {"transform": Resize(2), "interpolation": "linear"},
     {"dtype": "f4"}, np.ones((1, 2), "f4")),
]

WINDOW, PADDED = Field("x", window=[0, 1]), Field("x", window=[0, 1], pad=0)
# A case has the remedy's words, the call that fails, the call that follows it, and the batch.
CALLS = [
    ('with `lengths="shortest"`', lambda: rows(("x", "short")),
     lambda: rows(("x", "short"), lengths="shortest"), [X[:5], X[:5]]),
    ("Leave them out", lambda: rows("unwritten"),
     lambda: rows("unwritten", lengths="shortest"), np.array([1, 1])),
    ("from a list of its own files", lambda: ItemDataset("a.h5", "d", keys="m*"),
     lambda: ItemDataset("a.h5", "d", keys=["m1"]), np.array([1.5])),
    ("into `fields` as they are", lambda: rows(Field(IDS, dtype="i8")), lambda: rows(("x", IDS)),
     [X, IDS]),
    ("Give it to every sample", lambda: rows(("x", "scalar")),
     lambda: rows(("x", Field("scalar", whole=True))), [X, np.full(6, 7)]),
    ("or use `ItemDataset`", lambda: one("scalar", whole=True),
     lambda: ItemDataset("a.h5", Field("scalar", whole=True)), np.array([7])),
    ("Use `RowDataset`", lambda: ItemDataset("a.h5", Field("x", shift=1)),
     lambda: one("x", shift=1), X[1:]),
    ("A patch has `Origin", lambda: PatchDataset("a.h5", ("x", Origin("row")), (3,)),
     lambda: PatchDataset("a.h5", ("x", Origin("corner")), (3,)),
     [X.reshape(2, 3), np.array([[0], [3]])]),
    ("Round them first", lambda: PatchDataset("a.h5", "x", (3,), centers=[np.array([[2.2]])]),
     lambda: PatchDataset("a.h5", "x", (3,), centers=[np.round([[2.2]])]), X[None, 1:4]),
    ("Pass `axes`, counted as in MATLAB", lambda: PatchDataset("m.mat", "x", (2, 3)),
     lambda: PatchDataset("m.mat", "x", (2, 3), axes=(0, 1)), GRID[None]),
    ("use a tuple such as", lambda: rows(["x", "ids"]), lambda: rows(("x", "ids")), [X, IDS]),
    ("name those in `groups=`", lambda: rows("g*"), lambda: rows("v", groups="g*"), X),
    ("all of them with a glob", lambda: rows("g0"), lambda: rows("g0/*"), {"v": X[:2]}),
    ("their groups in `groups=`", lambda: rows("g*/v"), lambda: rows("v", groups="g*"), X),
    ("pass them as an array", lambda: rows(WINDOW, episodes="ids"),
     lambda: rows(WINDOW, episodes=h5feed.open("a.h5")["ids"][:]), PAIRS),
    ("np.cumsum", lambda: rows(WINDOW, episodes=LAST),
     lambda: rows(WINDOW, episodes=np.cumsum([0, *LAST[:-1]])), PAIRS),
    ("Say what it has a value for", lambda: rows(("x", [9])),
     lambda: rows(("x", Column([9], per="file"))), [X, np.full(6, 9)]),
    ("Give them the same `dtype`", lambda: rows(Stack(["x", "unsigned"])),
     lambda: rows(Stack([Field(key, dtype="i8") for key in ("x", "unsigned")])),
     np.stack([X, X], 1)),
    ("np.equal", lambda: rows().subset(X % 2),
     lambda: rows().subset(np.equal(X % 2, 1)), X[1::2]),
    ("Give it a `pad`", lambda: rows().with_fields(Field("x", shift=1)),
     lambda: rows().with_fields(Field("x", shift=1, pad=0)), np.roll(X, -1)),
    ('Pass `by="order"`', lambda: rows(WINDOW).split([0.5, 0.5]),
     lambda: rows(WINDOW).split([0.5, 0.5], by="order")[0], PAIRS[:2]),
    ("split by something smaller", lambda: rows().split([0.5, 0.5], by="file"),
     lambda: rows().split([0.5, 0.5], by="order")[1], X[3:]),
    ("on the whole dataset", lambda: rows().split([0.5, 0.5], by="order")[0].with_fields(PADDED),
     lambda: rows().with_fields(PADDED).split([0.5, 0.5], by="order")[0], PAIRS[:2]),
    ("such as `ds.with_fields", lambda: rows("ids").split([2, 4], stratify="ids"),
     lambda: rows("ids").split([2, 4], stratify=rows().with_fields("ids")[:])[0], IDS[::3]),
    ("Number the classes yourself", lambda: rows("enum").categories("enum"),
     lambda: one("enum", categories=["a", "b"]), np.array([1, 0])),
    ("the same `categories=names`", lambda: joined("obs/c", CLASSES),
     lambda: joined("obs/c", CLASSES, categories=["a", "b"]), np.array([0, 1, 0, 1])),
    ("give each the same `columns`", lambda: joined("X", GENES),
     lambda: joined("X", GENES, columns=["b"]), np.array([[1.0], [4], [0], [3]])),
    ("datetime64.* in each dataset", lambda: joined("time", BOTH),
     lambda: joined("time", BOTH, dtype="datetime64[s]"), SECONDS),
    ("Build a dataset for each unit", lambda: rows("heat", BOTH),
     lambda: ConcatDataset([one("heat"), one("heat", "b.h5", transform=Normalize(-273, 1))]),
     np.array([1.0, 275.0])),
]


def save_frame(column, **options):
    pd.DataFrame({"c": column}).to_hdf("f", key="x", mode="w", **options)


def save_npz(*arrays, **named):
    with open("f", "wb") as file:
        np.savez(file, *arrays, **named)


def save_sparse(matrix):
    with open("f", "wb") as file:
        sparse.save_npz(file, matrix)


def save_cell(shape):
    cell = np.array([*(each * 1.0 for each in ROWS), X * 1.0], object).reshape(shape)
    os.makedirs("new", exist_ok=True)
    hdf5storage.savemat("new/f.mat", {"x": cell}, store_python_metadata=False)
    os.replace("new/f.mat", "f")


def convert_to_csr():
    adata = ad.read_h5ad("f")
    adata.X = adata.X.tocsr()
    adata.write_h5ad("f")


# A case has the remedy's words, a key, what writes the file, what writes it again, and the batch.
FILES = [
    ('format="table"', "x", lambda: save_frame(["a", "b"]),
     lambda: save_frame(["a", "b"], format="table"), {"c": ["a", "b"]}),
    ("cat.codes", "x", lambda: save_frame(pd.Categorical(["b", "a"]), format="table"),
     lambda: save_frame(pd.read_hdf("f").c.cat.codes, format="table"),
     {"c": np.array([1, 0], "i1")}),
    ('encoding="utf-8"', "x", lambda: save_frame(["é"], format="table", encoding="latin1"),
     lambda: save_frame(["é"], format="table", encoding="utf-8"), {"c": ["é"]}),
    ("adata.X.tocsr", "X", lambda: write_cells("f", values=sparse.csc_matrix(GRID)),
     convert_to_csr, GRID),
    ("load_npz", ".", lambda: save_sparse(sparse.coo_matrix(GRID)),
     lambda: save_sparse(sparse.load_npz("f").tocsr()), GRID),
    ("save its elements", "arr_0", lambda: save_npz(np.array(ROWS, object)),
     lambda: save_npz(*np.load("f", allow_pickle=True)["arr_0"].flat), ROWS[0]),
    ("Save it as a column", "x", lambda: save_cell((2, 2)), lambda: save_cell((4, 1)),
     [each * 1.0 for each in (*ROWS, X)]),
]

# A case has the remedy's words, the file, and what writes it.
SLOW_FILES = [
    ("or run `h5feed repack`", "f.h5", lambda x: write_h5("f.h5", {"x": x}, compression="gzip")),
    ("for a contiguous copy", "f.h5", lambda x: write_h5("f.h5", {"x": x}, chunks=(1, 1))),
    ("that is read natively", "f.h5",
     lambda x: write_h5("f.h5", {"x": x}, chunks=(1, 20), scaleoffset=0)),
    ("a copy in C order", "f.npz", lambda x: np.savez("f.npz", x=np.asfortranarray(x))),
]

# A case has the remedy's words, and the arguments of `repack` before and after following it.
REPACKS = [
    ("pass --force", ["f.h5", "old.h5"], ["--force", "f.h5", "old.h5"]),
    ("ends in .h5", ["f.h5", "new.npz"], ["f.h5", "new.h5"]),
    ("ends in .npz", ["f.npz", "new.h5"], ["f.npz", "new.npz"]),
]
# fmt: on


@table(FIELD_OPTIONS)
def test_the_advised_option_of_a_field_works(case, folder, monkeypatch):
    words, key, files, before, changes, expected = case
    monkeypatch.chdir(folder)
    after = before | changes
    follow(words, lambda: one(key, files, **before), lambda: one(key, files, **after), expected)


@table(CALLS)
def test_the_advised_call_works(case, folder, monkeypatch):
    monkeypatch.chdir(folder)
    follow(*case)


@table(FILES)
def test_a_file_that_is_saved_as_advised_is_read(case, tmp_path, monkeypatch):
    words, key, write, write_again, expected = case
    monkeypatch.chdir(tmp_path)
    write()
    with pytest.raises(h5feed.FormatError, match=words):
        rows(key, "f")
    write_again()
    assert_equal(read(rows(key, "f")), expected)


@pytest.fixture
def repack(tmp_path, monkeypatch):
    """Runs the command in an empty folder, and returns its exit status."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli.signal, "signal", lambda *_: None)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["h5feed", "repack", *arguments])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code

    return run


@table(SLOW_FILES)
def test_a_repacked_copy_needs_no_further_advice(case, repack):
    words, path, write = case
    write(values := numbers((20, 20), "i4"))
    assert words in rows("x", path).explain()
    assert repack(path, f"new-{path}") == 0
    copy = rows("x", f"new-{path}")
    assert copy.explain().endswith("contiguous; native.")
    assert_equal(read(copy), values)


@table(REPACKS)
def test_the_advised_arguments_of_repack_work(case, repack, capsys):
    words, before, after = case
    write_h5("f.h5", {"x": X})
    np.savez("f.npz", x=X, text=np.array(["a"]))
    Path("old.h5").touch()
    assert repack(*before) == 1
    assert words in capsys.readouterr().err
    assert repack(*after) == 0
    assert_equal(read(rows("x", after[-1])), X)


@pytest.mark.parametrize("path", ["layers/n", "obsm/n", "raw/X"])
def test_the_advised_code_converts_the_matrix_that_is_meant(tmp_path, path):
    matrix, file = sparse.csc_matrix(GRID), tmp_path / "a.h5ad"
    adata = ad.AnnData(matrix, layers={"n": matrix}, obsm={"n": matrix})
    adata.raw = adata.copy()
    adata.write_h5ad(file)
    with pytest.raises(h5feed.FormatError) as failure:
        RowDataset(file, path)
    for code in str(failure.value).split("`")[1::2]:
        exec(code, {"adata": adata, "path": file})
    assert_equal(RowDataset(file, path)[:], GRID)


@pytest.mark.parametrize(
    ("number", "advice"), [(32020, "vbz-h5py-plugin"), (40000, "whoever wrote")]
)
def test_hdf5plugin_is_not_advised_for_a_filter_that_it_lacks(tmp_path, number, advice):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        options = {"chunks": (8,), "compression": number, "allow_unknown_filter": True}
        file.create_dataset("x", (8,), "i2", **options).id.write_direct_chunk((0,), bytes(12))
    with pytest.raises(h5feed.FormatError, match=advice) as failure:
        RowDataset(tmp_path / "a.h5", "x")
    assert "hdf5plugin" not in str(failure.value).rpartition(".h5")[2]
