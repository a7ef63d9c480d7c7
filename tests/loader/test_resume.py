import io
import itertools
import json
import random

import pytest
import torch
from torch.utils.data import DistributedSampler, RandomSampler, TensorDataset

from h5feed import BlockShuffleSampler, Loader, RowDataset
from oracle import run_python


def seeded(seed):
    return torch.Generator().manual_seed(seed)


class Eager:
    def __iter__(self):
        return iter(torch.randperm(100).view(5, 20).tolist())


ORDERS = {
    "in order": lambda ds, seed: {"batch_size": 25},
    "global": lambda ds, seed: {"batch_size": 25, "shuffle": True},
    "generator": lambda ds, seed: {"batch_size": 25, "shuffle": True, "generator": seeded(seed)},
    "sampler's generator": lambda ds, seed: {
        "batch_size": 25,
        "sampler": RandomSampler(ds, True, 125, seeded(seed)),
    },
    "shared generator": lambda ds, seed: {
        "batch_size": 25,
        "generator": (shared := seeded(seed)),
        "sampler": RandomSampler(ds, True, 125, shared),
    },
    "blocks": lambda ds, seed: {"batch_size": 25, "sampler": BlockShuffleSampler(ds, block_size=4)},
    "eager": lambda ds, seed: {"batch_sampler": Eager()},
}


def stored(state):
    stream = io.BytesIO()
    torch.save(state, stream)
    assert stream.tell() < 20_000
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=True)


def labels(batches):
    return [batch.tolist() for batch in batches]


def check_resuming(ds, order, stop, **options):
    """Stops in the second epoch. Every order has five batches."""
    torch.manual_seed(1)
    loader = Loader(ds, **ORDERS[order](ds, 1), **options)
    list(loader)
    batches = iter(loader) if stop is not None else iter(())
    list(itertools.islice(batches, stop))
    state = stored(loader.state_dict())
    expected = [epoch for epoch in (labels(batches), labels(loader), labels(loader)) if epoch]

    torch.manual_seed(2)
    before = torch.get_rng_state()
    resumed = Loader(ds, **ORDERS[order](ds, 2), **options)
    resumed.load_state_dict(state)
    resumed.load_state_dict(stored(resumed.state_dict()))
    assert torch.equal(torch.get_rng_state(), before)
    assert [labels(resumed) for _ in expected] == expected


@pytest.mark.parametrize("stop", [None, 0, 1, 4, 5])
@pytest.mark.parametrize("order", ORDERS)
def test_the_rest_of_the_epoch_and_those_after_it_match(train, order, stop):
    check_resuming(RowDataset(train.path, "y"), order, stop)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("stop", [0, 2, 5])
@pytest.mark.parametrize("order", ["global", "generator", "blocks", "eager"])
def test_resuming_with_workers(train, order, stop, persistent):
    ds = RowDataset(train.path, "y")
    check_resuming(ds, order, stop, num_workers=1, persistent_workers=persistent)


@pytest.mark.parametrize("order", ["global", "generator"])
def test_any_map_style_dataset_can_be_resumed(order):
    check_resuming(list(range(103)), order, 2)


def test_a_resumed_run_can_be_resumed_again(train):
    ds = RowDataset(train.path, "y")
    torch.manual_seed(1)
    loader = Loader(ds, 25, shuffle=True)
    state = loader.state_dict()
    expected, seen = labels(loader) + labels(loader) + labels(loader), []
    while len(seen) < len(expected):
        torch.manual_seed(len(seen) + 50)
        loader = Loader(ds, 25, shuffle=True)
        loader.load_state_dict(state)
        seen += labels(itertools.islice(loader, 2))
        state = stored(loader.state_dict())
    assert seen == expected


@pytest.mark.parametrize("stop", [2, 5])
def test_a_loop_that_draws_from_the_global_generator_and_restores_it(train, stop):
    def steps(batches):
        return [(batch.tolist(), torch.rand(1).item()) for batch in batches]

    loader = Loader(RowDataset(train.path, "y"), 25, shuffle=True)
    batches = iter(loader)
    steps(itertools.islice(batches, stop))
    state, generator = loader.state_dict(), torch.get_rng_state()
    expected = [epoch for epoch in (steps(batches), steps(loader), steps(loader)) if epoch]
    loader.load_state_dict(state)
    torch.set_rng_state(generator)
    assert [steps(loader) for _ in expected] == expected


