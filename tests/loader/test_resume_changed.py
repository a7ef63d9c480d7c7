"""Resuming with another batch size, other ranks, other data, or a sampler that has a state."""

import io
import itertools
import random
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils.data import DistributedSampler, IterableDataset, Subset

from h5feed import BlockShuffleSampler, Field, Loader, RowDataset
from h5feed.transforms import RandomFlip
from oracle import write_h5

SAMPLERS = {
    "distributed": lambda ds, world, rank: DistributedSampler(ds, world, rank, seed=3),
    "in order": lambda ds, world, rank: DistributedSampler(ds, world, rank, shuffle=False),
    "blocks": lambda ds, world, rank: BlockShuffleSampler(
        ds, block_size=4, buffer_blocks=3, num_replicas=world, rank=rank
    ),
}


@pytest.fixture
def ds(train):
    return RowDataset(train.path, "y")


def stored(state):
    torch.save(state, stream := io.BytesIO())
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=True)


def take(loader, batches=None):
    return [label for batch in itertools.islice(loader, batches) for label in batch.tolist()]


def resumed(loader, state):
    loader.load_state_dict(stored(state))
    loader.load_state_dict(stored(loader.state_dict()))
    return loader


@pytest.mark.parametrize("kind", SAMPLERS)
@pytest.mark.parametrize(
    "legs",  # the ranks, the batch size and the batches of each
    [
        [(2, 5, 3), (3, 4, 2), (4, 3, None)],
        [(4, 3, 2), (4, 5, 1), (1, 7, 2), (3, 2, 0), (2, 9, 1), (2, 9, None)],
        [(3, 1, 34), (7, 2, None)],
        [(2, 2, 2), (2, 4, 2), (3, 5, 1), (3, 2, 2), (3, 3, 1), (2, 8, None)],
    ],
    ids=str,
)
def test_an_epoch_that_changes_its_ranks_sees_each_sample_once(ds, kind, legs):
    state, seen = None, Counter()
    for number, (world, size, batches) in enumerate(legs):
        loaders = [
            Loader(ds, size, sampler=SAMPLERS[kind](ds, world, rank)) for rank in range(world)
        ]
        for loader in loaders:
            resumed(loader, state) if state else loader.sampler.set_epoch(5)
        parts = [take(iter(loader), batches) for loader in loaders]
        assert len(set(map(len, parts))) == 1
        seen.update(itertools.chain(*parts))
        state = loaders[number % world].state_dict()
    assert seen.keys() == set(range(103))
    assert seen.total() - 103 < world
    fresh = SAMPLERS[kind](ds, world, world - 1)
    for sampler in (fresh, loader.sampler):
        sampler.set_epoch(6)
    assert take(loader) == list(fresh)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", ["shuffled", "blocks", "own batches"])
def test_another_batch_size_continues_the_same_order(ds, kind, workers):
    class Batches:
        def __init__(self, size):
            self.batch_size = size

        def __iter__(self):
            return iter([each.tolist() for each in torch.randperm(103).split(self.batch_size)])

    def make(size):
        if kind == "own batches":
            return Loader(ds, batch_sampler=Batches(size), num_workers=workers)
        order = {"shuffle": True} if kind == "shuffled" else {"sampler": SAMPLERS[kind](ds, 1, 0)}
        return Loader(ds, size, **order, num_workers=workers)

    torch.manual_seed(0)
    whole = make(10)
    expected = take(whole) + take(whole)
    torch.manual_seed(0)
    seen = take(loader := make(10), 3)
    for size, batches in ((7, 2), (7, 1), (16, None)):
        state = loader.state_dict()
        torch.manual_seed(size)
        seen += take(loader := resumed(make(size), state), batches)
    assert seen + take(loader) == expected


def test_draws_are_not_repeated_after_a_change(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"x": np.tile([0, 1], (400, 1))})
    ds = RowDataset(path, Field("x", transform=RandomFlip()))
    before = take(loader := Loader(ds, 64), 1)
    assert take(resumed(Loader(ds, 65), loader.state_dict()), 1)[:64] != before


