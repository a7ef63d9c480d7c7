"""Two real ranks, over gloo on the loopback interface."""

import json
import os
import socket
import subprocess
import sys
import textwrap
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from oracle import write_h5

HERE = Path(__file__).parent


def torchrun(*arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launch += ["--master-addr=127.0.0.1", f"--master-port={port}", HERE / "run_and_exit.py"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    result = subprocess.run(
        [*launch, *arguments], capture_output=True, text=True, env={**os.environ, **loopback}
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("framework", ["torch", "lightning", "accelerate"])
def test_the_ranks_together_see_each_sample_once_an_epoch(tmp_path, framework):
    if not find_spec(framework):
        pytest.skip("needs the frameworks extra")
    torchrun(
        HERE / "ranks.py",
        framework,
        write_h5(tmp_path / "a.h5", {"y": np.arange(120), "offsets": [0, 1, 3, 4, 120]}),
    )
    first, second = (json.loads((tmp_path / f"rank{i}.json").read_text()) for i in range(2))
    for name in ("DataLoader", "Loader", "blocks", "early blocks"):
        for mine, theirs in zip(first[name]["epochs"], second[name]["epochs"], strict=True):
            assert len(mine) == len(theirs), name
            assert sorted(mine + theirs) == list(range(120)), name
        assert first[name]["epochs"][0] != first[name]["epochs"][1], name
        assert first[name]["reads"] == 12, name  # one for each batch
    if framework == "accelerate":
        assert sorted(first["not prepared"] + second["not prepared"]) == list(range(120))
        assert "Leave out `num_replicas` and `rank`" in first["ranked"]
        assert (first["ragged"], second["ragged"]) == (
            [[[0], [-1, -2]]],
            [[[-3], [*range(-4, -120, -1)]]],
        )


@pytest.mark.skipif(not find_spec("lightning"), reason="needs the frameworks extra")
def test_lightning_rebuilds_a_loader_that_is_first_imported_in_a_hook(tmp_path):
    script = """
        import sys, lightning, torch, h5feed
        class Model(lightning.LightningModule):
            def predict_dataloader(self):
                ds = h5feed.RowDataset(sys.argv[1], "y")
                return h5feed.Loader(ds, 4, num_threads=3, batch_transform=torch.neg)
            def predict_step(self, batch):
                assert self.trainer.predict_dataloaders.num_threads == 3
                return batch
            def on_predict_epoch_end(self):
                labels = self.all_gather(torch.cat(self.trainer.predict_loop.predictions))
                assert sorted((-labels).flatten().tolist()) == list(range(16))
        quiet = {"logger": False, "enable_progress_bar": False, "default_root_dir": sys.argv[2]}
        lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", **quiet).predict(Model())
        print("predicted")
    """
    (tmp_path / "predict.py").write_text(textwrap.dedent(script))
    path = write_h5(tmp_path / "a.h5", {"y": np.arange(16)})
    assert torchrun(tmp_path / "predict.py", path, tmp_path).count("predicted") == 2


def test_the_ddp_example_learns(tmp_path):
    x = np.random.default_rng(0).normal(size=(1000, 4))
    path = write_h5(tmp_path / "a.h5", {"x": x, "y": x.sum(axis=1)})
    lines = torchrun(HERE.parents[1] / "examples" / "ddp.py", path).splitlines()
    losses = [float(line.split()[-1]) for line in lines if line.startswith("epoch")]
    assert len(losses) == 3
    assert losses[-1] < losses[0] / 100
