"""Checks of arguments, with errors that say what was expected."""

from __future__ import annotations

import math
import numbers
import reprlib
from collections.abc import Iterable, Mapping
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


def check_function(name: str, value: Any, of: str = "") -> None:
    """None passes. ``of`` says what the function is called with."""
    if value is not None and not callable(value):
        raise TypeError(f"{name} must be a function{of and f' of {of}'}, not {reprlib.repr(value)}.")


def checked_weights(who: str, kind: str, items: Any, weights: Any) -> tuple[tuple[Any, ...], tuple[float, ...]]:
    """``who`` mixes ``items``, each of which is a ``kind``."""
    for name, value in ((f"{kind}s", items), ("weights", weights)):
        is_one = type(value).__name__ == kind.title()
        if not isinstance(value, Iterable) or isinstance(value, (str, bytes, Mapping, set, frozenset)) or is_one:
            raise TypeError(f"{name} must be a list, not a {type(value).__name__}.")
    items, weights = tuple(items), tuple(weights.tolist() if hasattr(weights, "tolist") else weights)
    if not items or len(items) != len(weights):
        raise ValueError(f"{who} needs a weight for each {kind}, but got {len(items)} and {len(weights)} weight(s).")
    for at, weight in enumerate(weights):
        if not isinstance(weight, numbers.Real) or not 0 <= float(weight) < math.inf:
            raise ValueError(f"weights[{at}] must be a finite number that is not negative, not {weight!r}.")
    if not any(weights):
        raise ValueError(f"All weights are 0. Give at least one {kind} a positive weight.")
    return items, tuple(map(float, weights))
