"""Values as they are shown in messages."""

from __future__ import annotations

from typing import Any


def printable(text: str) -> str:
    """The name of a file that is not UTF-8 holds lone surrogates, which no encoding can write."""
    return text.encode(errors="backslashreplace").decode()


def short(index: Any) -> str:
    if hasattr(index, "tolist"):
        index = index.tolist()
    if isinstance(index, (list, range)):
        shown = ", ".join(map(short, index[:8]))
        return f"[{shown}]" if len(index) <= 8 else f"[{shown}, ... {len(index)} in all]"
    return repr(index)[:200]
