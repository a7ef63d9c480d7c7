"""Saves a loader's state, and fits a saved one to a loader that may differ from the first."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from torch import distributed
from torch.utils.data import DataLoader, IterableDataset, MapDataPipe

from .identity import data_digest
from .indices import index_batches
from .order import Order
from .reshard import after_own_state, can_reshard, rest_of_epoch
from .rng import GlobalState, SamplerState, Snapshot
from .sampler import BlockShuffleSampler
from .saved import LoaderState, Progress, Setting, Stretch


def is_iterable(loader: DataLoader[Any]) -> bool:
    return isinstance(loader.dataset, IterableDataset | MapDataPipe)


def _sharding(samplers: SamplerState) -> Any:
    sharding = (x for x in samplers.samplers if hasattr(x, "num_replicas") and hasattr(x, "rank"))
    return next(sharding, None)


def rank_and_world(samplers: SamplerState) -> tuple[int, int]:
    if (sampler := _sharding(samplers)) is not None:
        if isinstance(sampler, BlockShuffleSampler):
            sampler._follow_group()
        return int(sampler.rank), int(sampler.num_replicas)
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


def _length(sized: Any) -> int | None:
    try:
        return len(sized)
    except TypeError:
        return None


def _setting(loader: DataLoader[Any], samplers: SamplerState) -> Setting:
    size = getattr(loader.batch_sampler, "batch_size", None)
    size = None if size is None else int(size)
    return Setting(_length(loader.dataset), size, rank_and_world(samplers)[1], _length(loader))


def _why_not_repeatable(loader: DataLoader[Any]) -> str:
    if is_iterable(loader):
        return "A loader over an iterable dataset cannot continue an epoch"
    if not loader.in_order:
        return "A loader with `in_order=False` cannot continue an epoch, because its order varies"
    return ""


def make_state(
    loader: DataLoader[Any], samplers: SamplerState, now: Snapshot, progress: Progress | None
) -> LoaderState:
    rank, digest = rank_and_world(samplers)[0], data_digest(loader.dataset)
    return LoaderState(
        _setting(loader, samplers), rank, now, progress, digest, _why_not_repeatable(loader)
    )


def _check(state: LoaderState, loader: DataLoader[Any], samplers: SamplerState) -> None:
    saved, length = state.setting.length, _length(loader.dataset)
    if saved != length and not is_iterable(loader):
        raise ValueError(
            f"The state was saved with a length of {saved}, and this loader's is {length}. Build "
            "it as before, or start without the state."
        )
    # Ranks that shard nothing may each have data of their own, and still all load one state.
    own_data = state.rank != rank_and_world(samplers)[0] and _sharding(samplers) is None
    if not own_data and state.data not in (None, data_digest(loader.dataset)):
        raise ValueError(
            "The state was saved on other data: the names or the order of the files or keys "
            "differ, or the indices of a `Subset` do. Build the dataset as before, with the same "
            "seed for any split, or start without the state."
        )


def _start_again(reason: str) -> None:
    warnings.warn(f"{reason}. This epoch starts again.", stacklevel=4)


def _replays(loader: DataLoader[Any], samplers: SamplerState, progress: Progress) -> bool:
    """Whether the samplers give the delivered indices again, from their state at the epoch's start.
    That can be checked, whereas nothing shows whether a later state really holds a position."""
    rank, world = rank_and_world(samplers)
    history = (*progress.history, Stretch(world, rank, progress.samples or 0, progress.checksum))
    trial = progress if loader.batch_sampler is None else progress.from_the_start(history=history)
    order = Order(
        batch_source(loader, samplers, trial, False), samplers, GlobalState(), trial, 0, 0
    )
    return not getattr(order[order.position], "error", None)


def fit_state(
    state: LoaderState, loader: DataLoader[Any], samplers: SamplerState
) -> tuple[Snapshot | None, Progress | None]:
    """The snapshot to restore, if it is of any use here, and the position in the epoch."""
    _check(state, loader, samplers)
    old, new, rank = state.setting, _setting(loader, samplers), rank_and_world(samplers)[0]
    now, progress = state.now, state.progress
    other_world, other_size = old.world_size != new.world_size, old.batch_size != new.batch_size
    begun = bool(progress and (progress.delivered or progress.earlier))
    ranks = f"cannot continue an epoch of {old.world_size} ranks on {new.world_size}"
    if not samplers.fits(now):
        if not other_world:
            raise ValueError(
                "The state was saved with another `generator` or sampler. Use the same ones."
            )
        if begun:
            _start_again(f"The state is that of another sampler, so this one {ranks}")
        return None, None
    if other_world or state.rank != rank:  # a sampler's own state may be that of its rank
        for snapshot in (now, *((progress.opening, progress.drawing) if progress else ())):
            (snapshot or {}).pop("own", None)
    reason = state.not_repeatable or _why_not_repeatable(loader)
    if not reason and begun and other_world and not can_reshard(loader.batch_sampler):
        reason = f"This sampler {ranks}, as only torch's `DistributedSampler` and h5feed's own can"
    if not reason and begun and other_size and loader.batch_sampler is None:
        reason = "A loader without batches cannot continue an epoch that had them"
    if reason:
        _start_again(reason)
    if progress is None:
        return now, None
    if reason or not begun:
        return now, progress.from_the_start()
    earlier = progress.earlier + progress.delivered
    own, same_rank = progress.own, not other_world and state.rank == rank
    progress = replace(progress, own=None)
    if own and same_rank and not (progress.replayable and _replays(loader, samplers, progress)):
        return now, progress.from_the_start(own=own, earlier=earlier)
    if own and not progress.replayable:
        _start_again("The state holds the position of another rank's own sampler")
        return now, progress.from_the_start()
    if other_world or other_size:
        samples = (
            progress.delivered * (old.batch_size or 1)
            if progress.samples is None
            else progress.samples
        )
        history = (
            *progress.history,
            Stretch(old.world_size, state.rank, samples, progress.checksum),
        )
        return now, progress.from_the_start(history=history, earlier=earlier)
    if old.number_of_batches != new.number_of_batches:
        raise ValueError(
            f"The state was saved with a number of batches of {old.number_of_batches}, and "
            f"this loader's is {new.number_of_batches}. Build it as before, or start without "
            "the state."
        )
    if state.rank != rank:  # another rank has the same position, but other indices
        progress = replace(progress, first=None, checksum=None)
    return now, progress


def batch_source(
    loader: DataLoader[Any], samplers: SamplerState, progress: Progress | None, as_arrays: bool
) -> Callable[[], Iterator[Any]]:
    """What starts the batches of indices that an epoch with this progress counts."""
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    if progress and progress.own:
        return functools.partial(after_own_state, sampler, progress.own, samplers.load_own)
    if progress and progress.history:
        history = progress.history
        return functools.partial(rest_of_epoch, sampler, history, *rank_and_world(samplers))
    start: Any = index_batches if as_arrays else iter
    return functools.partial(start, sampler)
