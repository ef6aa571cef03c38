"""Measurements turned into something a person can read. Calling this package explains memory, step by step."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stoker.explain.memory.run import MemoryRun


class _Callable(ModuleType):
    """Importing any module of this package binds ``stoker.explain`` to it, so the package has to be the function."""

    def __call__(self, *, pretend_gpu: int | str | None = None) -> MemoryRun:
        """Watch memory inside ``with stoker.explain() as run:``. ``MemoryRun`` describes the argument."""
        from stoker.explain.memory.run import MemoryRun

        return MemoryRun(pretend_gpu=pretend_gpu)


sys.modules[__name__].__class__ = _Callable
