import contextlib
import gc
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import threading
import time
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

import stoker
from stoker.engine.dispatcher import Dispatcher
from stoker.engine.pool import WorkerPool
from stoker.errors import StokerError
from stoker.workers.threads import _libraries, paused
from tests.support import descendants, leftovers, run_script, templates, wait_until


class Images:
    def __init__(self, at=None, action=None):
        self.at, self.action = at, action

    def __len__(self):
        return 64

    def __getitem__(self, index):
        if index == self.at:
            self.action()
        return np.full(50_000, index)


def firsts(batches):
    return [int(batch[0, 0]) for batch in batches]


WHOLE = list(range(0, 64, 4))


def shared_memory():
    return {line for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:stoker" in line}


def by_running_out(loader):
    assert firsts(loader) == WHOLE


def by_break(loader):
    for _ in loader:
        break


def by_the_trainers_exception(loader):
    with contextlib.suppress(ZeroDivisionError):
        for _ in loader:
            raise ZeroDivisionError


def by_a_samples_exception(loader):
    loader.transform = lambda _: 1 / 0
    with pytest.raises(ZeroDivisionError) as caught:
        for _ in loader:
            pass
    return caught


def by_close(loader):
    batches = iter(loader)
    next(batches)
    loader.close()
    return batches


def by_collection(loader):
    cycle = [iter(loader)]
    cycle.append(cycle)
    next(cycle[0])
    del cycle
    gc.collect()


@pytest.mark.parametrize("executor", ["process", "thread"])
@pytest.mark.parametrize(
    "end", [by_running_out, by_break, by_the_trainers_exception, by_a_samples_exception, by_close, by_collection]
)
def test_an_ending_leaves_nothing_though_the_loader_lives(end, executor):
    before, mapped = leftovers(), shared_memory()
    loader = stoker.Loader(Images(), 4, workers=2, executor=executor)
    kept = end(loader)
    wait_until(lambda: leftovers() <= before, 5)
    assert shared_memory() <= mapped, kept


@pytest.mark.parametrize("options", [{"persistent_workers": True}, {"start": "clean"}])
def test_what_a_loader_keeps_between_epochs_goes_with_it(options):
    before = leftovers()
    loader = stoker.Loader(Images(), 4, workers=2, **options)
    assert firsts(loader) == WHOLE
    assert leftovers() - before
    del loader
    assert leftovers() <= before


def test_close_ends_stuck_workers_their_children_and_a_stopped_template():
    loader = stoker.Loader(Images(0, lambda: subprocess.run(["sleep", "300"])), 4, workers=2)
    batches = iter(loader)
    wait_until(lambda: len(descendants()) == 4)
    started = descendants()
    templates()[0].suspend()
    loader.close()
    wait_until(lambda: not alive(started))
    with pytest.raises(StokerError, match="closed"):
        next(batches)


def test_close_wakes_a_thread_that_waits_for_a_batch():
    loader = stoker.Loader(Images(0, lambda: time.sleep(300)), 4, workers=1)
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(next, iter(loader))
        time.sleep(0.1)
        loader.close()
        with pytest.raises(StokerError, match="closed"):
            waiting.result()


@pytest.mark.parametrize("length", [4, 8])
def test_a_close_that_cannot_wait_for_an_inline_load_leaves_its_batch_to_a_resume(monkeypatch, length):
    monkeypatch.setattr("stoker.engine.run._CLOSE_SECONDS", 0.01)
    with ThreadPoolExecutor(1) as other:
        loader = stoker.Loader(range(length), 4, collate=lambda _: other.submit(loader.close).result(), workers=0)
        with pytest.raises(StokerError, match="closed"):
            next(iter(loader))
    resumed = stoker.Loader(range(length), 4, workers=0)
    resumed.load_state_dict(loader.state_dict())
    assert not loader.state_dict()["loader"]["finished"]
    assert np.concatenate(list(resumed)).tolist() == list(range(length))


@pytest.mark.parametrize("executor", ["process", "thread"])
@pytest.mark.parametrize(("owner", "method"), [(WorkerPool, "flush"), (Dispatcher, "drain")])
def test_a_signal_handler_may_close_the_loader_inside_iter(monkeypatch, executor, owner, method):
    class Stateful(Images):
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            pass

    loader, original = stoker.Loader(Stateful(), 4, workers=1, executor=executor), getattr(owner, method)
    loader.persistent_workers = method == "drain"
    next(iter(loader))

    def interrupted(self):
        monkeypatch.undo()
        loader.close()
        original(self)

    monkeypatch.setattr(owner, method, interrupted)
    with contextlib.suppress(StokerError):
        assert firsts(loader) == WHOLE
    loader.close()
    assert descendants() == []


@pytest.mark.parametrize("at", [0, 63])
def test_a_signal_handler_may_close_the_loader_that_it_interrupted(at):
    trainer = os.getpid()

    def signal_and_hang():
        time.sleep(0.2)
        os.kill(trainer, signal.SIGUSR1)
        time.sleep(300)

    loader, delivered = stoker.Loader(Images(at, signal_and_hang), 4, workers=1), []
    previous = signal.signal(signal.SIGUSR1, lambda *_: loader.close())
    try:
        with pytest.raises(StokerError, match="closed"):
            delivered.extend(loader)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert not descendants()
    resumed = stoker.Loader(Images(), 4, workers=0)
    resumed.load_state_dict(loader.state_dict())
    assert firsts([*delivered, *resumed]) == WHOLE


def alive(processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


@contextlib.contextmanager
def trainer_of(source, *arguments):
    """Run ``source`` with ``python -c`` until it prints a line, and yield it with the processes below it."""
    command = [sys.executable, "-c", textwrap.dedent(source), *arguments]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as trainer:
        below = []
        try:
            assert trainer.stdout.readline(), trainer.stderr.read()
            below += descendants(trainer.pid)
            yield trainer, below
        finally:
            trainer.kill()
            for process in alive(below):
                process.kill()


STUCK = """
    import ctypes, signal, sys, stoker
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def load(index):
        if index >= 2:
            ctypes.PyDLL(None).sleep(300)
        return index

    for batch in stoker.Loader(range(99), transform=load, workers=2, start=sys.argv[1]):
        if batch == 0:
            print("running", flush=True)
"""


@pytest.mark.parametrize("start", ["fork", "clean"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_a_signal_that_ends_the_trainer_ends_even_stuck_workers(number, start):
    with trainer_of(STUCK, start) as (trainer, below):
        assert len(below) >= 2
        os.killpg(trainer.pid, number)
        _, errors = trainer.communicate(timeout=30)
        assert trainer.returncode == -number
        assert errors.count("Traceback") == errors.count("KeyboardInterrupt") == (number == signal.SIGINT)
        wait_until(lambda: not alive(below))


def test_workers_end_with_a_killed_trainer_whose_other_child_lives_on():
    source = """
        import os, time, stoker
        batches = iter(stoker.Loader(range(99), transform=int, workers=2))
        next(batches)
        if child := os.fork():
            print("running", flush=True)
        time.sleep(300)
    """
    with trainer_of(source) as (trainer, below):
        [bystander] = [process for process in below if os.getpgid(process.pid) == trainer.pid]
        trainer.kill()
        wait_until(lambda: alive(below) == [bystander])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1], ids=lambda number: number.name)
@pytest.mark.parametrize("start", ["fork", "clean"])
def test_a_signal_to_the_whole_job_is_left_to_the_trainers_handler(number, start):
    source = """
        import os, signal, sys, stoker
        states, seen = [], []

        def save(*_):
            print("saving", flush=True)
            states.append(loader.state_dict())

        signal.signal(int(sys.argv[1]), save)
        loader = stoker.Loader(range(99), transform=int, workers=2, start=sys.argv[2])
        for batch in loader:
            seen.append(int(batch[0]))
            if len(seen) == 5:
                print("running", flush=True)
                input()
        loader.load_state_dict(*states)
        print(len(seen), loader.report().deaths, next(iter(loader))[0])
    """
    with trainer_of(source, str(int(number)), start) as (trainer, below):
        for process in (*below, trainer):
            process.send_signal(number)
        assert trainer.communicate("\n", timeout=30) == ("saving\n99 0 5\n", "")


def test_the_interpreter_exits_quietly_in_mid_epoch():
    source = """
        import threading, time, stoker
        kept = iter(stoker.Loader(range(99), transform=int, workers=2, persistent_workers=True))
        stuck = iter(stoker.Loader(range(99), transform=lambda _: time.sleep(300), workers=1, executor="thread"))
        next(kept)
        print("running", flush=True)
        input()
    """
    with trainer_of(source) as (trainer, below):
        assert trainer.communicate("\n", timeout=30) == ("", "")
        assert trainer.returncode == 0
        assert not alive(below)


def test_several_loaders_and_two_iterators_of_one_are_independent():
    one, other = (stoker.Loader(Images(), 4, workers=2) for _ in range(2))
    early, first, second, third = iter(one), iter(one), iter(one), iter(other)
    del early
    assert [firsts(batches) for batches in zip(first, second, third, strict=True)] == [[index] * 3 for index in WHOLE]


@pytest.mark.parametrize("started", [False, True])
def test_ctrl_c_as_a_worker_thread_starts_leaves_none_behind(monkeypatch, started):
    original = threading.Thread.start

    def interrupted(thread):
        monkeypatch.undo()
        if started:
            original(thread)
        raise KeyboardInterrupt

    before = set(threading.enumerate())
    monkeypatch.setattr(threading.Thread, "start", interrupted)
    with pytest.raises(KeyboardInterrupt):
        iter(stoker.Loader(Images(), 4, workers=1, executor="thread"))
    wait_until(lambda: set(threading.enumerate()) <= before, seconds=5)


def test_an_iterator_outlives_the_thread_that_made_it():
    loader = stoker.Loader(Images(), 4, workers=2)
    with ThreadPoolExecutor(1) as thread:
        batches = thread.submit(iter, loader).result()
    assert firsts(batches) == WHOLE
    assert loader.report().incidents == []


def test_threads_run_loaders_side_by_side(capfd):
    def train(_):
        loader = stoker.Loader(Images(), 4, workers=1)
        return [firsts(loader) for _ in range(4)], loader.report().incidents

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(train, range(3))) == [([WHOLE] * 4, [])] * 3
    assert "Traceback" not in capfd.readouterr().err


def test_no_thread_looks_at_the_loaded_libraries_while_another_forks():
    with ThreadPoolExecutor(1) as other:
        with paused():
            scan = other.submit(_libraries)
            with pytest.raises(futures.TimeoutError):
                scan.result(0.2)
        assert scan.result() == _libraries()


def test_threads_that_share_an_iterator_get_each_batch_once():
    batches = iter(stoker.Loader(Images(), 4, workers=2))
    with ThreadPoolExecutor(3) as threads:
        assert sorted(index for part in threads.map(firsts, [batches] * 3) for index in part) == WHOLE


def test_a_last_step_still_runs_after_the_main_thread_has_ended(tmp_path):
    script = """
        import threading, stoker
        from stoker.device import copies

        copies.transfer_to = lambda _: copies.Transfer(sum)

        def train():
            threading.main_thread().join()
            print(*stoker.Loader(range(8), 4, workers=1, executor="thread"))

        threading.Thread(target=train).start()
    """
    done = run_script(tmp_path, script)
    assert (done.stdout, done.stderr) == ("6 22\n", "")


def test_a_daemon_process_can_have_workers():
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=lambda: theirs.send(firsts(stoker.Loader(Images(), 4, workers=2))), daemon=True)
    with ours:
        with theirs:
            process.start()
        assert ours.recv() == WHOLE
    process.join()


