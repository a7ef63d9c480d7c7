"""A fault that passes is retried. Any other is an error, and none gives a wrong byte."""

import base64
import itertools
import os
import random
import signal
import socket
import ssl
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import trustme

import h5feed
from h5feed import FileChangedError, FormatError, Loader, RowDataset
from oracle import assert_equal, assert_same, in_fork, numbers, write_h5
from web import Signer, Web

pytestmark = pytest.mark.filterwarnings("ignore::h5feed.FallbackWarning")

FAULTS = {
    "503": lambda handler: handler.reply(503, body=b"slow down"),
    "429": lambda handler: handler.reply(429),
    "403": lambda handler: handler.reply(403),
    "cut": lambda handler: handler.send_file(handler.seen.path, cut=True),
    "hung up": lambda handler: handler.connection.shutdown(socket.SHUT_RDWR) or True,
    "other range": lambda handler: handler.send_file(handler.seen.path, shift=1),
    "no range": lambda handler: handler.send_file(handler.seen.path, ranges=False),
    "encoded": lambda handler: handler.send_file(handler.seen.path, {"Content-Encoding": "gzip"}),
}


def test_every_sample_is_right_when_one_request_in_twenty_fails(web, tmp_path):
    """H5FEED_TEST_SAMPLES=100000 makes it a long test."""
    x = numbers((4000, 64, 64), "i2")
    path = write_h5(tmp_path / "a.h5", {"x": x, "y": np.arange(len(x))})
    draws, faults = random.Random(0), [FAULTS[each] for each in FAULTS if each != "no range"]
    with Web() as store:
        signer = Signer(web, store)
        ds = RowDataset(web.url(path), ("x", "y"))
        accepted, failed = itertools.count(1), []

        def intercept(handler):
            if signer.refuses(handler):
                failed.append(handler.seen)
                return True
            if next(accepted) % 1000 == 0:
                signer.expire()
            if draws.random() >= 0.05:
                return False
            failed.append(handler.seen)
            return draws.choice(faults)(handler)

        store.intercept = intercept
        loader, retries = Loader(ds, 32, shuffle=True), 0
        for _ in range(int(os.environ.get("H5FEED_TEST_SAMPLES", len(x))) // len(x)):
            for got, rows in loader:
                assert_equal(got, x[rows])
            retries += loader.stats().retries
    # An expiry fails all the requests in flight, so only the server knows how many failed.
    assert 100 < retries < 2 * len(failed)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_that_passes_is_retried(web, served, native, fault):
    ds = RowDataset(served.url, "x", native=native)
    left = [fault] * 3
    web.intercept = lambda handler: (
        handler.command == "GET" and left and FAULTS[left.pop()](handler)
    )
    assert_equal(ds[[300]], served.x[[300]])
    assert not left


@pytest.mark.parametrize(
    ("fault", "kind", "message"),
    [
        ("503", ConnectionError, "503 Service Unavailable, in .* attempts. Try again later"),
        ("403", PermissionError, "403 Forbidden. Pass credentials"),
        ("cut", ConnectionError, "Check the URL and the network"),
        ("other range", FormatError, "does not hold the range"),
        ("no range", FormatError, "ignores requests for ranges.*stage="),
        ("encoded", FormatError, "compressed for the transfer"),
    ],
)
def test_a_fault_that_lasts_is_explained(web, served, impatient, native, fault, kind, message):
    ds = RowDataset(served.url, "x", native=native)
    web.intercept = lambda handler: handler.command == "GET" and FAULTS[fault](handler)
    with pytest.raises(kind, match=rf"train\.h5.*{message}"):
        ds[[300]]
    web.intercept = lambda _: False
    assert_equal(ds[[300]], served.x[[300]])


@pytest.mark.parametrize(
    ("status", "kind"), [(401, PermissionError), (403, PermissionError), (404, FileNotFoundError)]
)
def test_a_refusal_comes_at_once(web, served, status, kind):
    web.intercept = lambda handler: handler.reply(status)
    with pytest.raises(kind, match=rf"train\.h5 cannot be read: the server answered {status}"):
        RowDataset(served.url)
    assert len(web.requests) == 2


def test_a_server_that_is_not_there(served):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        urls = [f"http://127.0.0.1:{unused.getsockname()[1]}/{n}.h5" for n in range(1000)]
        with pytest.raises(ConnectionError, match=r"0\.h5 cannot be read: .*onnect"):
            RowDataset(urls)


def test_a_failure_while_indexing_is_not_taken_for_a_missing_array(web, tmp_path, impatient):
    arrays = {f"g{n}/x": np.zeros(50_000) for n in range(60)}
    url = web.url(write_h5(tmp_path / "a.h5", arrays))
    file = h5feed.open(url)
    web.intercept = FAULTS["503"]
    with pytest.raises(ConnectionError, match="503"):
        assert "g59/x" in file
    web.intercept = lambda _: False
    assert "g59/x" in file


def test_a_stalled_request_is_made_again(web, served, impatient):
    ds, left = RowDataset(served.url, "x"), [1]
    web.intercept = lambda handler: left and left.pop() and handler.stall()
    assert_equal(ds[300], served.x[300])
    web.intercept = lambda handler: handler.stall()
    with pytest.raises(ConnectionError, match=r"train\.h5.*stalled"):
        ds[300]


def test_retry_after_is_honoured(web, served):
    ds, times = RowDataset(served.url, "x"), []

    def intercept(handler):
        times.append(time.monotonic())
        return len(times) == 1 and handler.reply(429, {"Retry-After": 1})

    web.intercept = intercept
    assert_equal(ds[300], served.x[300])
    assert times[1] - times[0] >= 1


@pytest.mark.parametrize(
    "headers", [{}, {"ETag": None}, {"ETag": 'W/"1"'}], ids=["tag", "time", "weak tag"]
)
def test_a_replaced_object_is_never_read(web, served, native, headers):
    web.intercept = lambda handler: handler.send_file(handler.seen.path, headers)
    ds = RowDataset(served.url, "x", native=native)
    assert_equal(ds[[300]], served.x[[300]])
    write_h5(served.path, {"x": served.x + 1, "y": served.y})
    os.utime(served.path, (1, 1))
    headers = {"ETag": 'W/"2"'} if headers.get("ETag") else headers
    with pytest.raises(FileChangedError, match=r"train\.h5.*replaced"):
        ds[[300]]


def test_a_deleted_object(served):
    ds = RowDataset(served.url, "x")
    os.remove(served.path)
    with pytest.raises(FileChangedError, match="deleted"):
        ds[300]


def test_a_redirect_is_resolved_once_and_again_when_it_expires(web, served):
    with Web() as store:
        signer = Signer(web, store)
        ds = RowDataset(served.url, "x", storage_options={"headers": {"X-Token": "hush"}})
        assert_equal(ds[::8], served.x[::8])
        assert signer.resolves == 1
        signer.expire()
        assert_equal(ds[::8], served.x[::8])
        assert signer.resolves == 2
    assert all(each.headers["X-Token"] and not each.headers["Range"] for each in web.requests)
    assert not any(each.headers["X-Token"] for each in store.requests)


def test_a_server_that_redirects_only_get_requests(web, served):
    with Web() as store:
        signer = Signer(web, store)
        web.intercept = lambda x: x.reply(405) if x.command == "HEAD" else signer.redirect(x)
        assert_equal(RowDataset(served.url, "x")[::8], served.x[::8])


@pytest.mark.parametrize(
    ("location", "message"), [("file://{path}", "neither HTTP nor"), ("{url}", "more than 10")]
)
def test_redirects_that_are_not_followed(web, served, location, message):
    web.intercept = lambda x: x.reply(302, {"Location": location.format(**vars(served))})
    with pytest.raises(ConnectionError, match=message):
        RowDataset(served.url, "x")


@pytest.fixture
def secure(tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with Web(context) as server:
        yield server


def test_certificates_are_verified(secure, served, tmp_path, monkeypatch):
    with pytest.raises(ConnectionError, match=r"could not be verified.*SSL_CERT_FILE"):
        RowDataset(secure.url(served.path), "x")
    assert not secure.requests
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    assert_equal(RowDataset(secure.url(served.path), "x")[::8], served.x[::8])
    with pytest.raises(ConnectionError, match="could not be verified"):
        RowDataset(secure.url(served.path).replace("127.0.0.1", "localhost"), "x")


def test_no_redirect_leaves_https(secure, web, served, tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    Signer(secure, web)
    with pytest.raises(ConnectionError, match="from HTTPS to unencrypted HTTP"):
        RowDataset(secure.url(served.path), "x")
    assert not web.requests


def test_forks_during_transfers_neither_hang_nor_mix_replies(secure, served, tmp_path, monkeypatch):
    """H5FEED_TEST_FORKS=500 makes it a long test."""
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    ds, done, wrong = RowDataset(secure.url(served.path), "x"), threading.Event(), []

    def keep_reading():
        while not done.is_set():
            wrong.append(not np.array_equal(ds[::50], served.x[::50]))

    (thread := threading.Thread(target=keep_reading)).start()
    try:
        for n in range(int(os.environ.get("H5FEED_TEST_FORKS", 25))):
            rows = [n % 400, (n + 200) % 400]
            assert_same(in_fork(lambda rows=rows: ds[rows].numpy()), served.x[rows])
    finally:
        done.set()
        thread.join()
    assert wrong
    assert not any(wrong)


def test_an_interrupt_ends_each_kind_of_wait_and_the_program(web, served):
    script = """if True:
        import signal, sys, warnings, h5feed
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        warnings.simplefilter("ignore")
        url = sys.argv[1]
        native, other = (h5feed.RowDataset(url, "x", native=each) for each in (True, False))
        batches = iter(h5feed.Loader(native, 4))
        jobs = [lambda: native[9], lambda: native[::9], lambda: other[9], lambda: next(batches)]
        jobs += [lambda: h5feed.RowDataset([url, url + "?b"]), lambda: list(h5feed.Loader(other))]
        print(flush=True), input()
        for job in jobs:
            try:
                job()
            except KeyboardInterrupt:
                print("interrupted", flush=True)
    """
    command, pipe = [sys.executable, "-c", script, served.url], subprocess.PIPE
    environment = {**os.environ, "H5FEED_RETRY_SECONDS": "3000"}  # so only the signal ends a wait
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment) as child:
        try:
            child.stdout.readline()
            web.intercept = lambda handler: handler.stall()
            print(file=child.stdin, flush=True)
            for _ in range(6):
                time.sleep(0.5)
                child.send_signal(signal.SIGINT)
                assert child.stdout.readline() == "interrupted\n"
            assert child.wait(60) == 0
        finally:
            child.kill()


def test_a_loader_goes_on_after_an_interrupt(web, served):
    loader, release = Loader(RowDataset(served.url, "x"), 100), threading.Event()
    web.intercept = lambda _: not release.wait()
    batches = iter(loader)
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    threading.Timer(0.3, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1]).start()
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    signal.signal(signal.SIGUSR1, before)
    release.set()
    assert_same(np.concatenate(list(batches)), served.x)


@pytest.mark.parametrize("fault", ["503", "hung up"])
def test_a_server_that_cannot_answer_head(web, served, fault):
    web.intercept = lambda handler: handler.command == "HEAD" and FAULTS[fault](handler)
    assert_equal(RowDataset(served.url, "x")[7], served.x[7])


@pytest.mark.parametrize("password", ["hush", "hu/sh", "hu@sh", "hu?s#h"])
def test_a_password_follows_a_redirect_within_its_server(web, served, password):
    web.intercept = lambda x: x.seen.path == "/old" and x.reply(302, {"Location": served.path})
    ds = RowDataset(f"{web.base}/old".replace("//", f"//user:{password}@"), "x")
    assert ds.files == [f"{web.base}/old"]
    expected = f"Basic {base64.b64encode(f'user:{password}'.encode()).decode()}"
    assert {each.headers["Authorization"] for each in web.requests} == {expected}
