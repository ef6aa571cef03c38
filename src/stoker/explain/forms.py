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


def save(report: Reportable, path: str | os.PathLike[str], endings: str = ".html, .json or .txt") -> None:
    """In the form that the name's ending asks for. ``endings`` is for the error."""
    ending = Path(path).suffix.lower()
    if (form := FORMS.get(".html" if ending == ".htm" else ending)) is None:
        raise ValueError(f"A report's name must end in {endings}, unlike {os.fspath(path)!r}.")
    write(path, form(report))


def write(path: str | os.PathLike[str], text: str) -> None:
    """In place and not by a rename, since the path may be a pipe or a device such as ``/dev/stdout``."""
    Path(path).write_text(text + "\n", encoding="utf-8", errors="backslashreplace")
