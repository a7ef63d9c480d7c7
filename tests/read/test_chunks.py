import ctypes
import itertools
import os
import zlib
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np
import pytest

import h5feed
from builders import FILTERS, PLUGINS, write_chunked
from h5feed import Field, RowDataset
from oracle import (
    assert_equal,
    assert_matches_h5py,
    bytes_read,
    numbers,
    patch,
    run_python,
    write_h5,
)


def chunk_info(path, corner):
    with h5py.File(path) as file:
        return file["x"].id.get_chunk_info_by_coord(corner)


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize("user_block", [None, 512])
@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("chunks", [(1, 7, 5), (4, 3, 2), (11, 7, 5), (16, 8, 8)])
def test_chunks_of_any_shape_are_native(tmp_path, libver, user_block, compression, chunks):
    options = {"chunks": chunks, "compression": compression, "maxshape": (None, 8, 8)}
    path = write_h5(tmp_path / "a.h5", {"x": numbers((11, 7, 5))}, libver, user_block, **options)
    assert_matches_h5py(path, native=True)


def orders(names, *lengths):
    return [order for n in lengths for order in itertools.permutations(names, n)]


@pytest.mark.parametrize(
    "names",
    # Bitshuffle takes only whole elements, which another filter's output need not be.
    [order for order in orders(FILTERS, 1, 2) if order[1:] != ("bitshuffle",)]
    + orders(["gzip", "shuffle", "fletcher", "lzf"], 4)
    + orders(["zstd", "shuffle", "fletcher", "lz4", "blosc"], 5)[::7],
    ids="+".join,
)
def test_filters_are_undone_in_any_order(tmp_path, names):
    values = numbers((12, 210), "f8")  # eight does not divide a chunk with its checksum
    path = write_chunked(tmp_path / "a.h5", values, (3, 70), *map(FILTERS.get, names))
    assert_matches_h5py(path, native=True)


@pytest.mark.parametrize("first", [name for name in FILTERS if name != "bitshuffle"])
def test_bitshuffle_after_another_filter(tmp_path, first):
    values = numbers((12, 210), "u1") // 30
    path = write_chunked(tmp_path / "a.h5", values, (3, 70), FILTERS[first], FILTERS["bitshuffle"])
    assert_matches_h5py(path, native=True)


@pytest.mark.parametrize("name", PLUGINS)
def test_the_plugins_codecs_are_native(tmp_path, name):
    """If this fails, hdf5plugin's libraries may have stopped exporting a codec's functions."""
    noise = np.random.default_rng(0).integers(0, 256, (4, 3001), "u1")
    for dtype in ("u1", ">i2", "f8", "S3"):
        for values in (numbers((7, 3001), dtype), noise.astype(dtype), numbers((2, 3), dtype)):
            chunks = (2, values.shape[1])
            path = write_h5(tmp_path / "a.h5", {"x": values}, chunks=chunks, **PLUGINS[name])
            array = h5feed.open(path)["x"]
            assert array.native, array.explain()
            np.testing.assert_array_equal(array[:], values)


def test_a_codec_that_does_not_load_leaves_its_arrays_to_h5py(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"x": np.zeros(5000) + 3}, **hdf5plugin.Zstd())
    script = """
        import sys, warnings, h5feed
        from h5feed.formats import codecs
        warnings.simplefilter("ignore")
        if sys.argv[3] == "broken":
            codecs._PLUGINS[32015] = "libh5bzip2"
        ds = h5feed.RowDataset(sys.argv[1], index_cache=sys.argv[2])
        print(ds[7].item(), ds.explain())
    """
    for state in ("broken", "whole", "broken"):  # each must rebuild the cache of the one before
        text = run_python(script, path, tmp_path / "index", state)
        assert text.startswith("3.0 ")
        assert ("does not export ZSTD" if state == "broken" else "zstd; native") in text


@pytest.mark.parametrize("compression", ["gzip", "lzf"])
def test_incompressible_chunks(tmp_path, compression):
    values = np.random.default_rng(0).integers(0, 256, (8, 99), "u1")
    values[4:] = 0
    path = write_h5(tmp_path / "a.h5", {"x": values}, chunks=(2, 99), compression=compression)
    assert chunk_info(path, (0, 0)).size >= 198
    assert_matches_h5py(path, native=True)


