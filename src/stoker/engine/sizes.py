"""The size of a batch that never went through the transport."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

_ITEMS_WEIGHED = 64


def size_of(value: Any, depth: int = 0) -> int:
    """An estimate, from arrays and strings: of a long list only the start is weighed."""
    if isinstance(value, (bytes, str)):
        return len(value)
    try:
        return int(value.nbytes)
    except Exception:
        if depth > 6:
            return 0
    if isinstance(value, Mapping):
        return sum(size_of(part, depth + 1) for part in value.values())
    if isinstance(value, (list, tuple)) and value:
        weighed = value[:_ITEMS_WEIGHED]
        return sum(size_of(part, depth + 1) for part in weighed) * len(value) // len(weighed)
    return size_of(vars(value), depth + 1) if hasattr(value, "__dict__") else 0
