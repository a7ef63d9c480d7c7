"""What the resampling transforms promise beyond their values."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import ks_2samp
from torch.nn import functional

from builders import ragged
from h5feed import Field, ItemDataset, Loader, Origin, PatchDataset, RowDataset
from h5feed.transforms import (
    CenterCrop,
    Normalize,
    Permute,
    RandomAffine,
    RandomCrop,
    RandomFlip,
    RandomResizedCrop,
    RandomRot90,
    Resize,
)
from oracle import assert_equal, assert_travels, numbers, write_h5

LABELS = numbers((12, 40, 40), "u1") % 3 * 50


@pytest.fixture
def path(tmp_path):
    arrays = {
        "x": LABELS.astype("f4"),
        "mask": LABELS,
        "fine": LABELS.repeat(4, 1).repeat(4, 2),
        "z": LABELS.astype("c8"),
    }
    return write_h5(
        tmp_path / "a.h5",
        arrays | {"wide": LABELS[:, :9], "rgb": numbers((12, 9, 9, 3), "u1"), "text": ["a"] * 12},
    )


def test_an_image_and_its_mask_share_one_draw_whatever_reads_them(path, loops):
    steps = [
        RandomRot90(),
        RandomAffine(40, scale=(0.7, 1.4), fill=7),
        RandomResizedCrop(24),
        Resize((33, 20)),
    ]
    ds = RowDataset(
        path, tuple(Field(key, transform=steps, interpolation="nearest") for key in ("x", "mask"))
    )
    assert "Applied" not in ds.explain()
    epochs = [
        list(Loader(ds, 4, generator=torch.Generator().manual_seed(0), **options))
        for options in ({}, {"num_threads": 3}, {"num_workers": 2})
    ]
    for images, masks in epochs[0]:
        assert torch.equal(images, masks.float())
        assert set(masks.unique().tolist()) <= {0, 50, 100, 7}
    assert_equal(epochs[1:], [epochs[0]] * 2)


def test_resampled_fields_pickle_and_concatenate(path, tmp_path):
    field = Field("x", transform=[Resize((7, 50)), Normalize(1, 2, torch.float16)])
    assert_travels(lambda **more: RowDataset(path, field, **more), tmp_path)


@pytest.mark.parametrize("size", [(5, 7), (19, 40), (50, 90), (2, 200)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_nan_spreads_as_in_torch(loops, size, dtype):
    x = torch.rand(2, 19, 33, dtype=dtype, generator=torch.Generator().manual_seed(0))
    x[0, 7, 11], x[1, 0, 32] = torch.nan, torch.nan
    theirs = x[None]
    for step in ((size[0], 33), size):
        theirs = functional.interpolate(
            theirs, step, mode="bilinear", antialias=step < theirs.shape[2:]
        )
    torch.testing.assert_close(Resize(size)(x), theirs[0], equal_nan=True, atol=1e-5, rtol=0)


def test_a_quarter_turn_is_exact_and_goes_the_way_of_rot90(loops):
    x = torch.rand(3, 12, 12)
    assert torch.equal(RandomAffine((90, 90), fill=np.nan)(x), x.rot90(1, (1, 2)))
    assert torch.equal(RandomAffine(shift=(0.25, 0.25))(x), functional.pad(x, (3, -3, 3, -3)))


def test_boxes_follow_the_distribution_of_torchvision(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"x": np.indices((60, 100), "u1")})
    ds = ItemDataset(path, Field("x", transform=RandomResizedCrop(100), interpolation="nearest"))
    torch.manual_seed(0)
    boxes = ds[[0] * 3000].flatten(2).int()
    heights, widths = (boxes.amax(2) - boxes.amin(2) + 1).T.numpy()
    rng = np.random.default_rng(0)
    areas, ratios = (
        6000 * rng.uniform(0.08, 1, 9000),
        np.exp(rng.uniform(*np.log([3 / 4, 4 / 3]), 9000)),
    )
    h, w = np.sqrt([areas / ratios, areas * ratios]).round()
    h, w = (each[(h <= 60) & (w <= 100)] for each in (h, w))
    assert (
        min(ks_2samp(heights * widths, h * w).pvalue, ks_2samp(widths / heights, w / h).pvalue)
        > 0.001
    )


def test_only_the_box_is_read(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"x": np.zeros((8, 512, 4096), "u1")})
    list(
        loader := Loader(
            RowDataset(
                path,
                Field(
                    "x", transform=RandomResizedCrop(8, scale=(0.01, 0.01)), interpolation="linear"
                ),
            ),
            4,
        )
    )
    assert loader.stats().bytes_read < 0.02 * 8 * 512 * 4096


@pytest.mark.parametrize(
    "crop",
    [
        RandomCrop((9, 9), padding=2),
        CenterCrop((9, 9)),
        RandomResizedCrop(40, scale=(0.25, 0.25), ratio=(1, 1)),
    ],
)
@pytest.mark.parametrize("first", [[], [torch.clone]])
def test_a_finer_field_gets_the_matching_box(path, crop, first):
    steps = [*first, crop, RandomFlip(), RandomRot90()]
    fields = (
        Field(key, transform=steps, resolution=n, interpolation="nearest")
        for key, n in (("mask", 1), ("fine", 4))
    )
    coarse, fine = RowDataset(path, tuple(fields))[:]
    assert torch.equal(coarse.repeat_interleave(4, 1).repeat_interleave(4, 2), fine)


def test_a_finer_field_gets_the_matching_patch(path):
    ds = PatchDataset(
        path, ("mask", Field("fine", resolution=4), Origin("corner")), (16, 16), stride=7
    )
    coarse, fine, corners = ds[:]
    assert torch.equal(coarse, fine[..., ::4, ::4])
    assert (fine.shape[-1], corners.max()) == (64, 24)
    with pytest.raises(ValueError, match="at its `resolution`"):
        PatchDataset(path, ("mask", Field("fine", resolution=2)), (16, 16))


def decode(data):
    return Image.open(io.BytesIO(data))


@pytest.mark.parametrize("key", ["vlen", "flat"])
def test_encoded_images_are_decoded_and_then_transformed_in_the_core(
    tmp_path, native, key, monkeypatch
):
    images, files = [numbers((20 + n, 30 - n, 3), "u1", n) for n in range(6)], []
    for image in images:
        Image.fromarray(image).save(stream := io.BytesIO(), "png")
        files.append(np.frombuffer(stream.getvalue(), "u1"))
    path = write_h5(
        tmp_path / "a.h5",
        {"vlen": ragged(files, "u1"), "flat": np.concatenate(files), "sizes": [*map(len, files)]},
    )
    options = {"dtype": bytes, "counts": "sizes" if key == "flat" else None}
    assert RowDataset(path, Field(key, **options), native=native)[2] == files[2].tobytes()
    steps = [Resize((8, 8), (0, 1)), Normalize([1, 2, 3], 4), Permute(2, 0, 1)]
    expected = torch.stack([steps[2](steps[1](steps[0](each))) for each in images])
    for kind in (Normalize, Permute):
        monkeypatch.setattr(kind, "_apply", None)
    ds = RowDataset(path, Field(key, **options, transform=[decode, *steps]), native=native)
    torch.testing.assert_close(next(iter(Loader(ds, 6))), expected)


@pytest.mark.parametrize(
    ("field", "error", "message"),
    [
        (Field("mask", transform=Resize((8, 8))), ValueError, 'interpolation="nearest"'),
        (
            Field("mask", transform=[torch.clone, RandomAffine(9)]),
            ValueError,
            'interpolation="nearest"',
        ),
        (Field("z", transform=Resize((8, 8)), interpolation="nearest"), TypeError, "real numbers"),
        (Field("text", transform=Resize(8), interpolation="nearest"), TypeError, "gives text"),
        (Field("wide", transform=RandomRot90()), ValueError, "differ in length"),
        (
            Field("rgb", transform=Resize((8, 8)), interpolation="linear"),
            ValueError,
            "its channels",
        ),
        (Field("rgb", transform=RandomRot90()), ValueError, "its channels"),
        (
            Field("mask", transform=RandomAffine(fill=-1), interpolation="nearest"),
            ValueError,
            "cannot hold",
        ),
        (
            Field("x", select=np.s_[:0], transform=Resize((8, 8)), interpolation="linear"),
            ValueError,
            "nothing to resize",
        ),
    ],
)
def test_what_cannot_be_resampled_is_named_at_construction(path, field, error, message):
    with pytest.raises(error, match=rf'a\.h5: "{field.key}".*{message}'):
        RowDataset(path, field)


def test_axes_of_different_lengths_may_be_turned_before_a_resize(path):
    field = Field("wide", transform=[RandomRot90(), Resize((40, 40))], interpolation="nearest")
    turns = [
        functional.interpolate(
            torch.from_numpy(LABELS[None, :1, :9]).rot90(k, (2, 3)), 40, mode="nearest-exact"
        )
        for k in range(4)
    ]
    found = {
        next(k for k in range(4) if torch.equal(x, turns[k][0, 0]))
        for x in RowDataset(path, field)[[0] * 80]
    }
    assert found == {0, 1, 2, 3}


@pytest.mark.parametrize(
    "make",
    [
        lambda: Resize((0, 8)),
        lambda: Resize((2, 2, 2, 2)),
        lambda: RandomResizedCrop(8, scale=(1, 0.5)),
        lambda: RandomResizedCrop(8, ratio=(0, 1)),
        lambda: RandomAffine(-10),
        lambda: RandomAffine((10, -10)),
        lambda: RandomAffine(np.nan),
        lambda: RandomAffine(axes=0),
        lambda: RandomRot90((0, 1, 2)),
        lambda: Field("x", interpolation="cubic"),
        lambda: Field("x", resolution=0),
    ],
)
def test_bad_arguments_are_refused(make):
    with pytest.raises(ValueError, match="`"):
        make()
