"""A loader's state, and the dict that users store. A saved one is upgraded here, once, on
loading."""

from __future__ import annotations

import copy
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from .rng import Snapshot

VERSION = 2


class Stretch(NamedTuple):
    """A part of an epoch that was delivered with one batch size and one number of ranks."""

    world: int
    rank: int
    samples: int  # that each rank was given
    checksum: int | None  # of that rank's samples


@dataclass(frozen=True)
class Progress:
    """How far an epoch has come.

    If there is a `history` or an `own`, the batches are counted from there on, and `earlier` counts
    those before. But one that is `replayable` counts them from the start, so that other ranks can
    ignore its `own`.
    """

    delivered: int = 0  # batches
    opening: Snapshot | None = None  # from just before the sampler's `iter`
    drawing: Snapshot | None = None  # from just before its first `next`
    first: int | None = None  # a checksum of the first batch
    seed: int | None = None  # for the transforms
    samples: int | None = None  # these two are as in `Delivered`
    checksum: int | None = 0
    earlier: int = 0
    history: tuple[Stretch, ...] = ()
    own: dict[str, Any] | None = None  # as `after_own_state` in reshard.py takes it
    replayable: bool = False

    def from_the_start(self, **kept: Any) -> Progress:
        return Progress(0, self.opening, self.drawing, seed=self.seed, samples=0, **kept)


class Setting(NamedTuple):
    length: int | None
    batch_size: int | None
    world_size: int
    number_of_batches: int | None


@dataclass(frozen=True)
class LoaderState:
    setting: Setting
    rank: int
    now: Snapshot
    progress: Progress | None
    data: str | None = None  # the digest of identity.py
    not_repeatable: str = ""  # why the epoch cannot be continued
    heard_epoch: int | None = None

    def to_dict(self) -> dict[str, Any]:
        """It holds only what `torch.load` takes with `weights_only`."""
        saved = {
            "version": VERSION,
            **_with_spaces(vars(self)),
            "setting": _with_spaces(self.setting._asdict()),
        }
        if self.progress:
            unknown = [name for name in ("seed", "samples") if getattr(self.progress, name) is None]
            saved["progress"] = {k: v for k, v in vars(self.progress).items() if k not in unknown}
            saved["progress"]["history"] = [each._asdict() for each in self.progress.history]
        return copy.deepcopy(saved)

    @classmethod
    def from_dict(cls, saved: Any) -> LoaderState:
        """Version 1 is version 2 without some of its entries."""
        version = saved.get("version") if isinstance(saved, dict) else None
        if (
            version not in (1, VERSION)
            or not {"setting", "rank", "now", "progress"} <= saved.keys()
        ):
            raise ValueError(
                f"This is not a `Loader` state of version 1 or 2 (its version is {version}). Pass "
                "what `state_dict` returned, or upgrade h5feed."
            )
        state = _with_underscores(copy.deepcopy(saved), cls.__annotations__)
        setting: Any = _with_underscores(state["setting"], Setting._fields)
        state["setting"] = Setting._make(map(setting.get, Setting._fields))
        if progress := state["progress"]:
            progress.setdefault("checksum", None if progress["delivered"] else 0)
            progress["history"] = tuple(Stretch(**each) for each in progress.get("history", ()))
            state["progress"] = Progress(**_with_underscores(progress, Progress.__annotations__))
        return cls(**state)


def _with_spaces(entries: dict[str, Any]) -> dict[str, Any]:
    return {name.replace("_", " "): value for name, value in entries.items()}


def _with_underscores(entries: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    found = {str(name).replace(" ", "_"): value for name, value in entries.items()}
    return {name: value for name, value in found.items() if name in names}
