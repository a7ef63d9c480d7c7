import json

import h5py
import lookalikes
import numpy as np
import pytest

from h5feed.cli.bench import baseline, timing


@pytest.fixture
def bench(cli, monkeypatch):
    """It starts no workers, which take most of the time."""
    monkeypatch.setattr("h5feed.cli.bench.comparison._SECONDS", 0.001)
    monkeypatch.setattr(
        "h5feed.cli.bench.comparison.stock", lambda ds, size, _: timing.stock(ds, size, 0)
    )
    return lambda *arguments: cli("bench", *arguments)


@pytest.mark.parametrize(
    ("write", "keys", "rows"),
    [
        (lookalikes.robomimic, ["data/demo_*/obs/image", "data/demo_*/actions"], 126),
        (lookalikes.fastmri, ["kspace", "reconstruction_rss"], 45),
        (lookalikes.era5, ["t2m", "u10", "u100", "time"], 24),
        (lookalikes.jets, ["tracks", "jets"], 30),
        (lookalikes.h5ad, ["X", "obs/cell_type/codes"], 20),
        (lookalikes.jpegs, ["jpeg", "labels"], 20),
        (lambda path: lookalikes.jpegs(path, h5py.string_dtype()), ["jpeg", "labels"], 20),
        (lookalikes.clips, ["clips/clip_*"], 8),
    ],
)
def test_bench_times_the_bulk(bench, tmp_path, write, keys, rows):
    result = bench("--json", write(tmp_path / "data"))
    assert (result.code, result.err) == (0, "")
    report = json.loads(result.out)
    assert (report["keys"], report["rows"]) == (keys, rows)


def test_bench_says_which_files_and_arrays_it_chose(bench, tmp_path, monkeypatch):
    monkeypatch.setattr(baseline, "_MOST_OPEN_FILES", 2)
    lookalikes.fastmri(tmp_path)
    np.savez(tmp_path / "a.npz", x=np.ones(3))
    assert "timing kspace, reconstruction_rss in 6 of its 7 files" in bench(tmp_path).out


def test_bench_takes_a_sparse_matrix_by_name(bench, tmp_path):
    assert "20 dense rows of 80 B" in bench(lookalikes.h5ad(tmp_path / "a.h5ad"), "X").out


def test_bench_counts_samples_and_not_members(bench, tmp_path, monkeypatch):
    counts = []

    def run(loader, seconds):
        counts.append((result := timing.run(loader, 0, 1)).samples)
        return result

    monkeypatch.setattr("h5feed.cli.bench.comparison.run", run)
    bench("--batch-size", 8, lookalikes.jets(tmp_path / "a.h5"))
    assert set(counts) == {8}


@pytest.mark.parametrize("write", [lookalikes.jpegs, lookalikes.h5ad, lookalikes.jets])
def test_bench_checks_every_kind_of_value(bench, tmp_path, monkeypatch, write):
    read = baseline.Baseline.__getitem__
    monkeypatch.setattr(
        baseline.Baseline,
        "__getitem__",
        lambda self, i: [read(self, i - 1 if i else 1)[0], *read(self, i)[1:]],
    )
    result = bench(write(tmp_path / "a.h5"))
    assert result.code == 1 and "h5feed + DataLoader gave wrong values" in result.err


def test_bench_takes_labels_that_torch_cannot_collate_as_scalars(bench, tmp_path):
    np.savez(tmp_path / "a.npz", x=np.ones((9, 4)), ids=np.arange(9, dtype="u8"))
    assert "timing x, ids;" in bench(tmp_path / "a.npz").out
