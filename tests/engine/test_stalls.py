import ctypes
import os
import re
import signal
import subprocess
import sys
import threading
import time
import warnings

import psutil
import pytest

import stoker
from stoker.engine import supervisor
from stoker.errors import LoaderTimeout, StokerWarning
from tests.support import descendants, templates, wait_until, workers


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    for name in ("STALL_SECONDS", "STALL_SECONDS_WITHOUT_PEERS", "STOPPED_SECONDS"):
        monkeypatch.setattr(supervisor, name, 0.2)
    monkeypatch.setattr(supervisor, "CONFIRM_SECONDS", 0.4)


class Source:
    def __init__(self, at, action):
        self.at, self.action = at, action

    def __len__(self):
        return 40

    def __getitem__(self, index):
        if index == self.at:
            self.action()
        return index


def hang_in_c():
    ctypes.PyDLL(None).sleep(300)  # PyDLL keeps the GIL.


def flat(batches):
    return [int(index) for batch in batches for index in batch]


@pytest.mark.parametrize("executor", ["process", "thread"])
@pytest.mark.parametrize("at", [0, 13])
def test_a_slow_sample_is_named_once_and_still_arrives(tmp_path, executor, at):
    def wait_for_the_warning():
        wait_until((tmp_path / "warned").exists)
        time.sleep(0.3)

    def show(message, *_):
        if f"loading sample {at} for" in str(message):
            texts.append(str(message))
            (tmp_path / "warned").touch()

    texts = []
    loader = stoker.Loader(Source(at, wait_for_the_warning), 4, workers=1, executor=executor)
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = show
        assert flat(loader) == list(range(40))
    [text] = texts
    assert "in wait_for_the_warning" in text
    assert any(f"sample {at}" in incident for incident in loader.report().incidents)


def test_a_hang_is_reported_however_many_stalls_came_before(tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "STALL_RATIO", 0)
    monkeypatch.setattr(supervisor, "STALL_SECONDS_WITHOUT_PEERS", 0.01)
    monkeypatch.setattr(supervisor, "STALL_SECONDS", 0.01)

    def wait_for_the_warning(index):
        wait_until((tmp_path / str(index)).exists)
        return index

    def show(message, *_):
        for index in re.findall(r"loading sample (\d+) for", str(message)):
            (tmp_path / index).touch()

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = show
        assert flat(stoker.Loader(range(5), transform=wait_for_the_warning, workers=5)) == list(range(5))


def test_a_worker_stuck_in_c_code_with_the_gil_gives_its_stack():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*sample 13", StokerWarning)
        with pytest.raises(StokerWarning, match=r"(?s)loading sample 13.*in hang_in_c\n.*sleep\(300\)"):
            list(stoker.Loader(Source(13, hang_in_c), 4, workers=2))


@pytest.mark.filterwarnings("ignore::stoker.errors.StokerWarning")
def test_timeout_kills_the_worker_and_fails_only_its_batch():
    batches = iter(stoker.Loader(Source(13, hang_in_c), 4, workers=1, timeout=1.5))
    assert flat(next(batches) for _ in range(3)) == list(range(12))
    [stuck] = workers()
    with pytest.raises(LoaderTimeout, match=r"(?s)timed out after 1.5 seconds.*loading sample 13.*in hang_in_c"):
        next(batches)
    wait_until(lambda: not stuck.is_running())
    assert flat(batches) == list(range(16, 40))


@pytest.mark.filterwarnings("ignore::stoker.errors.StokerWarning")
def test_timeout_fails_a_stuck_threads_batch_and_goes_on_without_the_thread():
    release = threading.Event()
    batches = iter(stoker.Loader(Source(1, release.wait), 4, workers=1, executor="thread", timeout=1))
    try:
        with pytest.raises(LoaderTimeout, match="loading sample 1:"):
            next(batches)
        assert flat(batches) == list(range(4, 40))
    finally:
        release.set()


def test_a_stopped_worker_is_replaced(tmp_path):
    def stop_once():
        if not (tmp_path / "stopped").exists():
            (tmp_path / "stopped").touch()
            os.kill(os.getpid(), signal.SIGSTOP)

    with pytest.warns(StokerWarning) as caught:
        assert flat(stoker.Loader(Source(13, stop_once), 4, workers=2)) == list(range(40))
    assert any("was stopped by a signal" in str(each.message) for each in caught)


@pytest.mark.filterwarnings("ignore::stoker.errors.StokerWarning")
def test_a_stopped_template_does_not_hide_a_death():
    batches = iter(stoker.Loader(Source(None, None), 1, workers=1))
    first = next(batches)
    templates()[0].suspend()
    workers()[0].kill()
    assert flat([first, *batches]) == list(range(40))


SUSPENDED = """
import os, sys, time, warnings, stoker
from stoker.engine import supervisor

supervisor.STALL_SECONDS = 1.5
warnings.simplefilter("error", stoker.errors.StokerWarning)

def load(index):
    if index == 3:
        print("loading", flush=True)
        while not os.path.exists("continued"):
            time.sleep(0.01)
        time.sleep(0.15)
    return index

print(len(list(stoker.Loader(range(8), transform=load, workers=1, timeout=float(sys.argv[1])))))
"""


@pytest.mark.parametrize("timeout", [0, 2], ids=["stall", "timeout"])
def test_time_spent_suspended_is_neither_a_stall_nor_a_timeout(tmp_path, timeout):
    command = [sys.executable, "-c", SUSPENDED, str(timeout)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=tmp_path, start_new_session=True) as trainer:
        try:
            assert trainer.stdout.readline() == "loading\n"
            job = [psutil.Process(trainer.pid), *descendants(trainer.pid)]
            for process in job:
                process.suspend()
            time.sleep(2.2)
            (tmp_path / "continued").touch()
            for process in reversed(job):
                process.resume()
            assert trainer.stdout.read() == "8\n"
        finally:
            trainer.kill()


def test_an_endless_timeout_waits_for_a_threads_init_function():
    from stoker.torch import DataLoader

    options = {"num_workers": 1, "executor": "thread", "timeout": float("inf")}
    with DataLoader(range(8), 4, worker_init_fn=lambda _: time.sleep(0.05), **options) as loader:
        assert [batch.tolist() for batch in loader] == [[0, 1, 2, 3], [4, 5, 6, 7]]