def test_another_seed_is_noticed_on_other_ranks(ds):
    take(loader := Loader(ds, 5, sampler=DistributedSampler(ds, 2, 1)), 2)
    other = Loader(ds, 5, sampler=DistributedSampler(ds, 3, 0, seed=1))
    with pytest.raises(ValueError, match="does not repeat the order"):
        take(resumed(other, loader.state_dict()))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(103))


class EveryNth:
    def __init__(self, world):
        self.num_replicas, self.rank = world, 0

    def __iter__(self):
        return iter(range(0, 103, self.num_replicas))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda ds, _: Loader(ds, 5, in_order=False), "in_order=False"),
        (lambda ds, _: Loader(Stream(), 5), "iterable dataset"),
        (lambda ds, world: Loader(ds, 5, sampler=EveryNth(world)), "of 2 ranks on 1"),
        (
            lambda ds, n: Loader(ds, 5, sampler=DistributedSampler(ds, 2, 0) if n > 1 else None),
            "another sampler",
        ),
    ],
)
def test_an_epoch_that_cannot_be_continued_starts_again_with_a_warning(ds, make, cause):
    take(loader := make(ds, 2), 3)
    again = make(ds, 1)
    with pytest.warns(UserWarning, match=f"{cause}.*This epoch starts again") as caught:
        again.load_state_dict(stored(loader.state_dict()))
    assert [each.filename for each in caught] == [__file__]
    assert take(again) == list(range(103))


def test_other_data_is_refused_and_another_folder_is_not(tmp_path):
    for name in ("old/a", "old/b"):
        (tmp_path / name).mkdir(parents=True)
        write_h5(tmp_path / name / "x.h5", {"y": np.arange(10), "g/y": np.arange(10)})
    shutil.copytree(tmp_path / "old", tmp_path / "new")

    def make(folder="old", order="ab", indices=range(2, 14), **options):
        files = [tmp_path / folder / name / "x.h5" for name in order]
        return Loader(Subset(RowDataset(files, "y", **options), indices), 4)

    take(loader := make(), 1)
    state = loader.state_dict()
    assert take(resumed(make("new", indices=list(range(2, 14))), state)) == [6, 7, 8, 9, 0, 1, 2, 3]
    for other in (make(order="ba"), make(indices=range(3, 15)), make(groups="g")):
        with pytest.raises(ValueError, match="saved on other data"):
            other.load_state_dict(state)


def test_every_delivered_batch_must_be_repeated(ds):
    class LongestFirst:
        def __iter__(self):
            yield from (0, 1, *random.sample(range(2, 103), 101))

    take(loader := Loader(ds, 2, sampler=LongestFirst()), 20)
    with pytest.raises(ValueError, match="does not repeat the order"):
        take(resumed(loader, loader.state_dict()))


def test_a_sampler_that_draws_in_mid_epoch_is_continued(ds):
    class Buckets:
        def __iter__(self):
            for start in range(0, 100, 20):
                yield from (start + torch.randperm(20)).tolist()

    take(batches := iter(loader := Loader(ds, 10, sampler=Buckets())), 3)
    state, rest = loader.state_dict(), take(batches)
    assert take(resumed(Loader(ds, 10, sampler=Buckets()), state)) == rest


class Positioned:
    """Its order cannot be replayed, but its state holds the order and the position."""

    order, given = None, 0

    def __iter__(self):
        self.order = self.order or random.sample(range(103), 103)
        while self.given < 103:
            self.given += 1
            yield self.order[self.given - 1]
        self.order, self.given = None, 0

    def state_dict(self):
        return {"order": self.order, "given": self.given}

    def load_state_dict(self, state):
        self.order, self.given = state["order"], state["given"]


