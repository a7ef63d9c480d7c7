import multiprocessing
import types

import numpy as np
import pytest

from oracle import numbers, write_h5

# Each worker of a fork server would otherwise import torch anew.
multiprocessing.set_forkserver_preload(["torch", "h5py"])


@pytest.fixture(params=[True, False], ids=["native", "fallback"])
def native(request):
    return request.param


@pytest.fixture
def train(tmp_path):
    """A file whose label is the row's number, with the arrays that it holds."""
    x, y = numbers((103, 3, 5)), np.arange(103)
    return types.SimpleNamespace(path=write_h5(tmp_path / "train.h5", {"x": x, "y": y}), x=x, y=y)
