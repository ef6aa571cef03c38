"""A loader's membership of the ledger, through which the loaders of one user share a machine."""

from __future__ import annotations

import json
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import get_type_hints

from stoker.system import cgroups, limits, notes
from stoker.system.shares import Claim, share_of_cores, share_of_memory

FORMAT_VERSION = 1
REFRESH_SECONDS = 2.0
# A member that has been silent for this long is stopped, or busy with something other than loading.
SILENCE_SECONDS = 10.0
_FIELD_TYPES = get_type_hints(Claim)


@dataclass(frozen=True)
class Grant:
    """One loader's part of the machine."""

    cores: float
    """For the trainer and the workers together."""
    memory: int
    """Bytes for the workers and the batches in flight."""
    members: int
    """The active loaders on the machine, this one included."""


class Ledger:
    """One loader's entry. It never blocks, and without a usable directory it acts as the only member.

    Attributes:
        problem: Why the last update could not share, or ``None``.
    """

    def __init__(self, directory: str | None = None, clock: Callable[[], float] = time.monotonic) -> None:
        self.problem: str | None = None
        self._directory = directory
        self._clock = clock
        self._note: notes.Note | None = None
        self._grant: Grant | None = None
        self._updated = -math.inf

    def update(self, trainer_cores: float = 0, wanted_cores: float | None = None, held_bytes: int = 0) -> Grant:
        """Join or stay, and return the current share. Calls in quick succession return the last answer.

        Args:
            trainer_cores: What this process uses, which no loader's workers are given.
            wanted_cores: What the workers could use; ``None`` for as much as possible.
            held_bytes: What the workers and batches take now.
        """
        now = self._clock()
        if self._note is None or self._note.pid != os.getpid():
            self._note, self._grant = notes.Note(self._directory), None
        if self._grant is None or now - self._updated >= REFRESH_SECONDS:
            budget = limits.memory_budget()
            own = _own_claim(trainer_cores, wanted_cores, budget.limit, held_bytes)
            try:
                posted, self.problem = self._note.exchange(_encode(own, now)), None
            except OSError as error:
                posted, self.problem = [], f"cores are not shared with other loaders: {error}"
            others = [claim for note in posted if (claim := _decode(note, now))]
            self._grant = Grant(share_of_cores(own, others), share_of_memory(own, others, budget), len(others) + 1)
            self._updated = now
        return self._grant

    def leave(self) -> None:
        """Give up the share, between epochs or for good. The next ``update`` joins again."""
        note, self._note = self._note, None
        if note is not None:
            note.withdraw()


def _own_claim(trainer_cores: float, wanted_cores: float | None, memory_limit: int, held_bytes: int) -> Claim:
    quota, group = min(cgroups.cpu_quotas(), default=(math.inf, ""))
    return Claim(
        process=notes.process_identity(),
        cpus=limits.allowed_cpus(),
        quota=quota,
        quota_group=group,
        trainer_cores=trainer_cores,
        wanted_cores=math.inf if wanted_cores is None else wanted_cores,
        memory_limit=memory_limit,
        held_bytes=held_bytes,
    )


def _encode(claim: Claim, now: float) -> bytes:
    return json.dumps({**vars(claim), "cpus": sorted(claim.cpus), "version": FORMAT_VERSION, "time": now}).encode()


def _decode(note: bytes, now: float) -> Claim | None:
    """``None`` for an entry that is silent, damaged or of another version."""
    try:
        entry = json.loads(note)
        if entry["version"] != FORMAT_VERSION or abs(now - entry["time"]) > SILENCE_SECONDS:
            return None
        claim = Claim(**{name: kind(entry[name]) for name, kind in _FIELD_TYPES.items()})
    except (ValueError, TypeError, KeyError, OverflowError):
        return None
    amounts = (claim.quota, claim.trainer_cores, claim.wanted_cores, claim.held_bytes)
    return claim if claim.cpus and all(amount >= 0 for amount in amounts) else None
