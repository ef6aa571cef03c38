"""Follow a script's loaders, and end it after its first batches or when it hangs.

Nothing here imports NumPy or torch, since the script may set their variables before it does.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import importlib
import os
import shutil
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import psutil

from stoker.cli.doctor import stacks
from stoker.cli.doctor.hangs import HangDetector
from stoker.cli.doctor.machine import survey
from stoker.cli.doctor.report import Checkup
from stoker.cli.ending import descendants, exit_now, kill_descendants
from stoker.common.patches import Patches
from stoker.explain import samplers
from stoker.explain.finding import Finding
from stoker.system.imports import when_imported
from stoker.workers.stacks import readable

if TYPE_CHECKING:
    from stoker.explain.observer import Observer
    from stoker.explain.report import Report

HUNG = 124
"""The exit code, as that of ``timeout``."""
_LOADERS_KEPT = 16
_ADAPTERS = {"torch": "torch", "stoker.explain.reporting": "engine", "grain": "grain"}
_PACKAGE = str(Path(__file__).parents[2]) + os.sep


class Watched(Protocol):
    """One loader of the script."""

    name: str
    observer: Observer

    def report(self) -> Report: ...

    def stacks(self) -> dict[str, str]:
        """Of its live workers, by name."""


class _DroppedLoader(NamedTuple):
    """A loader that the script has dropped."""

    name: str
    report: Report


class Watcher:
    def __init__(self, script: str, batches: int, timeout: float, deliver: Callable[[Checkup, int], int]) -> None:
        self.folder = ""
        """For the pipes and stack files of workers."""
        self.sets_epoch = b"set_epoch" in Path(script).read_bytes()
        self._script = script
        self._batches = batches
        self._timeout = timeout
        self._deliver = deliver
        self._pid = os.getpid()
        self._loaders: list[Watched | _DroppedLoader] = []
        self._names: collections.Counter[str] = collections.Counter()
        self._detector = HangDetector(timeout, self._end_hung, self._kill_hung)
        self._waits: dict[object, float] = {}
        self._over = threading.Event()
        self._ending = threading.Lock()

    def __enter__(self) -> Watcher:
        cached = tempfile.tempdir
        self.folder = tempfile.mkdtemp(prefix="stoker-doctor-")
        tempfile.tempdir = cached  # The script may yet set TMPDIR.
        if self._timeout:
            self._detector.start(self.folder)
            stacks.enable_dumps(self.folder)
        for module, adapter in _ADAPTERS.items():
            when_imported(module, functools.partial(self._attach, adapter))
        return self

    def __exit__(self, *_: object) -> None:
        if os.getpid() == self._pid:
            with self._ending:
                self._over.set()
            self._detector.stop()
            shutil.rmtree(self.folder, ignore_errors=True)

    def _attach(self, adapter: str, _module: object) -> None:
        if self.active:
            importlib.import_module(f"stoker.cli.doctor.{adapter}").attach(self)

    @property
    def active(self) -> bool:
        return not self._over.is_set() and os.getpid() == self._pid

    def intercept(self, owner: type, name: str, around: Callable[..., Any]) -> None:
        """Have ``around(method, *arguments)`` stand in for a method, while ``active``."""

        def if_active(plain: Any, /, *arguments: Any, **keywords: Any) -> Any:
            return around(plain, *arguments, **keywords) if self.active else plain(*arguments, **keywords)

        Patches().wrap(owner, name, if_active)  # Never undone: the script may have patched over it.

    def add(self, loader: Watched) -> None:
        self._names[loader.name] += 1
        if (count := self._names[loader.name]) > 1:
            loader.name += f" ({count})"
        self._loaders.append(loader)
        if len(self._loaders) > _LOADERS_KEPT:
            del self._loaders[
                next((at for at, each in enumerate(self._loaders) if isinstance(each, _DroppedLoader)), 0)
            ]

    def retire(self, loader: Watched, report: Callable[[], Report]) -> None:
        """Keep only its report, so that its dataset is freed as it would be without the doctor."""
        if self.active and loader in self._loaders:
            gone = _DroppedLoader(loader.name, report())
            with contextlib.suppress(ValueError):
                self._loaders[self._loaders.index(loader)] = gone

    @contextlib.contextmanager
    def waiting(self, loader: Watched) -> Iterator[None]:
        """Around each call that may block. The script ends here if it has had its batches."""
        if 0 < self._batches <= loader.observer.counters.batches:
            self._end(0, f"The script was ended after {self._batches} batches; --batches changes that.")
        token = object()
        self._waits[token] = time.monotonic()
        self._note_waits()
        try:
            yield
        finally:
            del self._waits[token]
            self._note_waits()

    def _note_waits(self) -> None:
        self._detector.note_wait(min(list(self._waits.values()), default=0.0))

    def checkup(self, ending: str = "", *, cut_short: bool = False) -> Checkup:
        loaders = [(each.name, self._report_of(each, cut_short=cut_short)) for each in list(self._loaders)]
        unseen = "" if loaders else " It used no loader of torch's, Grain's or stoker's in its own process."
        return Checkup(survey(), self._script, (ending or "The script has ended.") + unseen, loaders)

    def _report_of(self, loader: Watched | _DroppedLoader, *, cut_short: bool) -> Report:
        """A script that is cut short has no second epoch to show its order."""
        if isinstance(loader, _DroppedLoader):
            return loader.report
        report = loader.report()
        shuffler = samplers.shuffling_by_epoch(loader.observer.subject.sampler)
        unset = cut_short and not self.sets_epoch and shuffler is not None and not shuffler.epoch
        if not unset or any(each.code == "epoch-not-set" for each in report.findings):
            return report
        evidence = "The DistributedSampler shuffles by its epoch, and the script has not called set_epoch."
        return dataclasses.replace(report, findings=[*report.findings, samplers.epoch_not_set(evidence, passes=1)])

    def _end_hung(self, in_loader: bool) -> None:
        self._end(HUNG, "The script hung, and was ended.", self._hang(in_loader))

    def _kill_hung(self, in_loader: bool) -> None:
        """In the hang detector's process, which knows nothing of the loaders."""
        script = psutil.Process(self._pid)
        try:
            pids = [self._pid, *(each.pid for each in descendants(script))]
            dumps = stacks.request_dumps(self.folder, pids, {self._pid: self._detector.thread})
            found = {"the script": _without_the_doctor(dumps.pop(self._pid, ""))}
            found |= {f"the worker with pid {pid}": readable(dump) for pid, dump in dumps.items()}
            ending = "The script hung in C code that keeps the GIL, and was killed. Its loaders could not be examined."
            self._deliver(Checkup(survey(), self._script, ending, [], self._hang(in_loader), found), HUNG)
        finally:
            shutil.rmtree(self.folder, ignore_errors=True)
            kill_descendants(script)
            script.kill()

    def _hang(self, in_loader: bool) -> Finding:
        doing = "waited for a batch" if in_loader else "done nothing, outside any loader,"
        return Finding(
            "hang",
            "The script hangs",
            f"It has {doing} for {self._timeout:g} s. The stacks show where each process is.",
            "Look at the last line of each stack. If the wait is normal, raise --timeout.",
            {"seconds": self._timeout, "in_loader": in_loader},
        )

    def _end(self, code: int, ending: str, hang: Finding | None = None) -> None:
        with self._ending:
            if self._over.is_set():
                return
            try:
                self._detector.stop()
                found = self._stacks() if hang else {}
                checkup = self.checkup(ending, cut_short=True)
                code = self._deliver(dataclasses.replace(checkup, hang=hang, stacks=found), code)
            except BaseException:
                traceback.print_exc()
                code = code or 1
            try:
                shutil.rmtree(self.folder, ignore_errors=True)
            finally:
                exit_now(code)

    def _stacks(self) -> dict[str, str]:
        frames = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
        first = next((at for at, each in enumerate(frames) if each.filename.startswith(_PACKAGE)), 0)
        own = [
            each for each in frames[first:] if not each.filename.startswith(_PACKAGE) and "contextlib" not in each[0]
        ]
        found = {"the script": "".join(traceback.format_list(own)).rstrip()}
        for loader in [each for each in self._loaders if not isinstance(each, _DroppedLoader)]:
            found |= {name: stack or "  It did not answer." for name, stack in loader.stacks().items()}
        return found


def _without_the_doctor(dump: str) -> str:
    """faulthandler lists the main thread last, and its newest call first: the doctor's own are at the end."""
    *others, main = dump.strip().split("\n\n")
    lines = main.splitlines()
    ours = [at for at, line in enumerate(lines) if _PACKAGE in line]
    own = [line for line in lines[: max(ours, default=len(lines))] if _PACKAGE not in line]
    threads = [*(each for each in others if _PACKAGE not in each), "\n".join(own)]
    return readable("\n\n".join(threads)).replace("thread of the worker", "thread")
