"""Loading where /proc is gVisor's: files are missing, and others have fewer or other fields."""

import builtins
import io
import os
import re
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import stoker
from stoker.engine import race
from stoker.system import proc
from tests.support import wait_until, workers

MB = 1 << 20
LOCK = threading.Lock()


@pytest.fixture(autouse=True)
def proc_of_gvisor(monkeypatch):
    real = builtins.open

    def open_file(path, *arguments, **options):
        name = os.path.basename(path) if isinstance(path, str) and path.startswith("/proc/") else ""
        if name in ("wchan", "syscall", "smaps_rollup", "schedstat", "vmstat"):
            raise FileNotFoundError(path)
        if name in ("status", "io"):
            with real(path, "rb") as file:
                return io.BytesIO(re.sub(rb"(Rss\w+|VmHWM):.*\n", b"", file.read()).replace(b"rchar", b"char"))
        return real(path, *arguments, **options)

    monkeypatch.setattr(builtins, "open", open_file)


def take_lock(index):
    with LOCK:
        return index


def test_a_fork_that_inherited_a_held_lock_heals(monkeypatch):
    monkeypatch.setattr(race, "FROZEN_SECONDS", 0.3)
    loader = stoker.Loader(range(8), 4, transform=take_lock, workers=1, start="fork", timeout=30)
    holder = threading.Thread(target=take_lock, args=(0,))
    with loader, LOCK, pytest.warns(stoker.StokerWarning, match='now uses start="clean"'):
        holder.start()
        assert [batch.tolist() for batch in loader] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    holder.join()


def test_a_sleeping_process_may_be_locked_and_its_reads_are_progress():
    with subprocess.Popen([sys.executable, "-S", "-c", "input(); input()"], stdin=subprocess.PIPE, bufsize=0) as child:
        try:
            time.sleep(0.2)
            wait_until(lambda: proc.activity(child.pid).may_be_locked)
            before = proc.activity(child.pid).io_bytes
            child.stdin.write(b"line\n")
            wait_until(lambda: proc.activity(child.pid).io_bytes > before)
        finally:
            child.kill()


def test_a_running_process_is_not_locked():
    assert not proc.activity(os.getpid()).may_be_locked


def test_a_workers_memory_is_what_it_added_to_the_trainers(tmp_path):
    inherited, cache = np.ones(200 * MB, np.uint8), []
    mapped = np.memmap(tmp_path / "data", np.uint8, "w+", shape=100 * MB)

    def read(_):
        cache.append(np.ones(10 * MB, np.uint8))
        return np.full(5 * MB, mapped[::4096].sum() + inherited[0], np.uint8)

    with stoker.Loader(range(6), None, transform=read, workers=1, start="fork", persistent_workers=True) as loader:
        kept = list(loader)
        assert len(kept) == 6
        assert 55 * MB < proc.private_memory(workers()[0].pid) < 90 * MB
        trainer, worker = loader.report().processes
    assert trainer.private_bytes > 200 * MB
    assert 55 * MB < worker.private_bytes < 90 * MB
