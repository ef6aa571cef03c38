import contextlib
import http.server
import os
import signal
import threading
import warnings

import numpy as np
import pytest

import stoker
from stoker.engine import race
from stoker.errors import StokerWarning, WorkerCrashed
from stoker.system import deadlocks
from tests.support import run_script, wait_until

LOCK = threading.Lock()


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(race, "FROZEN_SECONDS", 0.3)
    monkeypatch.setattr(deadlocks, "LOOK_SECONDS", 0.05)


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


class Polling(Unpicklable):
    def __getitem__(self, index):
        while not LOCK.acquire(timeout=60):
            pass


@pytest.mark.filterwarnings("ignore::stoker.errors.StokerWarning")
@pytest.mark.parametrize(
    ("source", "options", "reason"),
    [
        (Unpicklable(), {}, "a clean start is not possible.*numbers.*first use"),
        (ForkOnly(lambda: 1 / 0), {}, "failed at the same task.*ZeroDivisionError"),
        (ForkOnly(lambda: 1 / 0), {"on_error": "skip"}, "failed at the same task.*ZeroDivisionError"),
        (ForkOnly(lambda: os._exit(1)), {}, "failed at the same task: It died"),
        (ForkOnly(lambda: threading.Event().wait()), {"start": "fork"}, "got stuck at the same task"),
    ],
    ids=["unpicklable", "raises", "skips", "dies", "deadlocks"],
)
def test_a_deadlock_that_cannot_be_healed_raises(source, options, reason):
    with stoker.Loader(source, 4, workers=1, **options) as loader, held_by_another_thread(LOCK):
        with pytest.raises(WorkerCrashed, match=f"(?s)deadlocked while it was loading sample 0.*{reason}") as caught:
            list(loader)
        assert loader.report().start == "fork"
    assert 'start="fork"' not in str(caught.value)


def test_a_wait_that_cannot_be_healed_and_might_end_is_explained():
    loader = stoker.Loader(Polling(), 4, workers=1)
    with held_by_another_thread(LOCK), warnings.catch_warnings():
        warnings.simplefilter("error", StokerWarning)
        with pytest.raises(StokerWarning, match=r"(?s)may wait for ever.*not possible.*numbers"):
            list(loader)
    assert loader.report().start == "fork"


def test_a_proven_deadlock_heals_late_in_an_epoch_and_without_other_threads(monkeypatch):
    monkeypatch.setattr(race, "EARLY_TASKS", 0)
    expected = read(stoker.Loader(Locking(first=20), 4, workers=1))
    with stoker.Loader(Locking(first=20), 4, workers=1) as loader, LOCK, pytest.warns(StokerWarning, match="now uses"):
        assert read(loader) == expected


def test_a_video_that_was_read_before_the_fork_raises(tmp_path):
    pytest.importorskip("cv2")
    script = """
        import cv2, numpy as np, stoker
        from stoker.engine import race
        from stoker.system import deadlocks

        race.FROZEN_SECONDS, deadlocks.LOOK_SECONDS = 0.3, 0.05
        writer = cv2.VideoWriter("a.mp4", cv2.VideoWriter_fourcc(*"mp4v"), 10, (64, 64))
        for shade in range(40):
            writer.write(np.full((64, 64, 3), shade, np.uint8))
        writer.release()

        class Frames:
            def __init__(self):
                self.video = cv2.VideoCapture("a.mp4", cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 2])
                self.video.read()

            def __len__(self):
                return 32

            def __getitem__(self, index):
                self.video.set(cv2.CAP_PROP_POS_FRAMES, index)
                return self.video.read()[1]

        list(stoker.Loader(Frames(), 4, workers=2))
    """
    error = run_script(tmp_path, script, check=False, timeout=60).stderr.partition("WorkerCrashed: ")[2]
    assert "source.video (a VideoCapture)" in error
    assert "Create it on first use" in error


