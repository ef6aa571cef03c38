"""Write any report as a page, as JSON or as text."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol


class Reportable(Protocol):
    """``str()`` of it is the text."""

    def to_dict(self) -> dict[str, Any]: ...

    def to_html(self) -> str: ...


FORMS: dict[str, Callable[[Reportable], str]] = {
    ".html": lambda report: report.to_html(),
    ".json": lambda report: json.dumps(report.to_dict(), indent=2),
    ".txt": str,
}
TRACE = ".trace.json"


def form_of(path: str | os.PathLike[str], *, traces: bool = False) -> str:
    """The key of ``FORMS`` that the name's ending asks for, or ``TRACE`` if the report has one."""
    name, ending = Path(path).name.lower(), Path(path).suffix.lower()
    if traces and (name.endswith((".trace", TRACE)) or name == "trace.json"):
        return TRACE
    if ending != ".htm" and ending not in FORMS:
        endings = f".html, {f'{TRACE}, ' * traces}.json or .txt"
        raise ValueError(f"A report's name must end in {endings}, unlike {os.fspath(path)!r}.")
    return ".html" if ending == ".htm" else ending


def save(report: Reportable, path: str | os.PathLike[str], trace: Callable[[], dict[str, Any]] | None = None) -> None:
    form = form_of(path, traces=trace is not None)
    write(path, json.dumps(trace()) if trace is not None and form == TRACE else FORMS[form](report))


def write(path: str | os.PathLike[str], text: str) -> None:
    """In place and not by a rename, since the path may be a pipe or a device such as ``/dev/stdout``."""
    Path(path).write_text(text + "\n", encoding="utf-8", errors="backslashreplace")
