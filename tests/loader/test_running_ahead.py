"""Transforms that a loader runs ahead of the training loop, their draws, and its stats."""

import itertools
import pickle
import threading
import time

import numpy as np
import pytest
import torch
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    StackDataset,
    TensorDataset,
)

from h5feed import Field, Loader, RowDataset
from h5feed.storage import limits
from h5feed.transforms import CenterCrop, RandomCrop
from oracle import assert_equal, numbers, write_h5

pytestmark = pytest.mark.filterwarnings("ignore::h5feed.FallbackWarning")

CROP = RandomCrop(1)
EXECUTORS = [
    {"num_threads": 0},
    {"num_threads": 3},
    {"num_workers": 1},
    {"num_workers": 2, "persistent_workers": True},
]


def crop_inside(x):
    return CROP(x)


def noisy(batch, generator):
    return [*batch, torch.randint(1000, (len(batch[0]), 1), generator=generator)]


@pytest.fixture
def ds(tmp_path):
    """The values of its samples are nothing but their draws."""
    path = write_h5(tmp_path / "a.h5", {"x": np.broadcast_to(np.arange(1000), (40, 1000))})
    return RowDataset(
        path, (Field("x", transform=RandomCrop(1)), Field("x", transform=crop_inside))
    )


def draws(batches):
    return [tuple(column.flatten().tolist()) for batch in batches for column in batch]


def seeded(seed):
    return torch.Generator().manual_seed(seed)


@pytest.mark.parametrize("own_generator", [False, True])
def test_draws_do_not_depend_on_threads_or_workers_and_never_repeat(ds, own_generator):
    def epochs(seed, **options):
        torch.manual_seed(len(options) + seed if own_generator else seed)
        generator = seeded(seed) if own_generator else None
        loader = Loader(ds, 8, generator=generator, batch_transform=noisy, **options)
        return [each for _ in range(4) for each in draws(loader)]

    expected = epochs(0)
    assert len(set(expected)) == len(expected) == 4 * 5 * 3
    assert set(epochs(1)).isdisjoint(expected)
    for options in EXECUTORS:
        assert epochs(0, **options) == expected


def test_seeding_again_repeats_an_epoch_and_generators_end_as_in_a_dataloader(ds):
    loader = Loader(ds, 8, shuffle=True, batch_transform=noisy)
    runs = []
    for each in (loader, loader, DataLoader(TensorDataset(torch.ones(40)), 8, shuffle=True)):
        torch.manual_seed(0)
        runs.append((draws(each), torch.get_rng_state().tolist()))
    assert runs[0] == runs[1]
    assert runs[0][1] == runs[2][1]


@pytest.mark.parametrize("reseed", [False, True])
def test_persistent_workers_draw_and_shuffle_as_threads_do(ds, reseed):
    def epochs(**options):
        loader, seen = Loader(ds, 8, shuffle=True, **options), []
        for epoch in range(4):
            torch.rand(1) if epoch and not reseed else torch.manual_seed(0)
            seen.append(draws(loader))
        return seen

    assert epochs(num_workers=1, persistent_workers=True) == epochs()


def test_a_built_in_transform_inside_a_function_changes_with_persistent_workers(ds):
    inside = RowDataset(ds.files, Field("x", transform=crop_inside))
    loader = Loader(inside, 40, num_workers=1, persistent_workers=True)
    assert len({tuple(draws(loader)) for _ in range(4)}) == 4


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_helpers_follow_the_loops_gradient_mode(train, mode):
    ds, weight = RowDataset(train.path, ("x", train.y)), torch.ones(1, requires_grad=True)
    with mode():
        batch = next(iter(Loader(ds, 3, batch_transform=lambda b: b[1].sub_(1) * weight)))
    assert batch.numpy().tolist() == [-1, 0, 1]


def test_a_new_batch_transform_reaches_persistent_workers(train):
    loader = Loader(RowDataset(train.path, "y"), 103, num_workers=1, persistent_workers=True)
    assert next(iter(loader))[1] == 1
    loader.batch_transform = torch.neg
    assert next(iter(loader))[1] == -1