def test_tensorstore_which_aborts_in_a_fork_gets_a_clean_start(tmp_path):
    pytest.importorskip("tensorstore")
    script = """
        import os, numpy as np, stoker, tensorstore

        spec = {"driver": "zarr", "kvstore": f"file://{os.getcwd()}/array"}
        array = tensorstore.open(spec, create=True, dtype=tensorstore.int32, shape=[12]).result()
        array[...] = np.arange(12, dtype=np.int32)
        loader = stoker.Loader(range(12), 4, transform=lambda at: array[at].read().result(), workers=2, on_error="skip")
        print([int(each) for _ in range(2) for batch in loader for each in batch], loader.report().start)
    """
    done = run_script(tmp_path, script, timeout=60)
    assert done.stdout == f"{list(range(12)) * 2} clean\n"
    assert done.stderr.count("does not survive a fork") == 1


@pytest.mark.parametrize("where", ["template", "worker", "stream"])
def test_a_fork_that_aborts_anywhere_gets_a_clean_start(tmp_path, where):
    script = """
        import itertools, os, sys, stoker

        forks = itertools.count(1)
        fatal = {"template": 1, "worker": 2}.get(sys.argv[1])
        os.register_at_fork(after_in_child=lambda: next(forks) == fatal and os.abort())
        sys.is_the_trainers = True

        class Stream:
            def __iter__(self):
                for index in range(12):
                    yield os.abort() if index == 9 and hasattr(sys, "is_the_trainers") else index

        loader = stoker.Loader(Stream(), 4, workers=1)
        print([int(each) for batch in loader for each in batch], loader.report().start)
    """
    done = run_script(tmp_path, script, where, timeout=60)
    assert done.stdout == f"{list(range(12))} clean\n"
    assert "does not survive a fork" in done.stderr


@pytest.mark.filterwarnings("ignore::stoker.errors.StokerWarning")
def test_a_crash_that_no_clean_worker_can_try_names_the_fork_as_a_suspect():
    loader = stoker.Loader(Unpicklable(), 4, transform=lambda _: signal.raise_signal(signal.SIGABRT), workers=1)
    with pytest.raises(WorkerCrashed, match=r"(?s)killed its worker 3 times.*not survive the fork.*numbers"):
        list(loader)


@pytest.mark.filterwarnings("ignore::stoker.errors.StokerWarning")
def test_kept_workers_are_whole_after_an_epoch_that_was_left_during_a_trial(tmp_path):
    def load(index):
        if index == 1 and not (tmp_path / "left").exists():
            if hasattr(race, "_is_the_trainers"):
                os.abort()
            (tmp_path / "tried").touch()
        if index < 2:
            wait_until((tmp_path / ("left" if index else "tried")).exists)
        return index

    options = {"workers": 2, "persistent_workers": True, "seeding": "batch", "retries": 0}
    with pytest.MonkeyPatch.context() as patch, stoker.Loader(range(6), None, transform=load, **options) as loader:
        patch.setattr(race, "_is_the_trainers", True, raising=False)
        assert next(iter(loader)) == 0
        (tmp_path / "left").touch()
        assert list(loader) == list(range(6))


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


def test_an_inherited_lock_heals_though_the_sampler_keeps_asking_for_the_gil(tmp_path):
    source = """
        import ctypes

        import stoker
        from stoker.engine import race

        race._IDLE_CPU_SECONDS, race.FROZEN_SECONDS = 0.02, 2.0
        libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)

        class Rows:
            def __len__(self):
                return 2

            def __getitem__(self, index):
                return index + libc.pthread_mutex_lock(mutex) + libc.pthread_mutex_unlock(mutex)

        if __name__ == "__main__":
            import script

            libc.pthread_mutex_lock(script.mutex)
            print(list(stoker.Loader(script.Rows(), None, workers=1)))
        """
    assert run_script(tmp_path, source, timeout=40).stdout == "[0, 1]\n"
