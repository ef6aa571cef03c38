import contextlib
import http.server
import os
import threading
import warnings

import numpy as np
import pytest

import stoker
from stoker.engine import race
from stoker.errors import StokerWarning
from tests.support import run_script, wait_until

LOCK = threading.Lock()


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(race, "FROZEN_SECONDS", 0.3)


@contextlib.contextmanager
def held_by_another_thread(lock):
    release = threading.Event()

    def hold():
        with lock:
            release.wait()

    thread = threading.Thread(target=hold)
    thread.start()
    wait_until(lock.locked)
    try:
        yield
    finally:
        release.set()
        thread.join()


class Locking:
    def __init__(self, first=0):
        self.first = first

    def __len__(self):
        return 24

    def __getitem__(self, index):
        with LOCK if index >= self.first else contextlib.nullcontext():
            return np.array([index, np.random.rand()])


class OwnLock(Locking):
    def __init__(self):
        self.lock = threading.Lock()
        self.rng = np.random.default_rng(0)

    def __getitem__(self, index):
        with self.lock:
            return np.array([index, self.rng.random()])


class LockingStream:
    def __iter__(self):
        return map(Locking(first=9).__getitem__, range(24))


def read(loader):
    return [batch.tobytes() for _ in range(2) for batch in loader]


@pytest.mark.parametrize("source", [Locking(), Locking(first=9), OwnLock(), LockingStream()], ids=lambda _: "")
def test_an_inherited_lock_heals_once_and_changes_no_batch(source):
    expected = read(stoker.Loader(source, 4, workers=2))
    with stoker.Loader(source, 4, workers=2) as loader, held_by_another_thread(getattr(source, "lock", LOCK)):
        with pytest.warns(StokerWarning, match=r'(?s)in __getitem__.*now uses start="clean"') as caught:
            assert read(loader) == expected
        assert loader.report().start == "clean"
    assert sum('start="clean"' in str(each.message) for each in caught) == 1


class Unpicklable(Locking):
    def __init__(self):
        super().__init__()
        self.numbers = (number for number in range(3))


class ForkOnly(Locking):
    def __init__(self, fail):
        super().__init__()
        self.fail = fail

    def __getitem__(self, index):
        if not LOCK.locked():
            self.fail()
        return super().__getitem__(index)


@pytest.mark.parametrize(
    ("source", "options", "reason"),
    [
        (Unpicklable(), {}, "a clean start is not possible.*numbers"),
        (ForkOnly(lambda: 1 / 0), {}, "failed at the same task.*ZeroDivisionError"),
        (ForkOnly(lambda: 1 / 0), {"on_error": "skip"}, "failed at the same task.*ZeroDivisionError"),
        (ForkOnly(lambda: os._exit(1)), {}, "failed at the same task: It died"),
    ],
    ids=["unpicklable", "raises", "skips", "dies"],
)
def test_a_deadlock_that_cannot_be_healed_is_explained(source, options, reason):
    loader = stoker.Loader(source, 4, workers=1, **options)
    with held_by_another_thread(LOCK), warnings.catch_warnings():
        warnings.simplefilter("error", StokerWarning)
        with pytest.raises(StokerWarning, match=f"(?s)may wait for ever.*{reason}"):
            list(loader)
    assert loader.report().start == "fork"


def test_a_task_that_is_merely_slow_keeps_its_fork():
    def wait(index):
        threading.Event().wait(1.2 if index == 0 else 0)
        return index

    loader = stoker.Loader(range(8), 4, transform=wait, workers=1)
    with held_by_another_thread(threading.Lock()):
        assert [batch.tolist() for batch in loader] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert (loader.report().start, loader.report().incidents) == ("fork", [])


class Bytes(http.server.BaseHTTPRequestHandler):
    """Serves the bytes 0 to 255, by range."""

    def do_GET(self):
        first, _, last = self.headers.get("Range", "bytes=0-255").removeprefix("bytes=").partition("-")
        body = bytes(range(int(first), int(last) + 1))
        self.send_response(206 if "Range" in self.headers else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def test_an_fsspec_file_whose_event_loop_is_gone_heals(tmp_path):
    pytest.importorskip("aiohttp")
    pytest.importorskip("fsspec")
    script = """
        import sys, fsspec, stoker
        from stoker.engine import race

        race.FROZEN_SECONDS = 1.2  # Longer than fsspec's polling interval.

        class Remote:
            def __init__(self):
                self.file = fsspec.filesystem("http").open(sys.argv[1], cache_type="none")

            def __len__(self):
                return 12

            def __getitem__(self, index):
                self.file.seek(index)
                return self.file.read(1)[0]

        loader = stoker.Loader(Remote(), 4, workers=2)
        print([int(byte) for batch in loader for byte in batch], loader.report().start)
    """
    with http.server.HTTPServer(("127.0.0.1", 0), Bytes) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        try:
            done = run_script(tmp_path, script, f"http://127.0.0.1:{server.server_port}/data", timeout=60)
        finally:
            server.shutdown()
    assert done.stdout == f"{list(range(12))} clean\n"
    assert "lost a thread" in done.stderr
