"""Decide whether a loop's memory grows, and whether that is a leak or cache that will be reused."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from stoker.common.units import format_bytes
from stoker.explain.memory.ledger import DEVICE, PLACES
from stoker.explain.memory.loops import Graph, Visit
from stoker.explain.memory.source import Line

_TRIFLE = 1024
"""Bytes a pass: a list of detached losses is no leak."""
_NOISE = 16 << 20
"""Of the host's figure, which moves by megabytes as malloc takes and returns pages."""


class Growth(NamedTuple):
    kind: str = "none"
    per_pass: int = 0
    line: str = ""
    evidence: str = "Memory does not grow from pass to pass."
    cure: str = ""


def judge(visit: Visit | None, regrown: Collection[Line]) -> Growth:
    if visit is None:
        return Growth(evidence="Too few passes in a row to tell whether memory grows.")
    graphs = {name: graph for name, graph in visit.graphs.items() if _grows(graph)}
    if unused := [name for name, graph in graphs.items() if not graph.used]:
        return _kept_graph(visit, unused[0])
    if graphs:
        return Growth(evidence=f"`{next(iter(graphs))}` gathers activations, which a later backward pass uses.")
    return _kept_arrays(visit, regrown) or _host(visit) or _outside(visit) or _cache(visit) or Growth()


def rises(values: Sequence[int], least: int = 1) -> bool:
    """To the end, that is. The floor of each third is compared, since a batch that is still alive comes and goes."""
    third = len(values) // 3
    if not third:
        return False
    first, middle, last = min(values[:third]), min(values[third:-third]), min(values[-third:])
    return min(middle - first, last - middle) >= max(least, (last - first) / 5)


def _grows(graph: Graph) -> bool:
    return len(graph.nodes) >= 3 and graph.nodes[-3] < graph.nodes[-2] < graph.nodes[-1]


def _piling(visit: Visit, regrown: Collection[Line] = ()) -> dict[tuple[Line, int], int]:
    return {key: added for key, (count, added) in visit.held.items() if added > 0 and (count > 1 or key[0] in regrown)}


def _largest(piling: dict[tuple[Line, int], int]) -> str:
    line, place = max(piling, key=piling.__getitem__)
    return f"the largest part made on the {PLACES[place]} by {line.label}"


def _kept_graph(visit: Visit, name: str) -> Growth:
    line = next((line for line in visit.loop.head.body if name in line.changes), visit.loop.head)
    piling, nodes = _piling(visit), visit.graphs[name].nodes
    per_pass = sum(piling.values()) // (visit.passes - 1)
    evidence = f"`{name}` keeps the autograd graph of every pass ({line.label}: {line.code})"
    if piling:
        evidence += f", and with it {format_bytes(per_pass)} a pass, {_largest(piling)}."
    else:
        evidence += f": {nodes[1] - nodes[0]} more nodes a pass, in host memory."
    cure = "Keep loss.item() or tensor.detach(), and evaluate under torch.no_grad()."
    return Growth("leak", per_pass, line.label, evidence, cure)


def _kept_arrays(visit: Visit, regrown: Collection[Line]) -> Growth | None:
    piling = _piling(visit, regrown)
    extended = any(line in regrown for line, _ in piling)
    series = [each.level.live + each.host_arrays if extended else each.arrays for each in visit.samples]
    if sum(piling.values()) < _TRIFLE * (visit.passes - 1) or not rises(series):
        return None
    (line, place), per_pass = max(piling, key=piling.__getitem__), sum(piling.values()) // (visit.passes - 1)
    evidence = f"Each pass leaves {format_bytes(per_pass)} alive, {_largest(piling)}: {line.code}"
    cure = "Unless all of it is needed, keep numbers or a running sum."
    cure += " Move the rest to the host." if place == DEVICE else ""
    return Growth("leak", per_pass, line.label, evidence, cure)


def _host(visit: Visit) -> Growth | None:
    series = [each.level.host - each.host_arrays for each in visit.samples]
    measured = [each.resident - each.host_arrays for each in visit.samples]  # The two differ on a pretended GPU.
    if not (rises(series, _NOISE // 2) and rises(measured, _NOISE // 2) and visit.host):
        return None
    line, per_pass = max(visit.host, key=visit.host.__getitem__), _slope(visit, series)
    evidence = (
        f"Host memory other than arrays grows by {format_bytes(per_pass)} a pass, most at {line.label}: {line.code}"
    )
    return Growth("leak", per_pass, line.label, evidence, "Look for a list or a cache that keeps what that line makes.")


def _outside(visit: Visit) -> Growth | None:
    series = [each.level.outside for each in visit.samples]
    if not rises(series):
        return None
    per_pass = _slope(visit, series)
    evidence = f"Device memory outside the framework's allocator grows by {format_bytes(per_pass)} a pass."
    cure = "Look for a library with a pool of its own, or for kernels that are compiled for each new shape."
    return Growth("outside", per_pass, "", evidence, cure)


def _cache(visit: Visit) -> Growth | None:
    series = [each.level.live + each.level.cache for each in visit.samples]
    if series[-1] <= series[0]:
        return None
    settled = visit.samples[series.index(series[-1])].passes
    evidence = (
        f"No leak: tensors are freed. The allocator's pool grew by {format_bytes(series[-1] - series[0])} after the "
        f"first pass, last by pass {settled} of {visit.passes}, and is cache that will be reused."
    )
    cure = "If it must be smaller, bound the batches' size or set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
    return Growth("cache", _slope(visit, series), "", evidence, cure)


def _slope(visit: Visit, series: Sequence[int]) -> int:
    return (series[-1] - series[0]) // (visit.samples[-1].passes - visit.samples[0].passes)
