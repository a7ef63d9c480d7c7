"""What a worker process runs: whole batches, read straight into shared memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.utils.data import Dataset, get_worker_info

from ..dataset import memory
from .fetch import Fetch, Fetcher
from .routes import route_to


class Batches(Dataset[Any]):
    """Stands in for the user's dataset. Its indices are whole batches."""

    def __init__(self, dataset: Any, fetcher: Fetcher, init: Callable[[int], None] | None) -> None:
        self.dataset, self.fetcher, self.init = dataset, fetcher, init

    def __getitem__(self, indices: Any) -> Any:
        fetch = Fetch(self.fetcher, indices, memory.shared)
        fetch.read()
        return fetch.deliver()


def start_worker(number: int) -> None:
    """Shows the user's own dataset to their code, as a DataLoader would."""
    info = get_worker_info()
    assert info is not None and isinstance(info.dataset, Batches)
    batches = info.dataset
    object.__setattr__(info, "dataset", batches.dataset)
    if batches.init is not None:
        batches.init(number)
        if route := route_to(batches.dataset):  # it may have changed the dataset
            batches.fetcher = Fetcher(route, batches.fetcher.given_collate)


def as_it_is(batch: Any) -> Any:
    return batch