def test_the_samplers_epoch_is_restored(train):
    ds = RowDataset(train.path, "y")
    first, second = (Loader(ds, 10, sampler=DistributedSampler(ds, 2, 1)) for _ in range(2))
    first.sampler.set_epoch(7)
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    assert second.sampler.epoch == 7
    assert labels(second) == labels(batches)
    second.load_state_dict(first.state_dict())
    for loader in (first, second):
        loader.sampler.set_epoch(8)
    assert labels(second) == labels(first)


def test_a_new_process_reads_only_what_was_left(train, tmp_path):
    loader = Loader(RowDataset(train.path, "y"), 10, shuffle=True)
    batches = iter(loader)
    next(batches), next(batches), next(batches)
    torch.save(loader.state_dict(), tmp_path / "state.pt")
    script = """
        import sys, torch, h5feed
        class Counted(h5feed.RowDataset):
            reads = 0
            def __getitem__(self, index):
                self.reads += 1
                return super().__getitem__(index)
        loader = h5feed.Loader(Counted(sys.argv[1], "y"), 10, shuffle=True)
        loader.load_state_dict(torch.load(sys.argv[2], weights_only=True))
        print([[batch.tolist() for batch in loader], loader.dataset.reads])
    """
    assert json.loads(run_python(script, train.path, tmp_path / "state.pt")) == [
        labels(batches),
        73,
    ]


def test_a_state_of_version_1_still_loads(train):
    """Written out, so that a change to the format or to the sampler's order shows here."""
    drawing = {"generators": [], "epochs": [3], "advancing": [True], "global": None}
    state = {
        "version": 1,
        "setting": {"length": 103, "batch size": 50, "world size": 1, "number of batches": 3},
        "rank": 0,
        "now": drawing,
        "progress": {"delivered": 2, "opening": None, "drawing": drawing, "first": 1689977273},
    }
    ds = RowDataset(train.path, "y")
    loader = Loader(ds, 50, sampler=BlockShuffleSampler(ds, block_size=4, buffer_blocks=2))
    loader.load_state_dict(state)
    assert labels(loader) == [[86, 84, 30]]


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (lambda ds: Loader(TensorDataset(torch.ones(9)), 10), "length of 103"),
        (lambda ds: Loader(ds, 10, generator=seeded(1)), "another `generator`"),
    ],
)
def test_a_state_for_another_loader_is_refused(train, other, words):
    ds = RowDataset(train.path, "y")
    with pytest.raises(ValueError, match=words):
        other(ds).load_state_dict(Loader(ds, 10).state_dict())


def test_a_state_of_an_unknown_version_is_refused(train):
    loader = Loader(RowDataset(train.path, "y"), 10)
    with pytest.raises(ValueError, match="its version is 99"):
        loader.load_state_dict({**loader.state_dict(), "version": 99})


def test_an_order_that_cannot_be_repeated_is_an_error(train):
    class Unrepeatable:
        def __iter__(self):
            yield from random.sample(range(103), 103)

    loader = Loader(RowDataset(train.path, "y"), 20, sampler=Unrepeatable())
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="does not repeat the order"):
        list(loader)


@pytest.mark.parametrize("between", ["validation", "reseeding"])
def test_the_real_generator_takes_over_once_the_user_sets_it(train, between):
    def go_on(loader):
        iter(Loader(range(3))) if between == "validation" else torch.manual_seed(77)
        return labels(loader)

    torch.manual_seed(1)
    loader = Loader(RowDataset(train.path, "y"), 25, shuffle=True)
    list(loader)
    state, generator = loader.state_dict(), torch.get_rng_state()
    expected = go_on(loader)
    torch.manual_seed(1)
    loader.load_state_dict(state)
    if between == "validation":
        torch.set_rng_state(generator)
    assert go_on(loader) == expected


def test_a_fixed_epoch_stays_fixed(train):
    ds = RowDataset(train.path, "y")
    first, second = (Loader(ds, 25, sampler=BlockShuffleSampler(ds)) for _ in range(2))
    first.sampler.set_epoch(3)
    second.load_state_dict(first.state_dict())
    assert labels(second) == labels(second) == labels(first)
