"""Seeds as pure functions of what identifies a batch."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import struct
from array import array
from collections.abc import Mapping
from typing import Any

Roots = tuple[int, ...]
"""One number each for ``random``, NumPy and torch."""

_MASK = (1 << 64) - 1
_PAIR = struct.Struct("<QQ")


class Given(tuple[int, ...]):
    """Seeds that a job chooses itself, one for each root, where a batch's number and indices must not matter."""


def digest(*parts: Any) -> int:
    """63 bits that depend on the parts' values alone: not on the process, or on object identities."""
    return int.from_bytes(hashlib.blake2b(_canonical(parts), digest_size=8).digest(), "little") >> 1


@functools.lru_cache(16)
def roots_of(seed: int) -> Roots:
    return tuple(digest("root", seed, generator) for generator in range(3))


def batch_seeds(roots: Roots, epoch: int, number: int, indices: Any) -> list[int]:
    identity = _PAIR.pack(epoch & _MASK, number) + _canonical(indices)
    key = int.from_bytes(hashlib.blake2b(identity, digest_size=8).digest(), "little")
    return list(map(mix, map(key.__xor__, roots)))


def mix(value: Any) -> Any:
    """The SplitMix64 finaliser, for an int or an array of uint64."""
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _MASK
    return value ^ value >> 31


def _canonical(value: Any) -> bytes:
    if isinstance(value, (list, tuple, range)):
        try:
            return array("q", value).tobytes()
        except (TypeError, OverflowError):
            return b"[" + b",".join(map(_canonical, value)) + b"]"
    if isinstance(value, bytes):
        return value
    if hasattr(value, "tolist"):
        return _canonical(value.tolist())
    if isinstance(value, (int, float, str, slice, type(None))):
        return repr(value).encode()
    if isinstance(value, Mapping):
        return _canonical(list(value.items()))
    if dataclasses.is_dataclass(value):
        return _canonical([getattr(value, field.name) for field in dataclasses.fields(value)])
    return type(value).__name__.encode()  # Its repr may hold an address.
