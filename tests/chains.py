"""Draws lists of transforms, and says what NumPy makes of samples under them."""

import numpy as np
import torch
from hypothesis import assume
from hypothesis import strategies as st
from torch.utils.data import default_collate

from h5feed.transforms import CenterCrop, Normalize, Pad, Permute, RandomCrop, RandomFlip
from strategies import draw_hdf5, draw_npz

STORED = st.builds(
    lambda order, code: np.dtype(order + code),
    st.sampled_from("<<>"),
    st.sampled_from(["u1", "u1", "u1", "i1", "i2", "u2", "i4", "u8", "i8", "f2", "f4", "f8"]),
)
# The sizes at which the vector loops begin, end in a partial vector, and treat an axis as channels.
LENGTHS = st.sampled_from([1, 2, 3, 3, 4, 7, 8, 9, 17, 33])
OUTPUTS = [torch.float32, torch.float32, torch.float16, torch.bfloat16, torch.float64]
TOLERANCES = {torch.float16: 4e-3, torch.bfloat16: 3e-2, torch.float32: 2e-5, torch.float64: 1e-11}


def box(x, axis, start, size, fill, padding=0):
    widths = [(0, 0)] * x.ndim
    widths[axis] = (padding - min(start, 0), padding + size)
    start = max(start, 0)
    return np.pad(x, widths, constant_values=fill).take(range(start, start + size), axis)


class Chain:
    """A list of transforms, and what NumPy makes of a batch under it."""

    def __init__(self, draw, samples, least=1, ragged=False):
        self.transforms, self.oracles, self.dtype, self.tolerance = [], [], None, 0
        self.to_longest = ragged  # whether some length is known only once a batch is read
        for _ in range(draw(st.integers(least, 5))):
            kind = draw(st.sampled_from(self.kinds(samples)))
            transform, width, oracle = kind(draw, samples)
            self.transforms.append(transform)
            self.oracles.append((width, oracle))
            samples = oracle(samples, np.zeros((len(samples), width)))
            assume(samples[0].size < 50_000)

    def kinds(self, samples):
        kinds = [self.crop, self.crop, self.flip, self.permute, self.normalize, self.pad, self.own]
        return kinds if samples[0].ndim else kinds[3:5]

    def crop(self, draw, samples):
        rank = samples[0].ndim
        axes = draw(st.permutations(range(rank)))[: draw(st.integers(1, rank))]
        sizes, fill = [draw(LENGTHS | st.just(0)) for _ in axes], draw(st.sampled_from([0, 0, 5]))
        named = [axis - rank * draw(st.booleans()) for axis in axes]
        padding = draw(st.sampled_from([None, 0, 0, 2]))

        def oracle(samples, draws):
            results = []
            for x, numbers in zip(samples, draws, strict=True):
                for i, (axis, size) in enumerate(zip(axes, sizes, strict=True)):
                    spare = max(x.shape[axis] + 2 * (padding or 0) - size, 0)
                    centred = spare // 2 - max(size - x.shape[axis], 0) // 2
                    start = centred if padding is None else int(numbers[i] * (spare + 1))
                    x = box(x, axis, start, size, fill, padding or 0)
                results.append(x)
            return results

        if padding is None:
            return CenterCrop(sizes, named, fill=fill), 0, oracle
        return RandomCrop(sizes, named, padding=padding, fill=fill), len(axes), oracle

    def flip(self, draw, samples):
        axis = draw(st.integers(-samples[0].ndim, samples[0].ndim - 1))
        p = draw(st.sampled_from([0.5, 0.5, 0, 1]))

        def oracle(samples, draws):
            return [
                np.flip(x, axis) if u < p else x for x, (u,) in zip(samples, draws, strict=True)
            ]

        return RandomFlip(axis, p), 1, oracle

    def permute(self, draw, samples):
        axes = draw(st.permutations(range(samples[0].ndim)))
        return Permute(*axes), 0, lambda samples, _: [x.transpose(axes) for x in samples]

    def normalize(self, draw, samples):
        shape = []
        for lengths in zip(*(x.shape for x in samples), strict=True):
            fixed = len(set(lengths)) == 1 and lengths[0] and not self.to_longest
            wider = [3] if fixed and lengths[0] == 1 else []
            shape.append(draw(st.sampled_from([1, lengths[0], *wider])) if fixed else 1)
        shape = draw(st.sampled_from([shape, shape, shape[-1:], [], [2, *shape]]))
        rng = np.random.default_rng(draw(st.integers(0, 9)))
        mean, std = rng.uniform(-9, 50, shape), rng.uniform(10, 60, shape)
        self.dtype = draw(st.sampled_from(OUTPUTS))
        self.tolerance = max(self.tolerance, TOLERANCES[self.dtype])
        transform = Normalize(mean, std, self.dtype)
        return transform, 0, lambda samples, _: [np.asarray((x - mean) / std) for x in samples]

    def pad(self, draw, samples):
        axis = draw(st.integers(-samples[0].ndim, samples[0].ndim - 1))
        length, fill = draw(st.none() | LENGTHS), draw(st.sampled_from([0, 0, 5]))
        self.to_longest |= length is None

        def oracle(samples, _):
            size = length or max(x.shape[axis] for x in samples)
            return [box(x, axis, 0, size, fill) for x in samples]

        return Pad(length, axis, fill=fill), 0, oracle

    def own(self, draw, samples):
        return torch.clone, 0, lambda samples, _: samples

    def expected(self, samples):
        widths = [width for width, _ in self.oracles]
        draws = torch.rand(len(samples), sum(widths), dtype=torch.float64).numpy()
        parts = np.split(draws, np.cumsum(widths), axis=1)
        for (_, oracle), part in zip(self.oracles, parts, strict=False):
            samples = oracle(samples, part)
        return samples

    def assert_close(self, got, expected):
        for tensor, values in zip(got, expected, strict=True):
            native = torch.from_numpy(np.empty(0, values.dtype)).dtype
            assert (tensor.dtype, tensor.shape) == (self.dtype or native, values.shape)
            tolerance = self.tolerance
            np.testing.assert_allclose(tensor.double().numpy(), values, tolerance, tolerance)

    def check(self, ds, samples, stacked=True, plainly=True):
        assert len(ds) == len(samples)
        indices = np.random.default_rng(0).integers(len(ds), size=9).tolist()
        for read, chosen in [
            (ds.__getitem__, indices),
            (ds.__getitems__, indices),
            (lambda chosen: [ds[chosen[0]]], indices[:1]),
            (lambda chosen: [self.plainly(samples[chosen[0]])], indices[1:2]),
        ][: 3 + plainly]:
            torch.manual_seed(1)
            got = read(chosen)
            torch.manual_seed(1)
            self.assert_close(got, self.expected([samples[i] for i in chosen]))
        shapes = {x.shape for x in self.expected(samples)}
        if stacked and len(shapes) == 1 and torch.clone not in self.transforms:
            assert default_collate(ds.__getitems__(indices)).is_contiguous()
            assert ds[indices].is_contiguous()

    def plainly(self, sample):
        x = torch.from_numpy(sample.copy())
        for transform in self.transforms:
            x = transform(x)
        return x


def draw_array(draw, path, shape, stored):
    values = np.random.default_rng(draw(st.integers(0, 9))).integers(0, 120, shape)
    write = draw(st.sampled_from([draw_hdf5, draw_hdf5, draw_npz]))
    return write(draw, path, np.asarray(values).astype(stored)).astype(stored.newbyteorder("="))
