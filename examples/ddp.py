"""Fits a linear model to the arrays "x" and "y" of a file, with DistributedDataParallel.

Usage: torchrun --nproc-per-node 2 examples/ddp.py train.h5
"""

import sys

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler

import h5feed


def train(path: str) -> None:
    ds = h5feed.RowDataset(path, (h5feed.Field("x", dtype="f4"), h5feed.Field("y", dtype="f4")))
    sampler = DistributedSampler(ds)  # or h5feed.BlockShuffleSampler(ds), for compressed chunks
    loader = h5feed.Loader(ds, batch_size=32, sampler=sampler)
    model = DistributedDataParallel(nn.Linear(ds[0][0].numel(), 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.05)

    for epoch in range(3):
        sampler.set_epoch(epoch)
        total = torch.zeros(())
        for x, y in loader:
            loss = nn.functional.mse_loss(model(x.flatten(1))[:, 0], y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.detach() / len(loader) / distributed.get_world_size()
        distributed.all_reduce(total)
        if distributed.get_rank() == 0:
            print(f"epoch {epoch}: loss {total:.4f}")


if __name__ == "__main__":
    distributed.init_process_group("gloo")  # "nccl" on GPUs
    train(sys.argv[1])  # gloo can hang if the model outlives the process group
    distributed.barrier()
    distributed.destroy_process_group()
