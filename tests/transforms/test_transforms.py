import copy
import pickle
from collections import Counter

import h5py
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import h5feed
from h5feed import Field, ItemDataset, Loader, Origin, RowDataset
from h5feed.transforms import CenterCrop, Normalize, Pad, Permute, RandomCrop, RandomFlip
from oracle import assert_equal, assert_samples, bytes_read, numbers, write_h5

pytestmark = pytest.mark.filterwarnings("ignore::h5feed.FallbackWarning")

GRID = np.arange(12 * 10).reshape(12, 10)


@pytest.fixture
def grids(tmp_path):
    """Each element is its own position, so a result shows which draw made it."""
    x = np.broadcast_to(GRID, (64, 3, 12, 10))
    return write_h5(tmp_path / "grids.h5", {"x": x.astype("u1"), "y": x[:, 0], "z": x[:, 0, :6]})


@pytest.fixture
def clips(tmp_path):
    arrays = {f"clip_{i}": numbers((n, 2), seed=i) for i, n in enumerate([3, 9, 1, 0, 5, 9])}
    return write_h5(tmp_path / "clips.h5", arrays), list(arrays.values())


def padded(arrays, length):
    return np.stack([np.pad(x[:length], [(0, max(length - len(x), 0)), (0, 0)]) for x in arrays])


def assert_even(counts, cells):
    """A chi-squared test, with a bound that a fair draw passes all but once in a million times."""
    assert len(counts) == cells
    observed = np.array(list(counts.values()))
    assert ((observed - observed.mean()) ** 2 / observed.mean()).sum() < cells + 7 * (
        2 * cells
    ) ** 0.5


@pytest.mark.parametrize("padding", [0, 1])
@pytest.mark.parametrize("how", ["batch", "loader", "plain"])
def test_every_placement_occurs_evenly(grids, how, padding):
    torch.manual_seed(0)
    crop, flip = RandomCrop((9, 8), padding=padding, fill=-1), RandomFlip()
    ds, indices = RowDataset(grids, Field("y", transform=[crop, flip])), [0] * 12_000
    if how == "plain":
        crops = torch.stack([flip(crop(GRID)) for _ in indices])
    else:
        crops = ds[indices] if how == "batch" else torch.cat([*Loader(ds, 50, sampler=indices)])
    cells = (4 + 2 * padding) * (3 + 2 * padding) * 2
    assert_even(Counter(map(tuple, crops[:, 4, 3:5].tolist())), cells)


def test_a_flip_happens_with_its_probability(grids):
    torch.manual_seed(0)
    batch = RowDataset(grids, Field("y", transform=RandomFlip(0, p=0.2)))[[0] * 10_000]
    assert (batch[:, 0, 0] > 0).float().mean() == pytest.approx(0.2, abs=0.02)


@pytest.mark.parametrize("before", [[], [torch.clone]], ids=["compiled", "after a function"])
def test_one_object_draws_once_for_two_fields(grids, native, before):
    crop, flip = RandomCrop((5, 4)), RandomFlip(-1)
    fields = {
        "image": Field("x", transform=[*before, crop, flip, Permute(1, 2, 0)]),
        "mask": Field("y", transform=[crop, flip]),
        "other": Field("y", transform=[RandomCrop((5, 4)), RandomFlip(-1)]),
    }
    built = RowDataset(grids, fields, native=native)
    for ds in (built, pickle.loads(pickle.dumps(built)), copy.deepcopy(built)):
        for batch in (ds[:], next(iter(DataLoader(ds, 64))), next(iter(Loader(ds + ds, 128)))):
            assert torch.equal(batch["image"][..., 1].long(), batch["mask"])
            assert not torch.equal(batch["other"], batch["mask"])
            assert len(batch["mask"].unique(dim=0)) > 20


def test_one_object_twice_in_one_field_draws_twice(grids):
    flip = RandomFlip()
    assert len(RowDataset(grids, Field("y", transform=[flip, flip]))[:].unique(dim=0)) == 2


def test_draws_follow_the_default_generator_and_workers_differ(grids):
    ds = RowDataset(grids, Field("y", transform=RandomCrop((2, 2))))

    def epoch(seed):
        torch.manual_seed(seed)
        return torch.stack(list(DataLoader(ds, 32, num_workers=2)))

    first = epoch(0)
    assert torch.equal(first, epoch(0))
    assert not torch.equal(first, epoch(1))
    assert not torch.equal(first[0], first[1])


