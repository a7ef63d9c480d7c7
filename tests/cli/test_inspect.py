import json
import re
import sys

import h5py
import lookalikes
import numpy as np
import pytest
import torch
from rich.cells import cell_len

from h5feed import ItemDataset, RowDataset
from oracle import numbers, run_python, write_h5

pytestmark = pytest.mark.filterwarnings("ignore::h5feed.FallbackWarning")


def paste(text):
    """Runs the first call at the end of the output, and returns the dataset."""
    imports, call, *_ = text[text.rindex("from h5feed import") :].split("\n\n")
    names = {}
    exec(imports, names)
    return eval(call, names)


def test_repeated_groups_are_one_row_and_one_call(cli, tmp_path):
    path = lookalikes.robomimic(tmp_path / "a.h5")
    text = cli("inspect", path).out
    assert re.search(r"data/demo_\*/actions +12 +\(5\.\.16, 7\)", text)
    assert "demo_7" not in text and "num_samples=5" in text
    ds = paste(text)
    assert len(ds) == sum(range(5, 17))
    assert [each.shape for each in ds[0]] == [(16, 16, 3), (7,), (3,)]
    (report,) = json.loads(cli("inspect", "--json", path).out)
    assert len(report["arrays"]) == 37
    assert report["attributes"]["data/demo_7"] == {"num_samples": 12}
    assert 'groups="data/demo_*"' in report["call"]


def test_groups_with_arbitrary_names_are_folded(cli, tmp_path):
    arrays = {f"{name}/x": numbers((3, 2), "f4") for name in ("ab", "c9", "d", "e1f", "gh")}
    text = cli("inspect", write_h5(tmp_path / "a.h5", arrays)).out
    assert "*/x" in text and len(paste(text)) == 15


def test_the_glob_passes_over_groups_that_lack_the_arrays(cli, tmp_path):
    path = lookalikes.robomimic(tmp_path / "a.h5", 3)
    for name in ("demo_notes", "demo_9"):
        with h5py.File(path, "a") as file:
            file[f"data/{name}/other"] = [1]
        assert len(paste(cli("inspect", path).out)) == 5 + 6 + 7


def test_alike_files_are_summarised_once(cli, tmp_path):
    folder = lookalikes.fastmri(tmp_path / "knee")
    text = cli("inspect", folder).out
    assert "6 alike files" in text and text.count("(5..10, 2, 8, 6..7)") == 1
    assert len(paste(text)) == sum(range(5, 11))
    assert len(json.loads(cli("inspect", "--json", folder).out)) == 6

    lookalikes.jets(folder / "a.h5")
    (folder / "broken.h5").write_text("notes")
    result = cli("inspect", folder)
    assert result.code == 1 and "broken.h5" in result.err and "tracks" in result.out
    assert len(paste(result.out).files) == 6


