"""Saves a loader's state, and fits a saved one to a loader that may differ from the first."""

from __future__ import annotations

import copy
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from torch import distributed
from torch.utils.data import DataLoader, IterableDataset, MapDataPipe

from .identity import data_digest
from .indices import index_batches
from .order import Order, SavedOrder
from .reshard import after_own_state, can_reshard, rest_of_epoch
from .rng import GlobalState, SamplerState, Snapshot
from .sampler import BlockShuffleSampler

# Version 2 is version 1 with a "history" or an "own", without which its position would be wrong.
_VERSIONS = (1, 2)
_FROM_THE_START = {"delivered": 0, "samples": 0, "checksum": 0, "first": None}

State = dict[str, Any]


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


def _setting(loader: DataLoader[Any], samplers: SamplerState) -> dict[str, int | None]:
    batch_size = getattr(loader.batch_sampler, "batch_size", None)
    return {
        "length": _length(loader.dataset),
        "batch size": None if batch_size is None else int(batch_size),
        "world size": rank_and_world(samplers)[1],
        "number of batches": _length(loader),
    }


def _why_not_repeatable(loader: DataLoader[Any]) -> str:
    if is_iterable(loader):
        return "A loader over an iterable dataset cannot continue an epoch"
    if not loader.in_order:
        return "A loader with `in_order=False` cannot continue an epoch, because its order varies"
    return ""


def make_state(
    loader: DataLoader[Any], samplers: SamplerState, now: Snapshot, progress: SavedOrder | None
) -> State:
    state = {
        "version": 2 if progress and (progress.get("history") or progress.get("own")) else 1,
        "setting": _setting(loader, samplers),
        "data": data_digest(loader.dataset),
        "rank": rank_and_world(samplers)[0],
        "now": now,
        "progress": progress,
        "not repeatable": _why_not_repeatable(loader),
    }
    return copy.deepcopy(state)


def _check(state: Any, loader: DataLoader[Any], samplers: SamplerState) -> None:
    version = state.get("version") if isinstance(state, dict) else None
    if version not in _VERSIONS or not {"setting", "rank", "now", "progress"} <= state.keys():
        raise ValueError(
            f"This is not a `Loader` state of version 1 or 2 (its version is {version}). Pass what "
            "`state_dict` returned, or upgrade h5feed."
        )
    saved, length = state["setting"].get("length"), _length(loader.dataset)
    if saved != length and not is_iterable(loader):
        raise ValueError(
            f"The state was saved with a length of {saved}, and this loader's is {length}. Build "
            "it as before, or start without the state."
        )
    # Ranks that shard nothing may each have data of their own, and still all load one state.
    own_data = state["rank"] != rank_and_world(samplers)[0] and _sharding(samplers) is None
    if not own_data and state.get("data") not in (None, data_digest(loader.dataset)):
        raise ValueError(
            "The state was saved on other data: the names or the order of the files or keys "
            "differ, or the indices of a `Subset` do. Build the dataset as before, with the same "
            "seed for any split, or start without the state."
        )


def _start_again(reason: str) -> None:
    warnings.warn(f"{reason}. This epoch starts again.", stacklevel=4)


def _from_the_start(progress: SavedOrder, **kept: Any) -> SavedOrder:
    rest: SavedOrder = {
        name: progress[name] for name in ("opening", "drawing", "seed") if name in progress
    }
    return {**rest, **_FROM_THE_START, **kept}


def _replays(loader: DataLoader[Any], samplers: SamplerState, progress: SavedOrder) -> bool:
    """Whether the samplers give the delivered indices again, from their state at the epoch's start.
    That can be checked, whereas nothing shows whether a later state really holds a position."""
    legs = progress.get("history", [])
    leg = {"world": rank_and_world(samplers)[1], "rank": rank_and_world(samplers)[0]}
    leg |= {"samples": progress["samples"], "checksum": progress["checksum"]}
    trial = (
        _from_the_start(progress, history=[*legs, leg])
        if loader.batch_sampler is not None
        else progress
    )
    order = Order(
        batch_source(loader, samplers, trial, False), samplers, GlobalState(), trial, 0, 0
    )
    return not getattr(order[order.position], "error", None)


def fit_state(
    state: State, loader: DataLoader[Any], samplers: SamplerState
) -> tuple[Snapshot | None, SavedOrder | None]:
    """The snapshot to restore, if it is of any use here, and the position in the epoch."""
    _check(state, loader, samplers)
    state = copy.deepcopy(state)
    old, new, rank = state["setting"], _setting(loader, samplers), rank_and_world(samplers)[0]
    now, progress = state["now"], state["progress"]
    other_world, other_size = (old.get(n) != new[n] for n in ("world size", "batch size"))
    begun = bool(progress and (progress["delivered"] or progress.get("earlier")))
    ranks = f"cannot continue an epoch of {old.get('world size')} ranks on {new['world size']}"
    if not samplers.fits(now):
        if not other_world:
            raise ValueError(
                "The state was saved with another `generator` or sampler. Use the same ones."
            )
        if begun:
            _start_again(f"The state is that of another sampler, so this one {ranks}")
        return None, None
    if other_world or state["rank"] != rank:  # a sampler's own state may be that of its rank
        for snapshot in (now, *((progress["opening"], progress["drawing"]) if progress else ())):
            (snapshot or {}).pop("own", None)
    reason = state.get("not repeatable") or _why_not_repeatable(loader)
    if not reason and begun and other_world and not can_reshard(loader.batch_sampler):
        reason = f"This sampler {ranks}, as only torch's `DistributedSampler` and h5feed's own can"
    if not reason and begun and other_size and loader.batch_sampler is None:
        reason = "A loader without batches cannot continue an epoch that had them"
    if reason:
        _start_again(reason)
    if progress is None:
        return now, None
    if reason or not begun:
        return now, _from_the_start(progress)
    earlier = progress.get("earlier", 0) + progress["delivered"]
    own, same_rank = progress.pop("own", None), not other_world and state["rank"] == rank
    if (
        own
        and same_rank
        and not (progress.get("replayable") and _replays(loader, samplers, progress))
    ):
        return now, _from_the_start(progress, own=own, earlier=earlier)
    if own and not progress.get("replayable"):
        _start_again("The state holds the position of another rank's own sampler")
        return now, _from_the_start(progress)
    if other_world or other_size:
        samples = progress.get("samples", progress["delivered"] * (old["batch size"] or 1))
        leg = {"world": old["world size"], "rank": state["rank"], "samples": samples}
        history = [*progress.get("history", ()), {**leg, "checksum": progress.get("checksum")}]
        return now, _from_the_start(progress, history=history, earlier=earlier)
    if old.get("number of batches") != new["number of batches"]:
        raise ValueError(
            f"The state was saved with a number of batches of {old.get('number of batches')}, and "
            f"this loader's is {new['number of batches']}. Build it as before, or start without "
            "the state."
        )
    if state["rank"] != rank:  # another rank has the same position, but other indices
        progress["first"] = progress["checksum"] = None
    return now, progress


def batch_source(
    loader: DataLoader[Any], samplers: SamplerState, progress: SavedOrder | None, as_arrays: bool
) -> Callable[[], Iterator[Any]]:
    """What starts the batches of indices that an epoch with this progress counts."""
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    if progress and progress.get("own"):
        return functools.partial(after_own_state, sampler, progress["own"], samplers.load_own)
    if progress and progress.get("history"):
        history = progress["history"]
        return functools.partial(rest_of_epoch, sampler, history, *rank_and_world(samplers))
    start: Any = index_batches if as_arrays else iter
    return functools.partial(start, sampler)
