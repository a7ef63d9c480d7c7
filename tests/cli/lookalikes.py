"""Small files that are laid out as well-known datasets are."""

import h5py
import numpy as np

from oracle import numbers


def robomimic(path, demos=12):
    with h5py.File(path, "w") as file:
        file.create_group("data").attrs["env_args"] = '{"env_name": "Lift"}' * 20
        for i in range(demos):
            demo, steps = file.create_group(f"data/demo_{i}"), 5 + i
            demo.attrs["num_samples"] = steps
            demo["obs/image"] = numbers((steps, 16, 16, 3), "u1") + np.uint8(i)
            demo["actions"] = numbers((steps, 7), "f4") + i
            demo["goal"] = np.zeros(3)
        file["mask/train"] = np.array([b"demo_0", b"demo_1"])
    return path


def fastmri(folder, count=6):
    folder.mkdir(exist_ok=True)
    for i in range(count):
        with h5py.File(folder / f"file{1000 + i}.h5", "w") as file:
            file["kspace"] = np.full((5 + i, 2, 8, 6 + i % 2), i, "c8")
            file["reconstruction_rss"] = numbers((5 + i, 4, 4), "f4")
            file["ismrmrd_header"] = "<xml/>"
            file.attrs["acquisition"] = "CORPD_FBK"
    return folder


def era5(path):
    with h5py.File(path, "w") as file:
        for name, length in (("time", 24), ("latitude", 5), ("longitude", 6)):
            file[name] = np.arange(length)
            file[name].make_scale(name)
        for name in ("t2m", "u10", "u100"):
            file[name] = np.full((24, 5, 6), 10, "i2")
            file[name].attrs.update(scale_factor=0.5, add_offset=270.0, units="K")
            for axis, scale in enumerate(("time", "latitude", "longitude")):
                file[name].dims[axis].attach_scale(file[scale])
    return path


def jets(path):
    tracks = np.zeros((30, 10), [("d0", ">f4"), ("z0", "f2"), ("valid", "?")])
    tracks["d0"] = numbers((30, 10), "f4")
    with h5py.File(path, "w") as file:
        file["tracks"] = tracks
        file["jets"] = np.ones(30, [("pt", "f4"), ("flavour", "i4")])
    return path


def h5ad(path, kind="csr"):
    """It has as many genes as cells, so lengths alone do not tell `obs` from `var`."""
    with h5py.File(path, "w") as file:
        x = file.create_group("X")
        x.attrs.update({"encoding-type": f"{kind}_matrix", "shape": [20, 20]})
        x["data"] = np.arange(1, 61, dtype="f4")
        x["indices"] = np.tile([1, 4, 7], 20)
        x["indptr"] = np.arange(0, 61, 3)
        column = file.create_group("obs/cell_type")
        column.attrs["encoding-type"] = "categorical"
        column["codes"], column["categories"] = np.arange(20, dtype="i1") % 2, [b"B", b"T"]
        file["var/mean"] = np.zeros(20)
    return path


def jpegs(path, dtype=None):
    dtype = dtype or h5py.vlen_dtype("u1")
    with h5py.File(path, "w") as file:
        images = file.create_dataset("jpeg", (20,), dtype)
        for i in range(20):
            data = b"\xff\xd8" + bytes([i + 1]) * (500 + i)
            images[i] = data if h5py.check_string_dtype(dtype) else np.frombuffer(data, "u1")
        file["labels"] = numbers((20, 4), "i8")
    return path


def clips(path, count=8):
    with h5py.File(path, "w") as file:
        for i in range(count):
            file[f"clips/clip_{i}"] = numbers((3 + i, 4), "f4")
    return path
