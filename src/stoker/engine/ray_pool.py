"""The Ray executor: worker processes on a cluster's nodes, reached through one host on each."""

from __future__ import annotations

import collections
import contextlib
import queue
import time
from concurrent.futures import Future
from typing import Any

import cloudpickle

from stoker.engine import deaths
from stoker.engine.job import Place
from stoker.engine.pool import Plan, Worker
from stoker.engine.process_worker import outcome_of
from stoker.engine.ray_host import News, Status
from stoker.engine.ray_link import Fleet, Link
from stoker.engine.ray_nodes import Nodes, Seat
from stoker.engine.recovery import RecoveringPool, pickled_order
from stoker.engine.starter import Starter
from stoker.engine.task import Brief, Task
from stoker.engine.worker.loop import Setup, Tag
from stoker.engine.worker.runner import Begin
from stoker.errors import StokerError, WorkerCrashed, warn
from stoker.system import shm
from stoker.transport import board
from stoker.transport.recycler import Recycler

_LOOK_SECONDS = 0.25
_LOOKS_A_SECOND = 100
"""For all hosts together, so that a large cluster does not keep the consumer busy with them."""
_SLOW_START_SECONDS = 60.0
_WAIT_SECONDS = 0.1


class RayWorker(Worker):
    def __init__(self, index: int, seat: Seat, token: int) -> None:
        super().__init__(index)
        self.seat = seat
        self.link = seat.link
        self.token = token
        self.outbox: list[tuple[int, bytes]] = []
        self._cells = board.private_cells()

    @property
    def cells(self) -> board.Cells:
        """A copy of the worker's, as of the host's last status."""
        return self._cells

    def update(self, status: Status) -> None:
        self._cells[board.TASK], self._cells[board.SAMPLE] = status.ticket, status.position
        self._cells[board.SINCE] = time.monotonic_ns() - status.nanoseconds

    def stack(self) -> str:
        return self.link.stack(self.token) if self.ready else ""

    def tell(self, message: tuple[Any, ...]) -> None:
        self.send_work()
        self.link.commands.append(("tell", self.token, message))

    def send_work(self) -> None:
        if self.outbox:
            self.link.commands.append(("tell", self.token, (int(Tag.WORK), self.outbox)))
            self.outbox = []


