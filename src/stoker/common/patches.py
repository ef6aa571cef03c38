"""Changes to other packages that can be taken back."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

_ABSENT = object()


class Patches(ExitStack):
    def set(self, owner: Any, name: str, value: Any) -> None:
        before = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        if before is _ABSENT:
            self.callback(delattr, owner, name)
        else:
            self.callback(setattr, owner, name, before)

    def set_variable(self, name: str, value: str) -> None:
        """Set an environment variable."""
        before = os.environ.get(name)
        os.environ[name] = value
        if before is None:
            self.callback(os.environ.pop, name, None)
        else:
            self.callback(os.environ.__setitem__, name, before)

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> Any:
        """Have ``around(original, *args, **kwargs)`` stand in for a function or method, if this version has it."""
        original = getattr(owner, name, None)
        if original is None:
            return None

        @functools.wraps(original, updated=())
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        if not isinstance(owner, type):  # So that pickle finds it.
            wrapper.__module__, wrapper.__qualname__ = owner.__name__, name
        self.set(owner, name, wrapper)
        return wrapper
