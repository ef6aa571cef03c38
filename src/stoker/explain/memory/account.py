"""Add up intervals of time by step and by line."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from stoker.explain.memory.ledger import ArrayLedger, Copy
from stoker.explain.memory.loops import Loops
from stoker.explain.memory.meter import Interval, Level, Meter
from stoker.explain.memory.source import Line

_KINDS_OF_COPY = 256


@dataclass
class Traffic:
    count: int = 0
    size: int = 0
    name: str = ""


@dataclass(eq=False)
class Tally:
    name: str
    code: str = ""
    runs: int = 0
    change: Level = field(default_factory=Level)
    host_peak: int = 0
    live_peak: int = 0
    freed: int = 0
    traffic: dict[tuple[int, Any, Any], Traffic] = field(default_factory=dict)

    def add(self, part: Interval, start: Level) -> None:
        if part.after != part.before:
            self.change = Level(*(sum_ + new - old for sum_, new, old in zip(self.change, part.after, part.before)))  # noqa: B905
        self.host_peak = max(self.host_peak, part.host_peak - start.host)
        self.live_peak = max(self.live_peak, part.live_peak - start.live)
        self.freed += part.freed
        for copy in part.copies:
            self._add_copy(copy)

    def _add_copy(self, copy: Copy) -> None:
        key = copy.to, copy.dtype, copy.shape
        if key not in self.traffic and len(self.traffic) >= _KINDS_OF_COPY:
            key = copy.to, copy.dtype, None
        traffic = self.traffic.setdefault(key, Traffic())
        traffic.count += 1
        traffic.size += copy.size
        traffic.name = traffic.name or min((end.name for end in copy.ends if end and end.name), key=len, default="")


class Account:
    def __init__(self, ledger: ArrayLedger, meter: Meter) -> None:
        self.first_serial = ledger.serial + 1
        self.peak = {"host": meter.level.host, "live": meter.level.live, "device": 0}
        self.lines: dict[Line, Tally] = {}
        self.steps: dict[str, Tally] = {}
        self.open: list[tuple[Tally, Level]] = []
        self.loops = Loops(ledger, meter)

    def add(self, part: Interval) -> None:
        if part.line not in self.lines:
            self.lines[part.line] = Tally(part.line.label, part.line.code)
        self.lines[part.line].add(part, part.before)
        for step, start in self.open:
            step.add(part, start)
        self.loops.add(part)
        peak = self.peak
        peak["host"], peak["live"] = max(peak["host"], part.host_peak), max(peak["live"], part.live_peak)
        peak["device"] = max(peak["device"], sum(part.after) - part.after.host, part.live_peak)

    def open_step(self, name: str, level: Level) -> Tally:
        name = f"{self.open[-1][0].name} / {name}" if self.open else name
        step = self.steps.setdefault(name, Tally(name))
        step.runs += 1
        self.open.append((step, level))
        return step
