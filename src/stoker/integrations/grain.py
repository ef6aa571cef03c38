"""Recognise Grain's datasets without importing Grain."""

from __future__ import annotations

from typing import Any


def has_gaps(source: Any) -> bool:
    """True for a ``MapDataset``, in which None stands for an element that was filtered out."""
    return any(cls.__name__ == "MapDataset" and "grain" in cls.__module__.split(".") for cls in type(source).__mro__)
