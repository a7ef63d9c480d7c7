"""Unpacking netCDF's integers, and what the look at attributes adds to indexing."""

import itertools
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import h5py
import numpy as np

import files
from h5feed import Field, ItemDataset, RowDataset
from plain import Plain
from workloads import Workload

YEARS, STEPS, ROW, MISSING = 8, 1_460, (3, 64, 128), 15


def _write_years(path: Path, attribute_type: Any) -> None:
    with h5py.File(path, "w") as file:
        for year in range(YEARS):
            x = file.create_dataset(f"{year}/x", data=files.noise((STEPS, *ROW), "i2", year))
            x.attrs["scale_factor"] = attribute_type(0.01 * (year + 1))
            x.attrs["add_offset"], x.attrs["_FillValue"] = attribute_type(273), np.int16(MISSING)


class Unpacked(Plain):
    """NumPy unpacks each row in place, in the type of the attributes, as xarray does."""

    def __getitem__(self, index: int) -> Any:
        if not self._arrays:
            self.packings = [
                (x.attrs["scale_factor"], x.attrs["add_offset"]) for x in self.arrays()
            ]
        year, step = divmod(index, STEPS)
        stored, (scale, offset) = self._arrays[year][step], self.packings[year]
        values = stored.astype(scale.dtype)
        values *= scale
        values += offset
        np.putmask(values, stored == MISSING, np.nan)
        return values.astype("f4", copy=False), index


def packed(attribute_type: Any, folder: Path) -> Workload:
    write, count = partial(_write_years, attribute_type=attribute_type), YEARS * STEPS
    path = files.once(folder / f"packed-{attribute_type.__name__}.h5", write)
    plain = partial(Unpacked, str(path), [f"{year}/x" for year in range(YEARS)], count)
    fields = Field("x", dtype="f4"), range(count)
    dataset = partial(RowDataset, path, fields, groups="*")
    return Workload(path, 64, plain, dataset, matches=partial(np.array_equal, equal_nan=True))


def _write_annotated(path: Path, count: int, libver: str) -> None:
    """The arrays are chunked, so that HDF5 has to open each one."""
    with h5py.File(path, "w", libver=libver) as file:
        for i in range(2_000):
            file.create_dataset(f"{i}", data=np.ones(8), chunks=True).attrs.update(
                {f"a{n}": i for n in range(count)}
            )


def attributes(folder: Path) -> dict[str, float]:
    """The time to index arrays that have so many plain attributes, over that without the look."""

    def seconds(path: Path, **options: Any) -> float:
        start = time.perf_counter()
        ItemDataset(path, keys="*", **options)
        return time.perf_counter() - start

    def ratio(path: Path) -> float:
        with mock.patch(
            "h5feed.formats.hdf5.convention_attributes.Headers.convention_attributes", lambda *_: ()
        ):
            without = seconds(path, decode=False)
        return seconds(path) / without

    results = {}
    for libver, count in itertools.product(("earliest", "latest"), (0, 4, 30)):
        write = partial(_write_annotated, count=count, libver=libver)
        path = files.once(folder / f"attributes-{libver}-{count}.h5", write)
        results[f"{libver}_with_{count}"] = statistics.median(ratio(path) for _ in range(21))
    return results


PACKED: dict[str, Callable[[Path], Workload]] = {
    "packed": partial(packed, np.float32),
    "packed-float64": partial(packed, np.float64),
}
