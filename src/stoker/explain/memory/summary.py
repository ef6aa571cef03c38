"""Turn what was watched into a report."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from stoker.common.units import format_bytes
from stoker.explain.finding import Finding
from stoker.explain.memory.account import Account, Tally
from stoker.explain.memory.growth import Growth, judge
from stoker.explain.memory.ledger import DEVICE, HOST, PLACES, MemoryBlock, describe
from stoker.explain.memory.loops import LoopTally
from stoker.explain.memory.pretend.card import Card
from stoker.explain.memory.recorder import Recorder
from stoker.explain.memory.report import MemoryReport
from stoker.explain.memory.results import Holding, LoopCost, Step, Transfer
from stoker.explain.memory.source import Line

_NAMED = 3


def summarise(recorder: Recorder, account: Account) -> MemoryReport:
    ledger, card = recorder.ledger, recorder.ledger.card
    blocks = [block for block in list(ledger.blocks.values()) if block.serial >= account.first_serial and block.size]
    lines = [
        _step(tally, line.runs, sum(block.size for block in blocks if block.line is line and block.place))
        for line, tally in account.lines.items()
        if line.number
    ]
    steps = [
        _step(tally, tally.runs, sum(block.size for block in blocks if tally in block.steps and block.place))
        for tally in account.steps.values()
    ]
    loops = [(loop, judge(loop.longest, ledger.regrown)) for loop in account.loops.so_far()]
    loops = [(loop, growth) for loop, growth in loops if _costs(loop) or growth.kind != "none"]
    place = DEVICE if ledger.held_at_peak[DEVICE] else HOST
    at_peak = [
        Holding(line.label, line.code, PLACES[place], count, held, [])
        for (line, where), (count, held) in ledger.held_at_peak[place].items()
        if where == place and held
    ]
    return MemoryReport(
        steps=steps or lines,
        lines=lines,
        loops=[_loop(loop, growth) for loop, growth in loops],
        alive=_holdings(blocks),
        at_peak=sorted(at_peak, key=lambda each: -each.bytes),
        now=recorder.meter.level._asdict(),
        peak=account.peak.copy(),
        pretend_gpu=card.capacity if card else None,
        overflow=card.overflow if card else None,
        findings=[*_overflow(card, account), *_growths(loops)],
        estimated=["host", "host_peak", "live_peak", "cache", "context"] if card else ["context", "outside"],
        notes=list(_notes(recorder, account)),
    )


def _step(tally: Tally, runs: int, alive: int) -> Step:
    copies = [
        Transfer(PLACES[to], describe(dtype, shape), each.name, each.count, each.size)
        for (to, dtype, shape), each in tally.traffic.items()
    ]
    return Step(
        name=tally.name,
        code=tally.code,
        runs=runs,
        to_device=sum(each.bytes for each in copies if each.to == "device"),
        from_device=sum(each.bytes for each in copies if each.to == "host"),
        host_peak=tally.host_peak,
        live_peak=tally.live_peak,
        freed=tally.freed,
        alive=alive,
        copies=sorted(copies, key=lambda each: -each.bytes),
        **tally.change._asdict(),
    )


def _holdings(blocks: list[MemoryBlock]) -> list[Holding]:
    groups: dict[tuple[Line, int], list[MemoryBlock]] = defaultdict(list)
    for block in sorted(blocks, key=lambda block: -block.size):
        groups[block.line, block.place].append(block)
    holdings = [
        Holding(
            line.label,
            line.code,
            PLACES[place],
            len(group),
            sum(block.size for block in group),
            [f"{block.name} {describe(block.dtype, block.shape)}".strip() for block in group[:_NAMED]],
        )
        for (line, place), group in groups.items()
    ]
    return sorted(holdings, key=lambda each: (each.place, -each.bytes))


def _costs(loop: LoopTally) -> bool:
    return bool(loop.moved or loop.live_peak or loop.host_peak)


def _loop(loop: LoopTally, growth: Growth) -> LoopCost:
    records = loop.longest.records if loop.longest else []
    return LoopCost(
        line=loop.head.label,
        code=loop.head.code,
        passes=loop.passes,
        to_device=loop.moved[DEVICE] // loop.passes,
        from_device=loop.moved[HOST] // loop.passes,
        live_peak=loop.live_peak,
        host_peak=loop.host_peak,
        growth=growth.kind,
        growth_per_pass=growth.per_pass,
        cause=growth.line,
        evidence=growth.evidence,
        history={
            "pass": [each.passes for each in records],
            "host": [each.level.host for each in records],
            "live": [each.level.live for each in records],
            "cache": [each.level.cache for each in records],
        },
    )


def _growths(loops: list[tuple[LoopTally, Growth]]) -> Iterator[Finding]:
    """An outer loop leaks what its inner one does, which is one fault."""
    causes = {
        growth.line or growth.kind: (loop, growth) for loop, growth in loops if growth.kind in ("leak", "outside")
    }
    for loop, growth in causes.values():
        numbers = {"loop": loop.head.label, "line": growth.line, "bytes_per_pass": growth.per_pass}
        code = "memory-leak" if growth.kind == "leak" else "outside-growth"
        yield Finding(code, f"The loop at {loop.head.label} leaks", growth.evidence, growth.cure, numbers)


def _overflow(card: Card | None, account: Account) -> Iterator[Finding]:
    if card is None or (found := card.overflow) is None:
        return
    peak = max(account.peak["live"], found.needed * found.certain)
    what = "live tensors" if found.certain else "tensors, cache and context (an estimate)"
    yield Finding(
        "gpu-overflow",
        f"A card of {format_bytes(card.capacity)} {'would' if found.certain else 'may'} overflow at {found.line}",
        f"`{found.code}` asks for {format_bytes(found.request)}, which brings {what} to {format_bytes(found.needed)}. "
        f"Over the whole run, live tensors peak at {format_bytes(peak)}.",
        "Shrink or free the largest of what is alive at the peak: smaller batches, autocast, or checkpointing.",
        {"line": found.line, "needed": found.needed, "capacity": card.capacity, "peak": peak},
    )


def _notes(recorder: Recorder, account: Account) -> Iterator[str]:
    if recorder.jax.on_cpu:
        yield "JAX runs on the CPU here, so its arrays count both as the device's and in host memory."
    if recorder.ledger.card is not None:
        yield (
            "The GPU is pretended. Copies and live tensors are counted. Figures marked ~ are estimates: "
            "CUDA's kernels keep other temporaries and workspaces than the CPU's."
        )
        return
    driver = recorder.meter.driver
    for gpu in driver.gpus.values():
        known_as = "hidden by CUDA_VISIBLE_DEVICES" if gpu.ordinal is None else f"cuda:{gpu.ordinal}"
        model = f"{gpu.name}, {format_bytes(gpu.total)}"
        yield f"This process holds memory on GPU {gpu.number} ({model}), which is {known_as}."
    if driver.gpus:
        yield "The driver gives context and outside memory as one sum, so their split (~) is an estimate."
    elif account.peak["device"] and not recorder.jax.on_cpu:
        why = "NVML does not tell this process's share" if driver.present else "that needs NVML and the 'gpu' extra"
        yield f"The context and memory outside the allocator are not counted: {why}."
