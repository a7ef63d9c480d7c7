"""The schemes that go through fsspec's packages.

S3 is tested against a real server, whose address is in H5FEED_TEST_S3. .ci/s3 starts one. For the
others, a stand-in answers as their documents say.
"""

import base64
import json
import os
import pickle
import time
import traceback
import uuid
from urllib.parse import parse_qs

import numpy as np
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from torch.utils.data import DataLoader

from h5feed import Field, FileChangedError, Loader, Origin, RowDataset
from oracle import assert_equal, assert_same, numbers, write_h5
from web import Signer, Web

X = numbers((120, 5000), "i2")
NAMES = ["part 1.h5", "part 2.h5", "part 10.h5"]
SECRET = "testsecret"


@pytest.fixture
def folder(tmp_path):
    os.mkdir(tmp_path / "data")
    for number, name in enumerate(NAMES):
        write_h5(tmp_path / "data" / name, {"x": X[40 * number :][:40]})
    (tmp_path / "data/notes.txt").write_text("Not data.")
    return tmp_path / "data"


class Bucket:
    def __init__(self, folder):
        if not (endpoint := os.environ.get("H5FEED_TEST_S3", "")).startswith("http://127.0.0.1:"):
            pytest.skip("H5FEED_TEST_S3 names no server on this machine")
        self.options = {"endpoint_url": endpoint, "key": "test", "secret": SECRET}
        self.system = pytest.importorskip("s3fs").S3FileSystem(**self.options)
        self.url = f"s3://tests/{uuid.uuid4().hex}"
        self.system.makedirs("tests", exist_ok=True)
        for path in folder.iterdir():
            self.system.put_file(str(path), f"{self.url}/{path.name}")

    def dataset(self, name="/*.h5", fields="x", **more):
        return RowDataset(self.url + name, fields, **{"storage_options": self.options, **more})


@pytest.fixture
def bucket(folder):
    return Bucket(folder)


@pytest.mark.parametrize("name", ["/*.h5", "/part [0-9]*", "", "/", "/**/*.h5", "*/part ?*.h5"])
def test_globs_and_folders_of_a_bucket(bucket, name):
    ds = bucket.dataset(name)
    assert ds.files == [f"{bucket.url}/{each}" for each in NAMES]
    assert_equal(ds[:], X)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_train_resume_and_sign_anew(bucket, monkeypatch, method):
    monkeypatch.setattr("h5feed.storage.remote.schemes.SIGNED_SECONDS", 3)
    ds = bucket.dataset(fields=("x", Origin("index")))
    monkeypatch.undo()
    time.sleep(3.5)
    options = {"num_workers": 2, "multiprocessing_context": method}
    loader, again = (Loader(ds, 10, shuffle=True, **options) for _ in range(2))
    batches = iter(loader)
    seen = [next(batches) for _ in range(5)]
    assert loader.stats().retries
    again.load_state_dict(pickle.loads(pickle.dumps(loader.state_dict())))
    got, rows = (np.concatenate(each) for each in zip(*seen, *again, strict=True))
    assert sorted(rows) == list(range(len(X)))
    assert_same(got, X[rows])
    assert_equal(ds[:][0], X)


def test_a_replaced_object_of_a_bucket_is_never_read(bucket, folder, native):
    ds = bucket.dataset(native=native)
    bucket.system.put_file(str(folder / NAMES[0]), f"{bucket.url}/{NAMES[1]}")
    with pytest.raises(FileChangedError, match=r"part 2\.h5"):
        list(DataLoader(ds, 10, num_workers=1))
    assert_equal(bucket.dataset()[40:80], X[:40])


def test_no_key_or_signature_is_shown_or_stored(bucket, tmp_path):
    stored = {"index_cache": tmp_path / "out/index", "stage": tmp_path / "out"}
    ds = bucket.dataset(fields=("x", Origin("file"), Field("x", file=bucket.url)), **stored)
    list(loader := Loader(ds, 10))
    time.sleep(1)
    shown = [ds, ds[0][1], ds.explain(), loader.stats(), pickle.dumps(loader.state_dict())]
    shown += [(path, path.is_file() and path.read_bytes()) for path in tmp_path.glob("out/**/*")]
    wrong = {**bucket.options, "secret": SECRET * 2}
    for name, options, kind in [
        ("/*.h5", wrong, PermissionError),
        (f"/{NAMES[0]}", wrong, PermissionError),
        ("/absent.h5", bucket.options, FileNotFoundError),
        ("/*.npz", bucket.options, FileNotFoundError),
        ("/*.h5", {"endpoint_url": wrong["endpoint_url"], "anon": True}, PermissionError),
    ]:
        with pytest.raises(kind, match=bucket.url) as failure:
            bucket.dataset(name, storage_options=options)
        shown += traceback.format_exception(failure.value)
    assert SECRET not in repr(shown)
    assert "X-Amz" not in repr(shown)


