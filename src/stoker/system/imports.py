"""Run code when a module is imported, without importing it."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def when_imported(name: str, callback: Callable[[Any], None]) -> None:
    """Call ``callback(module)`` now if the module is loaded, else right after its first import."""
    if sys.modules.get(name) is not None:  # None there blocks the import.
        callback(sys.modules[name])
        return
    watcher = next((each for each in sys.meta_path if isinstance(each, _Watcher) and each.name == name), None)
    if watcher is None:
        watcher = _Watcher(name)
        sys.meta_path.insert(0, watcher)
    watcher.callbacks.append(callback)


class _Watcher:
    def __init__(self, name: str) -> None:
        self.name = name
        self.callbacks: list[Callable[[Any], None]] = []
        self._searching = False

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if fullname != self.name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, real: Any, watcher: _Watcher) -> None:
        self._real = real
        self._watcher = watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._real
        self._real.exec_module(module)
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(self._watcher)
        for callback in self._watcher.callbacks:
            callback(module)
