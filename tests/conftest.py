import multiprocessing
import os
import sys
import types
import warnings

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings

from h5feed import _core
from h5feed.cli import main
from oracle import numbers, write_h5
from web import Web

patient = settings(deadline=None, suppress_health_check=list(HealthCheck), database=None)
settings.register_profile("quick", patient, max_examples=200, derandomize=True)
settings.register_profile("brief", settings.get_profile("quick"), max_examples=50)
# Shrinking a failure can take minutes.
settings.register_profile("unshrunk", settings.get_profile("quick"), phases=[Phase.generate])
settings.register_profile("long", patient, max_examples=17_000, derandomize=False)

# Otherwise importing netCDF4 points this at its own filters, which would stand in for hdf5plugin's.
os.environ.setdefault("HDF5_PLUGIN_PATH", os.path.dirname(__file__))

# No client may look for credentials, or talk to anything but the servers that the tests start.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
    NO_GCE_CHECK="true",
    HF_ENDPOINT="http://127.0.0.1:1",
    HF_HUB_DISABLE_TELEMETRY="1",
    no_proxy="*",
)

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


@pytest.fixture(params=[True, False], ids=["vector", "portable"])
def loops(request):
    """Runs a test with the AVX2 loops, where the CPU has them, and again without."""
    _core.use_vector_loops(request.param)
    yield
    _core.use_vector_loops(True)


@pytest.fixture
def web():
    with Web() as server:
        yield server


@pytest.fixture(params=["cached", "direct", "http"])
def back_end(request, monkeypatch):
    """A function that gives the name by which to read a file in one of the ways that there are."""
    monkeypatch.setenv("H5FEED_DIRECT", str(int(request.param == "direct")))
    _core.use_cached_pages(request.param != "direct")
    yield request.getfixturevalue("web").url if request.param == "http" else str
    _core.use_cached_pages(True)


@pytest.fixture
def cli(capsys, monkeypatch):
    monkeypatch.delenv("COLUMNS", raising=False)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["h5feed", *map(str, arguments)])
        monkeypatch.setattr("signal.signal", lambda *_: None)
        with pytest.raises(SystemExit) as stop, warnings.catch_warnings():
            main()
        out, err = capsys.readouterr()
        return types.SimpleNamespace(code=stop.value.code, out=out, err=err)

    return run
