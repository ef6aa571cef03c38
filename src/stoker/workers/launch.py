"""Make a child, by fork or as a new interpreter, that no signal reaches before it is ready for it."""

from __future__ import annotations

import contextlib
import fcntl
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from stoker.system import files

JOB_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
"""Schedulers and terminals send these to every process of a job. They are the trainer's business."""

_BOOTSTRAP = (
    # With -c the working directory comes first, and a file there could stand in for one that pickle imports.
    "import sys; sys.path[:] = filter(None, sys.path); "
    "import pickle; sys.path[:], call = pickle.loads(bytes.fromhex(sys.argv.pop())); "
    "from stoker.workers.launch import run_child; run_child(*pickle.loads(call))  # stoker"
)
_exit = os._exit


def fork(function: Callable[..., None], *arguments: Any) -> int:
    flush_output()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)
    try:
        pid = os.fork()
        if pid == 0:
            run_child(function, arguments)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    with contextlib.suppress(OSError):
        os.setpgid(pid, pid)
    return pid


def interpreter(
    function: Callable[..., None],
    arguments: Sequence[Any],
    fds: Sequence[int],
    environment: Mapping[str, str],
) -> int:
    """Run ``function(*arguments, fds)`` in a new interpreter, which never imports the user's script."""
    lowest = max(fds) + 1
    spares = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, lowest) for fd in fds]
    call = pickle.dumps((function, (*arguments, list(fds))))
    flags = ["-" + "O" * sys.flags.optimize] if sys.flags.optimize else []
    try:
        return os.posix_spawn(
            sys.executable,
            [sys.executable, *flags, "-c", _BOOTSTRAP, pickle.dumps((search_path(), call)).hex()],
            environment,
            file_actions=[(os.POSIX_SPAWN_DUP2, spare, fd) for spare, fd in zip(spares, fds, strict=True)],
            setpgroup=0,
            setsigmask=JOB_SIGNALS,
        )
    finally:
        for spare in spares:
            os.close(spare)


def search_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path]


def run_child(function: Callable[..., None], arguments: Sequence[Any]) -> NoReturn:
    """The whole life of a child. It never returns into its parent's code, and runs none of its exit handlers."""
    code = 1
    try:
        # In a group of its own, one signal also ends whatever the child started.
        os.setpgid(0, 0)
        files.blank(0)
        _leave_signals_to_the_trainer()
        function(*arguments)
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        flush_output()
        _exit(code)


def _leave_signals_to_the_trainer() -> None:
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for number in JOB_SIGNALS:
        # Not SIG_IGN, which programs that a worker runs would inherit.
        signal.signal(number, _ignore)
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, (*JOB_SIGNALS, signal.SIGCHLD))


def _ignore(_number: int, _frame: object) -> None:
    pass


def restore_signals() -> None:
    """For a worker's own children: ``multiprocessing`` stops them with SIGTERM."""
    for number in JOB_SIGNALS:
        if signal.getsignal(number) is _ignore:
            signal.signal(number, signal.SIG_DFL)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def kill_group(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
