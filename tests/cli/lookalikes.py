"""Small files that are laid out as well-known datasets are."""

import h5py
import numpy as np

from oracle import numbers, write_h5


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


def _files(folder, count, arrays, name="{}.h5"):
    for n in range(count):
        (path := folder / name.format(n)).parent.mkdir(parents=True, exist_ok=True)
        write_h5(path, arrays(n))
    return folder


def _one(arrays):
    return lambda folder: write_h5(folder / "a.h5", arrays)


def _many(count, arrays, name="{}.h5"):
    return lambda folder: _files(folder, count, arrays, name)


def _zeros(*shape, dtype="f4"):
    return np.zeros(shape, dtype)


def _loom(folder):
    genes, cells = [f"g{n}".encode() for n in range(50)], [f"c{n}".encode() for n in range(30)]
    arrays = {"matrix": _zeros(50, 30), "row_attrs/Gene": genes, "col_attrs/CellID": cells}
    return write_h5(folder / "a.loom", {**arrays, "col_attrs/Cluster": np.arange(30)})


def _tenx(folder):
    names = np.array([f"g{n}" for n in range(50)], "S")
    arrays = {"data": np.ones(90, "i4"), "indices": np.tile([1, 4, 7], 30), "shape": [50, 30]}
    arrays |= {"indptr": np.arange(0, 91, 3), "barcodes": np.array(list(map(str, range(30))), "S")}
    arrays |= {"features/id": names, "features/name": names}
    return write_h5(folder / "a.h5", {f"matrix/{key}": each for key, each in arrays.items()})


def _two_files(folder):
    write_h5(folder / "train_x.h5", {"x": _zeros(20, 9, 9, 3, dtype="u1")})
    write_h5(folder / "train_y.h5", {"y": _zeros(20, 1, 1, 1, dtype="u1")})
    return folder


def _matlab(folder):
    import hdf5storage

    arrays = {"images": _zeros(8, 8, 40), "labels": np.arange(40.0)[:, None]}
    hdf5storage.savemat(str(folder / "a.mat"), arrays, store_python_metadata=False)
    return folder / "a.mat"


def _npz(**arrays):
    return lambda folder: np.savez(folder / "a.npz", **arrays) or folder / "a.npz"


def _groups(names, arrays):
    return _one(
        {f"{name}/{key}": x for n, name in enumerate(names) for key, x in arrays(n).items()}
    )


_TRACES = [f"quake_{n}" for n in range(60)] + [f"noise_{n}" for n in range(40)]
_ENDS = np.arange(20) % 7 == 6

