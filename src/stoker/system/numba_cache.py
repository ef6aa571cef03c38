"""numba's cache on disk, made unable to stop a program. Every private name of numba's that stoker uses is here."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import numba
from numba.core.caching import FunctionCache


class _Cache(FunctionCache):  # type: ignore[misc]
    """A full disk or a damaged file costs a compilation, where numba would raise."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            found = super().load_overload(sig, target_context)
        except Exception:
            self._forget()  # A damaged index would make every save fail too.
            return None
        # Two processes that compile for different types at once can give their files the same name.
        return found if found is not None and found.signature.args == sig else None

    def save_overload(self, sig: Any, data: Any) -> None:
        try:
            super().save_overload(sig, data)
        except Exception:
            self._forget()  # The index is written first, and may now name a file that holds older code.

    def _forget(self) -> None:
        with contextlib.suppress(OSError):
            self.flush()


def cached(function: Callable[..., Any], /, **options: Any) -> Any:
    """``numba.njit(cache=True, **options)(function)``."""
    compiled: Any = numba.njit(**options)(function)
    with contextlib.suppress(RuntimeError, OSError):  # There is no folder that it may write to.
        compiled._cache = _Cache(function)
    return compiled
