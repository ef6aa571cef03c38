"""Nameless files for what the reader process has decoded: in memory up to a budget, and on disk beyond it."""

from __future__ import annotations


class Spools:
    def __init__(self, budget: int, folder: str) -> None:
        """``budget`` is for all spools that are in memory together. The others go in ``folder``."""
        self._budget, self._folder = budget, folder
