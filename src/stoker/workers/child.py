"""Turn a new process into a worker."""

from __future__ import annotations

import multiprocessing
import multiprocessing.util
import os
import pickle
import sys
from collections.abc import Callable
from typing import Any

from stoker.system import files, libc, limits
from stoker.workers import launch, threads
from stoker.workers.control import Load, Main, Spawn


def work(main: Main, parent: int, inherited: list[files.OpenFile], spawn: Spawn, fds: list[int]) -> None:
    _bind_to(parent)
    files.unshare_offsets(inherited)
    libc.keep_freed_heap()
    os.register_at_fork(after_in_child=launch.restore_signals)
    _run_as_process(_begin, main, spawn, fds)


def _begin(main: Main, spawn: Spawn, fds: list[int]) -> None:
    limits.allow_cpus(spawn.cpus)  # Only now has every after-fork hook run.
    main(spawn.argument, fds)


def load_and_work(load: Load, parent: int, spawn: Spawn, fds: list[int]) -> None:
    """The same for a new interpreter, whose last descriptor is the packed job."""
    _bind_to(parent)
    work(open_job(load, fds[-1]), parent, [], spawn, fds[:-1])


def open_job(load: Load, fd: int) -> Main:
    sys.path[:] = load.path
    main: Main = pickle.loads(load.opener)(fd)
    threads.size_native_pools(load.threads)
    return main


def _bind_to(parent: int) -> None:
    libc.die_with_parent()
    if os.getppid() != parent:
        os._exit(1)


def _run_as_process(main: Callable[..., None], *arguments: Any) -> None:
    """Go through ``multiprocessing``'s own start-up, the only use of its private names.

    It repairs inherited queues, locks and managers, and libraries ask it whether they are in a worker.
    The process is no daemon, so it may have children.
    """
    # Forked from a thread pool's thread, it would otherwise end by joining itself.
    getattr(sys.modules.get("concurrent.futures.thread"), "_threads_queues", {}).clear()
    process = multiprocessing.Process(target=main, args=arguments, name="StokerWorker", daemon=False)
    code = process._bootstrap()  # type: ignore[attr-defined]
    multiprocessing.util._exit_function()  # type: ignore[attr-defined]
    if code:
        launch.flush_output()
        os._exit(code)
