"""Where memory went, as data, text and a page. The text and the page show the same tables."""

from __future__ import annotations

import dataclasses
import os
import re
import textwrap
from dataclasses import dataclass
from typing import Any, NamedTuple

from stoker.common.text import printable
from stoker.common.units import format_bytes
from stoker.explain import finding, forms, page, plots
from stoker.explain.finding import Finding
from stoker.explain.memory.results import Holding, LoopCost, Overflow, Step
from stoker.explain.words import counted

FORMAT_VERSION = 1
_COLUMNS = {
    "to_device": "to device",
    "from_device": "from device",
    "live": "tensors",
    "live_peak": "peak",
    "freed": "freed",
    "cache": "cache",
    "context": "context",
    "outside": "outside",
    "host": "host",
    "host_peak": "host peak",
}
_UNSIGNED = ("to_device", "from_device", "freed")
_HOST_NOISE, _DEVICE_NOISE = 1 << 20, 1 << 16
_MOST_STEPS, _MOST_HOLDINGS, _COPIES_A_STEP, _CODE_WIDTH = 40, 10, 3, 40
_CLIPPED = "max-width:190px;white-space:nowrap;overflow:hidden;text-overflow:ellipsis"


class _Table(NamedTuple):
    title: str
    headings: list[str]
    rows: list[list[str]]