def as_json(handler, value):
    return handler.reply(200, {"Content-Type": "application/json"}, json.dumps(value).encode())


def test_the_hub(web, folder):
    pytest.importorskip("huggingface_hub")
    listing = [
        {"type": "file", "path": f"data/{x.name}", "size": x.stat().st_size, "oid": "0"}
        for x in folder.iterdir()
    ]

    def hub(handler):
        path = handler.seen.path
        if handler.headers["Authorization"] != "Bearer hf_hush":
            return handler.reply(401)
        if path.startswith("/datasets/lab/cells/resolve/main/data/"):
            return signer.redirect(handler, folder / os.path.basename(path))
        if path.endswith("/tree/main/data"):
            return as_json(handler, listing)
        if "/tree/" in path or "/paths-info/" in path:
            return as_json(handler, [{"type": "directory", "path": "data", "oid": "0"}])
        return as_json(handler, {"id": "lab/cells"})

    with Web() as store:
        signer, web.intercept = Signer(web, store), hub
        options = {"endpoint": web.base, "token": "hf_hush"}
        for name in ("lab/cells/data/*.h5", "lab/cells@main/data"):
            ds = RowDataset(f"hf://datasets/{name}", storage_options=options)
            assert_equal(ds[::-1], X[::-1])
        resolves = signer.resolves
        assert_same(np.concatenate(list(Loader(ds, 10, num_workers=2))), X)
        assert signer.resolves == resolves
        signer.expire()
        assert_equal(ds[:], X)
        with pytest.raises(OSError, match=r"hf://datasets/lab/cells.*hf auth login") as failure:
            RowDataset(
                "hf://datasets/lab/cells/data", storage_options={**options, "token": "hf_no"}
            )
    assert "hf_no" not in str(failure.value)
    assert not any(each.headers["Authorization"] for each in store.requests)


@pytest.mark.parametrize("is_public", [True, False])
def test_google_cloud_storage(web, folder, is_public):
    pytest.importorskip("gcsfs")
    items = [
        {"name": f"data/{x.name}", "size": str(x.stat().st_size), "bucket": "cells"}
        for x in folder.iterdir()
    ]

    def store(handler):
        path, query = handler.seen.path, parse_qs(handler.seen.query)
        if path == "/token":
            return as_json(handler, {"access_token": "dummy", "expires_in": 3600})
        if path.rstrip("/").endswith("/b/cells/o"):
            return as_json(handler, {"kind": "storage#objects", "items": items})
        if ("alt" if is_public else "Signature") in query or "X-Goog-Signature" in query:
            return handler.send_file(str(folder / os.path.basename(path)))
        return handler.reply(404)

    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    account = {
        "type": "service_account",
        "client_email": "test@test.invalid",
        "private_key": key.decode(),
        "token_uri": f"{web.base}/token",
    }
    web.intercept = store
    options = {
        "endpoint_url": web.base,
        "project": "test",
        "token": "anon" if is_public else account,
    }
    assert_equal(RowDataset("gs://cells/data/*.h5", storage_options=options)[:], X)


def test_azure_blob_storage(web, folder):
    pytest.importorskip("adlfs")
    blobs = "".join(
        f"<Blob><Name>data/{x.name}</Name><Properties><Content-Length>{x.stat().st_size}"
        "</Content-Length><BlobType>BlockBlob</BlobType></Properties></Blob>"
        for x in folder.iterdir()
    )
    listing = (
        f'<EnumerationResults ContainerName="cells"><Blobs>{blobs}</Blobs></EnumerationResults>'
    )

    def store(handler):
        query = parse_qs(handler.seen.query)
        if query.get("comp") == ["list"]:
            return handler.reply(200, {"Content-Type": "application/xml"}, listing.encode())
        if "sig" in query:
            return handler.send_file(str(folder / os.path.basename(handler.seen.path)))
        return handler.reply(200 if "restype" in query else 404)

    web.intercept, key = store, base64.b64encode(b"dummy").decode()
    text = f"AccountName=test;AccountKey={key};BlobEndpoint={web.base}/test"
    ds = RowDataset("az://cells/data/*.h5", storage_options={"connection_string": text})
    assert_equal(ds[:], X)
