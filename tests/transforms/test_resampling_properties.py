"""Random lists of all ten built-in transforms, against torch's `interpolate` and `grid_sample`."""

import math
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.nn import functional

from chains import LENGTHS, STORED, Chain, draw_array
from h5feed import Concat, Field, ItemDataset, RowDataset, Stack
from h5feed.transforms import RandomAffine, RandomResizedCrop, RandomRot90, Resize

pytestmark = [
    pytest.mark.usefixtures("loops"),
    pytest.mark.filterwarnings("ignore::h5feed.FallbackWarning"),
    pytest.mark.filterwarnings("ignore:Stored array in format"),
]


def on_last_axes(x, axes, function):
    """`function` gets doubles, with the other axes as the batch of one channel."""
    last = range(-len(axes), 0)
    moved = torch.from_numpy(np.moveaxis(x, axes, last).astype("f8"))
    result = function(moved.reshape(-1, 1, *moved.shape[-len(axes) :]))
    result = np.moveaxis(
        result.reshape(*moved.shape[: -len(axes)], *result.shape[2:]).numpy(), last, axes
    )
    return (result if x.dtype.kind == "f" else result.round()).astype(x.dtype)


def resized(x, axes, sizes, linear):
    def function(values):
        if not linear:
            places = torch.arange(float(values.numel())).reshape(values.shape)
            return values.take(functional.interpolate(places, sizes, mode="nearest-exact").long())
        for axis, size in enumerate(
            sizes, 2
        ):  # torch antialiases only images, so it gets one axis at a time
            lines = values.movedim(axis, -1)
            flat = lines.reshape(-1, 1, 1, lines.shape[-1])
            flat = functional.interpolate(
                flat, (1, size), mode="bilinear", antialias=size < flat.shape[-1]
            )
            values = flat.reshape(*lines.shape[:-1], size).movedim(-1, axis)
        return values

    return on_last_axes(x, axes, function)


