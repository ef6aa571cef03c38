"""Checks of arguments, with errors that say what was expected."""

from __future__ import annotations

import numbers
from typing import Any


def check_count(name: str, value: Any, least: int, *, auto: bool = False) -> None:
    if auto and isinstance(value, str) and value == "auto":
        return
    expected = f"{name} must be an integer of at least {least}" + (' or "auto"' if auto else "")
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise (ValueError if auto and isinstance(value, str) else TypeError)(f"{expected}, not {value!r}.")
    if int(value) < least:
        raise ValueError(f"{expected}, not {value!r}.")


def check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}.")


def check_flag(name: str, value: Any) -> None:
    if isinstance(value, (str, float)) or getattr(value, "ndim", 0) != 0 or value not in (True, False):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
