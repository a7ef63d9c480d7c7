"""Run by test_distributed.py on each rank. It writes down the labels that each epoch gave it."""

import json
import os
import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader, DistributedSampler

from h5feed import BlockShuffleSampler, Field, Loader, RowDataset
from h5feed.batch.batch import Batch

framework, path = sys.argv[1], Path(sys.argv[2])
ds = RowDataset(path, "y")
# Its labels come out right only if the loader's `batch_transform` is applied exactly once.
negated = RowDataset(path, Field("y", transform=torch.neg))
reads = []


def counted(self, *arguments, create=Batch.__init__):
    reads.append(None)
    create(self, *arguments)


Batch.__init__ = counted


def plain(loader):
    epochs = []
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        epochs.append([label for batch in loader for label in batch.tolist()])
    return epochs


def with_lightning(loader):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.epochs = torch.nn.Parameter(torch.ones(1)), [[], []]

        def training_step(self, batch):
            assert isinstance(self.trainer.train_dataloader, type(loader))
            self.epochs[self.current_epoch] += batch.tolist()
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    quiet = {"logger": False, "enable_progress_bar": False, "default_root_dir": path.parent}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, **quiet)
    trainer.fit(model := Model(), loader)
    return model.epochs


def with_accelerate(loader):
    import accelerate

    loader = accelerate.Accelerator(cpu=True).prepare(loader)
    return [[label for batch in loader for label in batch.tolist()] for _ in range(2)]


early = BlockShuffleSampler(ds, block_size=7)  # before the process group
torch.distributed.init_process_group("gloo")
shuffle = {"sampler": DistributedSampler(ds)} if framework == "torch" else {"shuffle": True}
loaders = {
    "DataLoader": DataLoader(ds, 10, **shuffle),
    "Loader": Loader(negated, 10, **shuffle, prefetch_factor=3, batch_transform=torch.neg),
    "blocks": Loader(ds, 10, sampler=BlockShuffleSampler(ds, block_size=7)),
    "early blocks": Loader(ds, 10, sampler=early),
}
run = {"torch": plain, "lightning": with_lightning, "accelerate": with_accelerate}[framework]
results = {}
for name, each in loaders.items():
    reads.clear()
    results[name] = {"epochs": run(each), "reads": len(reads)}
if framework == "accelerate":
    import accelerate

    # A loader that was not prepared has to shard itself, and one that was must not be told to.
    results["not prepared"] = plain(Loader(ds, 10, sampler=BlockShuffleSampler(ds)))[0]
    ranked = BlockShuffleSampler(ds, num_replicas=2, rank=torch.distributed.get_rank())
    try:
        with_accelerate(DataLoader(ds, 10, sampler=ranked))
    except ValueError as error:
        results["ranked"] = str(error)
    ragged = RowDataset(path, {"row": Field("y", offsets="offsets")})
    loader = Loader(ragged, 2, batch_transform=lambda batch: [-row for row in batch["row"]])
    batches = accelerate.Accelerator(cpu=True).prepare(loader)
    results["ragged"] = [[row.tolist() for row in batch] for batch in batches]
path.with_name(f"rank{os.environ['RANK']}.json").write_text(json.dumps(results))
torch.distributed.barrier()
torch.distributed.destroy_process_group()
