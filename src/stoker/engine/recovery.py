"""What the executors with worker processes share: tasks as bytes, and what follows a worker's death."""

from __future__ import annotations

import collections
import pickle
from collections.abc import Callable
from typing import Any

from stoker.engine import deaths
from stoker.engine.pool import Plan, Pool, W
from stoker.engine.task import Brief, Kind, Outcome, Task, describe
from stoker.engine.worker.runner import Ready
from stoker.errors import NotPicklable, WorkerCrashed, warn
from stoker.transport import blame, board

_FRUITLESS_DEATHS = 50
"""Deaths for each worker, with no result at all in between, after which the pool gives up."""


def pickled_order(task: Task, dumps: Callable[[Any], bytes]) -> bytes | None:
    """None if the task cannot be sent, and has its outcome instead."""
    indices = task.draw.indices
    fields = (task.number, indices, task.draw.spares, task.excluded, task.careful)
    plain = indices is None or type(indices[0] if type(indices) is list and indices else indices) is int
    try:
        return pickle.dumps(fields, 5) if plain else dumps(fields)
    except Exception as error:
        part = blame.culprit(indices, "indices", dumps)
        message = f"The sampler's {part} cannot be pickled ({error}). Have it yield plain values."
        task.outcome = Outcome(Kind.FAILED, NotPicklable(message))
        return None


class RecoveringPool(Pool[W]):
    def __init__(self, plan: Plan, brief: Brief, threads: int) -> None:
        super().__init__(plan, brief, threads)
        self._failed_starts: collections.Counter[int] = collections.Counter()
        self._fruitless = 0
        self._warned: Brief | None = None
        self.quiet = False
        """Whether its deaths are no news to the user."""

    def _on_ready(self, worker: W, ready: Ready) -> None:
        self._failed_starts.pop(worker.index, None)
        super()._on_ready(worker, ready)

    def _on_done(self, worker: W, outcome: Outcome) -> None:
        self._fruitless = 0
        super()._on_done(worker, outcome)

    def _bury(self, worker: W, death: deaths.Death, place: str) -> None:
        task = worker.running()[0] if worker.ready else None
        self._check_hope(worker, death)
        error = None
        if task is not None and task.ticket > worker.cells[board.CANCELLED]:
            error = deaths.charge(task, death, self.plan.options)
        if task is not None and error is not None:
            self.fail(task, error)
        self.remove(worker, kill=False)
        doing = f" while it was loading {describe(task.draw.indices, death.position)}" if task else ""
        self.record_loss(f"Worker {worker.index} ({place}) died ({death.cause}){doing}.", quietly=bool(error))

    def _check_hope(self, worker: W, death: deaths.Death) -> None:
        self._fruitless += 1
        self._failed_starts[worker.index] += not worker.ready
        failed = self._failed_starts[worker.index]
        if failed > self.plan.options.retries:
            raise WorkerCrashed(
                f"Worker {worker.index} died {failed} times as it started ({death.cause}).{death.where}\n"
                "Check worker_init_fn, and that the machine has memory and processes to spare."
            )
        if self._fruitless > (_FRUITLESS_DEATHS + self.plan.options.retries) * max(self.size, 1):
            raise WorkerCrashed(
                f"Workers died {self._fruitless} times without finishing a batch ({death.cause}).{death.where}"
            )

    def record_loss(self, text: str, *, quietly: bool = False) -> None:
        counters = self.plan.counters
        counters.deaths += 1
        counters.note("death", text)
        if not (quietly or self.quiet) and self._warned is not self.brief:
            self._warned = self.brief
            replays = any(checkpoint.replay for checkpoint in self.brief.latest.values())
            warn(
                f"{text} It was replaced, and its tasks run again with the same seeds. "
                + ("The dataset has no state_dict(), so its stream is replayed. " if replays else "")
                + "Further deaths in this epoch are listed in loader.report() or stoker.map.report()."
            )
