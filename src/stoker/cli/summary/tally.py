"""The record of one process's loaders. It keeps none of them alive, nor their datasets or workers."""

from __future__ import annotations

import contextlib
import dataclasses
import time
import weakref
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from stoker.common.user_code import call_site

if TYPE_CHECKING:
    from stoker.explain.report import Report
    from stoker.explain.reporting import ReportingEngine

_TIME_SHARE = 0.02
_MOST_ALIKE = 16
"""Further loaders of one call stack share an entry, which bounds the memory and the time at exit."""


@dataclass(eq=False)
class Entry:
    """A loader, or a series of them that one piece of code made, as for every epoch."""

    name: str
    loaders: int = 0
    why_left: str = ""
    """Empty if stoker took it."""
    could_have_workers: bool = False
    """True if it asks for none, and ``--workers`` would change that."""
    batches: int = 0
    deaths: int = 0
    skips: int = 0
    report: Report | None = None
    """Of one of the latest loaders, with the findings of earlier ones too."""
    latest: weakref.ref[Any] | None = field(default=None, repr=False)
    dataset_id: int = 0
    next_report: float = 0.0

    def add(self, engine: ReportingEngine) -> None:
        """A report costs milliseconds, so of very many short-lived loaders only some are asked for one."""
        self.batches += engine.counters.batches
        for each in filter(None, (engine, engine.part)):
            self.deaths += each.counters.deaths
            self.skips += each.counters.skips
        if self.report is None or (engine.counters.batches and time.monotonic() >= self.next_report):
            began, report = time.thread_time(), engine.whole_report()
            codes = {each.code for each in report.findings}
            earlier = [each for each in (self.report.findings if self.report else ()) if each.code not in codes]
            self.report = dataclasses.replace(report, findings=[*earlier, *report.findings])
            self.next_report = time.monotonic() + (time.thread_time() - began) / _TIME_SHARE


class Tally:
    """Objects go by their ids: a loader may be unhashable, and weak references are gone before ``__del__`` runs."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self._by_code: dict[tuple[str, int], list[Entry]] = {}
        self._by_loader: dict[int, Entry] = {}
        self._engines: dict[int, tuple[weakref.ref[ReportingEngine], Entry]] = {}

    def knows(self, thing: object) -> bool:
        return id(thing) in self._by_loader or id(thing) in self._engines

    def entry_of(self, loader: object, kind: str, dataset: object, called: str = "") -> Entry:
        """A new loader goes on from one that was iterated at the same call stack, and had its dataset or has gone."""
        if (entry := self._by_loader.get(id(loader))) is not None:
            return entry
        line, stack = call_site()
        name = kind + f" of {called or type(dataset).__name__}" * (dataset is not None) + f" at {line}" * bool(line)
        alike = self._by_code.setdefault((name, stack), [])
        entry = next((each for each in alike if each.dataset_id == id(dataset)), None)
        entry = entry or next((each for each in alike if each.latest is None or each.latest() is None), None)
        if entry is None and len(alike) < _MOST_ALIKE:
            alike.append(Entry(name))
            self.entries.append(alike[-1])
        entry = entry or alike[-1]
        entry.loaders, entry.latest, entry.dataset_id = entry.loaders + 1, weakref.ref(loader), id(dataset)
        self._by_loader[id(loader)] = entry
        weakref.finalize(loader, self._by_loader.pop, id(loader), None).atexit = False
        return entry

    def follow(self, engine: ReportingEngine, entry: Entry) -> None:
        self._engines.setdefault(id(engine), (weakref.ref(engine), entry))

    def retire(self, engine: ReportingEngine) -> None:
        """Take the numbers of an engine that is about to go."""
        if (followed := self._engines.pop(id(engine), None)) is not None:
            with contextlib.suppress(Exception):  # The summary must never harm the program.
                followed[1].add(engine)

    def close(self) -> list[Entry]:
        for reference, _ in list(self._engines.values()):
            if (engine := reference()) is not None:
                self.retire(engine)
        return self.entries