def test_a_chunk_skips_the_filters_in_its_mask(tmp_path):
    x = numbers((8, 10), "i4")
    path = write_h5(tmp_path / "a.h5", {"x": x}, chunks=(2, 10), compression="gzip", shuffle=True)
    with h5py.File(path, "a") as file:
        write = file["x"].id.write_direct_chunk
        write((0, 0), zlib.compress(x[:2].tobytes()), filter_mask=1)
        write((2, 0), x[2:4].view("u1").reshape(-1, 4).T.tobytes(), filter_mask=2)
        write((4, 0), x[4:6].tobytes(), filter_mask=3)
    np.testing.assert_array_equal(assert_matches_h5py(path, native=True)[:], x)


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize(
    ("dtype", "fill"),
    [("f4", None), (">i4", 258), ("S5", b"ab"), ([("a", "u1"), ("b", ">i2")], (1, 2))],
)
def test_missing_chunks_read_as_h5py_reads_them(tmp_path, dtype, fill, compression):
    fill = fill if fill is None else np.array(fill, dtype)[()]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        options = {"chunks": (4, 4), "fillvalue": fill, "compression": compression}
        x = file.create_dataset("x", (12, 12), dtype, **options)
        x[9:], x[1, 5:7] = numbers((3, 12), dtype), numbers(2, dtype)  # not in the grid's order
        file.create_dataset("never", (5, 5), dtype, **options)
    assert_matches_h5py(tmp_path / "a.h5", native=True)
    assert_matches_h5py(tmp_path / "a.h5", "never", native=True)


@pytest.mark.parametrize(("libver", "native"), [("earliest", True), ("latest", False)])
def test_a_later_unlimited_axis_falls_back_in_the_new_format(tmp_path, libver, native):
    options = {"chunks": (2, 2), "maxshape": (6, None)}
    path = write_h5(tmp_path / "a.h5", {"x": numbers((6, 6))}, libver, **options)
    assert_matches_h5py(path, native=native)


def test_edge_chunks_that_were_stored_unfiltered_fall_back(tmp_path):
    def leave_edges_raw(creation):
        library = ctypes.CDLL(h5py.defs.__file__)  # h5py has no wrapper for this option
        assert library.H5Pset_chunk_opts(ctypes.c_int64(creation.id), 2) >= 0

    values = numbers((10, 6), "i4")
    path = write_chunked(tmp_path / "a.h5", values, (4, 4), FILTERS["shuffle"], leave_edges_raw)
    np.testing.assert_array_equal(assert_matches_h5py(path, native=False)[:], values)
    assert_matches_h5py(
        write_chunked(tmp_path / "b.h5", values, (4, 4), FILTERS["shuffle"]), native=True
    )


@pytest.mark.parametrize(
    "options", [{"scaleoffset": 0}, hdf5plugin.BZip2()], ids=["scale-offset", "bzip2"]
)
def test_other_filters_fall_back(tmp_path, options):
    path = write_h5(tmp_path / "a.h5", {"x": numbers((40, 300), "i4")}, chunks=(8, 300), **options)
    assert_matches_h5py(path, native=False)


def test_a_plugin_is_loaded_or_else_named(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"x": np.zeros(5000) + 3}, **hdf5plugin.Zstd())
    script = """
        import sys, h5feed
        if sys.argv[2] == "absent":
            sys.modules["hdf5plugin"] = None
        try:
            print(h5feed.open(sys.argv[1])["x"][7])
        except h5feed.FormatError as error:
            print(error)
    """
    assert run_python(script, path, "installed") == "3.0\n"
    message = run_python(script, path, "absent")
    assert "zstd (32015)" in message and "pip install hdf5plugin" in message


@pytest.mark.parametrize("name", ["gzip", "fletcher", "lzf", "zstd"])
def test_a_damaged_chunk_is_named(tmp_path, name):
    values = numbers((8, 200), "i4")
    path = write_chunked(tmp_path / "a.h5", values, (4, 100), FILTERS[name])
    patch(path, chunk_info(path, (4, 100)).byte_offset, b"\xff" * 9)
    array = h5feed.open(path)["x"]
    with pytest.raises(h5feed.FormatError, match=r'a\.h5: "x" \(chunk at \(4, 100\)\) is damaged'):
        array[5]
    np.testing.assert_array_equal(array[:, :100], values[:, :100])


@pytest.mark.parametrize("size", [0, 399, 401, 10_000_000])
@pytest.mark.parametrize("compression", ["gzip", "lzf"])
def test_a_chunk_that_decodes_to_the_wrong_size_is_refused(tmp_path, compression, size):
    path = write_h5(
        tmp_path / "a.h5", {"x": np.ones(800, "u1")}, chunks=(400,), compression=compression
    )
    literals = b"\0a" * min(size, 5000) or b"\0"
    with h5py.File(path, "a") as file:
        stored = zlib.compress(bytes(size)) if compression == "gzip" else literals
        file["x"].id.write_direct_chunk((400,), stored)
    with pytest.raises(h5feed.FormatError, match=r"chunk at \(400,\)"):
        h5feed.open(path)["x"][400]