def warped(x, axes, angles, zoom, shifts, fill, linear):
    forward, lengths = np.eye(len(axes)) * zoom, np.array([x.shape[axis] for axis in axes])
    for plane, angle in enumerate(np.radians(angles)):
        turn, pair = np.eye(len(axes)), [plane, (plane + 1) % len(axes)]
        turn[np.ix_(pair, pair)] = [[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]
        forward = forward @ turn
    centred = np.moveaxis(np.indices(lengths), 0, -1) - (lengths - 1) / 2 - shifts * lengths
    grid = torch.from_numpy((2 * centred @ np.linalg.inv(forward).T / lengths)[..., ::-1].copy())

    def function(values):
        mode, grids = "bilinear" if linear else "nearest", grid.expand(len(values), *grid.shape)
        return functional.grid_sample(values - fill, grids, mode, align_corners=False) + fill

    return on_last_axes(x, axes, function)


def box_of(height, width, draws, scale, ratio):
    for area, shape in draws[2:].reshape(10, 2):
        area = height * width * (scale[0] + area * (scale[1] - scale[0]))
        shape = math.exp(math.log(ratio[0]) + shape * math.log(ratio[1] / ratio[0]))
        h, w = round(math.sqrt(area / shape)), round(math.sqrt(area * shape))
        if 0 < h <= height and 0 < w <= width:
            return int(draws[0] * (height - h + 1)), h, int(draws[1] * (width - w + 1)), w
    h, w = (
        max(min(a, round(b)), 1)
        for a, b in ((height, width / ratio[0]), (width, height * ratio[1]))
    )
    return (height - h) // 2, h, (width - w) // 2, w


class ResamplingChain(Chain):
    def __init__(self, draw, samples, linear):
        self.linear, self.roundings, self.warps = linear, 0, False
        super().__init__(draw, samples)
        assume(
            any(isinstance(each, Resize | RandomAffine | RandomRot90) for each in self.transforms)
        )

    def kinds(self, samples):
        flat = [self.rot90, self.resized_crop, self.affine] * (samples[0].ndim > 1)
        return super().kinds(samples) + [self.resize, *flat] * 2 * all(x.size for x in samples)

    def _axes(self, draw, samples, least, most):
        self.roundings += self.linear
        rank = samples[0].ndim
        return draw(st.permutations(range(rank)))[: draw(st.integers(least, min(most, rank)))]

    def resize(self, draw, samples):
        axes = self._axes(draw, samples, 1, 3)
        sizes = [draw(LENGTHS) for _ in axes]
        return (
            Resize(sizes, axes),
            0,
            lambda samples, _: [resized(x, axes, sizes, self.linear) for x in samples],
        )

    def resized_crop(self, draw, samples):
        axes, sizes = self._axes(draw, samples, 2, 2), [draw(LENGTHS), draw(LENGTHS)]
        scale, ratio = draw(st.sampled_from([(0.08, 1), (0.9, 1)])), (3 / 4, 4 / 3)

        def one(x, draws):
            top, h, left, w = box_of(*(x.shape[axis] for axis in axes), draws, scale, ratio)
            x = x.take(range(top, top + h), axes[0]).take(range(left, left + w), axes[1])
            return resized(x, axes, sizes, self.linear)

        return (
            RandomResizedCrop(sizes, axes, scale=scale),
            22,
            lambda *given: list(map(one, *given)),
        )

    def rot90(self, draw, samples):
        axes = draw(st.permutations(range(samples[0].ndim)))[:2]
        if self.to_longest or any(x.shape[axes[0]] != x.shape[axes[1]] for x in samples):
            return self.resize(draw, samples)
        return (
            RandomRot90(axes),
            2,
            lambda samples, draws: [
                np.rot90(x, int(4 * u[0]), axes) for x, u in zip(samples, draws, strict=True)
            ],
        )

    def affine(self, draw, samples):
        axes, self.warps = self._axes(draw, samples, 2, 3), True
        p, fill, rank = draw(st.sampled_from([1, 0.5])), draw(st.sampled_from([0, 5])), len(axes)

        def one(x, u):
            amounts = -50 + 170 * u[2 + rank :], 0.7 + 0.7 * u[1], -0.2 + 0.4 * u[2 : 2 + rank]
            return warped(x, axes, *amounts, fill, self.linear) if u[0] < p else x

        transform = RandomAffine((-50, 120), axes, scale=(0.7, 1.4), shift=0.2, p=p, fill=fill)
        return transform, 2 + rank + math.comb(rank, 2), lambda *given: list(map(one, *given))

    def assert_close(self, got, expected):
        for tensor, values in zip(got, expected, strict=True):
            native = torch.from_numpy(np.empty(0, values.dtype)).dtype
            assert (tensor.dtype, tensor.shape) == (self.dtype or native, values.shape)
            # A sum that lies halfway between two stored values may round to either.
            slack = self.roundings * self.step + self.tolerance * (
                1 + np.abs(values).max(initial=0)
            )
            wrong = np.count_nonzero(~(np.abs(tensor.double().numpy() - values) <= slack))
            assert wrong <= (values.size // 500 if self.warps and not self.linear else 0)


def check(draw, make, samples, stored):
    linear = draw(st.booleans())
    chain = ResamplingChain(draw, samples, linear)
    chain.step = {"f": 0.07 if stored.itemsize == 2 else 2e-3}.get(stored.kind, 1)
    chain.check(make(chain.transforms, "linear" if linear else "nearest"), samples, plainly=linear)


ROWS = st.lists(LENGTHS, min_size=1, max_size=4).filter(lambda x: math.prod(x) < 4000)
NATIVE = st.sampled_from([True, True, False])


@given(
    st.data(),
    ROWS,
    STORED,
    NATIVE,
    st.sampled_from([None, None, range(-1, 2), [0, 2, -1]]),
    st.booleans(),
)
def test_any_transforms_of_rows(data, row, stored, native, window, across):
    with tempfile.TemporaryDirectory() as folder:
        files = [draw_array(data.draw, Path(folder, name), (3, *row), stored) for name in "ab"]
        runs, steps = [np.concatenate(files)] if across else files, np.array(window or 0)
        samples = [x.take(n + steps, 0, mode="clip") for x in runs for n in range(len(x))]

        def make(transforms, interpolation):
            field = Field(
                "x",
                window=window,
                pad=window and "edge",
                transform=transforms,
                interpolation=interpolation,
            )
            return RowDataset(folder, field, native=native, across_files=across)

        check(data.draw, make, samples, stored)


@given(
    st.data(),
    st.lists(st.tuples(LENGTHS, LENGTHS, st.just(3)), min_size=2, max_size=3),
    STORED,
    NATIVE,
)
def test_any_transforms_of_items_that_differ_in_shape(data, shapes, stored, native):
    with tempfile.TemporaryDirectory() as folder:
        items = [
            draw_array(data.draw, Path(folder, str(n)), x, stored) for n, x in enumerate(shapes)
        ]

        def make(transforms, interpolation):
            field = Field(
                "x", select=np.s_[..., [2, 0, 1]], transform=transforms, interpolation=interpolation
            )
            return ItemDataset(folder, field, native=native)

        check(data.draw, make, [x[..., [2, 0, 1]] for x in items], stored)


@given(
    st.data(),
    st.lists(LENGTHS, min_size=1, max_size=3).filter(lambda x: math.prod(x) < 1000),
    STORED,
    NATIVE,
    st.booleans(),
    st.booleans(),
)
def test_any_transforms_of_joined_fields(data, row, stored, native, stacks, resamples):
    draw, window = data.draw, data.draw(st.sampled_from([None, range(-1, 2)]))
    rank = len(row) + bool(window) + stacks
    axis = draw(st.integers(-rank, rank - 1))
    with tempfile.TemporaryDirectory() as folder:
        parts, options = [], []
        for part in range(draw(st.integers(1, 3))):
            paths = [Path(folder, f"{part}{name}") for name in "ab"]
            whole = np.concatenate([draw_array(draw, path, (2, *row), stored) for path in paths])
            parts.append([whole.take(n + np.array(window or 0), 0, mode="clip") for n in range(4)])
            own = draw(st.sampled_from([None, None, None, torch.clone]))
            options.append(
                {"file": paths, "window": window, "pad": window and "edge", "transform": own}
            )
        samples = [
            (np.stack if stacks else np.concatenate)(each, axis)
            for each in zip(*parts, strict=True)
        ]

        def make(transforms, interpolation=None):
            fields = [Field("x", **each, interpolation=interpolation) for each in options]
            joined = (Stack if stacks else Concat)(fields, axis, transform=transforms)
            return RowDataset(options[0]["file"], joined, native=native, across_files=True)

        if resamples:
            return check(draw, make, samples, stored)
        chain = Chain(draw, samples, least=0)
        chain.check(make(chain.transforms), samples)