@dataclass(frozen=True, repr=False)
class MemoryReport:
    """Where memory went. ``print(report)`` gives the text, and a notebook shows it as a page.

    The printed table shows the mean of a step's runs, and marks estimates with ``~``. The fields hold sums, in bytes.

    Attributes:
        steps: A :class:`~stoker.explain.memory.results.Step` for each named step, or for each line if there are none.
        lines: One for each line, also if steps were named.
        loops: Each loop of three passes or more, with its ``line``, ``passes``, the copies and peaks of one pass, and
            its ``growth``: ``"none"``, ``"leak"``, ``"outside"`` if memory outside the allocator grew, or ``"cache"``
            if the allocator's pool grew after the first pass but tensors are freed. ``growth_per_pass``, ``cause`` and
            ``evidence`` say how much, at which line and why. ``history`` has the memory from pass to pass.
        alive: The arrays that are still alive, grouped by the ``line`` that made them, with ``place``, ``count`` and
            ``bytes``. A NumPy array is listed only if a variable of the line that filled it holds it.
        at_peak: The same, at the moment of the peak.
        now: The memory that is held now, by kind.
        peak: The most that was held, by kind.
        pretend_gpu: The size of the pretended GPU, or None.
        overflow: The ``line`` at which that GPU overflows, the bytes ``needed``, and whether that is ``certain``. None
            if everything fits.
        findings: Leaks and overflows, each a :class:`~stoker.explain.finding.Finding`.
        estimated: The names of the fields of a step that are estimates.
        notes: What could not be measured, and other remarks.
    """

    steps: list[Step]
    lines: list[Step]
    loops: list[LoopCost]
    alive: list[Holding]
    at_peak: list[Holding]
    now: dict[str, int]
    peak: dict[str, int]
    pretend_gpu: int | None
    overflow: Overflow | None
    findings: list[Finding]
    estimated: list[str]
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        """The fields as plain data that JSON takes, with a ``"version"``."""
        return {"version": FORMAT_VERSION, **dataclasses.asdict(self)}

    def to_html(self) -> str:
        """One page with plots, which runs no script and makes no request."""
        steps, *others = _tables(self)
        return page.document(
            "stoker explain",
            page.banner(*_headline(self), good=not self.findings),
            finding.as_html(self.findings),
            page.section("Tensors on the device, by step", _bars(self, "live")),
            page.section("Host memory, by step", _bars(self, "host")),
            page.section(steps.title, _steps_table(steps)),
            *(_loop_section(loop) for loop in self.loops),
            *(page.section(title, page.table(headings, rows)) for title, headings, rows in others),
            page.section("Notes", page.listing(self.notes)),
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report to a file whose name ends in ``.html``, ``.json`` or ``.txt``."""
        forms.save(self, path)

    def __str__(self) -> str:
        steps, *others = map(_aligned, _tables(self))
        loops = [f"{_loop_title(loop)}\n{_wrapped(_loop_cost(loop))}\n{_wrapped(loop.evidence)}" for loop in self.loops]
        parts = [" ".join(_headline(self)), *map(str, self.findings), steps, *loops, *others, "\n".join(self.notes)]
        return printable(re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", " ", "\n\n".join(filter(None, parts))))

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return page.framed(self.to_html(), 640)


def _headline(report: MemoryReport) -> tuple[str, str]:
    now, peak = report.now, report.peak
    host = f"Host memory peaked at {_mark(report, 'host')}{format_bytes(peak['host'])}"
    if not peak["device"]:
        return f"{host}.", f"It is now {format_bytes(now['host'])}. Nothing was put on a device."
    names = {"live": "tensors", "cache": "cache", "context": "context", "outside": "outside the allocator"}
    parts = [
        f"{_mark(report, key)}{format_bytes(now[key])} {name}"
        for key, name in names.items()
        if now[key] or key == "live"
    ]
    card = f"a pretended GPU of {format_bytes(report.pretend_gpu)}" if report.pretend_gpu else "the device"
    return (
        f"Tensors on {card} peaked at {_mark(report, 'live_peak')}{format_bytes(peak['live'])}.",
        f"It now holds {', '.join(parts)}. {host}.",
    )


def _mark(report: MemoryReport, field: str) -> str:
    return "~" * (field in report.estimated)


def _weight(step: Step) -> int:
    """0 for a line that did next to nothing."""
    device = max(abs(step.live), step.live_peak, abs(step.cache), abs(step.context), abs(step.outside))
    host = max(abs(step.host), step.host_peak)
    return step.to_device + step.from_device + device * (device >= _DEVICE_NOISE) + host * (host >= _HOST_NOISE)


def _shown(report: MemoryReport) -> list[Step]:
    if report.steps is not report.lines:
        return report.steps
    heaviest = {step.name for step in sorted(report.steps, key=_weight)[-_MOST_STEPS:] if _weight(step)}
    return [step for step in report.steps if step.name in heaviest]


def _tables(report: MemoryReport) -> list[_Table]:
    steps = _shown(report)
    columns = [key for key in _COLUMNS if key.startswith("host") or any(getattr(step, key) for step in steps)]
    by_line = report.steps is report.lines
    rows = [
        [step.name, f"{step.runs:,}", *(_cell(step, key) for key in columns), *[_short(step.code)] * by_line]
        for step in steps
    ]
    headings = ["step", "runs", *(_mark(report, key) + _COLUMNS[key] for key in columns), *["code"] * by_line]
    title = f"Steps: the {len(steps)} largest of {len(report.steps)} lines" if by_line else "Steps"
    title += " (the mean of a run, and the highest peak)" * any(step.runs > 1 for step in steps)
    alive = ["made by", "where", "size", "count", "largest"]
    return [
        _Table(title, headings, rows),
        _Table(
            "Copies in all", ["step", "to", "size", "count", "tensor"], [row for step in steps for row in _copies(step)]
        ),
        _Table("Still alive", alive, _holdings(report.alive)),
        _Table("Alive at the peak", [*alive[:-1], "code"], _holdings(report.at_peak)),
    ]


def _mean(step: Step, key: str) -> int:
    return int(getattr(step, key) / (1 if key.endswith("peak") else max(1, step.runs)))


def _cell(step: Step, key: str) -> str:
    value = _mean(step, key)
    return format_bytes(value, signed=key not in _UNSIGNED) if value else "-"


def _copies(step: Step) -> list[list[str]]:
    rows = []
    for to in ("device", "host"):
        copies = [each for each in step.copies if each.to == to]
        shown = _COPIES_A_STEP + (len(copies) == _COPIES_A_STEP + 1)
        for each in copies[:shown]:
            rows.append(
                [step.name, to, format_bytes(each.bytes), f"{each.count:,}", f"{each.name} {each.tensor}".strip()]
            )
        if rest := copies[shown:]:
            count, total = sum(each.count for each in rest), sum(each.bytes for each in rest)
            rows.append([step.name, to, format_bytes(total), f"{count:,}", f"{len(rest)} more shapes"])
    return rows


def _holdings(holdings: list[Holding]) -> list[list[str]]:
    rows = []
    for place in ("device", "host"):
        here = [each for each in holdings if each.place == place]
        shown = [each for each in here[:_MOST_HOLDINGS] if each.bytes >= here[0].bytes / 1000]
        for each in shown:
            what = ", ".join(list(dict.fromkeys(each.largest))[:2]) or _short(each.code)
            rows.append([each.line, place, format_bytes(each.bytes), f"{each.count:,}", what])
        if rest := here[len(shown) :]:
            count, total = sum(each.count for each in rest), sum(each.bytes for each in rest)
            rows.append([counted(len(rest), "more line"), place, format_bytes(total), f"{count:,}", ""])
    return rows


def _short(code: str) -> str:
    return code if len(code) <= _CODE_WIDTH else f"{code[: _CODE_WIDTH - 3]}..."


def _loop_title(loop: LoopCost) -> str:
    return f"Loop at {loop.line}, {loop.passes:,} passes: {_short(loop.code)}"


def _loop_cost(loop: LoopCost) -> str:
    if not (loop.live_peak or loop.to_device or loop.from_device):
        return f"A pass needs up to {format_bytes(loop.host_peak)} of arrays on the host."
    return (
        f"A pass copies {format_bytes(loop.to_device)} to the device and {format_bytes(loop.from_device)} back, "
        f"and needs up to {format_bytes(loop.live_peak)} more of tensors there."
    )


def _wrapped(text: str) -> str:
    return textwrap.fill(text, 118, initial_indent="  ", subsequent_indent="  ")


def _aligned(table: _Table) -> str:
    if not table.rows:
        return ""
    columns = []
    for heading, *cells in zip(table.headings, *table.rows, strict=True):
        width, pad = max(map(len, [heading, *cells])), str.rjust if page.is_numeric(cells) else str.ljust
        columns.append([pad(cell, width) for cell in (heading, *cells)])
    return "\n".join([table.title, *(f"  {'  '.join(row)}".rstrip() for row in zip(*columns, strict=True))])


def _bars(report: MemoryReport, key: str) -> page.Html:
    steps = [step for step in _shown(report) if getattr(step, f"{key}_peak") or getattr(step, key)]
    stays = [_mean(step, key) for step in steps]
    passes = [
        max(0, getattr(step, f"{key}_peak") - kept) * (kept >= 0) for step, kept in zip(steps, stays, strict=True)
    ]
    labels = [f"{step.name} {step.code}".strip() for step in steps]
    return plots.bars(labels, {"change": stays, "more at its peak": passes}, y=format_bytes, wide=True)


def _steps_table(table: _Table) -> page.Html:
    """A line's code goes under its name, or the figures would leave it no width."""
    if table.headings[-1] != "code":
        return page.table(table.headings, table.rows)
    cell = f'<div style="{_CLIPPED}">{{}}<br><code class="faint">{{}}</code></div>'
    rows = [[page.Html(cell.format(page.text(name), page.text(code))), *rest] for name, *rest, code in table.rows]
    return page.table(table.headings[:-1], rows)


def _loop_section(loop: LoopCost) -> page.Html:
    history = loop.history
    reserved = [live + cache for live, cache in zip(history["live"], history["cache"], strict=True)]
    series = {"tensors": history["live"], "tensors and cache": reserved} if any(reserved) else {"host": history["host"]}
    points = {name: list(zip(history["pass"], values, strict=True)) for name, values in series.items()}
    plot = plots.lines(points, x=lambda at: f"pass {at:,.0f}", y=format_bytes, binary=True, wide=True)
    return page.section(_loop_title(loop), page.paragraph(_loop_cost(loop)), page.paragraph(loop.evidence), plot)
