import gc
import socket
import weakref

import fsspec.asyn
import pytest

from stoker.streams.remote.store import RemoteStore
from tests.streams.servers import OFFLINE, Server, rclone, s3_server


@pytest.fixture(scope="module", autouse=True)
def event_loop_of_fsspec():
    """It would outlive the first test that uses it, and be a thread in every later fork."""
    loop = fsspec.asyn.get_loop()
    thread = fsspec.asyn.iothread[0]
    yield
    gc.collect()  # Sessions close on the loop, and those of adlfs only at exit.
    for finalizer in list(weakref.finalize._registry):
        if (call := finalizer.peek()) and any(each is loop for each in call[2]):
            finalizer()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()
    fsspec.asyn.loop[0] = None


@pytest.fixture(scope="module", autouse=True)
def offline():
    """In this process, a client that turns to any other host fails before a packet is sent."""

    def on_loopback(call, host_of):
        def guarded(*arguments, **options):
            assert host_of(*arguments) in ("127.0.0.1", None), "only the tests' own servers may be asked"
            return call(*arguments, **options)

        return guarded

    def peer(_, address):
        return address[0] if isinstance(address, tuple) else None

    with pytest.MonkeyPatch.context() as patch:
        for name, value in {**OFFLINE, "STOKER_FETCH_SECONDS": "20"}.items():
            patch.setenv(name, value)
        patch.setattr(socket, "getaddrinfo", on_loopback(socket.getaddrinfo, lambda host, *_: host))
        patch.setattr(socket.socket, "connect", on_loopback(socket.socket.connect, peer))
        yield


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("buckets")


@pytest.fixture(scope="module")
def s3(root):
    with s3_server(root) as server:
        yield server


@pytest.fixture(scope="module")
def s3_if_installed(request):
    """For a test that only sometimes asks for ``s3``, and would then seem to leave a process behind."""
    return request.getfixturevalue("s3") if rclone() else None


@pytest.fixture
def bucket(root, tmp_path):
    path = root / f"bucket-{len(list(root.iterdir()))}"
    path.mkdir()
    return path


@pytest.fixture
def web(root):
    with Server(root) as server:
        yield server


@pytest.fixture
def said():
    return []


@pytest.fixture
def make_store(tmp_path, said):
    def make(options=None, limit=None):
        return RemoteStore(options or {}, str(tmp_path / "cache"), limit, said.append)

    return make
