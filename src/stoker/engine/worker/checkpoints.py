"""Save and restore the part of a job that its earlier tasks have changed."""

from __future__ import annotations

import pickle
from typing import Any

from stoker.engine.job import Job
from stoker.engine.random import generators
from stoker.engine.random.generators import Saved
from stoker.engine.task import Checkpoint, RunKey
from stoker.transport import codec


def take(job: Job, state: Any, held: dict[str, Any], origin: Saved | None = None) -> Checkpoint:
    """``state`` is from ``job.save()``, and ``origin`` the held generators as the stream found them."""
    saved = generators.save(held) if held else {}
    if state is None:
        return Checkpoint(saved, None, job.progress, job.digest, origin)
    return Checkpoint(saved, codec.dumps(state), 0)


def state_of(checkpoint: Checkpoint | None) -> Any:
    return pickle.loads(checkpoint.state) if checkpoint and checkpoint.state else None


def restore(job: Job, checkpoint: Checkpoint, key: RunKey) -> None:
    """Restore a job that is not streaming now: its run may have no task left, and its objects outlive it."""
    generators.restore(job.held_generators(), checkpoint.generators)
    job.begin(key, state_of(checkpoint), resuming=True)
