"""Record what each pass of a loop costs and leaves behind."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from stoker.explain.memory import variables
from stoker.explain.memory.ledger import HOST, Ledger
from stoker.explain.memory.meter import Interval, Level, Meter
from stoker.explain.memory.source import Line

FEWEST_PASSES = 3
_MOST_SAMPLES = 128
_PROBED_PASSES = (1, 2, 3, 8, 24)
_PROBED_VISITS = 3


class Sample(NamedTuple):
    passes: int
    level: Level
    arrays: int
    host_arrays: int
    resident: int


@dataclass
class Graph:
    """The autograd nodes that one variable kept, at each probe."""

    nodes: list[int] = field(default_factory=list)
    used: bool = False
    """Whether a later backward pass went through them, so that they were kept for a reason."""

    def use(self, gradients: Any) -> None:
        self.used = True


@dataclass
class Visit:
    """One run of a loop, from its first pass to its last. Growth counts from the end of the first."""

    loop: Loop
    floor: tuple[int, int]
    """The bytes of arrays on the device and on the host as the current pass began."""
    passes: int = 0
    stride: int = 1
    samples: list[Sample] = field(default_factory=list)
    graphs: dict[str, Graph] = field(default_factory=dict)
    held: dict[tuple[Line, int], tuple[int, int]] = field(default_factory=dict)
    """The ledger's ``held`` after the first pass; once the run has ended, what it has added to that."""
    host: Counter[Line] = field(default_factory=Counter)
    """The host memory that each line has added."""


@dataclass
class Loop:
    head: Line
    visits: int = 0
    passes: int = 0
    moved: Counter[int] = field(default_factory=Counter)
    live_peak: int = 0
    host_peak: int = 0
    longest: Visit | None = None


class Loops:
    def __init__(self, ledger: Ledger, meter: Meter) -> None:
        self._ledger, self._meter = ledger, meter
        self._loops: dict[Line, Loop] = {}
        self._open: list[Visit] = []

    def enter(self, head: Line) -> None:
        loop = self._loops.get(head) or self._loops.setdefault(head, Loop(head))
        loop.visits += 1
        self._open.append(Visit(loop, (self._meter.level.live, self._ledger.live[HOST])))

    def add(self, part: Interval) -> None:
        for visit in self._open:
            loop = visit.loop
            loop.live_peak = max(loop.live_peak, part.live_peak - visit.floor[0])
            loop.host_peak = max(loop.host_peak, part.host_tensors_peak - visit.floor[1])
            for copy in part.copies:
                loop.moved[copy.to] += copy.size
            if visit.passes and (grown := part.after.host - part.before.host):
                visit.host[part.line] += grown

    def count_pass(self, look_up: Callable[[Any], dict[str, Any]]) -> None:
        if not self._open:  # The loop began before this account did.
            return
        visit, ledger, level, resident = self._open[-1], self._ledger, self._meter.level, self._meter.resident
        visit.passes += 1
        visit.floor = level.live, ledger.live[HOST]
        if visit.passes == 1:
            visit.held = ledger.held.copy()
        if visit.passes in _PROBED_PASSES and visit.loop.visits <= _PROBED_VISITS and ledger.blocks:
            self._probe(visit, look_up)
        if (visit.passes - 1) % visit.stride == 0:
            visit.samples.append(Sample(visit.passes, level, len(ledger.blocks), ledger.live[HOST], resident))
            if len(visit.samples) > _MOST_SAMPLES:
                visit.samples, visit.stride = visit.samples[::2], visit.stride * 2

    def leave(self, *, midway: bool) -> None:
        if self._open:
            visit = self._open.pop()
            self._close(visit, visit.loop, midway)

    def so_far(self) -> list[Loop]:
        loops = dict(self._loops)
        for visit in self._open:
            loops[visit.loop.head] = self._close(replace(visit), replace(loops[visit.loop.head]), True)
        return [loop for loop in loops.values() if loop.passes >= FEWEST_PASSES]

    def _close(self, visit: Visit, loop: Loop, midway: bool) -> Loop:
        loop.passes += visit.passes + midway
        if visit.passes >= FEWEST_PASSES and (loop.longest is None or visit.passes > loop.longest.passes):
            held, visit.held = visit.held, {}
            for key, (count, size) in self._ledger.held.copy().items():
                count_before, size_before = held.get(key, (0, 0))
                visit.held[key] = count - count_before, size - size_before
            visit.graphs = visit.graphs or (loop.longest.graphs if loop.longest else {})
            loop.longest = visit
        return loop

    @staticmethod
    def _probe(visit: Visit, look_up: Callable[[Any], dict[str, Any]]) -> None:
        names = tuple({name: None for line in visit.loop.head.body for name in sorted(line.changes) if name})
        for name, (nodes, root) in variables.graphs(look_up(names)).items():
            graph = visit.graphs.setdefault(name, Graph())
            if graph.nodes and nodes > graph.nodes[-1]:
                root.register_prehook(graph.use)
            graph.nodes.append(nodes)