NOTEBOOK = """
import json, sys
from jupyter_client.manager import start_new_kernel

def show(message):
    content = message["content"]
    shown[-1] += content.get("ename") or (content["text"] if content.get("name") == "stdout" else "")
    if "interrupt me" in content.get("text", ""):
        manager.interrupt_kernel()

shown = []
manager, client = start_new_kernel()
try:
    for cell in sys.argv[1:]:
        shown.append("")
        client.execute_interactive(cell, output_hook=show, timeout=60, stop_on_error=False)
finally:
    manager.shutdown_kernel(now=True)
print(json.dumps(shown))
"""


def test_a_notebook_loads_survives_an_interrupt_and_leaves_nothing(tmp_path):
    pytest.importorskip("ipykernel")
    cells = [
        """
        import time, psutil, stoker

        class Squares:
            def __len__(self):
                return 4

            def __getitem__(self, index):
                return index**2

        for start in ("fork", "clean"):
            print(*stoker.Loader(Squares(), 2, workers=2, start=start))
        """,
        """
        for _ in stoker.Loader(range(9), transform=lambda index: time.sleep(300 * index) or 0, workers=2):
            print("interrupt me", flush=True)
        """,
        "print(psutil.Process().children())",
    ]
    folders = dict.fromkeys(("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"), str(tmp_path))
    shown = json.loads(run_script(tmp_path, NOTEBOOK, *map(textwrap.dedent, cells), env=folders).stdout)
    assert shown == ["[0 1] [4 9]\n" * 2, "interrupt me\nKeyboardInterrupt", "[]\n"]