@pytest.mark.parametrize(("budget", "times"), [("0", 2), ("", 1)])
def test_a_chunk_is_decoded_once_a_batch_or_once_while_cached(tmp_path, monkeypatch, budget, times):
    monkeypatch.setenv("H5FEED_CACHE_BYTES", budget)
    path = write_h5(
        tmp_path / "a.h5", {"x": numbers((100, 5000))}, chunks=(100, 5000), compression=1
    )
    ds, before = RowDataset(path, ("x", Field("x", shift=1))), bytes_read()
    for _ in range(2):
        ds[[5, 90, 5, 40]]
    assert round((bytes_read() - before) / chunk_info(path, (0, 0)).size) == times


@pytest.mark.filterwarnings("ignore::h5feed.FallbackWarning")
@pytest.mark.parametrize("chunks", [None, (50, 100_000)])
def test_fields_on_one_array_share_one_read(tmp_path, monkeypatch, native, chunks):
    monkeypatch.setenv("H5FEED_CACHE_BYTES", "0")
    noise = np.random.default_rng(0).bytes(200 * 300_000)
    jets = np.frombuffer(noise, "u1,u1,u1").reshape(200, -1)
    options = {"chunks": chunks, **PLUGINS["lz4"]} if chunks else {}
    path = write_h5(tmp_path / "a.h5", {"x": jets}, **options)
    fields = tuple(Field("x", columns=[name]) for name in jets.dtype.names)
    ds = RowDataset(path, fields, native=native)
    rows = [3, 199, 7, 8, 9, 150, 3]
    ds[60]
    before = bytes_read()
    batch = ds[rows]
    assert bytes_read() - before < 1.1 * (100 if chunks else len(rows)) * jets[0].nbytes
    assert_equal([each[..., 0] for each in batch], [jets[n][rows] for n in jets.dtype.names])


def test_only_the_wanted_part_of_an_unfiltered_chunk_is_read(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"x": numbers((100, 5000))}, chunks=(100, 2500))
    array, before = h5feed.open(path)["x"], bytes_read()
    assert array[50].nbytes * 2 > bytes_read() - before


def test_a_bad_budget_is_named(train, monkeypatch):
    monkeypatch.setenv("H5FEED_CACHE_BYTES", "1GB")
    with pytest.raises(ValueError, match="H5FEED_CACHE_BYTES is '1GB'"):
        RowDataset(train.path, "x")[:2]


def test_five_hundred_compressed_files_share_one_budget(tmp_path):
    first = write_h5(
        tmp_path / "0.h5", {"x": np.ones((16, 65536), "u1")}, chunks=(8, 65536), compression=1
    )
    for i in range(1, 500):
        (tmp_path / f"{i}.h5").write_bytes(first.read_bytes())
    script = """
        import sys, h5feed
        def private():
            return int(open("/proc/self/status").read().split("RssAnon:")[1].split()[0]) >> 10
        loader = h5feed.Loader(h5feed.RowDataset(sys.argv[1]), 16, shuffle=True, num_threads=2)
        before = private()
        print(max(private() for batch in loader if batch[:, -1].all()) - before)
    """
    environment = {**os.environ, "H5FEED_CACHE_BYTES": str(32 << 20)}
    assert int(run_python(script, tmp_path, env=environment)) < 32 + 24


def shared_mappings():
    return {line for line in Path("/proc/self/maps").read_text().splitlines() if " rw-s " in line}


@pytest.mark.parametrize("options", [{"compression": "gzip"}, {"scaleoffset": 0}, {}])
def test_a_cached_field_is_read_once_into_nameless_memory(tmp_path, options):
    x, mappings = numbers((300, 1000), "i4"), shared_mappings()
    ds = RowDataset(write_h5(tmp_path / "a.h5", {"x": x}, **options), Field("x", cache=True))
    before = bytes_read()
    assert_equal(ds[::-1], x[::-1])
    assert bytes_read() - before < 1000
    (added,) = shared_mappings() - mappings
    assert added.endswith("(deleted)")
    assert "shared memory" in ds.explain()


def test_a_field_that_cannot_fit_says_so_before_trying(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (1 << 25, 1 << 20), "f4", compression="gzip", fillvalue=0)
    with pytest.raises(MemoryError, match=r'a\.h5: "x" needs 128\.0 TiB.*h5feed repack'):
        RowDataset(tmp_path / "a.h5", Field("x", cache=True))


def test_explain_gives_the_waste_and_the_remedy(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"x": numbers((100, 6))}, chunks=(50, 3), compression="gzip")
    for text in (h5feed.open(path)["x"].explain(), RowDataset(path).explain()):
        assert "decodes 50.0 bytes per byte" in text
        assert "BlockShuffleSampler" in text


@pytest.mark.parametrize("dtype", ["f4", "S2"])
def test_a_resizable_array_with_no_rows_yet(tmp_path, dtype):
    path = write_h5(tmp_path / "a.h5", {"x": np.zeros(0, dtype)}, maxshape=(None,))
    assert_matches_h5py(path, native=True)