# For each layout: how to write it in a folder, and then the dataset that its users want, as the
# number of samples and the shape of each field.
WANTED = {
    "loom": (_loom, 30, [(50,), (), ()]),
    "10x": (_tenx, 30, [(50,)]),
    "h5ad": (lambda folder: h5ad(folder / "a.h5ad"), 20, [(20,), ()]),
    "MATLAB": (_matlab, 40, [(8, 8), (1,)]),
    "slices": (
        _many(6, lambda n: {"image": _zeros(32 + n, 28), "label": _zeros(32 + n, 28, dtype="u1")}),
        6,
        [(32, 28), (32, 28)],
    ),
    "point clouds": (
        _many(5, lambda n: {"data": _zeros(40 - n, 64, 3), "label": _zeros(40 - n, 1, dtype="u1")}),
        190,
        [(64, 3), (1,)],
    ),
    "traces of two names": (_one({f"data/{x}": _zeros(600, 3) for x in _TRACES}), 100, [(600, 3)]),
    "traces in two groups": (
        _one({x.replace("_", "/t"): _zeros(3, 600) for x in _TRACES}),
        100,
        [(3, 600)],
    ),
    "deep keys": (_one({f"ID_{n}/Ep_{n % 2}/AN_7/ABC": _zeros(50) for n in range(9)}), 9, [(50,)]),
    "molecules": (
        _groups(
            ["CH4", "H2O", "NH3", "C2H6", "CO2"],
            lambda n: {"xyz": _zeros(9 + n, 5, 3), "energy": _zeros(9 + n), "z": np.arange(5)},
        ),
        55,
        [(5, 3), (), (5,)],
    ),
    "images and labels": (
        _one({"x": _zeros(50, 3, 8, 8), "y": np.arange(50)}),
        50,
        [(3, 8, 8), ()],
    ),
    "features": (_npz(x=_zeros(2000, 10), y=_zeros(2000)), 2000, [(10,), ()]),
    "a training and a test set": (
        _npz(
            x_train=_zeros(50, 8, 8),
            y_train=np.arange(50),
            x_test=_zeros(50, 8, 8),
            y_test=_zeros(50),
        ),
        50,
        [(8, 8), ()],
    ),
    "labels in another file": (_two_files, 20, [(9, 9, 3), (1, 1, 1)]),
    "nested folders": (
        _many(4, lambda n: {"x": _zeros(10, 6), "y": np.arange(10)}, "site{0}/day/run{0}.h5"),
        40,
        [(6,), ()],
    ),
    "jets": (lambda folder: jets(folder / "a.h5"), 30, [(10,)] * 3 + [()] * 2),
    "fastMRI": (fastmri, 45, [(2, 8, 6), (4, 4)]),
    "ERA5": (lambda folder: era5(folder / "a.nc"), 24, [(5, 6)] * 3 + [()]),
    "years of fields": (_many(3, lambda n: {"fields": _zeros(12, 5, 9, 18)}), 36, [(5, 9, 18)]),
    "robomimic": (lambda folder: robomimic(folder / "a.h5"), 126, [(16, 16, 3), (7,), (3,)]),
    "chunks of actions": (
        lambda folder: robomimic(folder / "a.h5"),
        126,
        [(16, 16, 3), (4, 7), (3,)],
    ),
    "flat episodes": (
        _one({"observations": _zeros(20, 5), "actions": _zeros(20, 2), "terminals": _ENDS}),
        20,
        [(5,), (4, 2), ()],
    ),
    "transitions": (
        _groups(
            ["episode_0", "episode_1"],
            lambda n: {"observations": _zeros(7 + n, 5), "actions": _zeros(6 + n, 2)},
        ),
        13,
        [(5,), (2,)],
    ),
    "a sensor": (_one({"time": np.arange(3000), "value": _zeros(3000)}), 2937, [(64,), ()]),
    "tokens": (_npz(tokens=_zeros(5000, dtype="u2")), 4937, [(64,)]),
    "a recording": (_one({"eeg": _zeros(8, 5000)}), 4937, [(64, 8)]),
    "simulations": (_one({"u": _zeros(6, 9, 4, 4), "viscosity": _zeros(6)}), 54, [(4, 4), ()]),
    "volumes": (
        _many(
            2, lambda n: {"image": _zeros(2, 70, 64, 64), "label": _zeros(70, 64, 64, dtype="u1")}
        ),
        4,
        [(2, 64, 64, 64), (64, 64, 64)],
    ),
    "one volume": (
        _one({"raw": _zeros(40, 80, 80, dtype="u1"), "label": _zeros(40, 80, 80, dtype="u1")}),
        4,
        [(40, 64, 64)] * 2,
    ),
    "a file for each sample": (_many(7, lambda n: {"data": _zeros(100)}), 7, [(100,)]),
    "clips": (lambda folder: clips(folder / "a.h5"), 8, [(3, 4)]),
    "sequences": (_one({"tokens": np.arange(9), "offsets": [0, 4, 9]}), 2, [(4,)]),
    "hits": (_one({"hits": _zeros(9, 3), "n_hits": [4, 5], "energy": [1.0, 2.0]}), 2, [(4, 3), ()]),
}
