"""Draw the README's chart from the tables in the docs, so that the two cannot disagree."""

import re
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"

HEADLINES = [
    ("vision.md", "random resized crop, flip, normalise", "torch drop-in, ImageFolder and Compose", "torch"),
    ("performance.md", "38 MB batches", "torch drop-in, 38 MB batches", "torch"),
    ("performance.md", "30 small fields", "torch drop-in, 30 small arrays a sample", "torch"),
    ("performance.md", "30 small fields, as tensors", "torch drop-in, 30 small tensors a sample", "torch"),
    ("table.md", "512,000 rows, random batches of 8,000", "Table, a memory-mapped TensorDict", "torch"),
    ("images.md", "500 x 375 JPEGs, 64 kB", "Images, ImageNet-sized JPEGs", "torch with Pillow"),
    ("grain.md", "38 MB batches", "Grain drop-in, 38 MB batches", "Grain"),
    ("map.md", "cheap batched function, 10M rows", "map, 10M cheap rows", "datasets"),
    ("map.md", "the same", "map, a transformer", "datasets"),
    ("graph.md", "directed-fanout-features", "graph batches with features", "DGL and PyG"),
]
"""The page, the first cell of a row in it, a label and the peer."""


def ratio(page: str, case: str) -> float:
    """The first ratio in the first row for ``case``: that of stoker's defaults, where there are several."""
    row = next(line for line in (DOCS / page).read_text().splitlines() if line.startswith(f"| {case} |"))
    return float(re.search(r"(\d+\.\d+)x", row)[1])


def draw() -> None:
    from matplotlib.figure import Figure

    ratios = [ratio(page, case) for page, case, *_ in HEADLINES]
    figure = Figure(figsize=(7.5, 3.4), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh([label for *_, label, _ in HEADLINES], ratios, color="#d9622b")
    axes.bar_label(bars, [f"{x:.1f}x {peer}" for x, (*_, peer) in zip(ratios, HEADLINES, strict=True)], padding=4)
    axes.axvline(1, color="0.3", linewidth=1, linestyle=":")
    axes.set(xlim=(0, 1.3 * max(ratios)), xlabel="throughput over the peer's at its best setting, 2 cores")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "headlines.png", dpi=90)


if __name__ == "__main__":
    draw()