def test_ranks_draw_apart(ds):
    ranks = [
        draws(Loader(ds, 5, sampler=DistributedSampler(ds, 2, rank), generator=seeded(0)))
        for rank in range(2)
    ]
    assert set(ranks[0]).isdisjoint(ranks[1])


def test_a_dataset_inside_another_draws_from_the_epochs_seed_too(ds):
    def epoch(**options):
        loader = Loader(StackDataset(ds), 8, generator=seeded(0), **options)
        return draws(batch[0] for batch in loader)

    assert epoch() == epoch(num_workers=2)


@pytest.mark.parametrize("options", EXECUTORS[1:], ids=["threads", "workers", "persistent"])
@pytest.mark.parametrize("order", [{}, {"shuffle": True}, {"generator": 0}], ids=str)
@pytest.mark.parametrize(("epochs", "stop"), [(0, 2), (2, 2), (2, 5)])
def test_a_resumed_run_continues_the_draws(ds, options, order, epochs, stop):
    def make():
        more = {"generator": seeded(0)} if "generator" in order else order
        return Loader(ds, 8, batch_transform=noisy, **options, **more)

    torch.manual_seed(0)
    loader = make()
    for _ in range(epochs):
        list(loader)
    list(itertools.islice(batches := iter(loader), stop))
    state = pickle.loads(pickle.dumps(loader.state_dict()))
    expected = draws(batches) + draws(loader) + draws(loader)
    torch.manual_seed(0)
    (resumed := make()).load_state_dict(state)
    assert [d for _ in range(2 + (stop < 5)) for d in draws(resumed)] == expected


def thread_of(_):
    return threading.get_ident()


def test_each_kind_of_transform_runs_on_its_thread(train):
    main = threading.get_ident()

    def threads(transform=None, **options):
        ds = RowDataset(train.path, Field("y", transform=thread_of), transform=transform)
        loader = Loader(ds, 9, batch_transform=lambda b: (int(b[0]), thread_of(b)), **options)
        first, *others = (tuple(each == main for each in batch) for batch in loader)
        assert first == (True, True)  # to see whether they use a global generator
        return set(others)

    assert threads() == {(False, False)}
    assert threads(num_threads=0) == {(True, True)}
    assert threads(collate_fn=list) == threads(transform=int) == {(False, True)}
    assert threads(transform=thread_of) == {(True, True)}


def test_a_helper_uses_one_core_and_leaves_the_training_loop_its_own(train):
    before = torch.get_num_threads()
    loader = Loader(
        RowDataset(train.path, "y"), 50, batch_transform=lambda _: torch.get_num_threads()
    )
    assert (set(list(loader)[1:]), torch.get_num_threads()) == ({1}, before)


def test_batches_are_transformed_before_they_are_asked_for_and_come_in_order(train):
    overtaken = threading.Event()

    def transform(y):
        if y[0] == 30:
            overtaken.set()
        return y + 1000 * (y[0] != 10 or overtaken.wait(30))

    loader = Loader(RowDataset(train.path, "y"), 10, num_threads=2, batch_transform=transform)
    assert torch.cat(list(loader)).tolist() == list(range(1000, 1103))


def add_noise(y):
    return y + torch.rand(())


def test_the_datasets_transform_keeps_its_random_stream(train):
    field = Field("x", transform=[RandomCrop(5), torch.clone])
    ours = RowDataset(train.path, (field, "y"), transform=lambda sample: add_noise(sample[1]))
    torch.manual_seed(0)
    expected = list(DataLoader(RowDataset(train.path, "y", transform=add_noise), 10, shuffle=True))
    torch.manual_seed(0)
    assert_equal(list(Loader(ours, 10, shuffle=True, batch_transform=torch.clone)), expected)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(103))


