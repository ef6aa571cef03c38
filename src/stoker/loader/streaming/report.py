"""One report from a stream's two engines and its reader process."""

from __future__ import annotations

import dataclasses

from stoker.explain.report import Report
from stoker.explain.reporting import ReportingEngine
from stoker.streams.epoch import Runtime

_FED_SHARE = 0.1


def report_of(engine: ReportingEngine, runtime: Runtime) -> Report:
    """``engine`` makes the batches. It counts a wait for blocks or shards as its sampler's time."""
    counters, batches, blocks = engine.counters, engine.report(), runtime.engine.report()
    block_wait, elapsed = runtime.engine.counters.waited, counters.elapsed
    waited = counters.waited + block_wait + runtime.shard_wait
    main, other = (blocks, batches) if runtime.engine.counters.wall > counters.wall else (batches, blocks)
    share = min(1.0, waited / elapsed) if elapsed else 0.0
    judge = blocks if share >= _FED_SHARE and block_wait > counters.waited else batches
    verdict, reason = judge.verdict, judge.reason
    if share >= _FED_SHARE and runtime.shard_wait > max(block_wait, counters.waited):
        verdict = "io"
        reason = f"The trainer waited {runtime.shard_wait:,.1f} s for shards to be fetched and opened."
    seconds = {
        name: batches.seconds.get(name, 0.0) + blocks.seconds.get(name, 0.0)
        for name in blocks.seconds | batches.seconds
    }
    seconds |= {"waiting": waited, "sampler": max(0.0, counters.sampler - block_wait - runtime.shard_wait)}
    seconds["open shards"] = runtime.shard_wait
    del seconds["fetch"]  # The stages divide it.
    return dataclasses.replace(
        main,
        verdict=verdict,
        reason=reason,
        batches=batches.batches,
        batches_per_second=batches.batches_per_second,
        wait_share=share,
        seconds=seconds,
        workers=batches.workers + blocks.workers * bool(blocks.batches),
        start=main.start or other.start,
        start_reason=main.start_reason or other.start_reason,
        findings=list({each.title: each for each in (*other.findings, *main.findings)}.values()),
        processes=main.processes + other.processes[1:],
        steps=other.steps | main.steps,
        **{name: getattr(main, name) + getattr(other, name) for name in _SUMMED},
    )


_SUMMED = ("decisions", "incidents", "deaths", "skips", "skipped", "slowest")
