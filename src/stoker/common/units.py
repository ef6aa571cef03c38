"""Sizes in bytes, read from and written as text."""

from __future__ import annotations

import math
import numbers
import re
from typing import Any

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def parse_size(value: Any, name: str = "memory_limit") -> int | None:
    if value is None:
        return None
    size = 0.0
    if isinstance(value, str) and (match := _SIZE.fullmatch(value)):
        power = " kmgt".index((match[2] or " ").lower())
        size = float(match[1]) * (1024 if match[3] else 1000) ** power
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        size = float(value)
    if not 1 <= size < math.inf:
        raise ValueError(f'{name} must be a positive number of bytes or a size like "8GB", not {value!r}.')
    return int(size)


def format_bytes(count: float, *, signed: bool = False) -> str:
    sign = "+" if signed and count else "-"
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if abs(count) >= size:
            return f"{count / size:{sign}.1f} {unit}"
    return f"{count:{sign}.0f} B"
