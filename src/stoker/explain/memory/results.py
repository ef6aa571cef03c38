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
    """One row of a memory report, in bytes and summed over the step's runs.

    ``live`` and ``cache`` come from torch's and JAX's own statistics, summed over devices. ``context`` and ``outside``
    need the ``gpu`` extra. In a container that hides its pids from the driver they may be left out, with a note.

    Attributes:
        name: The step's name, or the line's file and number.
        code: The line's source.
        runs: How often it ran.
        to_device: What it copied to the device.
        from_device: What it copied back.
        copies: Those copies, by the tensors' names, dtypes and shapes.
        live: The change in live tensors on the device. The table calls it "tensors".
        live_peak: The most that they rose during one run. The table calls it "peak".
        freed: Device tensors that died in this step, whichever step made them.
        alive: Device tensors that this step made and that are still alive.
        cache: The change in what the framework's allocator holds for reuse.
        context: What the driver charged beyond the allocator when the process first used the GPU.
        outside: What it has charged beyond the allocator since, as for other libraries' pools.
        host: The change in this process's resident memory, without mapped files. Workers are in ``loader.report()``.
        host_peak: The most that it rose during one run.
    """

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
    alive: int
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
