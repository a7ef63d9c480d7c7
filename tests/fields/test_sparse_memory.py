"""A read holds only some sparse rows' values at a time."""

import h5py
import numpy as np

from oracle import run_python


def test_one_column_of_many_rows_takes_little_memory(tmp_path):
    rows, filled = 30_000, 1_500
    with h5py.File(tmp_path / "a.h5ad", "w") as file:
        matrix = file.create_group("X")
        matrix.attrs.update({"encoding-type": "csr_matrix", "shape": (rows, 20_000)})
        matrix["indptr"] = np.arange(rows + 1) * filled
        for name, dtype in (("data", "f4"), ("indices", "i4")):  # unwritten, to spare the disk
            matrix.create_dataset(name, (rows * filled,), dtype, chunks=(1 << 16,), fillvalue=1)
    script = """
        import resource, sys, h5feed
        ds = h5feed.RowDataset(sys.argv[1], h5feed.Field("X", select=[1]))
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        print(*ds[:].unique().tolist(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    """
    value, kilobytes = map(float, run_python(script, tmp_path / "a.h5ad").split())
    assert value == filled
    assert kilobytes < 150_000  # all the values take 360 MB
