"""Draw the README's chart from the tables in docs/performance.md, so that the two cannot disagree."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.page import PAGE, blocks

CHART = PAGE.with_name("headlines.png")
UNCHANGED, FURTHER = "Ordinary programs, with only the loader swapped", "Moving bytes, and a built-in source"
FIGURE = re.compile(r"(?P<name>.+?) (?P<value>\d[\d,.]*)(?: \(.*\))?")
COLOURS = ("#d9622b", "#9aa0a6", "#3b6ea8")
"""Of stoker, the peer that it replaces, and a faster peer."""
NAMES = {
    "spdl": "SPDL",
    "grain": "Grain",
    "datasets, best": "datasets",
    "torch by batch": "torch, rewritten to index by batch",
}


@dataclass(frozen=True)
class Headline:
    group: str
    label: str
    command: str
    row: str
    """How the first cell of its rows begins."""
    replaced: str
    names: Mapping[str, str] = field(default_factory=dict)
    """What to call a peer, where its name in the table says too little."""
    column: str = "stoker"

    def name(self, peer: str) -> str:
        return {**NAMES, **self.names}.get(peer, peer)


EPOCHS = "epochs --case pairs samples ids --repeats 11"
BY_BATCH = {"spdl": "SPDL, rewritten to index by batch", "grain": "Grain, rewritten to index by batch"}
OPENCV = {"spdl": "SPDL, rewritten with OpenCV", "opencv": "torch, rewritten with OpenCV"}
HEADLINES = [
    Headline(UNCHANGED, "ImageFolder\nand Compose", "vision --case basic", "random resized crop", "torch", OPENCV),
    Headline(UNCHANGED, "Tensors in memory,\nx[i], y[i]", EPOCHS, "`x[i], y[i]`", "torch", BY_BATCH),
    Headline(UNCHANGED, "Tensors in memory,\nwith a transform", EPOCHS, "30,000 rows through", "torch"),
    Headline(UNCHANGED, "A datasets.Dataset\nof tokens", EPOCHS, "a `datasets.Dataset`", "torch", BY_BATCH),
    Headline(UNCHANGED, "A Grain pipeline\nthat packs tokens", "grain --case prefetch-packed", "mp_prefetch", "Grain"),
    Headline(UNCHANGED, "datasets.map of\n10M cheap rows", "mapping --case cheap", "cheap", "datasets, best"),
    Headline(
        UNCHANGED,
        "DGL's neighbour\nsampling",
        "graph --case directed-fanout-features",
        "directed",
        "DGL",
        column="`stoker.dgl`",
    ),
    Headline(FURTHER, "38 MB batches of\nready-made arrays", "loaders --case large --seconds 0.6", "38 MB", "torch"),
    Headline(FURTHER, "JPEGs through\nthe Images source", "images --case small", "500 x 375", "torch"),
]
COMMANDS = {headline.command for headline in HEADLINES}


@dataclass(frozen=True)
class Result:
    headline: Headline
    unit: str
    stoker: float
    peers: dict[str, float]

    @property
    def fastest(self) -> str:
        return max(self.peers, key=self.peers.get)

    def times(self, rate: float) -> str:
        ratio = rate / self.peers[self.headline.replaced]
        return f"{ratio:.2f}x" if ratio < 1.1 else f"{ratio:.1f}x"


def _number(cell: str) -> float:
    """The first, which for stoker is that of its defaults."""
    return float(re.match(r"[\d,.]+", cell)[0].replace(",", ""))


def _read(headline: Headline, figures: str) -> Result:
    header, _, *lines = (line[2:-2].split(" | ") for line in figures.splitlines() if line.startswith("|"))
    rows = [dict(zip(header, line, strict=True)) for line in lines if line[0].startswith(headline.row)]
    if "peers" in header:
        found = (FIGURE.fullmatch(each) for row in rows for each in row["peers"].split("<br>"))
        unit, peers = rows[0]["unit"], {each["name"]: _number(each["value"]) for each in found}
    else:  # A column for each contender.
        unit, peers = header[0], {name: _number(rows[0][name]) for name in header[1:] if "stoker" not in name}
    return Result(headline, unit, _number(rows[0][headline.column]), peers)


def results(page: Path = PAGE) -> list[Result]:
    """Of the cases that have been measured."""
    figures = blocks(page)
    return [_read(each, figures[each.command]) for each in HEADLINES if figures[each.command].strip()]


def table(results: Sequence[Result]) -> str:
    lines = ["| case | unit | stoker | the peer it replaces | the fastest peer |", "|---" * 5 + "|"]
    for each in results:
        cells = [each.headline.label.replace("\n", " "), each.unit, f"{each.stoker:,g}"]
        for peer in (each.headline.replaced, each.fastest):
            rate = each.peers[peer]
            cells.append(f"{each.headline.name(peer)} {rate:,g} (stoker is {each.stoker / rate:.2f}x)")
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _bars(result: Result) -> list[tuple[float, str]]:
    """Each bar's rate and label, in the order of ``COLOURS``."""
    headline, fastest = result.headline, result.fastest
    ours, replaced = (result.stoker, f"stoker {result.times(result.stoker)}"), headline.name(headline.replaced)
    if fastest == headline.replaced:
        return [ours, (result.peers[fastest], f"{replaced} 1x, the fastest peer")]
    faster = (result.peers[fastest], f"{headline.name(fastest)} {result.times(result.peers[fastest])}")
    return [ours, (result.peers[headline.replaced], f"{replaced} 1x"), faster]


def draw(results: Sequence[Result], path: Path = CHART) -> None:
    """Each case has its own scale, or the largest gain would flatten the others."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    figure = Figure(figsize=(8, 7.6), layout="constrained")
    axes, line, group = figure.subplots(), 0.0, None
    for result in results:
        if result.headline.group != group:
            group, line = result.headline.group, line + 0.8 * bool(group)
            axes.text(-0.4, line, group, weight="bold", size=12, va="center")
            axes.axhline(line + 0.75, color="0.8", linewidth=1)
            line += 1.7
        bars = _bars(result)
        longest = max(rate for rate, _ in bars)
        axes.text(-0.02, line + (len(bars) - 1) / 2, result.headline.label, size=10.5, ha="right", va="center")
        for (rate, label), colour in zip(bars, COLOURS, strict=False):
            weight = "bold" if colour == COLOURS[0] else "normal"
            axes.barh(line, rate / longest, height=0.86, color=colour)
            axes.text(rate / longest + 0.015, line, label, size=10, va="center", weight=weight)
            line += 1
        line += 0.7
    axes.set(xlim=(-0.4, 1.8), ylim=(line - 1, -0.8))
    axes.axis("off")
    labels = ("stoker", "the peer it replaces", "the fastest peer, if another")
    handles = [Patch(color=colour, label=label) for colour, label in zip(COLOURS, labels, strict=True)]
    title = "Throughput, with every peer at its best setting. Each case has its own scale."
    figure.legend(handles=handles, title=title, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=150)


if __name__ == "__main__":
    draw(results())
