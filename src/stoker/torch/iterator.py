"""The iterator of a torch ``DataLoader`` on the engine, with the private names that programs use on torch's."""

from __future__ import annotations

import weakref
from typing import Any, cast

from stoker.engine.engine import Engine
from stoker.loader.batches import Batches


class TorchBatches(Batches):
    stop_iteration_ends_the_loop = True
    index_sampler: Any = None

    def __len__(self) -> int:
        return len(self.index_sampler)

    def __bool__(self) -> bool:
        return True

    @property
    def _workers(self) -> list[WorkerHandle]:
        """Programs take an iterator that has this for one that needs shutting down."""
        pool = self.run.pool
        if pool.options.workers == 0:
            raise AttributeError("An iterator without workers has no _workers, as under torch.")
        local = pool.options.executor != "ray"
        workers = list(pool.scheduler.roster.workers.values())
        return [WorkerHandle(self, each.id, each.pid if local and each.pid else None) for each in workers]

    def _shutdown_workers(self) -> None:
        """Programs call this to leave no process, so a clean template goes too, unless another iterator needs it."""
        self.close()
        engine = cast(Engine, self.run.owner)
        if all(run.closed for run in list(engine.runs)):
            engine.close()


class WorkerHandle:
    """Stands in for a worker's ``multiprocessing.Process``. It does not keep the iterator alive."""

    def __init__(self, batches: TorchBatches, worker: int, pid: int | None) -> None:
        self.pid = pid
        """None for a thread, a worker on another machine, and one that is still starting."""
        self._batches = weakref.ref(batches)
        self._worker = worker

    def is_alive(self) -> bool:
        batches = self._batches()
        return batches is not None and not batches.closed and self._worker in batches.run.pool.scheduler.roster.workers

    def terminate(self) -> None:
        """End all the iterator's workers: one that was ended alone would be replaced."""
        if (batches := self._batches()) is not None:
            batches._shutdown_workers()

    kill = terminate

    def join(self, timeout: float | None = None) -> None:
        """Whatever ends the workers has waited for them already."""
