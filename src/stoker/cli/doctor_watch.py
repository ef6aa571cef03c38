"""Follow a script's loaders, and end it after its first batches or when it hangs.

Nothing here imports NumPy or torch, since the script may set their variables before it does.
"""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

import psutil

from stoker.cli.doctor_machine import survey
from stoker.cli.doctor_report import Checkup
from stoker.errors import StokerError
from stoker.explain import samplers
from stoker.explain.finding import Finding
from stoker.system.imports import when_imported

if TYPE_CHECKING:
    from stoker.explain.observer import Observer
    from stoker.explain.report import Report

HUNG = 124
"""The exit code, as that of ``timeout``."""
_IDLE_SHARE = 0.005
_LOADERS_KEPT = 16
_ADAPTERS = {"torch": "doctor_torch", "stoker.loader.session": "doctor_engine", "grain": "doctor_grain"}
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Watched(Protocol):
    """One loader of the script."""

    name: str
    observer: Observer

    def report(self) -> Report: ...

    def stacks(self) -> dict[str, str]:
        """Of its live workers, by name."""


class Watcher:
    def __init__(self, script: str, batches: int, timeout: float, deliver: Callable[[Checkup], None]) -> None:
        self.cleanup = contextlib.ExitStack()
        self.sets_epoch = b"set_epoch" in Path(script).read_bytes()
        self._script = script
        self._batches = batches
        self._timeout = timeout
        self._deliver = deliver
        self._pid = os.getpid()
        self._loaders: list[Watched] = []
        self._waits: dict[object, float] = {}
        self._over = threading.Event()
        self._ending = threading.Lock()

    def __enter__(self) -> Watcher:
        for module, adapter in _ADAPTERS.items():
            when_imported(module, lambda _, name=adapter: self._attach(name))  # type: ignore[misc]
        if self._timeout:
            threading.Thread(target=self._guard, name="StokerDoctor", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        if os.getpid() == self._pid:
            with self._ending:
                self._over.set()
            self.cleanup.close()

    def _attach(self, adapter: str) -> None:
        if self.active:
            importlib.import_module(f"stoker.cli.{adapter}").attach(self)

    @property
    def active(self) -> bool:
        return os.getpid() == self._pid and not self._over.is_set()

    def add(self, loader: Watched) -> None:
        """A script may make a loader for each epoch, and to remember one keeps its dataset alive."""
        self._loaders = [*self._loaders[1 - _LOADERS_KEPT :], loader]

    @contextlib.contextmanager
    def waiting(self, loader: Watched) -> Iterator[None]:
        """Around each call that may block. The script ends here if it has had its batches."""
        if 0 < self._batches <= loader.observer.counters.batches:
            self._end(0, f"The script was ended after {self._batches} batches; --batches changes that.")
        token = object()
        self._waits[token] = time.monotonic()
        try:
            yield
        finally:
            del self._waits[token]

    def checkup(self, ending: str = "", *, cut_short: bool = False) -> Checkup:
        loaders = [(each.name, self._report_of(each, cut_short=cut_short)) for each in self._loaders]
        unseen = "" if loaders else " It used no loader of torch's, Grain's or stoker's in its own process."
        return Checkup(survey(), self._script, (ending or "The script has ended.") + unseen, loaders)

    def _report_of(self, loader: Watched, *, cut_short: bool) -> Report:
        """A script that is cut short has no second epoch to show its order."""
        report = loader.report()
        shuffler = samplers.shuffling_by_epoch(loader.observer.subject.sampler)
        unset = cut_short and not self.sets_epoch and shuffler is not None and not shuffler.epoch
        if not unset or any(each.code == "epoch-not-set" for each in report.findings):
            return report
        evidence = "The DistributedSampler shuffles by its epoch, and the script has not called set_epoch."
        return dataclasses.replace(report, findings=[*report.findings, samplers.epoch_not_set(evidence, passes=1)])

    def _guard(self) -> None:
        pause = min(1.0, self._timeout / 4)
        idle = waited = spent = 0.0
        while not self._over.wait(pause):  # Time is counted in pauses, so that a suspended job has not hung.
            oldest = min(list(self._waits.values()), default=None)
            waited = 0.0 if oldest is None else min(waited + pause, time.monotonic() - oldest)
            idle += pause
            if abs((now := _script_cpu()) - spent) > max(0.02, _IDLE_SHARE * self._timeout):
                idle, spent = 0.0, now
            if waited >= self._timeout or (oldest is None and idle >= self._timeout):
                self._end(HUNG, "The script hung, and was ended.", self._hang(in_loader=oldest is not None))

    def _hang(self, *, in_loader: bool) -> Finding:
        doing = "waited for a batch" if in_loader else "done nothing, outside any loader,"
        return Finding(
            "hang",
            "The script hangs",
            f"It has {doing} for {self._timeout:g} s. The stacks show where each process is.",
            "Look at the last line of each stack. If the wait is normal, raise --timeout.",
            {"seconds": self._timeout, "in_loader": in_loader},
        )

    def _end(self, code: int, ending: str, hang: Finding | None = None) -> None:
        """No exception is raised: the script might catch it, or save a half-trained model on its way out."""
        with self._ending:
            if self._over.is_set():
                return
            try:
                stacks = self._stacks() if hang else {}
                self._deliver(dataclasses.replace(self.checkup(ending, cut_short=True), hang=hang, stacks=stacks))
            except StokerError as error:
                print(f"stoker doctor: {error}", file=sys.stderr)
                code = code or 1
            except BaseException:
                traceback.print_exc()
                code = code or 1
            self._exit(code)

    def _stacks(self) -> dict[str, str]:
        frames = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
        first = next((at for at, each in enumerate(frames) if each.filename.startswith(_PACKAGE)), 0)
        own = [
            each for each in frames[first:] if not each.filename.startswith(_PACKAGE) and "contextlib" not in each[0]
        ]
        stacks = {"the script": "".join(traceback.format_list(own)).rstrip()}
        for loader in self._loaders:
            stacks |= {name: stack or "  It did not answer." for name, stack in loader.stacks().items()}
        return stacks

    def _exit(self, code: int) -> NoReturn:
        try:
            self.cleanup.close()
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(Exception):
                    stream.flush()
            for child in [each for each in psutil.Process().children(recursive=True) if not _tidies_up(each)]:
                with contextlib.suppress(psutil.Error):
                    child.kill()
        finally:
            os._exit(code)


def _tidies_up(process: Any) -> bool:
    """These remove semaphores and shared memory once the script has gone."""
    try:
        return any(name in " ".join(process.cmdline()) for name in ("resource_tracker", "torch_shm_manager"))
    except psutil.Error:
        return False


def _script_cpu() -> float:
    """That of this process and all below it, without the calling thread's."""
    seconds = time.process_time() - time.thread_time()
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            seconds += sum(child.cpu_times()[:2])
    return seconds
