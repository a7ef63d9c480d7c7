"""Shuffled loading of the same samples, through h5feed and through h5py or NumPy."""

from __future__ import annotations

import math
import resource
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import h5py
import numpy as np

from ...batch.collate import collate_ragged
from ...dataset.datasets import ItemDataset, RowDataset
from ...errors import H5FeedError, where
from ...fields.options import Field
from ...formats.source import join
from ...layout import advice
from ...layout.dtypes import same_values
from ...layout.layout import Recipe
from ...layout.url import Url
from ...loader.loader import Loader
from ..catalog import catalog
from ..field_options import is_text, options_for
from ..series import Series
from .baseline import Baseline
from .timing import Shuffle, limited, run, stock, summary
from .workload import Workload, workload

_ROUNDS = 3
_SECONDS = 0.8
_BATCH_BYTES = 8 << 20
_BATCH_SECONDS = 0.1  # for the baseline, on files where one row takes it long


def write_demo(path: str) -> None:
    random = np.random.default_rng(0)
    with h5py.File(path, "x") as file:
        file["x"] = random.integers(0, 256, (50_000, 3, 32, 32), np.uint8)
        file["y"] = random.integers(0, 10, 50_000)


def _bytes_from_disk() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock * 512


def _field(series: Series) -> Field:
    if is_text(series.first.encoding.dtype):
        return Field(series.key, dtype=bytes)
    return Field(series.key, **(options_for(series.layouts) or {}))


def _dataset(plan: Workload) -> Any:
    paths = [file.container.path for file in plan.collection.used_files]
    fields = tuple(_field(each) for each in plan.series)
    if plan.items:
        return ItemDataset(paths, fields, keys=plan.collection.keys, decode=False)
    return RowDataset(paths, fields, groups=plan.collection.keys, axis=plan.axis, decode=False)


def _is_ragged(plan: Workload, series: Series) -> bool:
    dtype = series.first.encoding.dtype
    shapes = {each.shape[0 if plan.items else 1 :] for each in series.layouts}
    return len(shapes) > 1 or (dtype.kind == "O" and not is_text(dtype))


class _Counted:
    """Puts the size before each batch. The clock takes the length of a batch's first value, which
    is not the size if that value is a dict."""

    def __init__(self, loader: Any, size: int) -> None:
        self._loader, self._size, self.batch_sampler = loader, size, loader.batch_sampler

    def __iter__(self) -> Iterator[Any]:
        return ((range(self._size), batch) for batch in self._loader)


def _batch_size(plain: Baseline, row_bytes: int) -> int:
    plain[len(plain) // 2 - 1 if len(plain) > 1 else 0]  # which opens the file
    start = time.perf_counter()
    plain[len(plain) // 2]
    fitting = min(_BATCH_BYTES / row_bytes, _BATCH_SECONDS / (time.perf_counter() - start), 256)
    return 1 << int(math.log2(max(fitting, 1)))


def _same(batch: Any, samples: Sequence[Any]) -> bool:
    """Whether one field of a batch holds what the baseline read."""
    if isinstance(batch, dict):
        return all(_same(batch[name], [each[name] for each in samples]) for name in batch)
    if isinstance(samples[0], bytes):
        return list(batch) == list(samples)
    values = [each.numpy() for each in batch]
    return len(values) == len(samples) and all(
        same_values(got, np.asarray(expected).astype(got.dtype))
        for got, expected in zip(values, samples, strict=True)
    )


def _check(loader: _Counted, plain: Baseline, place: str) -> None:
    """Also starts the loader's workers."""
    ((_, batch),) = limited(loader, 0, 1)
    samples = map(plain.__getitem__, loader.batch_sampler.latest.tolist())
    for got, expected in zip(batch, zip(*samples, strict=True), strict=True):
        if not _same(got, expected):
            raise H5FeedError(f"{place} gave wrong values. Run `h5feed verify`.")


def bench(
    path: str,
    files: Sequence[str],
    keys: Sequence[str],
    batch_size: int | None,
    show: Callable[[str, float], None],
) -> dict[str, Any]:
    """`path` stands for the files. `show` is told what is running, and the share that is done."""
    catalogs = []
    for number, file in enumerate(files):
        show("Looking at the files", number / len(files))
        catalogs.append(catalog(file))
    plan = workload(catalogs, keys)
    ds, oracle = _dataset(plan), Baseline(plan)
    baseline = "h5py" if catalogs[0].container.format == "hdf5" else "NumPy"
    row_bytes = max(int(sum(each.nbytes for each in plan.series)) // len(ds), 1)
    size = min(batch_size or _batch_size(oracle, row_bytes), len(ds))

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create|The given NumPy array")
        loaders: dict[tuple[str, int], Any] = {}
        for workers in (0, 2):
            loaders[f"{baseline} + DataLoader", workers] = stock(Baseline(plan), size, workers)
        loaders |= {
            ("h5feed + DataLoader", workers): stock(ds, size, workers) for workers in (0, 2)
        }
        if any(_is_ragged(plan, each) for each in plan.series):
            for loader in loaders.values():
                loader.collate_fn = collate_ragged
        loaders["h5feed.Loader", 0] = Loader(ds, batch_sampler=Shuffle(len(ds), size, False))
        loaders = {name: _Counted(loader, size) for name, loader in loaders.items()}
        runs: dict[Any, list[Any]] = {name: [] for name in loaders}
        from_disk = delivered = 0
        for step, name in enumerate([*loaders] * (1 + _ROUNDS)):
            show(name[0], step / len(loaders) / (1 + _ROUNDS))
            if step < len(loaders):
                _check(loaders[name], oracle, f"{where(path)}: {name[0]}")
            else:
                before = _bytes_from_disk()
                runs[name].append(run(loaders[name], _SECONDS))
                if not name[1]:  # a worker's reads are counted only once it has ended
                    from_disk += _bytes_from_disk() - before
                    delivered += runs[name][-1].samples * row_bytes

    results: list[dict[str, Any]] = [
        {"reader": reader, "workers": workers, **summary(each)}
        for (reader, workers), each in runs.items()
    ]
    best = max(each["samples_per_second"] for each in results[:2])
    layouts = [] if plan.items else [each.first for each in plan.series]
    remedies = (advice.remedy(layout.encoding, layout.shape) for layout in layouts)
    is_sparse = plan.series[0].first.encoding.recipe == Recipe.SPARSE
    return {
        "file": path,
        "files": [file.container.path for file in plan.collection.used_files],
        "files_found": len(files),
        "keys": [join(plan.collection.pattern or "", each.key) or "." for each in plan.series],
        "sample": "item" if plan.items else "dense row" if is_sparse else "row",
        "rows": len(ds),
        "row_bytes": row_bytes,
        "batch_size": size,
        "baseline": baseline,
        "remote": isinstance(path, Url),
        "share_from_disk": min(from_disk / delivered, 1),
        "results": [{**each, "speedup": each["samples_per_second"] / best} for each in results],
        "advice": list(dict.fromkeys(filter(None, remedies))),
    }
