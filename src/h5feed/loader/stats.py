"""What a loader's iterator has done and what it cost, with advice on the slowest stage."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from time import perf_counter
from typing import Any

from torch import Tensor, strided

from ..errors import amount

_MOST_COSTS = 256
_LITTLE_WAITING = 0.05
_WASTEFUL = 4  # bytes read for each byte delivered
_SMALL_REQUEST = 64 << 10
_SLOW_READING = 300e6  # bytes a second on one thread, which cached plain data far exceeds


# Of one batch: the first eleven figures of `LoaderStats`. A named tuple would take longer to make.
Cost = tuple[int, int, int, float, float, float, float, float, int, int, int]


def cost_outside_the_core(
    samples: int, size: int, reading: float, collating: float = 0.0, last: float = 0.0
) -> Cost:
    """Of a batch that h5feed did not read itself, so that its bytes and requests are unknown."""
    return samples, 0, size, 0.0, reading, 0.0, collating, last, 0, 0, 0


NO_COST: Cost = (0, 0, 0, 0.0, 0.0, 0.0, 0.0, 0.0, 0, 0, 0)


def count_samples(batch: Any) -> int:
    """A guess, for a batch whose indices are not known: the length of its first tensor."""
    while isinstance(batch, list | tuple | Mapping) and batch:
        batch = next(iter(batch.values() if isinstance(batch, Mapping) else batch))
    return len(batch) if isinstance(batch, Tensor) and batch.ndim else 1


def size_of(batch: Any) -> int:
    """The bytes in the tensors, arrays and text of a batch."""
    total, values = 0, [batch]
    for value in values:
        if isinstance(value, Tensor):
            total += value.nbytes if value.layout is strided and not value.is_nested else 0
        elif isinstance(value, (list, tuple)):
            values += value
        elif isinstance(value, (str, bytes)):
            total += len(value)
        elif isinstance(value, (dict, Mapping)):
            values += value.values()
        elif isinstance(size := getattr(value, "nbytes", 0), int):
            total += size
    return total


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class LoaderStats(Mapping[str, float]):
    """The figures are attributes, and also the items of a mapping, so that they can be logged.

    A stage's seconds are summed over all threads and workers, so they can exceed `seconds`.
    """

    samples: int = 0
    bytes_read: int = 0
    bytes_delivered: int = 0
    select_seconds: float = 0.0
    read_seconds: float = 0.0
    transform_seconds: float = 0.0
    collate_seconds: float = 0.0
    batch_transform_seconds: float = 0.0
    _direct_bytes: int = 0
    requests: int = 0  # to servers
    retries: int = 0  # the requests among those that repeated one
    order_seconds: float = 0.0
    seconds: float = 0.0
    waiting: float = 0.0
    bytes_staged: int = 0
    bytes_to_stage: int = 0  # in all, so with those that are staged already
    _workers: int = 0
    _fallback: bool = False
    _held_back: bool = False

    def __iter__(self) -> Iterator[str]:
        return (name for name in vars(self) if not name.startswith("_"))

    def __len__(self) -> int:
        return len([*iter(self)])

    def __getitem__(self, name: str) -> float:
        figures: dict[str, float] = {each: getattr(self, each) for each in self}
        return figures[name]

    def _remedy(self, stage: str) -> str:
        workers = "Raise `num_workers`" if self._workers else "Set `num_workers`"
        if self._held_back and stage.endswith("transform"):
            return (
                "A transform uses a global random generator, so it runs in the loop's own thread. "
                "Set `num_workers`, or draw from the `generator` that a `batch_transform` can take."
            )
        if stage == "read":
            if self._fallback:
                return f"h5py or NumPy reads some field, and `explain()` says why. {workers}."
            if self.bytes_read > _WASTEFUL * self.bytes_delivered:
                return (
                    "Far more is read than delivered. Use `BlockShuffleSampler` or "
                    "`Field(cache=True)`, or run `h5feed repack`."
                )
            if self.bytes_read < _SMALL_REQUEST * self.requests:
                return (
                    "The requests are small, so their number sets the pace. Download the files "
                    "with `stage`. Or use a `BlockShuffleSampler` whose `block_size` times "
                    "`buffer_blocks` is the batch size, so that neighbouring rows share a request."
                )
            if self.requests:
                return "The network sets the pace. With `stage`, later epochs read a local disk."
            if 2 * self._direct_bytes > self.bytes_read:
                return (
                    "The data does not fit in memory, so the disk sets the pace. If it can do "
                    "more, raise `prefetch_factor`. Otherwise store a smaller dtype, or use a "
                    "faster disk."
                )
            if self.bytes_read < _SLOW_READING * self.read_seconds:
                return (
                    "The storage or the decompression is slow. Copy the files to a local disk with "
                    "`stage`. If they are compressed, raise `num_threads` or run `h5feed repack`."
                )
            return "Raise `num_threads` if cores are free, or deliver a smaller `dtype`."
        return {
            "order": "Use a larger `batch_size`, or a sampler that does less for each index.",
            "select": "Use a larger `batch_size`.",
            "transform": "Give each `Field` the transforms of `h5feed.transforms`, which are "
            "compiled into the read, or move the work to `batch_transform`. "
            f"{workers} for the rest.",
            "collate": f"Replace `collate_fn` with `Pad` or a `batch_transform`. {workers} if not.",
            "batch_transform": f"{workers} or `num_threads`, or do that work on the accelerator.",
        }[stage]

    def __repr__(self) -> str:
        if not self.samples:
            return "The loader has delivered no batch yet."
        names = ("order", "select", "read", "transform", "collate", "batch_transform")
        stages = {name: self[f"{name}_seconds"] for name in names}
        slowest = max(stages, key=stages.__getitem__)
        verdict = f"The bottleneck is the loader's {slowest} stage. {self._remedy(slowest)}"
        if self.waiting < _LITTLE_WAITING:
            verdict = "The bottleneck is the training step. The loader keeps up, so leave it be."
        direct = f" Of that, {amount(self._direct_bytes)} went directly past the page cache."
        requests = f" That took {self.requests:,} requests, of which {self.retries:,} were retries."
        staging = f"{amount(self.bytes_staged)} of {amount(self.bytes_to_stage)} staged.\n"
        return (
            f"{self.samples:,} samples in {self.seconds:.2f} s, of which the loop spent "
            f"{self.waiting:.0%} waiting for the loader.\n"
            f"{amount(self.bytes_delivered)} delivered, and {amount(self.bytes_read)} read, at "
            f"{amount(self.bytes_read / max(self.seconds, 1e-9))} a second."
            f"{direct if self._direct_bytes else ''}{requests if self.requests else ''}\n"
            f"{staging if self.bytes_to_stage else ''}"
            f"Seconds in each stage: {', '.join(f'{k} {v:.3f}' for k, v in stages.items())}.\n"
            f"{verdict}"
        )


class Meter:
    """The running totals of one iterator. Its clock runs until the latest `next` returned."""

    held_back = False  # whether a transform cannot run ahead, because it uses a global generator

    def __init__(self, workers: int, fallback: bool) -> None:
        self._costs: list[Any] = [NO_COST]  # they are added up now and then, which is faster
        self._began = self._ended = perf_counter()
        self._waited = self._ordering = 0.0
        self._setting = (workers, fallback)

    def add(self, start: float, ordering: float, cost: Cost) -> None:
        """Records a `next` that began at `start`. `ordering` is the sampler's time so far."""
        self._costs.append(cost)
        if len(self._costs) > _MOST_COSTS:
            self._costs = [self._totals()]
        self._ended, self._ordering = perf_counter(), ordering
        self._waited += self._ended - start

    def _totals(self) -> list[Any]:
        return [*map(sum, zip(*self._costs, strict=True))]

    def stats(self, staging: tuple[int, int]) -> LoaderStats:
        seconds = self._ended - self._began
        waiting = seconds and self._waited / seconds
        figures: Any = (*self._totals(), self._ordering, seconds, waiting, *staging, *self._setting)
        return LoaderStats(*figures, self.held_back)  # type: ignore[call-arg]
