"""Everything that works on a disk works from a URL, and shows none of its secrets."""

import json
import os
import pathlib
import pickle
import time
import traceback

import numpy as np
import pytest

import h5feed
from h5feed import BlockShuffleSampler, Column, Field, FormatError, Loader, Origin, RowDataset
from oracle import assert_equal, assert_same, run_python, write_h5


def wait_for_staging(loader):
    for _ in range(3000):
        if (stats := loader.stats()).bytes_staged == stats.bytes_to_stage:
            return time.sleep(0.3)
        time.sleep(0.01)
    raise AssertionError("the files were not staged")


def test_later_epochs_and_runs_read_the_staged_copy(web, served, tmp_path, native):
    for _ in range(2):
        web.sent = 0
        ds = RowDataset(served.url, "x", stage=tmp_path / "stage", native=native)
        loader = Loader(ds, 50)
        assert_same(np.concatenate(list(loader)), served.x)
        wait_for_staging(loader)
        requests = len(web.requests)
        assert_same(np.concatenate(list(loader)), served.x)
        assert len(web.requests) == requests
    assert web.sent == 1


def test_a_staged_copy_that_is_removed_gives_way_to_the_server(served, tmp_path):
    loader = Loader(ds := RowDataset(served.url, "x", stage=tmp_path / "stage"), 50)
    list(loader), wait_for_staging(loader), ds.close()
    for copy in (tmp_path / "stage").glob("*/*.copy"):
        copy.unlink()
    assert_equal(ds[::7], served.x[::7])


def test_a_server_without_ranges_is_downloaded_first(web, served, tmp_path, native):
    web.intercept = lambda handler: handler.send_file(handler.seen.path, ranges=False)
    with pytest.raises(FormatError, match=r"train\.h5 .* ignores requests for ranges.*`stage=`"):
        RowDataset(served.url, "x")
    for _ in range(2):
        ds = RowDataset(served.url, "x", stage=tmp_path / "stage", native=native)
        assert_same(np.concatenate(list(Loader(ds, 50, num_workers=1))), served.x)
    assert sum(each.method == "GET" and not each.headers["Range"] for each in web.requests) == 1


def test_stats_count_requests_and_their_advice_saves_some(web, served):
    ds = RowDataset(served.url, "x")
    web.latency, before = 0.002, len(web.requests)
    list(loader := Loader(ds, 16, shuffle=True))
    assert (loader.stats().requests, loader.stats().retries) == (len(web.requests) - before, 0)
    assert "`block_size` times `buffer_blocks` is the batch size" in repr(loader.stats())
    sampler = BlockShuffleSampler(ds, block_size=8, buffer_blocks=2)
    list(blocks := Loader(ds, 16, sampler=sampler))
    assert blocks.stats().requests < loader.stats().requests / 5


def test_neighbouring_chunks_share_a_request(web, served, tmp_path):
    path = write_h5(tmp_path / "a.h5", {"x": served.x}, chunks=(1, 3000), compression="gzip")
    ds, before = RowDataset(web.url(path)), len(web.requests)
    assert_equal(ds[:100], served.x[:100])
    assert len(web.requests) - before < 10