class Seeded:
    """Its state has a generator, which has moved on once the epoch has begun, and no position."""

    def __init__(self):
        self.random = random.Random()

    def __iter__(self):
        return iter(self.random.sample(range(103), 103))

    def state_dict(self):
        return {"random": self.random.getstate()}

    def load_state_dict(self, state):
        self.random.setstate(state["random"])


def torchdatas(ds):
    return pytest.importorskip("torchdata.stateful_dataloader.sampler").StatefulDistributedSampler(
        ds, 1, 0
    )


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("make", [lambda _: Positioned(), lambda _: Seeded(), torchdatas])
def test_a_samplers_own_state_is_used(ds, make, workers):
    def build(size):
        return Loader(ds, size, sampler=make(ds), num_workers=workers)

    take(loader := build(10))
    seen = take(batches := iter(loader), 2)
    state, expected = loader.state_dict(), seen + take(batches)
    for size, count in ((10, 1), (3, 1), (30, 2), (7, None)):
        seen += take(loader := resumed(build(size), state), count)
        state = loader.state_dict()
    assert seen == expected
    assert sorted(take(resumed(build(10), state))) == list(range(103))


class Lazy:
    """Its state changes all through the epoch, and still holds no position."""

    def __init__(self):
        self.random = random.Random()

    def __iter__(self):
        for start in range(0, 103, 8):
            yield from self.random.sample(block := range(start, min(start + 8, 103)), len(block))

    state_dict, load_state_dict = Seeded.state_dict, Seeded.load_state_dict


@pytest.mark.parametrize("kind", [Positioned, Seeded, Lazy])
def test_a_sampler_with_a_state_is_resumed_at_every_step(ds, kind):
    for step in range(1, 11):
        take(batches := iter(loader := Loader(ds, 10, sampler=kind())), step)
        state = loader.state_dict()
        assert take(resumed(Loader(ds, 10, sampler=kind()), state)) == take(batches), step


def test_the_block_sampler_has_a_state_of_its_own(ds):
    first, second, third = (SAMPLERS["blocks"](ds, 1, 0) for _ in range(3))
    list(first)
    list(itertools.islice(indices := iter(first), 30))
    second.load_state_dict(stored(first.state_dict()))
    assert list(second) == list(indices)
    third.load_state_dict(first.state_dict())
    assert list(third) == list(second) == list(first)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("stop", [0, 2, 6, None])
def test_torchdatas_loader_resumes_the_block_sampler(ds, stop, workers):
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    first, second = (
        stateful(ds, 20, sampler=SAMPLERS["blocks"](ds, 1, 0), num_workers=workers)
        for _ in range(2)
    )
    take(first)
    take(batches := iter(first), stop)
    second.load_state_dict(stored(first.state_dict()))
    expected = take(batches) + take(first)
    assert (take(second) + take(second))[: len(expected)] == expected


@pytest.mark.parametrize("limit", [None, 3])
@pytest.mark.parametrize("kind", ["shuffled", "distributed", "blocks"])
@pytest.mark.filterwarnings("ignore")
def test_lightning_resumes_from_a_checkpoint_at_any_step(ds, tmp_path, kind, limit):
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

        def train_dataloader(self):
            if kind == "shuffled":
                return Loader(ds, 30, shuffle=True, generator=torch.Generator().manual_seed(1))
            return Loader(ds, 30, sampler=SAMPLERS[kind](ds, 1, 0), num_workers=kind == "blocks")

        def training_step(self, batch):
            self.seen.append((self.current_epoch, batch.tolist()))
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    def fit(checkpoint=None):
        saves = lightning.pytorch.callbacks.ModelCheckpoint(
            tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1
        )
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        options = {"enable_checkpointing": False} if checkpoint else {"callbacks": [saves]}
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=3, limit_train_batches=limit, **quiet, **options
        )
        trainer.fit(model := Model(), ckpt_path=checkpoint)
        return model.seen

    whole = fit()
    for step in range(2, 9):
        assert fit(tmp_path / f"step={step}.ckpt") == whole[step:], step