@pytest.mark.parametrize(
    "layout",
    [{}, {"chunks": (1, 64, 64)}, {"chunks": (1, 64, 64), "compression": "gzip"}],
    ids=["contiguous", "chunked", "gzip"],
)
def test_a_crop_reads_only_its_part_of_the_file(tmp_path, layout, native):
    path = write_h5(tmp_path / "a.h5", {"x": numbers((4, 1024, 1024))}, **layout)
    steps = [Normalize(0, 255), Normalize(0.5, 0.2), RandomFlip(), RandomCrop((32, 32))]
    loader = Loader(RowDataset(path, Field("x", transform=steps), native=native), 4)
    before = bytes_read()
    assert next(iter(loader)).shape == (4, 32, 32)
    assert bytes_read() - before < path.stat().st_size / 10
    assert 0 < loader.stats().bytes_read < path.stat().st_size / 30


def test_the_length_is_answered_without_reading(clips):
    path, arrays = clips
    ds = ItemDataset(path, Field(".", transform=len), keys="*")
    assert_samples(ds, [len(x) for x in arrays])
    list(loader := Loader(ds, 4))
    assert loader.stats().bytes_read == 0
    cut = ItemDataset(path, Field(".", transform=[Permute(1, 0), len, float]), keys="*")
    assert cut[1] == 2.0


@pytest.mark.parametrize("before", [[], [torch.clone]], ids=["compiled", "after a function"])
def test_pad_fills_to_the_longest_in_the_batch(clips, tmp_path, native, before):
    path, arrays = clips
    other = write_h5(tmp_path / "other.h5", {"a": numbers((7, 2))})

    def dataset(path):
        fields = (Field(".", transform=[*before, Pad()]), Field(".", transform=len))
        return ItemDataset(path, fields, keys="*", native=native)

    ds = dataset(path)
    assert_equal(ds[0], (arrays[0], 3))
    expected = [padded([arrays[0], arrays[3], arrays[4]], 5), np.array([3, 0, 5])]
    assert_equal(ds[[0, 3, 4]], expected)
    for kind in (DataLoader, Loader):
        assert_equal(list(kind(ds, batch_sampler=[[0, 3, 4]], num_workers=1)), [expected])
    both = Loader(ds + dataset(other), batch_sampler=[[2, 6, 0]])
    assert_equal(next(iter(both))[0], padded([arrays[2], numbers((7, 2)), arrays[0]], 7))


def test_a_crop_stacks_a_field_of_varying_shape_and_a_flip_does_not(clips):
    path, arrays = clips
    assert_equal(ItemDataset(path, Field(".", transform=Pad(4)), keys="*")[:], padded(arrays, 4))
    for steps in ([RandomFlip(0, p=1)], [Normalize(0, 1), RandomFlip(0, p=1), Normalize(0, 1)]):
        ds = ItemDataset(path, Field(".", transform=steps), keys="*")
        assert_equal(ds[[1, 5]], [arrays[1][::-1], arrays[5][::-1]])


def test_rows_of_variable_length(tmp_path):
    rows = [np.arange(n, dtype="i4") for n in (2, 5, 0)]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (3,), h5py.vlen_dtype("i4"))[:] = np.array(rows, object)
    steps = (Pad(fill=-1), len, CenterCrop(3), RandomFlip(p=1))
    batch = RowDataset(tmp_path / "a.h5", tuple(Field("x", transform=each) for each in steps))[:]
    assert batch[0].tolist() == [[0, 1, -1, -1, -1], [0, 1, 2, 3, 4], [-1] * 5]
    assert batch[1].tolist() == [2, 5, 0]
    assert batch[2].tolist() == [[0, 1, 0], [1, 2, 3], [0, 0, 0]]
    assert_equal(batch[3], [row[::-1] for row in rows])


def test_members_and_columns_of_a_compound(tmp_path, native):
    x = np.zeros((5, 6), [("pt", ">f4"), ("eta", "i2"), ("hits", "u1", (4,))])
    x["pt"], x["eta"], x["hits"] = numbers((5, 6)), numbers((5, 6), seed=1), numbers((5, 6, 4))
    fields = (
        Field("x", select="eta", transform=[CenterCrop(2), Normalize(1, 2)]),
        Field("x", columns=["pt", "eta"], transform=[Pad(7), Normalize([1, 2], [2, 4])]),
        Field("x", select="hits", transform=[Pad(3), RandomFlip(p=1), Permute(1, 0)]),
    )
    columns = np.pad(np.stack([x["pt"], x["eta"]], -1), [(0, 0), (0, 1), (0, 0)])
    expected = [
        ((x["eta"][:, 2:4] - 1) / 2).astype("f4"),
        ((columns - [1, 2]) / [2, 4]).astype("f4"),
        x["hits"][:, :3, ::-1].transpose(0, 2, 1),
    ]
    ds = RowDataset(write_h5(tmp_path / "a.h5", {"x": x}), fields, native=native)
    assert_samples(ds, list(zip(*expected, strict=True)))
    assert RowDataset(tmp_path / "a.h5", Field("x", transform=len))[0] == len(x.dtype.names)


