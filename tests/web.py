"""An HTTP server on 127.0.0.1 for the tests' files, with faults on request."""

import contextlib
import email.utils
import gc
import os
import re
import socket
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

# A client takes each ".." out of a URL before it asks, so the server's paths must hold none.
_FOLDERS = filter(None, [tempfile.gettempdir(), os.environ.get("H5FEED_TEST_DATA")])
ROOTS = tuple(map(os.path.abspath, _FOLDERS))


class Request(NamedTuple):
    method: str
    path: str
    query: str
    headers: Any


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        path, _, query = self.path.partition("?")
        self.seen = Request(self.command, unquote(path), query, self.headers)
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(self.seen)
        time.sleep(self.server.latency)
        if not self.server.intercept(self):
            self.send_file(self.seen.path)

    do_HEAD = do_POST = do_GET

    def reply(self, status, headers=(), body=b"", cut=False):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.server.sent += len(body)
            self.wfile.write(body[: len(body) // 2] if cut else body)
        if cut:
            self.connection.shutdown(socket.SHUT_RDWR)
        return True

    def send_file(self, path, headers=(), cut=False, ranges=True, shift=0):
        """`headers` replace its own, and None leaves one out. `shift` sends other bytes."""
        if not path.startswith(ROOTS) or not os.path.isfile(path):
            return self.reply(404)
        status = os.stat(path)
        own = {
            "ETag": f'"{status.st_size}-{status.st_mtime_ns}"',
            "Last-Modified": email.utils.formatdate(status.st_mtime, usegmt=True),
            **dict(headers),
        }
        if (wanted := self.headers["If-Match"]) and (wanted != own["ETag"] or wanted[0] == "W"):
            return self.reply(412)
        asked = ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        start, stop = (int(asked[1]) + shift, int(asked[2]) + 1 + shift) if asked else (0, 1 << 62)
        stop = min(stop, status.st_size)
        if asked and start >= stop:
            return self.reply(416, {"Content-Range": f"bytes */{status.st_size}"})
        if asked:
            own["Content-Range"] = f"bytes {start}-{stop - 1}/{status.st_size}"
        with open(path, "rb") as file:
            body = os.pread(file.fileno(), stop - start, start)
        return self.reply(206 if asked else 200, own, body, cut)

    def stall(self):
        self.server.closing.wait()
        self.close_connection = True
        return True


class Web(ThreadingHTTPServer):
    """`intercept` is given each request's handler, and returns true if it has answered."""

    request_queue_size = 1024

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.requests, self.sent, self.latency, self.intercept = [], 0, 0, lambda _: False
        self.closing, self._tls, self._connections = threading.Event(), tls, set()
        self.base = f"http{'s' * bool(tls)}://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __enter__(self):
        # A thread of the server that collected an object of h5py's would wait for h5py's lock,
        # which the test holds while it waits for the server.
        self._collected = gc.isenabled()
        gc.disable()
        return self

    def url(self, path):
        gc.collect(0)
        return self.base + quote(os.path.abspath(path))

    def finish_request(self, request, address):
        with contextlib.suppress(OSError):  # a client may hang up at any time
            request = self._tls.wrap_socket(request, server_side=True) if self._tls else request
            self._connections.add(request)
            with request:
                super().finish_request(request, address)
        self._connections.discard(request)

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        for connection in list(self._connections):
            with contextlib.suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)
        self.server_close()
        if self._collected:
            gc.enable()


class Signer:
    """Redirects as the Hugging Face Hub does: to an address that expires, that serves only the
    range which the request had, if it had one, and that lies on another server."""

    def __init__(self, front, store):
        self.store, self.version, self.resolves = store, 0, 0
        front.intercept, store.intercept = self.redirect, self.refuses

    def redirect(self, handler, path=None):
        self.resolves += 1
        query = f"signature=hush{self.version}&range={handler.headers.get('Range', '')}"
        location = f"{self.store.url(path or handler.seen.path)}?{query}"
        return handler.reply(302, {"Location": location})

    def refuses(self, handler):
        start = f"signature=hush{self.version}&range="
        is_valid = handler.seen.query in (start, start + handler.headers.get("Range", ""))
        return not is_valid and handler.reply(403)

    def expire(self):
        self.version += 1
