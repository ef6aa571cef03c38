"""Values as they are shown in messages."""

from __future__ import annotations

from typing import Any


def short(index: Any) -> str:
    if hasattr(index, "tolist"):
        index = index.tolist()
    if isinstance(index, (list, range)):
        shown = ", ".join(map(short, index[:8]))
        return f"[{shown}]" if len(index) <= 8 else f"[{shown}, ... {len(index)} in all]"
    return repr(index)[:200]
