"""Object stores on loopback: rclone's S3 server, and an HTTP server that is slow or faulty on demand.

::

    with s3_server(folder) as s3:                     # Each folder in ``folder`` is a bucket.
        stoker.stream("s3://bucket/*.tar", storage_options=s3.storage_options)
        with Server(upstream=s3.url, latency=0.05) as slow:
            stoker.stream("s3://bucket/*.tar", storage_options=s3_options(slow.url))
    with Server(folder) as server:
        server.fail(429, 503, "cut", "stall")
        stoker.stream(f"{server.url}/bucket/a.tar")
"""

import contextlib
import email.utils
import functools
import html
import http.client
import os
import re
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

KEY, SECRET = "dummy-key", "dummy-secret-5f1c"
OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "GCSFS_NO_TELEMETRY": "1",
    "FETCH_RAW_TOKEN_EXPIRY": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
    "no_proxy": "127.0.0.1",
}
"""With these in the environment, no client asks any host but its endpoint about the machine or a token."""
_CHUNK = 1 << 20


@functools.cache
def rclone():
    """The one that STOKER_TEST_RCLONE names, which must work; or one on the PATH that can serve S3; or None."""
    if named := os.environ.get("STOKER_TEST_RCLONE"):
        return named
    path = shutil.which("rclone")
    usage = subprocess.run([path, "serve", "s3", "--help"], capture_output=True).stdout if path else b""
    return path if b"--auth-key" in usage else None


def s3_options(url):
    return {"key": KEY, "secret": SECRET, "endpoint_url": url, "client_kwargs": {"region_name": "us-east-1"}}


class S3(NamedTuple):
    url: str
    storage_options: dict


@contextlib.contextmanager
def s3_server(folder, *, etags=True):
    """For an ETag rclone reads the whole file on every request, so a benchmark passes ``etags=False``."""
    if rclone() is None:
        import pytest

        pytest.skip("needs rclone 1.65 or later, on the PATH or in STOKER_TEST_RCLONE")
    with tempfile.TemporaryDirectory() as home:
        log = Path(home, "log")
        log.touch()
        command = [
            *(rclone(), "serve", "s3", str(folder), "--addr=127.0.0.1:0", f"--auth-key={KEY},{SECRET}", "--read-only"),
            *("--config=", f"--cache-dir={home}", f"--log-file={log}", "--dir-cache-time=0", "--buffer-size=0"),
            f"--etag-hash={'MD5' if etags else ''}",
        ]
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, env={"HOME": home}) as process:
            try:
                deadline = time.monotonic() + 30
                while not (match := re.search(r"(http://127\.0\.0\.1:\d+)/", log.read_text())):
                    assert process.poll() is None and time.monotonic() < deadline, log.read_text()
                    time.sleep(0.01)
                yield S3(match[1], s3_options(match[1]))
            finally:
                process.kill()


class Request(NamedTuple):
    method: str
    path: str
    """With its query."""
    headers: object


class Reply(NamedTuple):
    status: int
    headers: dict
    body: object = b""
    """Bytes, or an iterable of them if the headers have a Content-Length."""


