"""The Ray executor: worker processes on a cluster's nodes, reached through one host on each.

The job goes into Ray's object store once for each pool of workers. Each node's host starts a template, which maps the
store's pages copy-on-write and forks that node's workers. So a node holds one copy of the job's arrays, and imports
each module once.
"""

from __future__ import annotations

import collections
import time
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import cloudpickle

from stoker.engine.executors.base import Executor, Status, drain
from stoker.engine.executors.process.connection import pickled
from stoker.engine.executors.ray.host import Loaded, News, Statuses
from stoker.engine.executors.ray.link import Fleet, Link
from stoker.engine.executors.ray.nodes import Nodes, Placement
from stoker.engine.job import Job
from stoker.engine.options import Options
from stoker.engine.protocol import Cancel, Died, Done, Event, Lost, Offer, Ready, SetThreads, Start, Started, Stop
from stoker.engine.task import Kind
from stoker.errors import StokerError, WorkerCrashed, warn
from stoker.system import shm
from stoker.transport.recycler import Recycler

_LOOK_SECONDS = 0.25
_LOOKS_A_SECOND = 100
"""For all hosts together, so that a large cluster does not keep the consumer busy with them."""
_SLOW_START_SECONDS = 60.0
_WAIT_SECONDS = 0.1


@dataclass
class _Worker:
    placement: Placement
    needed: bool
    answers: int = 1
    """How many events it still owes: ``Ready``, and one for each task."""
    status: Status = Status()  # noqa: RUF009
    seen: float = 0.0
    """When that status came."""

    @property
    def link(self) -> Link:
        return self.placement.link


