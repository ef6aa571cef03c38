"""A stream's description in its normal form, and what follows from it.

No stage carries anything from row to row, and random numbers follow from a row's place. So ``shuffle`` and ``repeat``
belong to the inputs wherever they were written, and ``take`` to the end.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from time import perf_counter
from typing import Any, NamedTuple

from stoker.engine.random import seeds
from stoker.streams.inputs import Indices, ShardSet
from stoker.streams.stages import Bucket, Filter, Map, Stage

_COUNTED_SHARDS = 1000
"""Rows are counted ahead in at most this many shards. Reading more footers would hold up the first batch."""


class Input(NamedTuple):
    source: ShardSet | Indices
    shuffle: int | None = None
    """The shuffle's seed, or None for file order."""
    passes: int | None = 1
    """None for no end."""


class Mixture(NamedTuple):
    """Its parts are mixtures, or None for the next input."""

    parts: tuple[Mixture | None, ...]
    shares: tuple[int, ...]


class Scoped(NamedTuple):
    stage: Stage
    inputs: range
    """Whose rows it applies to."""


class BlockSize(NamedTuple):
    """Saved states depend on these."""

    nbytes: int
    least_rows: int


@dataclass(frozen=True, eq=False)
class Pipeline:
    inputs: tuple[Input, ...]
    mixture: Mixture | None = None
    stages: tuple[Scoped, ...] = ()
    limit: int | None = None
    source_limit: int | None = None
    """No block of a lane reads past this source row."""

    @cached_property
    def _in_blocks(self) -> list[bool]:
        """Every stage but ``map`` needs a block, and so do the stages that lead to it."""
        needs = [
            any(type(later) is not Map and scope[0] in wider for later, wider in self.stages[at:])
            for at, (_, scope) in enumerate(self.stages)
        ]
        if all(type(stage) is Filter for (stage, _), need in zip(self.stages, needs, strict=True) if need):
            return needs
        # Such blocks hand over values, which are worth sending on to other workers only if decoding will swell them.
        late = [at for at, (stage, scope) in enumerate(self.stages) if len(scope) == len(self.inputs) and not needs[at]]
        decoding = next((at for at in late if self.stages[at].stage.name == "decode"), len(needs))
        return [at < decoding for at in range(len(needs))]

    @property
    def block_stages(self) -> list[Scoped]:
        return [each for each, inside in zip(self.stages, self._in_blocks, strict=True) if inside]

    @property
    def batch_stages(self) -> list[Scoped]:
        """The maps that run when a batch is made."""
        return [each for each, inside in zip(self.stages, self._in_blocks, strict=True) if not inside]

    @property
    def only_filters(self) -> bool:
        """True if a block need only say which of its rows stay."""
        return all(type(stage) is Filter for stage, _ in self.block_stages)

    @property
    def keeps_count(self) -> bool:
        return all(stage.keeps_count for stage, _ in self.stages)

    @property
    def groups(self) -> bool:
        return any(stage.groups for stage, _ in self.stages)

    @property
    def makes_batches(self) -> bool:
        return any(type(stage) is Bucket for stage, _ in self.stages)

    @property
    def shuffles_blocks(self) -> bool:
        """Rows that were made from one row, or sorted by length, would otherwise come together."""
        reorders = any(not stage.keeps_count and type(stage) is not Filter for stage, _ in self.stages)
        return reorders and any(each.shuffle is not None for each in self.inputs)

    @property
    def block_size(self) -> BlockSize:
        """Each block leaves about half a row of padding, so those that are packed are large."""
        least = max((stage.least_rows for stage, _ in self.stages), default=1)
        return BlockSize(4 << 20, max(least, 256)) if self.groups else BlockSize(256 << 10, max(least, 32))

    @property
    def is_endless(self) -> bool:
        return all(each.passes is None for each in self.inputs)

    def counts(self, source: ShardSet | Indices) -> bool:
        """Whether its rows are counted ahead, so that lanes get equal numbers."""
        is_quick = isinstance(source, Indices) or (source.format.can_count and len(source.shards) <= _COUNTED_SHARDS)
        return self.keeps_count and is_quick

    @property
    def is_counted(self) -> bool:
        only = self.inputs[0]
        return self.mixture is None and self.keeps_count and only.passes is not None and self.counts(only.source)

    def length(self, totals: Sequence[int]) -> int | None:
        """Its rows, if that is known ahead. ``totals`` are the inputs' rows in one pass, needed if it is counted."""
        if not self.is_counted:
            return self.limit if self.is_endless else None
        rows = totals[0] * (self.inputs[0].passes or 0)
        return rows if self.limit is None else min(rows, self.limit)

    def seed(self, loader_seed: int) -> int:
        """The root of its random numbers."""
        return seeds.digest(loader_seed, [each.shuffle for each in self.inputs])

    @property
    def signature(self) -> list[str]:
        """What gives a cursor its meaning, apart from the shards. A longer ``take`` or another ``map`` changes none."""
        inputs = [f"shuffle {each.shuffle}, passes {each.passes}" for each in self.inputs]
        stages = [
            f"{type(stage).__name__} {getattr(stage, 'size', '')} of {scope.start}:{scope.stop}"
            for stage, scope in self.stages
            if type(stage) is not Map
        ]
        return [*inputs, repr(self.mixture), *stages]


class LastMaps:
    """A pipeline's ``batch_stages``, to run on one row. It holds no shard or credential, so it may go to a worker."""

    def __init__(self, pipeline: Pipeline) -> None:
        stages, inputs = pipeline.batch_stages, range(len(pipeline.inputs))
        self._by_input = [[stage for stage, scope in stages if input in scope] for input in inputs]

    def apply(self, row: Any, input: int, seconds: dict[str, float] | None = None) -> Any:
        """``input`` is the one that the row came from. Each stage's time is added to ``seconds``."""
        for stage in self._by_input[input]:
            if seconds is None:
                row = stage.function(row)
            else:
                began = perf_counter()
                row = stage.function(row)
                seconds[stage.name] += perf_counter() - began
        return row
