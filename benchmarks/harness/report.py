"""Hold results, judge them against their targets, and write them as Markdown or JSON."""

import json
import os
import platform
import re
import statistics
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path

import psutil

PACKAGES = (
    *("stoker", "numpy", "torch", "torchvision", "spdl", "grain", "jax", "datasets", "webdataset", "litdata", "zephon"),
    *("ray", "tensordict", "pyarrow", "pillow", "opencv-python-headless", "lmdb"),
)


@dataclass(frozen=True)
class Figure:
    name: str
    setting: str
    samples: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    def __str__(self) -> str:
        number = f"{self.median:,.0f}" if self.median >= 100 else f"{self.median:.3g}"
        return f"{number} ({self.setting})" if self.setting else number


@dataclass(frozen=True)
class Target:
    """A bound on stoker's figure divided by that of the peer named ``baseline``."""

    baseline: str
    at_least: float | None = None
    at_most: float | None = None

    def met(self, ratio: float) -> bool | None:
        if self.at_least is not None:
            return ratio >= self.at_least
        return None if self.at_most is None else ratio <= self.at_most

    def __str__(self) -> str:
        if self.at_least is not None:
            return f"≥ {self.at_least:g}x {self.baseline}"
        return "none" if self.at_most is None else f"≤ {self.at_most:g}x {self.baseline}"


@dataclass(frozen=True)
class Row:
    case: str
    unit: str
    target: Target
    peers: list[Figure]
    stoker: list[Figure]
    details: dict[str, object] = field(default_factory=dict)

    def ratio(self, figure: Figure) -> float | None:
        baseline = next((peer for peer in self.peers if peer.name == self.target.baseline), None)
        return None if baseline is None else figure.median / baseline.median

    def met(self, figure: Figure) -> bool | None:
        ratio = self.ratio(figure)
        return None if ratio is None else self.target.met(ratio)


def cores() -> int:
    return len(os.sched_getaffinity(0))


def machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    facts = {
        "CPU": model[1] if model else platform.machine(),
        "cores": str(cores()),
        "memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        platform.system(): platform.release(),
        "Python": platform.python_version(),
    }
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            facts[package] = metadata.version(package)
    return ", ".join(f"{name} {value}" for name, value in facts.items())


def markdown(rows: Sequence[Row]) -> str:
    lines = ["| case | unit | peers | stoker | ratio | target | met |", "|---|---|---|---|---|---|---|"]
    for row in rows:
        cells = [
            row.case,
            row.unit,
            "<br>".join(f"{peer.name} {peer}" for peer in row.peers),
            "<br>".join(map(str, row.stoker)),
            "<br>".join("-" if ratio is None else f"{ratio:.2f}x" for ratio in map(row.ratio, row.stoker)),
            str(row.target),
            "<br>".join({True: "yes", False: "**no**", None: "-"}[row.met(ours)] for ours in row.stoker),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def write_json(path: Path, rows: Sequence[Row], settings: dict[str, object]) -> None:
    results = [
        {
            **asdict(row),
            "peers": [{**asdict(peer), "median": peer.median} for peer in row.peers],
            "stoker": [
                {**asdict(ours), "median": ours.median, "ratio": row.ratio(ours), "met": row.met(ours)}
                for ours in row.stoker
            ],
        }
        for row in rows
    ]
    path.write_text(json.dumps({"machine": machine(), "settings": settings, "rows": results}, indent=2) + "\n")