class RayPool(RecoveringPool[RayWorker]):
    def __init__(self, plan: Plan, brief: Brief, threads: int, starter: Starter) -> None:
        super().__init__(plan, brief, threads)
        self._starter = starter
        kept, starter.fleet = starter.fleet, None
        self._fleet = kept if kept is not None and kept.connected else Fleet()
        starter.how, starter.why = "clean", 'executor="ray" runs the workers on a Ray cluster'
        try:
            self.nodes = Nodes(self._fleet, plan.job, plan.options)
        except BaseException:
            self._fleet.close()
            raise
        self._by_token: dict[int, RayWorker] = {}
        self._memory = Recycler()
        self._losses = self._most_links = 0
        self._begun = self._warned_of_start = False

    def _start_worker(self, index: int) -> RayWorker:
        self._check_connection()
        worker = RayWorker(index, self.nodes.seat(self.threads), next(self._fleet.tokens))
        setup = Setup(Place(index, self.size, self.plan.seed, "process"), self.plan.options, self.threads)
        worker.link.commands.append(("spawn", worker.token, setup))
        self._by_token[worker.token] = worker
        self._most_links = max(self._most_links, len(self._fleet.links))
        return worker

    def capacity(self) -> int:
        self._check_connection()
        return self.nodes.capacity(self.threads)

    def _refresh(self) -> None:
        super()._refresh()
        # A host may wait long for the job or for a GPU, while the others could have done its tasks.
        self._open = [worker for worker in self._open if worker.link.loaded]

    def offer(self, task: Task, queue_limit: int) -> bool:
        """The first waits for the job to load, which as under a clean start does not count towards ``timeout``."""
        enough = all if self.brief.lanes or self.brief.roots is None else any
        while not self._begun and not enough(worker.link.loaded for worker in self.workers):
            self.flush()
            self.collect(_WAIT_SECONDS)
        self._begun = True
        return super().offer(task, queue_limit)

    def _send(self, worker: RayWorker, begin: Begin | None, task: Task) -> bool:
        if (order := pickled_order(task, cloudpickle.dumps)) is None:
            return False
        if begin is not None:
            worker.tell((Tag.BEGIN, begin))
        worker.outbox.append((task.ticket, order))
        return True

    def _dismiss(self, worker: RayWorker, *, kill: bool) -> None:
        del self._by_token[worker.token]
        worker.link.commands.append(("dismiss", worker.token, kill))
        self.nodes.vacate(worker.seat)

    def abandon(self) -> None:
        super().abandon()
        for worker in self.workers:
            worker.link.commands.append(("cancel", worker.token, worker.tickets))

    def set_threads(self, count: int) -> None:
        if count != self.threads:
            self.threads = count
            for worker in self.workers:
                worker.tell((Tag.THREADS, count))

    def flush(self) -> None:
        self._check_connection()
        now, expected = time.monotonic(), collections.Counter[Link]()
        for worker in self.workers:
            worker.send_work()
            expected[worker.link] += len(worker.tasks) + (not worker.ready)
        pause = max(_LOOK_SECONDS, len(expected) / _LOOKS_A_SECOND)
        for link, answers in expected.items():
            if answers and link.looked is not None and now - link.looked > pause:
                link.looked = None
                link.commands.append(("look",))
            if not link.loaded and now - link.born > _SLOW_START_SECONDS:
                self._warn_of_start(link)
        for link in self._fleet.links:
            link.flush(max(1, expected[link]))

    def _check_connection(self) -> None:
        if not self._fleet.connected:
            raise StokerError("Ray was shut down while workers ran on it. Call iter(loader) to go on with a new epoch.")

    def _warn_of_start(self, link: Link) -> None:
        if not self._warned_of_start:
            self._warned_of_start = True
            warn(
                f"Workers have waited {_SLOW_START_SECONDS:.0f} s for {_name(link)} to be free and to load the job. "
                "They keep waiting. `ray status` shows what the cluster is doing."
            )

    def collect(self, timeout: float) -> None:
        answers = []
        with contextlib.suppress(queue.Empty):
            answers.append(self._fleet.answers.get(timeout > 0, timeout or None))
            while True:
                answers.append(self._fleet.answers.get_nowait())
        for link, future in answers:
            self._take(link, future)

    def _take(self, link: Link, future: Future[Any]) -> None:
        if link not in self._fleet.links:
            return
        if (error := future.exception()) is not None:
            self._lose(link, str(error))
            return
        for news in link.read(future.result()):
            match news:
                case (News.MESSAGE, token, message, contents) if token in self._by_token:
                    self._hear(self._by_token[token], message, contents)
                case (News.DIED, token, status, cause, stack) if token in self._by_token:
                    self._on_death(self._by_token[token], status, cause, stack)
                case (News.STATUS, statuses):
                    link.looked = time.monotonic()
                    for token in statuses.keys() & self._by_token.keys():
                        self._by_token[token].update(statuses[token])
                case (News.LOADED, self.nodes.token, refusal):
                    self._on_loaded(link, refusal)
                case (News.BROKEN,) if link in self._fleet.links:
                    self._lose(link, "The process that starts its workers died.")

    def _on_loaded(self, link: Link, refusal: str | None) -> None:
        if refusal is not None:
            raise WorkerCrashed(
                f"On {_name(link)}: {refusal}\nEvery node needs the modules and files that the job uses. "
                'Send your own modules with ray.init(runtime_env={"working_dir": "."}).'
            )
        link.loaded = True
        self._refresh()

    def _hear(self, worker: RayWorker, message: tuple[Any, ...], contents: list[shm.Bytes]) -> None:
        if message[0] == Tag.READY:
            self._on_ready(worker, message[1])
        else:
            self._losses = 0
            outcome = outcome_of(message, lambda _: [self._own(each) for each in contents])
            outcome.timing = outcome.timing._replace(started=outcome.timing.started + worker.link.skew)
            self._on_done(worker, outcome)

    def _own(self, data: shm.Bytes) -> shm.Bytes:
        """A batch is writable, and must not pin the object store for as long as the user keeps it."""
        memory = self._memory.lend(data.size)
        memory[:] = data
        return memory

    def _on_death(self, worker: RayWorker, status: Status, cause: str, stack: str) -> None:
        worker.update(status)
        self._bury(worker, deaths.Death(cause, stack, worker.position), f"on {_name(worker.link)}")

    def _lose(self, link: Link, reason: str) -> None:
        """No task is charged with this. One that does bring down every host ends the run all the same."""
        self._check_connection()
        self.nodes.lose(link)
        lost = [worker for worker in self.workers if worker.link is link]
        if not lost:
            return
        self._losses += 1
        if self._losses > (self.plan.options.retries + 1) * self._most_links:
            raise WorkerCrashed(
                f"Ray nodes were lost {self._losses} times without a batch in between. The last time:\n{reason}\n"
                "Check that every node has this version of stoker, and memory to spare."
            )
        for worker in lost:
            self.remove(worker, kill=True)
        why = reason.strip().partition("\n")[0]
        self.record_loss(f"Lost {_name(link)} with {len(lost)} worker(s): {why}")

    def close(self, *, gently: bool = True) -> None:
        self.size = 0
        workers, self.workers = self.workers, []
        keep = gently and not self.plan.options.worker_gpus
        try:
            for worker in workers:
                self._dismiss(worker, kill=True)
            self.nodes.unload()
        finally:
            if keep and self._starter.fleet is None:
                self._starter.fleet = self._fleet
            else:
                self._fleet.close()


def _name(link: Link) -> str:
    return "a Ray node with a GPU" if link.node is None else f"Ray node {link.node[:8]}"
