"""Where memory went, as data, text and a page."""

from __future__ import annotations

import dataclasses
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stoker.explain import page
from stoker.explain.finding import Finding
from stoker.explain.memory import render
from stoker.explain.memory.results import Holding, LoopCost, Overflow, Step

FORMAT = 1


@dataclass(frozen=True, repr=False)
class MemoryReport:
    steps: list[Step]
    """The named steps, or the lines if there are none."""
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
    """The fields of a step that are estimates."""
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        return {"version": FORMAT, **dataclasses.asdict(self)}

    def to_html(self) -> str:
        return render.as_html(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a page, JSON or text, as the name's ending says."""
        writers = {".html": self.to_html, ".json": lambda: json.dumps(self.to_dict(), indent=2), ".txt": self.__str__}
        writer = writers.get(Path(path).suffix.lower())
        if writer is None:
            raise ValueError(f"A report's file name must end in {', '.join(writers)}, unlike {os.fspath(path)!r}.")
        Path(path).write_text(writer() + "\n", encoding="utf-8", errors="backslashreplace")

    def __str__(self) -> str:
        return render.as_text(self)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return page.framed(self.to_html(), 640)
