"""What `Loader` and its sampler do so that Lightning and Accelerate can rebuild and wrap them."""

from __future__ import annotations

import contextvars
import functools
import inspect
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, default_convert

from ..batch.assembly import collated
from ..batch.batch import Collate
from ..batch.collate import collate_ragged
from ..batch.collector import Collector
from ..batch.memory import private
from ..batch.structure import as_batch, build, leaves
from ..dataset.parts import Part
from ..errors import call_user
from .seeds import draw_seed

# The `batch_transform` that will be applied to what the running `collate_fn` returns.
_WILL_FOLLOW = contextvars.ContextVar[object]("batch_transform", default=None)


def _takes_generator(function: Any) -> bool:
    if isinstance(function, functools.partial) and "generator" in function.keywords:
        return False
    try:
        target = function.forward if isinstance(function, torch.nn.Module) else function
        return "generator" in inspect.signature(target).parameters
    except (TypeError, ValueError):  # many of torch's own functions have no signature
        return False


class CollateAndTransform:
    """A loader's `collate_fn`, if it has a `batch_transform`.

    `Loader` takes the two apart again. But Accelerate and others copy `collate_fn` into a loader of
    their own, and know nothing of `batch_transform`, which would otherwise be lost.
    """

    def __init__(self, collate: Collate, transform: Callable[..., Any]) -> None:
        self.collate, self.transform = collate, transform
        self.takes_generator = _takes_generator(transform)

    def collate_only(self, samples: Any) -> Any:
        """The user's `collate_fn` may be a wrapper around an earlier value of that attribute."""
        context = contextvars.copy_context()
        context.run(_WILL_FOLLOW.set, self.transform)
        return context.run(self.collate, samples)

    def __call__(self, samples: Any) -> Any:
        batch, options = self.collate_only(samples), {}
        if _WILL_FOLLOW.get() is self.transform:
            return batch
        if self.takes_generator:
            options["generator"] = torch.Generator().manual_seed(draw_seed(None))
        return call_user(self.transform, batch, **options)


def unwatched(method: Any) -> Any:
    """While a hook runs, Lightning wraps the methods of each loader class to record the arguments.
    If this class is first imported in the hook, it would record those given to `DataLoader`."""
    name, own = method.__name__, vars(DataLoader)
    watched = f"__old{name}" in own and getattr(method, "__func__", None) is own[name]
    return own[f"__old{name}"].__get__(method.__self__) if watched else method


class EpochNote:
    """Stands as `set_epoch` on a sampler that has none, to hear which epoch a trainer is in."""

    epoch: int | None = None

    def __call__(self, epoch: int) -> None:
        self.epoch = int(epoch)


def in_accelerate() -> bool:
    """Whether a loader that Accelerate has prepared is asking, which shards the batches itself.
    Nothing tells a sampler that it was wrapped, and a loader beside it may not have been."""
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return "accelerate.data_loader" in callers


class LateIterator:
    """Begins its epoch at the first `next`, because Lightning calls `set_epoch` after `iter`."""

    def __init__(self, begin: Callable[[], Iterator[Any]], sampler: Any) -> None:
        self._begin, self._sampler = begin, sampler
        self._batches: Iterator[Any] | None = None

    def __iter__(self) -> LateIterator:
        return self

    def __len__(self) -> int:
        return len(self._sampler)

    def __next__(self) -> Any:
        if self._batches is None:
            self._batches = self._begin()
        return self._batches.__next__()  # `next` would let an interrupt in as the batch is returned


class CollateRagged:
    """A loader's default `collate_fn`, if a field varies in shape. Only the loaders that copy it
    call it, such as Accelerate's, which `default_collate` would fail in."""

    def __init__(self, part: Part) -> None:
        self._part = part

    def __call__(self, samples: Any) -> Any:
        program = self._part.program
        if self._part.transforms() or len(program.structures) > 1:
            return collate_ragged(samples)
        structure = program.structures[0][0]
        convert: Any = default_convert  # for the samples of `numpy=True`
        stacks = [
            convert(values)
            if field.varies
            else collated(Collector(values, len(values), private), field.in_tuple)
            for values, field in zip(leaves(structure, samples), program.fields, strict=True)
        ]
        return build(structure, stacks, as_batch)
