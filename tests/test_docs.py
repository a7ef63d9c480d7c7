"""Runs the Python in the README, the manual and the examples."""

import io
import re
import runpy
from pathlib import Path

import anndata
import h5py
import hdf5storage
import matplotlib
import numpy as np
import pytest
import scipy.sparse
import torch
from PIL import Image

from builders import ragged
from oracle import numbers, write_h5

matplotlib.use("Agg")

ROOT = Path(__file__).parent.parent
PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    ROOT / "CHANGELOG.md",
    *sorted(ROOT.glob("docs/*.md")),
]


def code_in(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pair = {"x": numbers((100, 3, 4, 4)), "y": np.arange(100, dtype="u1")}
    Path("quality.csv").write_text("file,row,is_good\n1.h5,3,True\n2.h5,4,False\n2.h5,7,True\n")
    Image.new("RGB", (30, 20)).save(jpeg := io.BytesIO(), "jpeg")
    contents = {
        **dict.fromkeys(["train.h5", "train/1.h5", "train/2.h5", "slow.h5", "x.h5"], pair),
        "photos.h5": {"image": numbers((9, 40, 40, 3), "u1"), "mask": numbers((9, 40, 40), "u1")},
        "flat.h5": {
            "observations": numbers((20, 2)),
            "actions": numbers(20),
            "terminals": np.arange(20) == 7,
            "timeouts": np.arange(20) == 13,
        },
        "sensor.h5": {"time": [0, 1, 2, 3, 7, 8, 9], "value": numbers(7)},
        "pairs.h5": {"coarse": numbers((3, 10, 10)), "fine": numbers((3, 40, 40))},
        "surface.h5": {key: numbers((3, 5, 6)) for key in ("t2m", "u10", "v10")},
        "jpegs.h5": {"x": ragged([np.frombuffer(jpeg.getvalue(), "u1")], "u1")},
        "y.h5": {"y": numbers((100, 1, 1, 1))},
        "jets.h5": {"tracks": numbers((5, 8), [("pt", "f4"), ("eta", "f2")])},
        "knee/1.h5": {"kspace": numbers((4, 6), "c8"), "mask": numbers(6)},
        "era5/1.h5": {"fields": numbers((3, 4, 721, 2))},
        "demos.hdf5": {
            f"data/demo_{i}/{key}": numbers((12, 2))
            for i in range(3)
            for key in ("obs/image", "actions")
        },
        **{
            f"images/{i}.h5": {"x": numbers((8, 3, 40, 40), "u1"), "y": np.arange(8)}
            for i in (1, 2)
        },
        "weather/1.nc": {"t2m": numbers((3, 4), "i2"), "time": np.arange(3)},
        "pde.h5": {"u": numbers((3, 9, 4, 4)), "viscosity": numbers(3)},
        "rl.h5": {"episode_0/observations": numbers((6, 2)), "episode_0/actions": numbers(5)},
        "scans/1.h5": {"image": numbers((2, 70, 9, 9)), "label": numbers((70, 9, 9), "u1")},
        "text.h5": {"tokens": numbers(9, "i4"), "offsets": [0, 4, 9]},
        "data_h5/1.h5": {"data": numbers(5)},
        "traces.h5": {f"ID_{i}/Ep_-1/AN_7/ABC": numbers(5) for i in (1, 2)},
    }
    for name, arrays in contents.items():
        Path(name).parent.mkdir(exist_ok=True)
        with h5py.File(write_h5(name, arrays), "a") as file:
            file.attrs["max"] = 1.0
    with h5py.File("weather/1.nc", "a") as file:
        file["time"].attrs["units"] = "days since 2020-01-01"
    matrix = scipy.sparse.csr_matrix(numbers((3, 50)))
    scipy.sparse.save_npz("matrix.npz", matrix)
    anndata.AnnData(
        matrix, {"cell_type": list("BTB")}, {"var_names": ["CD3E", "NKG7", *map(str, range(48))]}
    ).write_h5ad("cells.h5ad")
    hdf5storage.savemat("boxes.mat", {"boxes": [numbers((2, 4)), numbers((1, 4))]})
    np.savez("clips.npz", *(numbers((n, 3)) for n in range(2, 8)))


@pytest.mark.parametrize("page", list(filter(code_in, PAGES)), ids=lambda page: page.name)
def test_the_code_of_a_page_runs(files, web, page):
    names = {}
    for block in code_in(page):
        block = block.replace("https://data.example.org", web.url(Path.cwd()))
        exec(compile(block, page.name, "exec"), names)
    assert names.keys() & {"h5feed", "RowDataset"}


def test_links_lead_somewhere():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page.name, name)
            headings = re.findall("^#+ (.*)", target.read_text().lower(), re.M) if anchor else [""]
            slugs = [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
            assert anchor in slugs, (page.name, name, anchor)


@pytest.fixture
def one_core():
    """torch's own threads crawl while other tests keep the cores busy."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def test_the_digits_example_reaches_the_losses_of_h5py(capsys, one_core):
    runpy.run_path(str(ROOT / "examples" / "digits.py"), run_name="__main__")
    ours, theirs = map(float, re.findall(r"Final loss .*: (.*)", capsys.readouterr().out))
    assert ours < 0.4
    assert ours == pytest.approx(theirs, abs=0.1)


@pytest.mark.parametrize("name", ["patches.py", "cells.py"])
def test_an_example_learns_its_task(name, capsys, one_core):
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1]) > 0.85
