"""A wait that is proven to have no end raises, and one that may end does not."""

import concurrent.futures
import ctypes
import multiprocessing
import os
import signal
import threading
import time

import psutil
import pytest

import stoker
from stoker.engine import race, supervisor
from stoker.errors import StokerWarning, WorkerCrashed
from stoker.system import deadlocks
from tests.support import wait_until

pytestmark = pytest.mark.filterwarnings("ignore::stoker.errors.StokerWarning")

FORK, SPAWN = multiprocessing.get_context("fork"), multiprocessing.get_context("spawn")
LONG = 1.2
"""Longer than a proof takes here."""


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(deadlocks, "LOOK_SECONDS", 0.05)


def load(function, **options):
    with stoker.Loader(range(8), None, transform=function, **{"workers": 2, **options}) as loader:
        return list(loader)


def dying_once_with(lock, folder):
    def read(index):
        with lock:
            if index == 3 and not (folder / "died").exists():
                (folder / "died").touch()
                os.kill(os.getpid(), signal.SIGKILL)
        return index

    return read


LOST = r"(?s)deadlocked while it was loading.*lock whose holder has died.*died \(SIGKILL\) while it was loading"


@pytest.mark.parametrize(
    ("make", "options"),
    [(FORK.Lock, {"on_error": "skip"}), (lambda: FORK.Value("i").get_lock(), {}), (SPAWN.Lock, {"start": "clean"})],
    ids=["lock", "value", "clean"],
)
def test_a_lock_whose_holder_was_killed_raises(tmp_path, make, options):
    with pytest.raises(WorkerCrashed, match=f"{LOST} sample 3"):
        load(dying_once_with(make(), tmp_path), **options)


def test_a_lost_lock_is_found_on_a_workers_thread_and_beside_other_workers(tmp_path):
    read = dying_once_with(FORK.Lock(), tmp_path)

    def on_a_thread(index):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return pool.submit(read, index).result()

    with stoker.Loader(range(2), None, workers=1, executor="process", persistent_workers=True) as validation:
        assert list(validation) == [0, 1]
        with pytest.raises(WorkerCrashed, match=LOST):
            load(on_a_thread)


def test_a_stall_after_a_death_names_the_death(tmp_path, monkeypatch):
    for name in ("STALL_SECONDS", "STALL_SECONDS_WITHOUT_PEERS", "CONFIRM_SECONDS"):
        monkeypatch.setattr(supervisor, name, 0.1)
    monkeypatch.setattr(supervisor, "STALL_RATIO", 0)
    with pytest.warns(StokerWarning, match=r"died \(SIGKILL\).*If it held a lock"), pytest.raises(TimeoutError):
        load(dying_once_with(FORK.Semaphore(), tmp_path), timeout=1.5)


@pytest.mark.parametrize(("context", "start"), [(FORK, "fork"), (SPAWN, "clean")], ids=["fork", "clean"])
def test_a_lock_that_a_live_worker_holds_is_waited_for(context, start):
    lock = context.Lock()

    def read(index):
        with lock:
            time.sleep(LONG if index == 0 else 0)
        return index

    assert load(read, start=start) == list(range(8))


@pytest.mark.timeout(120, method="thread")  # The default is an alarm, whose handler the workers would inherit.
def test_waits_that_something_live_will_end_do_not_raise(monkeypatch):
    monkeypatch.setattr(race, "FROZEN_SECONDS", 0.1)
    trainers, helpers, queue, event = FORK.Lock(), FORK.Lock(), FORK.Queue(), FORK.Event()

    def hold_and_stop():
        with helpers:
            os.kill(os.getpid(), signal.SIGSTOP)

    def release():
        trainers.release()
        os.kill(helper.pid, signal.SIGCONT)
        queue.put(None)
        event.set()

    def for_a_timer():
        done = threading.Event()
        threading.Timer(LONG, done.set).start()
        done.wait()

    def for_an_alarm():
        signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
        signal.setitimer(signal.ITIMER_REAL, LONG)
        with pytest.raises(ZeroDivisionError):
            threading.Event().wait()

    waits = [trainers.acquire, helpers.acquire, queue.get, event.wait, for_a_timer, for_an_alarm]
    waits += [lambda: time.sleep(LONG), lambda: threading.Event().wait(LONG)]
    helper, timer = FORK.Process(target=hold_and_stop), threading.Timer(LONG + 0.3, release)
    helper.start()
    wait_until(lambda: psutil.Process(helper.pid).status() == psutil.STATUS_STOPPED)
    trainers.acquire()
    timer.start()
    try:
        assert load(lambda index: (waits[index](), index)[1], workers=8, seeding="worker") == list(range(8))
    finally:
        timer.join()
        helper.join()
        queue.close()
        queue.join_thread()


def test_a_clean_workers_deadlock_fails_only_its_batch():
    def read(index):
        return threading.Event().wait() if index == 1 else index

    with stoker.Loader(range(4), None, transform=read, workers=1, start="clean") as loader:
        batches = iter(loader)
        assert next(batches) == 0
        with pytest.raises(
            WorkerCrashed, match=r"(?s)deadlocked while it was loading sample 1.*in read.*none can wake"
        ):
            next(batches)
        assert list(batches) == [2, 3]


def test_a_deadlock_while_the_dataset_is_unpickled_raises():
    class Stuck(list):
        def __reduce__(self):
            return lambda: threading.Event().wait(), ()

    with pytest.raises(WorkerCrashed, match="It deadlocked while it imported or unpickled it"):
        list(stoker.Loader(Stuck([1]), workers=1, start="clean"))


def test_a_deadlock_in_c_code_that_keeps_the_gil_raises_though_the_sampler_waits_for_it():
    def read(index):
        libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
        return libc.pthread_mutex_lock(mutex) + libc.pthread_mutex_lock(mutex)

    with pytest.raises(WorkerCrashed, match="deadlock"):
        load(read, workers=1, start="clean")