def test_no_secret_is_shown_or_stored(web, served, tmp_path, cli):
    url = served.url.replace("//", "//user:hush1@") + "?token=hush2"
    options = {"headers": {"X-Key": "hush3\n"}}
    fields = ("x", Origin("file"), Field("y", file=url), Column({url: 7}, per="file"))
    stored = {"index_cache": tmp_path / "out/index", "stage": tmp_path / "out"}
    ds = RowDataset(url, fields, storage_options=options, **stored)
    first = web.requests[0]
    assert (first.query, first.headers["X-Key"]) == ("token=hush2", "hush3")
    assert first.headers["Authorization"].startswith("Basic")
    loader = Loader(ds, 50)
    list(loader), wait_for_staging(loader)
    assert ds[0][1] == ds.files[0] == ds.locate(0)[0] == served.url
    file = h5feed.open(url)
    shown = [ds, ds.explain(), fields, loader.stats(), pickle.dumps(loader.state_dict())]
    shown += [file, file["x"], cli("inspect", url), cli("verify", "--json", url)]
    shown += [(path, path.is_file() and path.read_bytes()) for path in tmp_path.glob("out/**/*")]
    web.intercept = lambda handler: handler.reply(403, body=handler.path.encode())
    shown += [cli(command, url) for command in ("inspect", "verify", "bench")]
    shown.append(cli("repack", url, tmp_path / "copy.h5"))
    for job in (
        lambda: file["x"][5],
        lambda: RowDataset(url, storage_options=options),
        lambda: RowDataset(served.path, "x", stage=url),
        lambda: RowDataset(url.replace("http", "ftp")),
        lambda: RowDataset(url, storage_options={"headers": {"X-Key": "a\nhush3"}}),
        lambda: h5feed.open(url, "w"),
        lambda: h5feed.open(url, options),
        lambda: RowDataset([[url]]),
        lambda: RowDataset(served.path, url),
        lambda: RowDataset(f'"{url}"'),
        lambda: ds.find(file=url.replace("train", "test"), row=0),
    ):
        with pytest.raises((OSError, ValueError, LookupError, TypeError)) as failure:
            job()
        shown += [each for each in traceback.format_exception(failure.value) if "File " not in each]
    assert "hush" not in repr(shown)


@pytest.mark.parametrize(
    "typed",
    [lambda url: f" {url}\r\n", pathlib.Path, lambda url: f"HTTP{url[4:]}#x", lambda x: [x]],
)
def test_urls_as_people_type_them(web, tmp_path, typed):
    path = write_h5(tmp_path / "größe 1.h5", {"x": np.arange(5)})
    assert_equal(RowDataset(typed(f"{web.base}{path}"))[:], np.arange(5))


def test_urls_and_paths_in_one_list(served):
    ds = RowDataset([served.url, served.path], "y")
    loader = Loader(ds, 400)
    assert_equal(list(loader), [served.y, served.y])
    assert loader.state_dict()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("http://127.0.0.1:1/*.h5", "no way to list files"),
        ("ftp://127.0.0.1/a.h5", "scheme that h5feed does not read"),
        ("file:///tmp/a.h5", "without `file://`"),
    ],
)
def test_names_that_cannot_be_read(name, message):
    with pytest.raises(ValueError, match=message):
        RowDataset(name)


def test_a_missing_package_gives_its_install_command(served):
    script = """
        import sys
        sys.modules.update(pycurl=None, s3fs=None, fsspec=None)
        import h5feed
        assert len(h5feed.RowDataset(sys.argv[1], "x")) == 400
        for name in sys.argv[2:]:
            try:
                h5feed.RowDataset(name)
            except ImportError as error:
                print(str(error).partition("Run ")[2])
    """
    assert run_python(script, served.path, served.url, "s3://bucket/a.h5").splitlines() == [
        '`pip install "h5feed[remote]"`.',
        '`pip install "h5feed[remote]" s3fs`.',
    ]


def test_the_commands_take_urls(served, cli, monkeypatch):
    monkeypatch.setattr("h5feed.cli.bench.comparison._SECONDS", 0.02)
    assert f'"{served.url}",' in cli("inspect", served.url).out
    assert "OK, 2 of 2 arrays match" in cli("verify", served.url).out
    assert json.loads(cli("bench", served.url, "--json", "--batch-size", 8).out)["remote"]


def test_a_program_ends_cleanly_with_files_open_and_requests_in_flight(web, served):
    script = """
        import sys, warnings, h5feed
        warnings.simplefilter("ignore")
        both = [h5feed.RowDataset(sys.argv[1], "x", native=native) for native in (True, False)]
        running = [iter(h5feed.Loader(ds, 4, shuffle=True)) for ds in both]
        print([len(next(each)) for each in running])
    """
    web.latency = 0.01
    assert run_python(script, served.url, env=dict(os.environ)) == "[4, 4]\n"
