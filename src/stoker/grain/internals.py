"""Every use of Grain's private names."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import grain
from grain._src.core import sharding, tree_lib
from grain._src.python.experimental.index_shuffle.python import index_shuffle_module

map_structure: Callable[..., Any] = tree_lib.map_structure
shared_memory_array = sys.modules[grain.multiprocessing.SharedMemoryArray.__module__]
"""It makes and opens every segment through its global ``shared_memory``."""
SharedMemoryArrayMetadata: Any = shared_memory_array.SharedMemoryArrayMetadata
"""Not yet public in 0.2.13, the last release for Python 3.10."""
_SHUFFLE_ROUNDS = 4


class CheckedArguments(grain.DataLoader):  # type: ignore[misc]
    """Grain's constructor, without the datasets that it would build."""

    def _create_dataset(self) -> None:
        return None


def arguments_of(loader: Any) -> dict[str, Any]:
    """What Grain's constructor has kept, with its defaults filled in."""
    return {
        "data_source": loader._data_source,
        "sampler": loader._sampler,
        "operations": loader._operations,
        "shard_options": loader._shard_options,
        "read_options": loader._read_options,
    }


def is_stock(sampler: Any) -> bool:
    return type(sampler) in (grain.samplers.IndexSampler, grain.samplers.SequentialSampler)


def seed_of(sampler: Any) -> int | None:
    return int(sampler._seed) if is_stock(sampler) and sampler._seed is not None else None


def key_function(sampler: Any) -> Callable[[int], int]:
    """A stock sampler's record key for an index, without the layers of datasets that it goes through itself."""
    if type(sampler) is grain.samplers.SequentialSampler:
        return int
    options, seed, shuffle = sampler._shard_options, sampler._seed, index_shuffle_module.index_shuffle
    shards, size = int(options.shard_count), len(sampler._record_keys)
    # With drop_remainder, even_split would log a warning in every worker.
    first = (
        options.shard_index * size if options.drop_remainder else sharding.even_split(sampler._num_records, options)[0]
    )
    first = int(first)
    if not sampler._shuffle:
        return lambda index: first + index // shards % size

    def shuffled(index: int) -> int:
        epoch, place = divmod(index // shards, size)
        return first + int(shuffle(place, size - 1, (seed + epoch) & 0xFFFFFFFF, _SHUFFLE_ROUNDS))

    return shuffled
