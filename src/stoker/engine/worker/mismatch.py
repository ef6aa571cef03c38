"""After a collate has failed, find the field and the two samples that disagree."""

from __future__ import annotations

import contextlib
import itertools
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from stoker.common import trees
from stoker.common.text import short

_FIELDS_SEARCHED = 10_000


def find_mismatch(samples: Any, names: Sequence[Any]) -> str | None:
    if not isinstance(samples, list) or len(samples) != len(names):
        return None
    with contextlib.suppress(Exception):  # The user's own error matters more than this one.
        for strict in (False, True):
            for sample, name in zip(samples[1:], names[1:], strict=True):
                if found := _compare(samples[0], sample, "", strict):
                    path, first, other = found
                    return (
                        f"{f'The field {path}' if path else 'The sample'} is {first} in sample "
                        f"{short(names[0])} but {other} in sample {short(name)}. "
                        "Make them alike, or pass a collate function that pads."
                    )
    return None


def find_unsupported(samples: Any, names: Sequence[Any], error: Exception) -> str | None:
    """The field whose type a collate's ``TypeError`` complains of, where the samples agree with each other."""
    if not isinstance(error, TypeError) or not isinstance(samples, list):
        return None
    with contextlib.suppress(Exception):
        pending = [("", samples[0])] if len(samples) == len(names) else []
        for path, value in itertools.islice(pending, _FIELDS_SEARCHED):
            if path and str(error).endswith((f"found {type(value)}", f"found {getattr(value, 'dtype', type(value))}")):
                return f"It is the field {path} of sample {short(names[0])}. Convert it, or pass a collate function."
            pending += ((path + key, part) for key, part in (_fields(value) or {}).items())
    return None


def _compare(first: Any, other: Any, path: str, strict: bool) -> tuple[str, str, str] | None:
    ours, theirs = _fields(first), _fields(other)
    if ours is not None and theirs is not None and isinstance(first, Mapping) and isinstance(other, Mapping):
        for key in (*ours, *theirs) if strict else ours:  # torch ignores keys that the first sample lacks.
            if (key in ours) != (key in theirs):
                return (path + key, "present", "missing") if key in ours else (path + key, "missing", "present")
    elif _summary(first, strict) != _summary(other, strict):
        return path, _summary(first, strict), _summary(other, strict)
    for key in ours or ():
        if ours and theirs and (found := _compare(ours[key], theirs[key], path + key, strict)):
            return found
    return None


def _fields(value: Any) -> dict[str, Any] | None:
    """By label. torch's collate opens any sequence, such as a deque."""
    if trees.is_container(value):
        return {trees.label(value, key): part for key, part in trees.items(value)}
    return _fields(list(value)) if _is_sequence(value) else None


def _is_sequence(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, (str, bytes, bytearray))


def _summary(value: Any, strict: bool) -> str:
    """Shapes and structure first: a difference in dtype alone seldom is the fault."""
    if _is_sequence(value):
        return f"a sequence of length {len(value)}"
    if isinstance(value, (str, bytes)):  # NumPy's strings have a shape too.
        return "a string"
    if hasattr(value, "shape") or isinstance(value, numbers.Number):
        kind = f" and type {getattr(value, 'dtype', type(value).__name__)}" if strict else ""
        return f"of shape {tuple(getattr(value, 'shape', ()))}{kind}"
    return "None" if value is None else f"a {type(value).__name__}"
