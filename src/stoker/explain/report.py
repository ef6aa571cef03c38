"""What a loader has done and why, as data and as text."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

from stoker.engine.counters import Counters

_LINES_SHOWN = 20


@dataclass(frozen=True)
class Report:
    """Totals over the loader's life."""

    workers: int
    """The count last chosen; 0 is inline."""
    threads_per_worker: int
    start: str
    """``"fork"`` or ``"clean"``, or empty if no process was started."""
    start_reason: str
    batches: int
    wait_share: float
    """The share of the consumer's time that it spent waiting for batches."""
    seconds: dict[str, float]
    """By stage. Those that run in workers are summed over them."""
    decisions: list[str]
    incidents: list[str]
    """Deaths, stalls and healed deadlocks."""
    deaths: int
    skips: int
    skipped: list[dict[str, str]]
    slowest: list[tuple[float, str]]
    advice: list[str]

    @classmethod
    def of(cls, counters: Counters, *, workers: int, threads: int, start: str, why: str, advice: list[str]) -> Report:
        elapsed = counters.waited + counters.overhead + counters.stepped
        return cls(
            workers=workers,
            threads_per_worker=threads,
            start=start,
            start_reason=why,
            batches=counters.batches,
            wait_share=counters.waited / elapsed if elapsed else 0.0,
            seconds={
                "waiting": counters.waited,
                "sampler": counters.sampler,
                "fetch": counters.fetch,
                "collate": max(0.0, counters.wall - counters.fetch - counters.transport),
                "transport": counters.transport,
                "device": counters.finishing,
            },
            decisions=[event.text for event in counters.events if event.kind == "tuning"],
            incidents=[event.text for event in counters.events if event.kind != "tuning"],
            deaths=counters.deaths,
            skips=counters.skips,
            skipped=[each._asdict() for each in counters.skipped],
            slowest=sorted(counters.slowest, reverse=True),
            advice=advice,
        )

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __str__(self) -> str:
        where = f"{self.workers} worker(s) of {self.threads_per_worker} thread(s)" if self.workers else "inline"
        lines = [f"{self.batches} batches, {where}; the consumer waited {self.wait_share:.1%} of its time."]
        if self.start:
            lines.append(f"Start: {self.start}, because {self.start_reason}.")
        lines.append("Seconds: " + ", ".join(f"{stage} {seconds:.3g}" for stage, seconds in self.seconds.items()))
        lines += _section("Tuning", self.decisions)
        lines += _section("Incidents", self.incidents)
        lines += _section(
            f"Skipped {self.skips}", [f"sample {each['sample']}: {each['error']}" for each in self.skipped]
        )
        lines += _section("Advice", self.advice)
        return "\n".join(lines)


def _section(title: str, items: list[str]) -> list[str]:
    if not items:
        return []
    hidden = [f"  ({len(items) - _LINES_SHOWN} earlier ones are in to_dict())"] if len(items) > _LINES_SHOWN else []
    return [f"{title}:", *hidden, *(f"  {item}" for item in items[-_LINES_SHOWN:])]