class Server:
    """Serves ``folder``, with an index page for each folder in it, or passes requests on to ``upstream``."""

    def __init__(self, folder=None, *, upstream=None, latency=0.0):
        self.folder, self.upstream, self.latency = folder, upstream, latency
        self.ranges = self.etags = self.dates = self.conditions = True
        """Set one to False for a simpler server."""
        self.requests, self.bytes_sent = [], 0
        self._faults, self._lock, self._closing, self._sockets = deque(), threading.Lock(), threading.Event(), set()
        self._server = _Listener(("127.0.0.1", 0), _Handler)
        self._server.owner = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self._thread = threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True)
        self._thread.start()

    def fail(self, *faults):
        """Each of the next requests meets one fault.

        It is a status; a ``Reply``; "cut" or "stall", halfway through the body; "silent", for no answer; "reset", to
        hang up at once; None, for no fault; or a function to call first, which may change a file.
        """
        self._faults.extend(faults)

    def reset(self):
        """Forget the counts, and the faults still to come."""
        with self._lock:
            self.requests, self.bytes_sent = [], 0
            self._faults.clear()

    def close(self):
        self._closing.set()
        self._server.shutdown()
        for each in list(self._sockets):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        self._server.server_close()
        self._thread.join()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def answer(self, request):
        if self.upstream:
            return self._forward(request)
        path = Path(self.folder, unquote(urlsplit(request.path).path).lstrip("/"))
        if ".." in path.parts or not path.exists():
            return Reply(404, {})
        if path.is_file():
            return self.answer_with_file(path, request.headers)
        names = sorted(each.name + "/" * each.is_dir() for each in path.iterdir())
        page = "".join(f'<a href="{quote(name)}">{html.escape(name)}</a>\n' for name in ["../", *names])
        return Reply(200, {"Content-Type": "text/html"}, page.encode())

    def answer_with_file(self, path, asked):
        status = path.stat()
        size, headers = status.st_size, {"Content-Type": "application/octet-stream"}
        if self.etags:
            headers["ETag"] = f'"{status.st_mtime_ns:x}-{size:x}"'
        if self.dates:
            headers["Last-Modified"] = email.utils.formatdate(status.st_mtime, usegmt=True)
        if self.conditions and asked.get("If-Match", headers.get("ETag")) != headers.get("ETag"):
            return Reply(412, {})
        code, start, stop = 200, 0, size
        if self.ranges and (match := re.fullmatch(r"bytes=(\d+)-(\d*)", asked.get("Range", ""))):
            code, start, stop = 206, int(match[1]), min(size, int(match[2] or size) + 1)
            if start >= size:
                return Reply(416, {"Content-Range": f"bytes */{size}"})
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        return Reply(code, {**headers, "Content-Length": stop - start}, _file_chunks(path, start, stop))

    def _forward(self, request):
        def chunks():
            with contextlib.closing(http.client.HTTPConnection(urlsplit(self.upstream).netloc)) as connection:
                connection.request(request.method, request.path, headers=dict(request.headers))  # Host is signed.
                yield (response := connection.getresponse())
                yield from iter(lambda: response.read(_CHUNK), b"")

        response = next(body := chunks())
        dropped = ("transfer-encoding", "connection", "date", "server")
        headers = {name.title(): value for name, value in response.getheaders() if name.lower() not in dropped}
        return Reply(response.status, headers, body if "Content-Length" in headers else b"".join(body))

    def _serve(self, handler):
        request = Request(handler.command, handler.path, handler.headers)
        with self._lock:
            self.requests.append(request)
            fault = self._faults.popleft() if self._faults else None
        self._closing.wait(None if fault == "silent" else self.latency)
        if fault in ("silent", "reset"):
            raise ConnectionAbortedError
        if callable(fault):
            fault()
        fault = Reply(fault, {}) if isinstance(fault, int) else fault
        status, headers, body = fault if isinstance(fault, Reply) else self.answer(request)
        if isinstance(body, bytes):
            headers, body = {"Content-Length": len(body), **headers}, [body]
        handler.send_response(status)
        for name, value in headers.items():
            handler.send_header(name, str(value))
        handler.end_headers()
        broken = fault in ("cut", "stall")
        left = 0 if request.method == "HEAD" else int(headers["Content-Length"]) // (2 if broken else 1)
        for chunk in body if left else ():
            with self._lock:
                self.bytes_sent += len(sent := chunk[:left])
            handler.wfile.write(sent)
            left -= len(sent)
        if broken or left:
            self._closing.wait(None if fault == "stall" else 0)
            raise ConnectionAbortedError


def _file_chunks(path, start, stop):
    with open(path, "rb") as file:
        for at in range(start, stop, _CHUNK):
            yield os.pread(file.fileno(), min(_CHUNK, stop - at), at)


class _Listener(ThreadingHTTPServer):
    request_queue_size = 1024


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.owner._sockets.add(self.connection)
        with contextlib.suppress(ConnectionError):
            super().handle()
        self.server.owner._sockets.discard(self.connection)

    def do_GET(self):
        self.server.owner._serve(self)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass
