"""Remote files are indexed in few requests, and lead only to the files beside them."""

import os
import time

import h5py
import numpy as np
import pytest

import h5feed
from h5feed import Field, FormatError, ItemDataset, RowDataset
from oracle import assert_equal, assert_same, assert_travels, corpus, numbers, write_h5

pytestmark = pytest.mark.filterwarnings("ignore::h5feed.FallbackWarning")

X = numbers((30, 40))


@pytest.fixture
def round_trips(monkeypatch):
    """A list that gains an element each time that indexing waits for the server."""
    from h5feed.storage.remote.objects import RemoteObject

    waits, read = [], RemoteObject.read
    monkeypatch.setattr(RemoteObject, "read", lambda *x: (x[1] and waits.append(x[1])) or read(*x))
    return waits


@pytest.mark.parametrize(("libver", "limit"), [("earliest", None), ("latest", None), ("latest", 0)])
def test_many_chunks_take_few_round_trips(web, tmp_path, round_trips, libver, limit):
    x = numbers((20_000, 16, 16))
    options = {"chunks": (1, 16, 16), "maxshape": (len(x) if limit == 0 else None, 16, 16)}
    ds = RowDataset(web.url(write_h5(tmp_path / "a.h5", {"x": x}, libver, **options)))
    assert len(round_trips) <= 16
    assert_equal(ds[::999], x[::999])


@pytest.mark.parametrize("kind", ["earliest", "latest", "chunked", "npz"])
def test_many_arrays_take_few_round_trips(web, tmp_path, round_trips, kind):
    arrays = {f"item{n}": np.full(9000, n, "f8") for n in range(600)}
    if kind == "npz":
        np.savez(path := tmp_path / "a.npz", **arrays)
    else:
        options = {"chunks": (4500,)} if kind == "chunked" else {"libver": kind}
        path = write_h5(tmp_path / "a.h5", arrays, **options)
    ds = ItemDataset(web.url(path), keys="item*")
    assert len(round_trips) <= 30
    assert_equal(ds[::77], np.stack(list(arrays.values())[::77]))


def test_one_array_among_many_takes_few_requests(web, tmp_path):
    path = write_h5(tmp_path / "a.h5", {f"item{n}": np.full(900, n) for n in range(3000)})
    assert RowDataset(web.url(path), "item1500")[7] == 1500
    assert len(web.requests) < 130


def test_many_files_are_asked_for_together(web, tmp_path):
    urls = [web.url(write_h5(tmp_path / f"{n}.h5", {"x": X + n})) for n in range(20)]

    def wait_for_all(handler):
        deadline = time.monotonic() + 20
        while len({each.path for each in web.requests}) < len(urls):
            if time.monotonic() > deadline:
                return handler.reply(404)
            time.sleep(0.01)

    web.intercept = wait_for_all
    assert len(RowDataset(urls)) == 20 * len(X)
    assert len(web.requests) == 2 * len(urls)


def test_the_index_cache_is_used_until_the_object_changes(web, served, tmp_path):
    assert_travels(lambda **more: RowDataset(served.url, "y", **more), tmp_path)
    web.sent = 0
    RowDataset(served.url, "y", index_cache=tmp_path / "travels.index")
    assert web.sent == 1
    write_h5(served.path, {"y": served.y[::-1], "x": served.x})
    assert RowDataset(served.url, "y", index_cache=tmp_path / "travels.index")[0] == served.y[-1]


def test_nothing_is_reused_from_a_server_that_gives_no_version(web, served, tmp_path):
    web.intercept = lambda x: x.send_file(x.seen.path, {"ETag": None, "Last-Modified": None})
    RowDataset(served.url, "y", index_cache=tmp_path / "index")
    write_h5(served.path, {"y": served.y, "x": served.x})
    assert_equal(RowDataset(served.url, "y", index_cache=tmp_path / "index")[:], served.y)


def test_urls_that_differ_only_in_their_queries(web, tmp_path):
    for n in range(3):
        write_h5(tmp_path / f"{n}.h5", {"x": X + n})
    web.intercept = lambda x: x.send_file(f"{tmp_path}/{x.seen.query[-1]}.h5", {"ETag": '"1"'})
    urls, cache = [f"{web.base}/download?id={n}" for n in range(3)], tmp_path / "index"
    ds = RowDataset(urls[:2])
    assert_equal(ds[:], np.concatenate([X, X + 1]))
    assert len(set(ds.files)) == 2
    assert "id=" not in repr(ds.files)
    for n in range(2):
        ds = RowDataset(urls[n], ("x", Field("x", file=urls[2])), index_cache=cache)
        assert_equal(ds[:], [X + n, X + 2])
        assert_equal(ds.with_fields(Field("x", decode=False))[:], X + n)


def linked(tmp_path, name):
    """A file whose arrays are in `name`. It also has a decoy where they are in that file."""
    os.makedirs(tmp_path / "data/below", exist_ok=True)
    with h5py.File(tmp_path / "data/main.h5", "w") as file:
        file["g/x"] = X * 0
        file["link"], file["soft"] = h5py.ExternalLink(name, "/g"), h5py.SoftLink("/link/x")
        layout = h5py.VirtualLayout(X.shape, X.dtype)
        layout[:] = h5py.VirtualSource(name, "g/x", X.shape)
        file.create_virtual_dataset("virtual", layout)
        file.create_dataset("raw", X.shape, X.dtype, external=[(f"{name}.raw", 0, X.nbytes)])
    write_h5(tmp_path / "data" / name, {"g/x": X})
    X.tofile(tmp_path / "data" / f"{name}.raw")
    return tmp_path / "data/main.h5"


@pytest.mark.parametrize("key", ["link/x", "soft", "virtual", "raw"])
@pytest.mark.parametrize("name", ["other.h5", "below/a b#?.h5"])
def test_files_beside_and_below_are_followed(web, tmp_path, native, key, name):
    url = web.url(linked(tmp_path, name))
    assert_same(h5feed.open(url, native=native)[key][:], X)
    assert_equal(RowDataset(url, key, native=native)[:], X)
    assert_travels(lambda **more: RowDataset(url, key, native=native, **more), tmp_path)


@pytest.mark.parametrize("key", ["link/x", "soft", "virtual", "raw"])
@pytest.mark.parametrize("name", ["../other.h5", "{folder}/other.h5", "below/../../other.h5"])
def test_no_other_file_is_followed(web, tmp_path, monkeypatch, native, key, name):
    path = linked(tmp_path, name.format(folder=tmp_path))
    monkeypatch.chdir(path.parent)
    url = web.url(path)
    for read in (lambda: h5feed.open(url, native=native)[key][:], lambda: RowDataset(url, key)[:]):
        with pytest.raises((KeyError, FormatError), match="only to files beside or below"):
            read()
    assert {each.path for each in web.requests} == {str(path)}


@pytest.mark.parametrize("key", ["link/x", "virtual", "raw"])
def test_a_missing_file_is_not_looked_for_on_the_disk(web, tmp_path, monkeypatch, native, key):
    path = linked(tmp_path, "other.h5")
    monkeypatch.chdir(path.parent)
    web.intercept = lambda handler: "other" in handler.seen.path and handler.reply(404)
    with pytest.raises((KeyError, FormatError), match=r"other\.h5.* is missing"):
        RowDataset(web.url(path), key, native=native)[:]


def test_a_virtual_dataset_that_only_h5py_could_read_is_refused(web, tmp_path):
    write_h5(tmp_path / "other.h5", {"x": X})
    layout = h5py.VirtualLayout(X.shape, X.dtype, maxshape=(None, 40))
    source = h5py.VirtualSource("other.h5", "x", X.shape, maxshape=(None, 40))
    layout[: h5py.h5s.UNLIMITED] = source[: h5py.h5s.UNLIMITED]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    with pytest.raises(FormatError, match="download the files first"):
        RowDataset(web.url(tmp_path / "a.h5"), "x")[:]


@pytest.mark.parametrize(
    "path", corpus("*.h5", "*.hdf5", "*.nc", "*.mat", "*.npz")[::4], ids=os.path.basename
)
def test_public_files_are_verified_as_on_a_disk(web, cli, path):
    if cli("verify", path).code == 0:
        result = cli("verify", web.url(path))
        assert result.code == 0 or "download" in (result.out + result.err).lower()


@pytest.mark.parametrize("name", ["sku", "st", "token"])
def test_any_part_of_an_unsigned_query_may_name_the_file(web, tmp_path, name):
    for n in range(2):
        write_h5(tmp_path / f"{n}.h5", {"x": X + n})
    web.intercept = lambda x: x.send_file(
        f"{tmp_path}/{x.seen.query[-1]}.h5", {"ETag": '"1"'}, ranges=False
    )
    urls = [f"{web.base}/download?{name}={n}" for n in range(2)]
    ds = RowDataset(urls, ("x", Field("x", file=urls[::-1])), stage=tmp_path / "stage")
    assert_equal(ds[:], [np.concatenate([X, X + 1]), np.concatenate([X + 1, X])])


def test_a_new_signature_keeps_the_index_cache(web, served, tmp_path):
    for n in range(2):
        web.sent = 0
        RowDataset(
            f"{served.url}?X-Amz-Date={n}&X-Amz-Signature={n}", "y", index_cache=tmp_path / "i"
        )
    assert web.sent == 1


def test_without_versions_links_are_known_and_copies_are_kept(web, tmp_path):
    web.intercept = lambda x: x.send_file(x.seen.path, {"ETag": None, "Last-Modified": None})
    paths = [write_h5(tmp_path / f"{n}.h5", {"x": X + n}) for n in range(2)]
    with h5py.File(tmp_path / "link.h5", "w") as file:
        file["x"] = h5py.ExternalLink("1.h5", "x")
    ds = RowDataset([*map(web.url, [*paths, tmp_path / "link.h5"])], "x")
    for seed in range(4):
        first, second = (
            set(x[:].ravel().tolist()) for x in ds.split([0.5, 0.5], by="file", seed=seed)
        )
        assert first == set(X.ravel().tolist()) or second == set(X.ravel().tolist())
    bare = {"ETag": None, "Last-Modified": None}
    web.intercept = lambda x: x.send_file(x.seen.path, bare, ranges=False)
    for ds in [RowDataset(web.url(paths[0]), stage=tmp_path / "stage") for _ in range(2)]:
        ds.close()
        assert_equal(ds[:], X)
