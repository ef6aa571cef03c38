"""Decide whether a loop's memory grows, and whether that is a leak or cache that will be reused."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from stoker.common.units import format_bytes
from stoker.explain.memory.ledger import DEVICE, PLACES
from stoker.explain.memory.loops import KeptGraph, LoopRun
from stoker.explain.memory.source import Line

_LEAST_LEAK = 1024
"""Bytes a pass: a list of detached losses is no leak."""
_NOISE = 16 << 20
"""The noise in host memory, which moves by megabytes as malloc takes and returns pages."""


class Growth(NamedTuple):
    kind: str = "none"
    per_pass: int = 0
    line: str = ""
    evidence: str = "Memory does not grow from pass to pass."
    cure: str = ""


def judge(run: LoopRun | None, regrown: Collection[Line]) -> Growth:
    if run is None:
        return Growth(evidence="Too few passes in a row to tell whether memory grows.")
    graphs = {name: graph for name, graph in run.graphs.items() if _grows(graph)}
    if unused := [name for name, graph in graphs.items() if not graph.used]:
        return _kept_graph(run, unused[0])
    if graphs:
        return Growth(evidence=f"`{next(iter(graphs))}` gathers activations, which a later backward pass uses.")
    return _kept_arrays(run, regrown) or _host(run) or _outside(run) or _cache(run) or Growth()


def rises(values: Sequence[int], least: int = 1) -> bool:
    """True if they rise to the end. The least of each third is compared, since a live batch comes and goes."""
    third = len(values) // 3
    if not third:
        return False
    first, middle, last = min(values[:third]), min(values[third:-third]), min(values[-third:])
    return min(middle - first, last - middle) >= max(least, (last - first) / 5)


def _grows(graph: KeptGraph) -> bool:
    return len(graph.nodes) >= 3 and graph.nodes[-3] < graph.nodes[-2] < graph.nodes[-1]


def _accumulated(run: LoopRun, regrown: Collection[Line] = ()) -> dict[tuple[Line, int], int]:
    return {key: added for key, (count, added) in run.held.items() if added > 0 and (count > 1 or key[0] in regrown)}


def _largest(accumulated: dict[tuple[Line, int], int]) -> str:
    line, place = max(accumulated, key=accumulated.__getitem__)
    return f"the largest part made on the {PLACES[place]} by {line.label}"


def _kept_graph(run: LoopRun, name: str) -> Growth:
    line = next((line for line in run.loop.head.body if name in line.changes), run.loop.head)
    accumulated, nodes = _accumulated(run), run.graphs[name].nodes
    per_pass = sum(accumulated.values()) // (run.passes - 1)
    evidence = f"`{name}` keeps the autograd graph of every pass ({line.label}: {line.code})"
    if accumulated:
        evidence += f", and with it {format_bytes(per_pass)} a pass, {_largest(accumulated)}."
    else:
        evidence += f": {nodes[1] - nodes[0]} more nodes a pass, in host memory."
    cure = "Keep loss.item() or tensor.detach(), and evaluate under torch.no_grad()."
    return Growth("leak", per_pass, line.label, evidence, cure)


def _kept_arrays(run: LoopRun, regrown: Collection[Line]) -> Growth | None:
    accumulated = _accumulated(run, regrown)
    extended = any(line in regrown for line, _ in accumulated)
    series = [each.level.live + each.host_arrays if extended else each.arrays for each in run.records]
    if sum(accumulated.values()) < _LEAST_LEAK * (run.passes - 1) or not rises(series):
        return None
    line, place = max(accumulated, key=accumulated.__getitem__)
    per_pass = sum(accumulated.values()) // (run.passes - 1)
    evidence = f"Each pass leaves {format_bytes(per_pass)} alive, {_largest(accumulated)}: {line.code}"
    cure = "Unless all of it is needed, keep numbers or a running sum."
    cure += " Move the rest to the host." if place == DEVICE else ""
    return Growth("leak", per_pass, line.label, evidence, cure)


def _host(run: LoopRun) -> Growth | None:
    series = [each.level.host - each.host_arrays for each in run.records]
    measured = [each.resident - each.host_arrays for each in run.records]  # The two differ on a pretended GPU.
    if not (rises(series, _NOISE // 2) and rises(measured, _NOISE // 2) and run.host):
        return None
    line, per_pass = max(run.host, key=run.host.__getitem__), _slope(run, series)
    evidence = (
        f"Host memory other than arrays grows by {format_bytes(per_pass)} a pass, most at {line.label}: {line.code}"
    )
    return Growth("leak", per_pass, line.label, evidence, "Look for a list or a cache that keeps what that line makes.")


def _outside(run: LoopRun) -> Growth | None:
    series = [each.level.outside for each in run.records]
    if not rises(series):
        return None
    per_pass = _slope(run, series)
    evidence = f"Device memory outside the framework's allocator grows by {format_bytes(per_pass)} a pass."
    cure = "Look for a library with a pool of its own, or for kernels that are compiled for each new shape."
    return Growth("outside", per_pass, "", evidence, cure)


def _cache(run: LoopRun) -> Growth | None:
    series = [each.level.live + each.level.cache for each in run.records]
    if series[-1] <= series[0]:
        return None
    settled = run.records[series.index(series[-1])].passes
    evidence = (
        f"No leak: tensors are freed. The allocator's pool grew by {format_bytes(series[-1] - series[0])} after the "
        f"first pass, last by pass {settled} of {run.passes}, and is cache that will be reused."
    )
    cure = "If it must be smaller, bound the batches' size or set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
    return Growth("cache", _slope(run, series), "", evidence, cure)


def _slope(run: LoopRun, series: Sequence[int]) -> int:
    return (series[-1] - series[0]) // (run.records[-1].passes - run.records[0].passes)