KEEP_EVERYTHING = """
import numpy as np, stoker

def load(index):
    return {name: np.full(10_000, index) for name in "ab"}

kept = list(stoker.Loader(range(1000), transform=load, workers=4))
print(sum(batch["a"][0, 0] == batch["b"][0, -1] == index for index, batch in enumerate(kept)))
"""


def under(shell, source, *prefix):
    command = [*prefix, "sh", "-c", f'{shell} && exec "$0" -c "$1"', sys.executable, source]
    return subprocess.run(command, capture_output=True, text=True, timeout=100, start_new_session=True)


def test_kept_batches_need_no_descriptors():
    done = under("ulimit -n 256", KEEP_EVERYTHING)
    assert (done.stdout, done.stderr) == ("1000\n", "")


def test_more_workers_than_descriptors_fail_clearly():
    done = under("ulimit -n 32", "import stoker; list(stoker.Loader(range(99), transform=int, workers=20))")
    assert "StokerError: There are no file descriptors left" in done.stderr


def test_kept_batches_need_no_room_in_dev_shm():
    private = ("mount -t tmpfs -o size=64m tmpfs /dev/shm", "unshare", "--map-root-user", "--mount")
    if not shutil.which("unshare") or under(private[0], "", *private[1:]).returncode:
        pytest.skip("needs a private mount namespace")
    done = under(private[0], KEEP_EVERYTHING, *private[1:])
    assert (done.stdout, done.stderr) == ("1000\n", "")
