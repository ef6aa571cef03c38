"""Ask a sampler for its length and its records' metadata."""

from __future__ import annotations

import bisect
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from grain import RecordMetadata
from numpy.random.bit_generator import ISeedSequence

from stoker.grain import internals

_NO_COUNT = np.zeros(4, np.uint64)


def shard_length(sampler: Any, shard: Any) -> int:
    """How many of the sampler's indices fall to this shard."""
    if hasattr(sampler, "__len__"):
        size = len(sampler)
    else:
        size = bisect.bisect_left(range(sys.maxsize), True, key=lambda index: _is_past_the_end(sampler, index))
    whole, left = divmod(size, shard.shard_count)
    return int(whole + (not shard.drop_remainder and shard.shard_index < left))


def _is_past_the_end(sampler: Any, index: int) -> bool:
    try:
        sampler[index]
    except IndexError:
        return True
    return False


def lookup(sampler: Any, *, with_rng: bool) -> Callable[[int], Any]:
    """``sampler.__getitem__``, or for a stock sampler a quicker equal that may leave out the generator."""
    ordinary: Callable[[int], Any] = sampler.__getitem__
    if not internals.is_stock(sampler) or not len(sampler):
        return ordinary
    key_of, seed = internals.key_function(sampler), internals.seed_of(sampler)

    def complete(index: int) -> Any:
        return RecordMetadata(index, key_of(index), None if seed is None else _generator(seed + index))

    # A later Grain may shuffle or seed in another way, and its order is the right one.
    if not all(_alike(complete, ordinary, index) for index in (0, len(sampler) // 3, len(sampler) - 1)):
        return ordinary
    return complete if with_rng else lambda index: RecordMetadata(index, key_of(index), None)


def _alike(ours: Callable[[int], Any], theirs: Callable[[int], Any], index: int) -> bool:
    try:
        pair = [(each.index, each.record_key, each.rng and each.rng.random()) for each in (ours(index), theirs(index))]
    except Exception:
        return False
    return pair[0] == pair[1]


class _Key(ISeedSequence):
    """``Philox(key=)`` first draws a seed from the system and discards it, which is most of its cost."""

    def __init__(self, key: int) -> None:
        self._key = key

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        return np.frombuffer(self._key.to_bytes(16, "little"), "<u8")


def _generator(key: int) -> np.random.Generator:
    return np.random.Generator(np.random.Philox(_Key(key), _NO_COUNT))  # type: ignore[arg-type]
