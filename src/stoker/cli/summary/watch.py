"""Keep this process's tally, have the engines enter themselves in it, and deliver it at exit."""

from __future__ import annotations

import atexit
import multiprocessing
import multiprocessing.util
import os
import shutil
import sys
from typing import TYPE_CHECKING, Any

from stoker.cli.summary.outlet import Outlet
from stoker.cli.summary.request import Request
from stoker.cli.summary.tally import Tally
from stoker.common.patches import Patches

if TYPE_CHECKING:
    from stoker.explain.reporting import ReportingEngine

_open: dict[int, tuple[Tally, Outlet]] = {}
"""By pid, since a fork has loaders of its own."""


def tally(request: Request) -> Tally | None:
    """Begin it with the process's first loader. A loader's worker has none."""
    if os.getpid() not in _open:
        if _is_a_worker():
            return None
        _open[os.getpid()] = Tally(), Outlet(request)
        if not request.is_first_process:
            atexit.register(_finish)
            multiprocessing.util.Finalize(None, _finish, exitpriority=0)  # Its forks run no other exit handler.
    return _open[os.getpid()][0]


def engines(request: Request, kind: type[ReportingEngine]) -> None:
    def announce(plain: Any, engine: ReportingEngine, *arguments: Any, **keywords: Any) -> Any:
        result, subject = plain(engine, *arguments, **keywords), engine.observer.subject
        is_loader = not (subject.collected or engine.is_part)
        if is_loader and (loaders := tally(request)) is not None and not loaders.knows(engine):
            source = engine.part or next(iter(subject.objects.values()), None)
            loaders.follow(engine, loaders.entry_of(engine, "Loader", source, "Stream" if engine.part else ""))
        return result

    def drop(plain: Any, engine: ReportingEngine, finalizing: Any = sys.is_finalizing) -> None:
        if not finalizing() and (own := _open.get(os.getpid())) is not None:
            own[0].retire(engine)
        plain(engine)

    Patches().wrap(kind, "announce", announce)
    Patches().wrap(kind, "__del__", drop)


def finish_the_run(request: Request) -> None:
    """For the first process, which speaks even without loaders, unless they were in another."""
    if os.getpid() in _open:
        _finish()
    elif not os.path.isdir(request.folder):
        Outlet(request).deliver([])
    shutil.rmtree(request.folder, ignore_errors=True)


def _finish() -> None:
    if (own := _open.pop(os.getpid(), None)) is not None:
        own[1].deliver(own[0].close())


def _is_a_worker() -> bool:
    data = sys.modules.get("torch.utils.data")
    return multiprocessing.current_process().name == "StokerWorker" or bool(data and data.get_worker_info())