class RayExecutor(Executor):
    remote = True

    def __init__(self, job: Job, options: Options, spares: list[Fleet]) -> None:
        """It takes its hosts from ``spares`` if it can, and leaves them there, so that imports are paid once."""
        self._options = options
        self._spares = spares
        self._fleet = kept if spares and (kept := spares.pop()).connected else Fleet()
        try:
            self._nodes = Nodes(self._fleet, job, options)
        except BaseException:
            self._fleet.close()
            raise
        self._workers: dict[int, _Worker] = {}
        self._events: list[Event] = []
        self._memory = Recycler()
        self._losses = self._most_links = 0
        self._begun = self._warned_of_start = False

    def start(self, command: Start) -> None:
        self._check_connection()
        worker = self._workers[command.worker] = _Worker(self._nodes.place(command.setup.threads), command.needed)
        worker.link.calls.append(("obey", command))
        self._most_links = max(self._most_links, len(self._fleet.links))
        if worker.link.loaded:
            self._events.append(Started(command.worker))

    def offer(self, command: Offer) -> None:
        worker, offer = self._workers[command.worker], pickled(command, cloudpickle.dumps, self._events)
        worker.link.calls.append(("send", command.worker, offer))
        worker.answers += offer[2] is not None

    def cancel(self, command: Cancel | SetThreads | Stop) -> None:
        self._workers[command.worker].link.calls.append(("obey", command))

    set_threads = cancel

    def stop(self, command: Stop) -> None:
        self.cancel(command)
        self._nodes.vacate(self._workers.pop(command.worker).placement)

    def flush(self) -> None:
        self._check_connection()
        now, expected = time.monotonic(), collections.Counter[Link]()
        for worker in self._workers.values():
            expected[worker.link] += worker.answers
        pause = max(_LOOK_SECONDS, len(expected) / _LOOKS_A_SECOND)
        for link, answers in expected.items():
            if answers and link.looked is not None and now - link.looked > pause:
                link.looked = None
                link.calls.append(("look", self._on(link)))
            if not link.loaded and now - link.born > _SLOW_START_SECONDS and not self._warned_of_start:
                self._warned_of_start = True
                warn(
                    f"Workers have waited {_SLOW_START_SECONDS:.0f} s for {link} to be free and to load the job. "
                    "They keep waiting. `ray status` shows what the cluster is doing."
                )
        for link in self._fleet.links:
            link.flush(max(1, expected[link]))

    def _on(self, link: Link) -> list[int]:
        return [name for name, worker in self._workers.items() if worker.link is link]

    def _check_connection(self) -> None:
        if not self._fleet.connected:
            raise StokerError("Ray was shut down while workers ran on it. Call iter(loader) to go on with a new epoch.")

    def poll(self, timeout: float) -> list[Event]:
        """The first waits for the job to load, which as under a clean start does not count towards ``timeout``."""
        while not (self._begun or any(isinstance(event, Lost) for event in self._events)):
            self.flush()
            self._receive(_WAIT_SECONDS)
            needed = [worker.link.loaded for worker in self._workers.values() if worker.needed]
            self._begun = all(needed) and any(worker.link.loaded for worker in self._workers.values())
        self._receive(0 if self._events else timeout)
        events, self._events = self._events, []
        return events

    def wake(self) -> None:
        self._fleet.answers.put(None)

    def _receive(self, timeout: float) -> None:
        for link, future in drain(self._fleet.answers, timeout):
            self._take(link, future)

    def _take(self, link: Link, future: Future[Any]) -> None:
        if link not in self._fleet.links:
            return
        if (error := future.exception()) is not None:
            self._lose(link, str(error))
            return
        for token, news in link.read(future.result()):
            if token == self._nodes.token:
                self._hear(link, news)

    def _hear(self, link: Link, news: News) -> None:
        match news:
            case Done(worker, _, outcome) if worker in self._workers:
                self._workers[worker].answers -= 1
                self._losses = 0
                outcome.timing = outcome.timing._replace(started=outcome.timing.started + link.skew)
                if outcome.kind == Kind.BATCH:
                    outcome.value = (outcome.value[0], [self._own(each) for each in outcome.value[1]])
                self._events.append(news)
            case Ready(worker) if worker in self._workers:
                self._workers[worker].answers -= 1
                self._events.append(news._replace(pid=0))
            case Died():
                self._events.append(news._replace(where=f"on {link}"))
            case Lost():
                self._lose(link, "The process that starts its workers died.")
            case Statuses(statuses):
                link.looked = time.monotonic()
                for each in statuses.keys() & self._workers.keys():
                    self._workers[each].status, self._workers[each].seen = statuses[each], link.looked
            case Loaded(None):
                link.loaded = True
                self._events += map(Started, self._on(link))
            case Loaded(refusal):
                raise WorkerCrashed(
                    f"On {link}: {refusal}\nEvery node needs the modules and files that the job uses. "
                    'Send your own modules with ray.init(runtime_env={"working_dir": "."}).'
                )

    def _own(self, data: shm.Bytes) -> shm.Bytes:
        """A batch is writable, and must not pin the object store for as long as the user keeps it."""
        memory = self._memory.lend(data.size)
        memory[:] = data
        return memory

    def _lose(self, link: Link, reason: str) -> None:
        """No task is charged with this. One that does bring down every host ends the run all the same."""
        self._check_connection()
        self._nodes.lose(link)
        if not (lost := self._on(link)):
            return
        self._losses += 1
        if self._losses > (self._options.retries + 1) * self._most_links:
            raise WorkerCrashed(
                f"Ray nodes were lost {self._losses} times without a batch in between. The last time:\n{reason}\n"
                "Check that every node has this version of stoker, and memory to spare."
            )
        why = reason.strip().partition("\n")[0]
        self._events.append(Lost(tuple(lost), f"Lost {link} with {len(lost)} worker(s): {why}"))

    def status(self, worker: int) -> Status:
        each = self._workers[worker]
        return each.status._replace(seconds=each.status.seconds + time.monotonic() - each.seen)

    def stack(self, worker: int) -> str:
        link = self._workers[worker].link
        return link.stack(worker) if link.loaded else ""

    def capacity(self, threads: int) -> int:
        self._check_connection()
        return self._nodes.capacity(threads)

    def close(self, *, gently: bool = True) -> None:
        try:
            for worker in list(self._workers):
                self.stop(Stop(worker, kill=True))
            self._nodes.unload()
        finally:
            if gently and not self._options.worker_gpus and not self._spares:
                self._spares.append(self._fleet)
            else:
                self._fleet.close()
