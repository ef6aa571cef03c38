"""Faults in how torch's samplers are used. Classes are known by name, so that torch is not imported."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from stoker.common.objects import attributes_of
from stoker.explain.finding import Finding

_DEEPEST = 8
_REAL_PASS = 2
"""The fewest batches that count as a pass. A program may take one only to look at it."""


def _chain_of(sampler: Any) -> Iterator[Any]:
    for _ in range(_DEEPEST):
        if sampler is None:
            return
        yield sampler
        fields = attributes_of(sampler)
        sampler = fields.get("sampler", fields.get("batch_sampler"))


def _is(value: Any, name: str) -> bool:
    return any(base.__name__ == name for base in type(value).__mro__)


def shuffling_by_epoch(sampler: Any) -> Any:
    """The ``DistributedSampler`` that shuffles, if there is one and its order is torch's own."""
    for each in _chain_of(sampler):
        if getattr(getattr(type(each), "__iter__", None), "__qualname__", "") == "DistributedSampler.__iter__":
            return each if attributes_of(each).get("shuffle") else None
    return None


def nested_batches(sampler: Any) -> Iterator[Finding]:
    for outer in _chain_of(sampler):
        inner, count = attributes_of(outer).get("sampler"), attributes_of(outer).get("batch_size")
        if type(outer).__name__ == "BatchSampler" and _is(inner, "BatchSampler") and type(count) is int and count > 1:
            size = attributes_of(inner).get("batch_size")
            each = f" of {size} samples, {count * size:,} in all" if type(size) is int else ""
            yield Finding(
                "nested-batch-sampler",
                "Each step loads many batches",
                f"A BatchSampler was passed as sampler= together with batch_size={count}, so each step "
                f"loads {count} batches{each}.",
                "Pass batch_size=None if the dataset takes a list of indices, or else pass it as batch_sampler=.",
                {"batches_loaded": count, "batch_size": size if type(size) is int else None},
            )


def epoch_not_set(evidence: str, owner: str = "loader.sampler", **numbers: Any) -> Finding:
    return Finding(
        "epoch-not-set",
        "Every epoch has the same order",
        evidence,
        f"Call {owner}.set_epoch(epoch) before each epoch.",
        numbers,
    )


class SamplerPasses:
    """Follows the epoch and seed that a ``DistributedSampler``, or a shuffled ``datasets`` stream, had at each pass."""

    def __init__(self) -> None:
        self._key: tuple[Any, Any] | None = None
        self._varied = False
        self._passes = 0
        self._began = 0
        self._is_stream = False

    @property
    def may_repeat(self) -> bool:
        """True in a pass that will have the order of the one before, unless it is only a look at the first batch."""
        return self._key is not None and self._passes == 1 and not self._varied

    def begin(self, sampler: Any, stream: Any, delivered: int, *, resumed: bool) -> None:
        self._passes, self._began = 0 if resumed else self._count(delivered), delivered
        self._is_stream = stream is not None
        if (found := stream if self._is_stream else shuffling_by_epoch(sampler)) is not None:
            key = (getattr(found, "epoch", 0), getattr(found, "seed", 0))
            self._varied = self._varied or self._key not in (None, key)
            self._key = key

    def _count(self, delivered: int) -> int:
        return self._passes + (self._key is not None and delivered - self._began >= _REAL_PASS)

    def findings(self, delivered: int) -> Iterator[Finding]:
        passes = self._count(delivered)
        if self._key is not None and passes > 1 and not self._varied:
            what, owner = ("dataset", "dataset") if self._is_stream else ("DistributedSampler", "loader.sampler")
            evidence = f"The {what} shuffles by its epoch, which was {self._key[0]} in all {passes} passes."
            yield epoch_not_set(evidence, owner, passes=passes)