class Shift(torch.nn.Module):
    def forward(self, y, generator):
        return y + 1000 * isinstance(generator, torch.Generator)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_batch_transform_is_applied_exactly_once(train, workers):
    ds, options = RowDataset(train.path, "y"), {"batch_transform": Shift(), "num_workers": workers}
    first = Loader(ds, 10, **options)
    late = Loader(ds, 10, **options)
    late.collate_fn = lambda samples, earlier=late.collate_fn: earlier(samples)
    loaders = [
        first,
        late,
        pickle.loads(pickle.dumps(first)),
        Loader(ds, 10, collate_fn=first.collate_fn, **{**options, "batch_transform": None}),
        Loader(ds, 10, collate_fn=first.collate_fn, batch_transform=first.batch_transform),
        DataLoader(ds, 10, collate_fn=first.collate_fn),
        DataLoader(ds, 10, collate_fn=late.collate_fn),
        Loader(ds, None, sampler=first.batch_sampler, **options),
        Loader(range(103), 10, **options),
        Loader(Stream(), 10, **options),
    ]
    for loader in loaders:
        assert torch.cat(list(loader)).tolist() == list(range(1000, 1103))
    first.batch_transform = None
    assert torch.cat(list(first)).tolist() == list(range(103))


def test_an_error_in_a_transform_arrives_at_its_own_batch(train):
    loader = Loader(
        RowDataset(train.path, "y"), 40, batch_transform=lambda y: 1 / (y[0].item() - 40)
    )
    batches = iter(loader)
    assert next(batches) == -1 / 40
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert list(batches) == [1 / 40]


def test_an_interrupted_transform_does_not_see_its_own_changes_again(train):
    calls = itertools.count()

    def in_place(y):
        if next(calls) == 3:
            raise KeyboardInterrupt
        return y.add_(100)

    batches = iter(Loader(RowDataset(train.path, Field("y", transform=in_place)), 5, num_threads=0))
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    assert next(batches).tolist() == list(range(100, 105))


class Counting:
    drawn = 0

    def __len__(self):
        return 100

    def __iter__(self):
        for self.drawn in range(1, 101):
            yield self.drawn - 1


@pytest.mark.parametrize(("budget", "ahead"), [(1, 1), (3 * 60, 3), (1 << 20, 20)])
@pytest.mark.parametrize("options", [{"num_threads": 1}, {"num_workers": 1}], ids=str)
def test_batches_ahead_follow_a_budget_of_bytes(train, monkeypatch, options, budget, ahead):
    monkeypatch.setattr(limits, "prefetch_budget", lambda: budget)
    loader = Loader(RowDataset(train.path, "x"), sampler=Counting(), prefetch_factor=20, **options)
    next(iter(loader))
    assert loader.sampler.drawn == 1 + ahead


@pytest.mark.parametrize("workers", [0, 2])
def test_stats_count_samples_and_bytes(tmp_path, native, workers):
    path = write_h5(tmp_path / "a.h5", {"x": numbers((50, 9000), "u1")})
    field = Field("x", dtype="f4", transform=CenterCrop(3000))
    loader = Loader(RowDataset(path, field, native=native), 8, num_workers=workers)
    assert loader.stats().samples == 0
    assert "no batch yet" in str(loader.stats())
    for _ in range(2):
        list(loader)
        stats = loader.stats()
        assert (stats.samples, stats.bytes_read, stats.bytes_delivered) == (50, 150_000, 600_000)
        assert 0 < stats.waiting <= 1
        assert min(stats.seconds, stats.read_seconds, stats.order_seconds) > 0
        assert dict(stats)["samples"] == 50
    list(loader := Loader(Stream(), 10))
    assert (loader.stats().samples, loader.stats().bytes_delivered) == (103, 824)


def slowly(value):
    time.sleep(0.2)
    return value


@pytest.mark.parametrize(
    ("where", "words"),
    [
        ("field", "transform stage. Give each `Field`"),
        ("transform", "transform stage. Give each `Field`"),
        ("collate_fn", "collate stage"),
        ("batch_transform", "batch_transform stage"),
    ],
)
def test_printed_stats_name_the_slow_stage(train, where, words):
    field = Field("y", transform=slowly if where == "field" else None)
    ds = RowDataset(train.path, field, transform=slowly if where == "transform" else None)
    options = {where: slowly} if where in ("collate_fn", "batch_transform") else {}
    list(loader := Loader(ds, batch_sampler=[[0], [1]], **options))
    assert words in str(loader.stats())


def test_printed_stats_say_when_the_loader_keeps_up(train):
    loader = Loader(RowDataset(train.path, "y"), 103)
    for _ in loader:
        time.sleep(1)
    assert "bottleneck is the training step" in str(loader.stats())
