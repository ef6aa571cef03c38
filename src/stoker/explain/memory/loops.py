"""Record what each pass of a loop costs and leaves behind."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from stoker.explain.memory import variables
from stoker.explain.memory.ledger import HOST, ArrayLedger
from stoker.explain.memory.meter import Interval, Level, Meter
from stoker.explain.memory.source import Line

FEWEST_PASSES = 3
_MOST_RECORDS = 128
_PROBED_PASSES = (1, 2, 3, 8, 24)
_PROBED_RUNS = 3


class PassRecord(NamedTuple):
    passes: int
    level: Level
    arrays: int
    host_arrays: int
    resident: int


@dataclass
class KeptGraph:
    """The autograd nodes that one variable kept, at each probe."""

    nodes: list[int] = field(default_factory=list)
    used: bool = False
    """Whether a later backward pass went through them, so that they were kept for a reason."""

    def use(self, gradients: Any) -> None:
        self.used = True


@dataclass
class LoopRun:
    """One run of a loop, from its first pass to its last. Growth counts from the end of the first."""

    loop: LoopTally
    floor: tuple[int, int]
    """The bytes of arrays on the device and on the host as the current pass began."""
    passes: int = 0
    stride: int = 1
    records: list[PassRecord] = field(default_factory=list)
    graphs: dict[str, KeptGraph] = field(default_factory=dict)
    held: dict[tuple[Line, int], tuple[int, int]] = field(default_factory=dict)
    """The ledger's ``held`` after the first pass; once the run has ended, what it has added to that."""
    host: Counter[Line] = field(default_factory=Counter)
    """The host memory that each line has added."""


@dataclass
class LoopTally:
    head: Line
    runs: int = 0
    passes: int = 0
    moved: Counter[int] = field(default_factory=Counter)
    live_peak: int = 0
    host_peak: int = 0
    longest: LoopRun | None = None


class Loops:
    def __init__(self, ledger: ArrayLedger, meter: Meter) -> None:
        self._ledger, self._meter = ledger, meter
        self._loops: dict[Line, LoopTally] = {}
        self._open: list[LoopRun] = []

    def enter(self, head: Line) -> None:
        loop = self._loops.get(head) or self._loops.setdefault(head, LoopTally(head))
        loop.runs += 1
        self._open.append(LoopRun(loop, (self._meter.level.live, self._ledger.live[HOST])))

    def add(self, part: Interval) -> None:
        for run in self._open:
            loop = run.loop
            loop.live_peak = max(loop.live_peak, part.live_peak - run.floor[0])
            loop.host_peak = max(loop.host_peak, part.host_tensors_peak - run.floor[1])
            for copy in part.copies:
                loop.moved[copy.to] += copy.size
            if run.passes and (grown := part.after.host - part.before.host):
                run.host[part.line] += grown

    def count_pass(self, look_up: Callable[[Any], dict[str, Any]]) -> None:
        if not self._open:  # The loop began before this account did.
            return
        run, ledger, level = self._open[-1], self._ledger, self._meter.level
        run.passes += 1
        run.floor = level.live, ledger.live[HOST]
        if run.passes == 1:
            run.held = ledger.held.copy()
        if run.passes in _PROBED_PASSES and run.loop.runs <= _PROBED_RUNS and ledger.blocks:
            self._probe(run, look_up)
        if (run.passes - 1) % run.stride == 0:
            run.records.append(
                PassRecord(run.passes, level, len(ledger.blocks), ledger.live[HOST], self._meter.resident)
            )
            if len(run.records) > _MOST_RECORDS:
                run.records, run.stride = run.records[::2], run.stride * 2

    def leave(self, *, midway: bool) -> None:
        if self._open:
            run = self._open.pop()
            self._close(run, run.loop, midway)

    def so_far(self) -> list[LoopTally]:
        loops = dict(self._loops)
        for run in self._open:
            loops[run.loop.head] = self._close(replace(run), replace(loops[run.loop.head]), True)
        return [loop for loop in loops.values() if loop.passes >= FEWEST_PASSES]

    def _close(self, run: LoopRun, loop: LoopTally, midway: bool) -> LoopTally:
        loop.passes += run.passes + midway
        if run.passes >= FEWEST_PASSES and (loop.longest is None or run.passes > loop.longest.passes):
            held, run.held = run.held, {}
            for key, (count, size) in self._ledger.held.copy().items():
                count_before, size_before = held.get(key, (0, 0))
                run.held[key] = count - count_before, size - size_before
            run.graphs = run.graphs or (loop.longest.graphs if loop.longest else {})
            loop.longest = run
        return loop

    @staticmethod
    def _probe(run: LoopRun, look_up: Callable[[Any], dict[str, Any]]) -> None:
        names = tuple({name: None for line in run.loop.head.body for name in sorted(line.changes) if name})
        for name, (nodes, root) in variables.graphs(look_up(names)).items():
            graph = run.graphs.setdefault(name, KeptGraph())
            if graph.nodes and nodes > graph.nodes[-1]:
                root.register_prehook(graph.use)
            graph.nodes.append(nodes)
