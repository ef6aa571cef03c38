"""The parts of a memory report, as plain data. Every size is in bytes."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Transfer:
    """The copies of one dtype and shape in one direction."""

    to: str
    tensor: str
    name: str
    count: int
    bytes: int


@dataclass(frozen=True)
class Step:
    """Sums over all runs of a step. A peak is the most that one run rose above its start."""

    name: str
    code: str
    runs: int
    to_device: int
    from_device: int
    host: int
    host_peak: int
    live: int
    live_peak: int
    cache: int
    context: int
    outside: int
    freed: int
    """Device tensors that died in this step, whichever step made them."""
    alive: int
    """Device tensors that this step made and that are still alive."""
    copies: list[Transfer]


@dataclass(frozen=True)
class Holding:
    """The arrays that one line made in one place."""

    line: str
    code: str
    place: str
    count: int
    bytes: int
    largest: list[str]


@dataclass(frozen=True)
class LoopCost:
    """Copies are the mean for one pass, and peaks the most that a pass added."""

    line: str
    code: str
    passes: int
    to_device: int
    from_device: int
    live_peak: int
    host_peak: int
    growth: str
    """``"none"``, ``"leak"``, ``"cache"`` or ``"outside"``."""
    growth_per_pass: int
    cause: str
    evidence: str
    history: dict[str, list[int]]


@dataclass(frozen=True)
class Overflow:
    line: str
    code: str
    request: int
    needed: int
    certain: bool
    """True if the live tensors alone exceed the card, and False if it takes the estimated cache and context."""