def test_a_large_mean_with_a_small_spread_keeps_its_precision(tmp_path):
    x = (1e6 + numbers((4, 50)) / 8).astype("f4")
    field = Field("x", transform=Normalize(1e6 + 0.03, 0.1))
    got = RowDataset(write_h5(tmp_path / "a.h5", {"x": x}), field)[:]
    np.testing.assert_allclose(got, (x.astype("f8") - (1e6 + 0.03)) / 0.1, 1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_large_image_batches_equal_the_plain_callables(tmp_path, loops, channels, order, dtype):
    x = np.random.default_rng(0).integers(0, 256, (30, 240, 250, channels), "u1")
    normalize = Normalize(np.arange(channels) + 110.5, np.arange(channels) + 57.3, dtype)
    steps = [RandomCrop((224, 224), (0, 1), padding=4), RandomFlip(1), normalize, Permute(*order)]
    ds = RowDataset(write_h5(tmp_path / "a.h5", {"x": x}), Field("x", transform=steps))
    assert "after the read" not in ds.explain()
    for seed in range(3):  # the file is mapped after the first
        torch.manual_seed(seed)
        batch = ds[:]
        torch.manual_seed(seed)
        for got, image in zip(batch, x, strict=True):
            for step in steps:
                image = step(image)
            assert torch.equal(got, image)


RESULTS = {
    "tensor": lambda x: x.repeat(100, 1),
    "array": lambda x: x.repeat(100, 1).numpy(),
    "small": lambda x: x[0].bfloat16(),
    "number": lambda x: int(x.sum()),
    "text": lambda x: str(x[0, 0].item()),
    "nested": lambda x: {"a": (x.repeat(100, 1), "name", [1.5, x[0]]), "b": x.numpy()},
}


@pytest.mark.parametrize("name", RESULTS)
def test_a_function_may_return_anything_that_collates(train, name):
    function = RESULTS[name]
    expected = [(function(torch.from_numpy(x)), y) for x, y in zip(train.x, train.y, strict=True)]
    by_field = RowDataset(train.path, (Field("x", transform=function), "y"))
    by_sample = RowDataset(train.path, ("x", "y"), transform=lambda s: (function(s[0]), s[1]))
    for ds in (by_field, by_sample):
        assert type(ds[3][0]) is type(ds.__getitems__([3, 4])[1][0]) is type(expected[3][0])
        for kind, workers in [(Loader, 0), (Loader, 1), (DataLoader, 1)]:
            assert_equal(list(kind(ds, 50, num_workers=workers)), list(DataLoader(expected, 50)))


def test_results_that_differ_in_shape_come_as_a_list(train):
    ds = RowDataset(train.path, Field("y", transform=lambda y: y.expand(600 + y // 2)))
    assert ds[:2].shape == (2, 600)
    assert_equal(ds[:3], [np.full(600 + i // 2, i) for i in range(3)])


def test_concatenated_datasets_keep_their_own_transforms(train):
    fields = [Field("x", transform=each) for each in (Normalize(1, 2), None, torch.neg, torch.abs)]
    a, b, c, d = (RowDataset(train.path, field) for field in fields)
    expected = np.concatenate([(train.x - 1) / 2, train.x, -train.x, train.x])
    for ds, first in ((a + b, 0), (c + d, 206), (a + b + c + d, 0)):
        order = torch.randperm(len(ds)).numpy()
        assert_equal(torch.cat([*Loader(ds, 32, sampler=order)]), expected[first + order])


def test_pad_spans_concatenated_datasets_whose_types_differ(clips):
    path, arrays = clips
    a, b = (
        ItemDataset(path, (Field(".", dtype=x, transform=Pad()), np.zeros(6, y)), keys="*")
        for x, y in (("f4", "i8"), ("f8", "i4"))
    )
    expected = [padded([arrays[0], arrays[4]], 5).astype("f8"), np.zeros(2, "i8")]
    assert_equal(next(iter(Loader(a + b, batch_sampler=[[0, 10]]))), expected)


def test_padded_axes_that_end_up_in_different_places_give_a_list(clips):
    path, arrays = clips
    a, b = (
        ItemDataset(path, Field(".", transform=[Pad(), Pad(axis=1), *last]), keys="*")
        for last in ([], [Permute(1, 0)])
    )
    assert_equal(next(iter(Loader(a + b, batch_sampler=[[1, 11]]))), [arrays[1], arrays[5].T])


def test_a_subclass_with_its_own_call_is_not_compiled(grids):
    class Negated(CenterCrop):
        def __call__(self, x):
            return -super().__call__(x)

    assert RowDataset(grids, Field("y", transform=Negated((1, 1))))[0].item() == -GRID[5, 4]


def test_an_axis_that_select_adds_to_a_scalar_can_be_padded(train, native):
    ds = RowDataset(
        train.path, Field("y", select=np.s_[None, ...], transform=Pad(2)), native=native
    )
    assert ds[[7, 9]].tolist() == [[7, 0], [9, 0]]


def test_an_empty_batch(grids):
    steps = [RandomCrop((5, 4), padding=1), RandomFlip(-1), Pad(), Normalize(1, 2)]
    assert len(RowDataset(grids, Field("x", transform=steps))[[]]) == 0


def fail_at_five(value):
    if value.ndim == 0 and value == 5:
        raise KeyError("five")
    return value


def fail(batch):
    raise KeyError("five")


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("where", ["field", "dataset", "collate_fn", "batch_transform"])
def test_an_error_gains_a_note_with_the_file_and_the_row(train, where, workers):
    field = Field("y", transform=fail_at_five if where == "field" else None)
    ds = RowDataset(train.path, field, transform=fail_at_five if where == "dataset" else None)
    options = {where: fail} if where in ("collate_fn", "batch_transform") else {}
    with pytest.raises(KeyError, match="five") as caught:
        list(Loader(ds, batch_sampler=[[9, 5]], num_workers=workers, **options))
    text = " ".join([str(caught.value), *getattr(caught.value, "__notes__", [])])
    assert "train.h5" in text
    assert "row 5" in text


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (RandomCrop((2, 2, 2, 2)), r"do not all exist in a sample of shape \(3, 12, 10\)"),
        (CenterCrop((2, 2), (1, -2)), "repeat an axis"),
        (RandomFlip(3), "do not all exist"),
        (Permute(1, 0), "orders 2 axes"),
        (Normalize([1, 2, 3], 1), r"do not broadcast.*\(3, 1, 1\)"),
        ([CenterCrop(4), Normalize(np.ones(10), 1)], "do not broadcast"),
        ([Normalize(0, 1), RandomFlip(), Normalize(0, 1), Pad(axis=5)], "do not all exist"),
        (Pad(4, fill=-1), "uint8 cannot hold"),
    ],
)
def test_a_transform_that_does_not_fit_is_refused_at_construction(grids, steps, message):
    with pytest.raises(ValueError, match=rf'grids\.h5: "x": .*{message}'):
        RowDataset(grids, Field("x", transform=steps))


def test_shared_axes_must_agree(grids):
    crop = RandomCrop((4, 4))
    with pytest.raises(ValueError, match=r'"z".*for "x".*\(6, 10\) here and \(12, 10\) there'):
        RowDataset(grids, (Field("x", transform=crop), Field("z", transform=crop)))
    ds = RowDataset(grids, (Field("x", transform=crop), Field("z", transform=[torch.clone, crop])))
    with pytest.raises(ValueError, match=r"\(6, 10\) here and \(12, 10\) there"):
        ds[:2]


def test_shared_axes_must_agree_in_every_item(tmp_path):
    shapes = {"a/x": 5, "a/y": 5, "b/x": 7, "b/y": 7, "c/x": 6, "c/y": 7}
    path = write_h5(tmp_path / "a.h5", {key: np.arange(n) for key, n in shapes.items()})
    crop = RandomCrop(2)
    fields = (Field("x", transform=crop), Field("y", transform=crop))
    assert_equal(*ItemDataset(path, fields, keys=["a", "b"])[[0, 1] * 9])
    with pytest.raises(ValueError, match='"c/y"'):
        ItemDataset(path, fields, keys="*")


def test_text_takes_functions_but_no_built_in_transform(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"s": np.array([b"ab", b"c"])})
    fields = (Field("s", transform=str.upper), Field("s", transform=len), Origin("row"))
    assert_equal(RowDataset(path, fields)[:], [("AB", "C"), np.array([2, 1]), np.arange(2)])
    with pytest.raises(TypeError, match=r'a\.h5: "s".*works on one tensor'):
        RowDataset(path, Field("s", transform=Pad(3)))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: RandomCrop(2.5), "`size` takes whole numbers"),
        (lambda: RandomCrop(-1), "`size` must be from 0"),
        (lambda: RandomCrop(224, (0, 1)), r"such as \(224, 224\)"),
        (lambda: RandomCrop((2, 2), padding=(1, 2, 3)), "`padding` is one number"),
        (lambda: CenterCrop(2, fill="edge"), "`fill` is a single number"),
        (lambda: RandomFlip(0.5), "p=0.5"),
        (lambda: RandomFlip(p=50), "probability"),
        (lambda: Permute(0, 0), "each axis once"),
        (lambda: Normalize(0, [1, 0]), "holds a zero"),
        (lambda: Normalize([1, 2], [1, 2, 3]), "do not broadcast together"),
        (lambda: Normalize(0, 1, torch.int32), "`dtype` is one of"),
        (lambda: Field("x", transform=RandomFlip), r"RandomFlip\(...\)"),
        (lambda: Field("x", transform="crop"), "'crop' is not one"),
        (lambda: Field("x", transform={len}), "no order"),
        (lambda: Loader([1], batch_transform=[len]), "a function of one batch"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_arguments_as_people_write_them():
    x = torch.arange(24.0).view(2, 3, 4)
    assert h5feed.transforms.CenterCrop(np.array([1, 2]), [0, np.int8(2)])(x).shape == (1, 3, 2)
    assert Permute((2, 0, 1))(x).shape == Permute(-1, 0, 1)(x.numpy()).shape == (4, 2, 3)
    for dtype in ("f2", "float16", np.float16, torch.half):
        normalize = Normalize(torch.tensor([1, 3]).view(2, 1, 1), (2,), dtype)
        assert_equal(normalize(x), ((x - torch.tensor([[[1]], [[3]]])) / 2).half())


@pytest.mark.parametrize(
    ("wrong", "meant"),
    [
        (RandomCrop((32, 32), padding=4), RandomCrop((32, 32), (-2, -1), padding=4)),
        (CenterCrop((24, 24)), CenterCrop((24, 24), (1, 2))),
        (CenterCrop(2), CenterCrop(2, -1)),
        (RandomFlip(p=1), RandomFlip(-1, p=1)),
    ],
    ids=repr,
)
def test_default_axes_never_hit_the_colours(tmp_path, wrong, meant):
    path = write_h5(tmp_path / "a.h5", {"x": numbers((2, 32, 32, 3), "u1")})
    image = RowDataset(path, "x")[0]
    after_own = RowDataset(path, Field("x", transform=[torch.clone, wrong]))
    attempts = lambda: RowDataset(path, Field("x", transform=wrong)), lambda: wrong(image)
    for attempt in (*attempts, lambda: after_own[0]):
        with pytest.raises(ValueError, match=r"shape is \(32, 32, 3\)|shape \(32, 32, 3\)"):
            attempt()
    assert RowDataset(path, Field("x", transform=meant))[0].shape == meant(image).shape


def test_a_crop_fills_the_samples_that_are_short_unless_all_are(tmp_path):
    files = [write_h5(tmp_path / f"{n}.h5", {"x": np.arange(1, n + 1)}) for n in (2, 5)]
    for first in ([], [torch.clone], [Normalize(0, 1, torch.half), Normalize(0, 1)]):
        ds = ItemDataset(files, Field("x", transform=[*first, CenterCrop(5)]))
        assert ds[:].tolist() == [[0, 1, 2, 0, 0], [1, 2, 3, 4, 5]]
    assert len(ItemDataset(files, Field("x", transform=RandomCrop(7, padding=1)))[0]) == 7
    with pytest.raises(ValueError, match=r"longer than the axis -1 of every sample.*2 to 5"):
        ItemDataset(files, Field("x", transform=RandomCrop(6)))


def test_figures_for_fractions_are_refused_for_bytes(tmp_path):
    x = numbers((2, 4, 3), "u1")
    path, scale = write_h5(tmp_path / "a.h5", {"x": x}), Normalize([0.4, 0.5, 0.6], 0.25)
    for steps in (scale, [scale, Normalize(2, 3)]):
        with pytest.raises(ValueError, match=r'Multiply both by 255.*dtype="f4"'):
            RowDataset(path, Field("x", transform=steps))
    with pytest.raises(ValueError, match="Multiply both by 255"):
        scale(x)
    expected = (torch.from_numpy(x) - torch.tensor([0.4, 0.5, 0.6])) / 0.25
    torch.testing.assert_close(
        RowDataset(path, Field("x", dtype="f4", transform=scale))[:], expected
    )
    for steps in ([Normalize(0, 255), scale], Normalize(0.5, 0.5), Normalize([0, 0, 0], 1)):
        assert RowDataset(path, Field("x", transform=steps))[0].dtype == torch.float32
