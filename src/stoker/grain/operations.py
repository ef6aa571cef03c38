"""What kind each operation is, and how much of a pipeline can be run on separate ranges of records."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import grain

from stoker.common.checks import check_count
from stoker.engine.random import generators
from stoker.grain.batching import make_batch


class OpKind(enum.Enum):
    MAP = enum.auto()
    RANDOM_MAP = enum.auto()
    FILTER = enum.auto()
    FLAT_MAP = enum.auto()
    BATCH = enum.auto()
    CALLABLE = enum.auto()
    """It takes and returns an iterator of records, and may keep any state."""


class Operation(NamedTuple):
    kind: OpKind
    function: Callable[..., Any]
    original: Any


_METHODS = (
    (grain.transforms.Map, OpKind.MAP, "map"),
    (grain.transforms.RandomMap, OpKind.RANDOM_MAP, "random_map"),
    (grain.transforms.TfRandomMap, OpKind.RANDOM_MAP, "np_random_map"),
    (grain.experimental.FlatMapTransform, OpKind.FLAT_MAP, "flat_map"),
    (grain.transforms.Filter, OpKind.FILTER, "filter"),
)


def classify(originals: Sequence[Any]) -> list[Operation]:
    return [_classify(original, f"operations[{at}]") for at, original in enumerate(originals)]


def _classify(original: Any, name: str) -> Operation:
    for base, kind, method in _METHODS:
        if isinstance(original, base):
            return Operation(kind, getattr(original, method), original)
    if isinstance(original, grain.transforms.Batch):
        check_count(f"{name}.batch_size", original.batch_size, 1)
        return Operation(OpKind.BATCH, original.batch_fn or make_batch, original)
    if isinstance(original, type):
        raise TypeError(f"{name} is the class {original.__name__}. Pass an instance of it.")
    if not callable(original):
        raise TypeError(
            f"{name} is a {type(original).__name__}. A DataLoader takes Grain's Map, RandomMap, Filter, FlatMap and "
            "Batch, and callables that turn an iterator of Records into another."
        )
    return Operation(OpKind.CALLABLE, original, original)


def count(operations: Sequence[Operation], *kinds: OpKind) -> int:
    return sum(operation.kind in kinds for operation in operations)


def reads_rng(operations: Sequence[Operation]) -> bool:
    return bool(count(operations, OpKind.RANDOM_MAP, OpKind.CALLABLE))


def independent_prefix(operations: Sequence[Operation], *, skipping: bool) -> int:
    """How many leading operations give the same results when each range of records is run apart from the rest."""
    regular = not skipping
    for at, (kind, function, _) in enumerate(operations):
        if kind is OpKind.CALLABLE or (kind is OpKind.BATCH and not regular) or generators.held_by({"": function}):
            return at
        regular = regular and kind not in (OpKind.FILTER, OpKind.FLAT_MAP)
    return len(operations)


def records_per_element(prefix: Sequence[Operation]) -> int:
    """The multiple at which ranges must be cut, so that no batch straddles two."""
    return math.prod(int(each.original.batch_size) for each in prefix if each.kind is OpKind.BATCH)


@dataclass(frozen=True)
class Pipeline:
    """A loader's arguments, as they go to the workers."""

    data_source: Any
    sampler: Any
    operations: Sequence[Any]
    shard_options: Any
    read_options: Any
    length: int
    """This shard's records. A *position* counts these; the sampler's *index* counts those of all shards."""

    def index_at(self, position: int) -> int:
        return position * int(self.shard_options.shard_count) + int(self.shard_options.shard_index)

    def positions(self, stream: int, streams: int) -> range:
        return range(stream, self.length, streams)

    def key_at(self, position: int) -> Any:
        return self.sampler[self.index_at(position)].record_key

    def readers(self) -> dict[str, Any]:
        return {"data_source": self.data_source, "sampler": self.sampler}
