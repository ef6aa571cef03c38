"""Counts as a report's sentences give them."""

from __future__ import annotations


def counted(count: int, noun: str, plural: str = "s") -> str:
    return f"{count:,} {noun}{plural * (count != 1)}"
