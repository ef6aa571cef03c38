"""The types of numeric command-line arguments."""

from __future__ import annotations

import argparse
import contextlib
import math
from collections.abc import Callable


def whole(least: int, most: int | None = None) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if text.isdecimal() and least <= int(text) <= (most or math.inf):
            return int(text)
        bounds = f"of at least {least}" if most is None else f"from {least} to {most}"
        raise argparse.ArgumentTypeError(f"expected a whole number {bounds}, not {text!r}")

    return parse


def wholes(least: int) -> Callable[[str], list[int]]:
    """A list such as ``1,2,4``, sorted and without repeats."""
    return lambda text: sorted({whole(least)(part.strip()) for part in text.split(",")})


def duration(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number of at least 0, not {text!r}")