def test_a_large_directory_is_sampled_and_says_so(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(vars(sys.modules["h5feed.cli.inspect.command"]), "_SECONDS", 0)
    text = cli("inspect", lookalikes.fastmri(tmp_path)).out
    assert "rests on 1 of its 6 files" in text
    assert len(paste(text).files) == 6


def test_one_array_or_file_for_each_sample_gives_items(cli, tmp_path):
    ds = paste(cli("inspect", lookalikes.clips(tmp_path / "a.h5")).out)
    assert isinstance(ds, ItemDataset) and len(ds) == 8 and ds[7].shape == (10, 4)
    (folder := tmp_path / "images").mkdir()
    for i in range(5):
        np.savez(folder / f"{i}.npz", image=numbers((8, 8), "u1"), label=i)
    ds = paste(cli("inspect", folder).out)
    assert isinstance(ds, ItemDataset) and ds[3][1] == 3


def test_conventions_are_decoded(cli, tmp_path):
    ds = paste(cli("inspect", lookalikes.era5(tmp_path / "a.nc")).out)
    assert isinstance(ds, RowDataset) and len(ds[0]) == 4 and ds[0][0][0, 0] == 275
    x, cell_type = paste(cli("inspect", lookalikes.h5ad(tmp_path / "a.h5ad")).out)[1]
    assert (x.shape, x[4], cell_type) == ((20,), 5, 1)
    assert "tocsr" in cli("inspect", lookalikes.h5ad(tmp_path / "b.h5ad", "csc")).out


def test_the_call_casts_or_leaves_out_what_torch_lacks(cli, tmp_path):
    np.savez(tmp_path / "a.npz", x=np.ones((4, 2), np.longdouble), when=np.zeros(4, "M8[s]"))
    sample = paste(cli("inspect", tmp_path / "a.npz").out)[0]
    assert [each.dtype for each in sample] == [torch.float64, torch.int64]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("table", (4,), [("x", "f4"), ("to", h5py.ref_dtype)])["x"] = np.zeros(4)
        file.create_dataset("references", (4, 9), h5py.ref_dtype)
        file.create_dataset("gone", (4, 99), "f4", external=[(tmp_path / "gone", 0, 1584)])
    assert paste(cli("inspect", tmp_path / "a.h5").out)[0] == {"x": 0}
    path = lookalikes.jpegs(tmp_path / "b.h5", h5py.string_dtype("ascii"))
    assert paste(cli("inspect", path).out)[0][0].startswith(b"\xff\xd8")
    assert "No array" in cli("inspect", write_h5(tmp_path / "c.h5", {"x": np.zeros(0)})).out


@pytest.mark.parametrize("name", ['it\'s "so"', "a [b] c", "*", "x?\\", "\x1b[2J\n", "é"])
def test_the_call_runs_whatever_the_names_are(cli, tmp_path, name):
    arrays = {f"{name}_{i}/{name}": numbers((3, 2), "f4") for i in range(3)}
    text = cli("inspect", write_h5(tmp_path / f"{name}.h5", arrays)).out
    assert "\x1b" not in text
    ds = paste(text)
    assert len(ds) == 9 and ds[0].shape == (2,)
    np.savez(tmp_path / "a.npz", **{name: np.ones((3, 2)), "other": np.ones(2)})
    assert paste(cli("inspect", tmp_path / "a.npz").out)[2].shape == (2,)


@pytest.mark.parametrize("columns", [30, 60, 100])
def test_the_output_fits_the_terminal(cli, tmp_path, monkeypatch, columns):
    path = lookalikes.robomimic(tmp_path / "a.h5")
    with h5py.File(path, "a") as file:
        file.create_dataset("数" * 60, (50, 2), "f4", compression="gzip")
    monkeypatch.setenv("COLUMNS", str(columns))
    text = cli("inspect", path).out
    assert max(map(cell_len, text[: text.index("from h5feed")].splitlines())) <= columns
    assert len(paste(text))


def test_attributes_are_brief_and_inert(cli, tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["x"] = [1]
        file["x"].attrs.update(style="[red]a[/b]\x9b", nan=np.nan, long="a" * 999, wide=np.ones(99))
    text = cli("inspect", path).out
    assert 'style="[red]a[/b]\\x9b"' in text and "a" * 50 not in text
    (report,) = json.loads(cli("inspect", "--json", path).out, parse_constant=pytest.fail)
    assert report["attributes"]["x"]["long"] == "a" * 999


def test_inspect_does_not_import_torch(tmp_path):
    lookalikes.jpegs(tmp_path / "a.h5")
    lookalikes.h5ad(tmp_path / "b.h5ad")
    script = (
        f"import sys; from h5feed.cli import app; app(['inspect', {str(tmp_path)!r}], "
        "standalone_mode=False); print('torch' in sys.modules)"
    )
    assert run_python(script).endswith(")\nFalse\n")


def test_a_narrow_table_states_once_what_all_arrays_share(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    text = cli("inspect", lookalikes.robomimic(tmp_path / "a.h5")).out
    assert "count" in text and text.count("contiguous") == 1


def test_a_pandas_frame_is_one_field_without_its_indexes(cli, tmp_path):
    pd = pytest.importorskip("pandas")
    pytest.importorskip("tables")
    frame = pd.DataFrame({"a": [1.5, 2.5], "b": pd.Categorical(["x", "y"])})
    frame.to_hdf(tmp_path / "a.h5", key="df", format="table")
    text = cli("inspect", tmp_path / "a.h5").out
    assert "_i_table" not in text and paste(text)[1] == {"a": 2.5}
