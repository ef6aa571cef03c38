"""One process's loaders: as a few lines, and in full as text, data, a page and a trace."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass
from typing import Any

from stoker.cli.summary.tally import Entry
from stoker.explain import page
from stoker.explain.words import counted

FORMAT_VERSION = 1
_LOADERS_SHOWN = 6


@dataclass(frozen=True)
class Summary:
    entries: list[Entry]
    rank: int | None
    has_peer: bool

    def lines(self) -> list[str]:
        """Of many loaders, those that were left or have findings are shown first, and then the busiest."""
        ranked = sorted(self.entries, key=lambda each: (not (each.why_left or _findings(each)), -each.batches))
        shown, lines = set(ranked[:_LOADERS_SHOWN]), list[str]()
        for entry in filter(shown.__contains__, self.entries):
            lines += [f"{entry.name}: {_outcome(entry)}", *(f"  {line}" for line in _details(entry))]
        if hidden := ranked[_LOADERS_SHOWN:]:
            lines.append(f"and {counted(sum(each.loaders for each in hidden), 'more loader')}; --report FILE has all.")
        return lines or [self._nothing()]

    def _nothing(self) -> str:
        return "no loader was iterated" + ("." if self.has_peer else ", and the program never imported torch.")

    def to_dict(self) -> dict[str, Any]:
        loaders = [
            {
                "name": each.name,
                "count": each.loaders,
                "taken": not each.why_left,
                "why_not": each.why_left or None,
                "batches": each.batches,
                "report": None if each.report is None else each.report.to_dict(),
            }
            for each in self.entries
        ]
        return {"version": FORMAT_VERSION, "rank": self.rank, "loaders": loaders}

    def to_html(self) -> str:
        from stoker.explain.report import page_body  # It imports NumPy, which the program may never need.

        parts: list[object] = []
        for each in self.entries:
            parts += [page.heading(each.name), page.paragraph(_outcome(each))]
            parts += [] if each.report is None else [page_body(each.report)]
        title = "stoker run" if self.rank is None else f"stoker run, rank {self.rank}"
        return page.document(title, *(parts or [page.paragraph(self._nothing())]))

    def to_trace(self) -> dict[str, Any]:
        from stoker.explain.report import joint_trace

        return joint_trace([(each.name, each.report) for each in self.entries if each.report is not None])

    def __str__(self) -> str:
        blocks = (
            f"{each.name}: {_outcome(each)}\n{textwrap.indent(str(each.report or ''), '  ')}".rstrip()
            for each in self.entries
        )
        return "\n\n".join(blocks) or self._nothing()


def _outcome(entry: Entry) -> str:
    if entry.why_left:
        return f"not taken, because {entry.why_left}."
    facts = ["taken", counted(entry.batches, "batch", "es")]
    if entry.loaders > 1:
        facts[-1] += f" from {entry.loaders:,} loaders"
    if entry.report is not None:
        facts.append(counted(entry.report.workers, "worker") if entry.report.workers else "no workers")
    facts += [counted(entry.deaths, "worker death")] if entry.deaths else []
    facts += [f"{counted(entry.skips, 'sample')} skipped"] if entry.skips else []
    return f"{', '.join(facts)}."


def _details(entry: Entry) -> list[str]:
    if (report := entry.report) is None or not entry.batches:
        return _findings(entry)
    untried = entry.could_have_workers and report.verdict in ("cpu", "io")
    return [f"Verdict: {report.verdict}. {report.reason}{' Try --workers auto.' * untried}", *_findings(entry)]


def _findings(entry: Entry) -> list[str]:
    findings = [] if entry.report is None else entry.report.findings
    return [f"[{each.code}] {each.title}. Cure: {each.cure}" for each in findings]
