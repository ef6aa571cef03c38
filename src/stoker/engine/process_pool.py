"""The process executor: one wait on every worker's results and on the template's news of deaths."""

from __future__ import annotations

import collections
import pickle
import select
import sys
import time
from typing import Any

import cloudpickle

from stoker.engine import deaths
from stoker.engine.job import Place
from stoker.engine.pool import Plan, Pool
from stoker.engine.process_worker import ProcessWorker
from stoker.engine.runner import Begin
from stoker.engine.starter import Starter
from stoker.engine.task import Brief, Kind, Outcome, Task, describe
from stoker.engine.worker import Setup, Tag
from stoker.errors import NotPicklable, WorkerCrashed, warn
from stoker.system import proc
from stoker.transport import blame, board, codec
from stoker.workers.control import Exited, Started
from stoker.workers.template import GRACE_SECONDS, Template

_FRUITLESS_DEATHS = 50
"""Deaths for each worker, with no result at all in between, after which the pool gives up."""
_STARTS_IN_FLIGHT = 8
"""More would fill the template's socket, and block the consumer while it forks."""


class ProcessPool(Pool[ProcessWorker]):
    def __init__(self, plan: Plan, brief: Brief, threads: int, starter: Starter, template: Template) -> None:
        super().__init__(plan, brief, threads)
        self.template = template
        self.forked = not starter.is_clean(template)
        self._starter = starter
        self._dumps = codec.dumps if self.forked else cloudpickle.dumps
        self._poll = select.poll()
        self._by_fd: dict[int, ProcessWorker] = {}
        self._by_token: dict[int, ProcessWorker] = {}
        self._failed_starts: collections.Counter[int] = collections.Counter()
        self._fruitless = 0
        self._oom_kills = deaths.OomKills()
        self._warned: Brief | None = None
        self.quiet = False
        """Whether its deaths are no news to the user."""
        for fd in template.fds:
            self._poll.register(fd, select.POLLIN)

    def _start_worker(self, index: int) -> ProcessWorker:
        place = Place(index, self.size, self.plan.seed, "process")
        worker = ProcessWorker(self.template, Setup(place, self.plan.options, self.threads))
        self._by_fd[worker.channel.fd] = self._by_token[worker.token] = worker
        self._poll.register(worker.channel.fd, select.POLLIN)
        return worker

    def _room_to_start(self) -> int:
        return max(0, _STARTS_IN_FLIGHT - sum(not worker.pid for worker in self.workers))

    def _send(self, worker: ProcessWorker, begin: Begin | None, task: Task) -> bool:
        indices = task.draw.indices
        fields = (task.number, indices, task.draw.spares, task.excluded, task.careful)
        plain = indices is None or type(indices[0] if type(indices) is list and indices else indices) is int
        try:
            order = pickle.dumps(fields, 5) if plain else self._dumps(fields)
        except Exception as error:
            part = blame.culprit(indices, "indices", self._dumps)
            message = f"The sampler's {part} cannot be pickled ({error}). Have it yield plain values."
            task.outcome = Outcome(Kind.FAILED, NotPicklable(message))
            return False
        if begin is not None:
            self._tell(worker, (Tag.BEGIN, begin))
        worker.outbox.append((task.ticket, order))
        return True

    def _tell(self, worker: ProcessWorker, message: tuple[Any, ...]) -> None:
        if worker.outbox:
            worker.send_work()
        worker.channel.send(message, wait=False)

    def flush(self) -> None:
        for worker in self.workers:
            if worker.outbox or worker.arena.urgent:
                worker.send_work()
            if worker.channel.unsent and worker.channel.fd in self._by_fd:
                self._poll.modify(worker.channel.fd, select.POLLIN | select.POLLOUT)

    def set_threads(self, count: int) -> None:
        if count != self.threads:
            self.threads = count
            for worker in self.workers:
                self._tell(worker, (Tag.THREADS, count))

    def collect(self, timeout: float) -> None:
        news = not self.template.alive
        for fd, event in self._poll.poll(0 if news else timeout * 1000):
            worker = self._by_fd.get(fd)
            if worker is None:
                news = True
                continue
            if event & select.POLLOUT:
                worker.channel.flush(wait=False)
                if not worker.channel.unsent:
                    self._poll.modify(fd, select.POLLIN)
            self._read(worker)
        if news:
            self._hear_template()

    def _read(self, worker: ProcessWorker) -> None:
        for message in worker.channel.receive(wait=False):
            if message[0] == Tag.READY:
                self._failed_starts.pop(worker.index, None)
                self._on_ready(worker, message[1])
            else:
                self._fruitless = 0
                self._on_done(worker, worker.outcome_of(message))
        if worker.channel.ended:
            self._stop_listening(worker)

    def _stop_listening(self, worker: ProcessWorker) -> None:
        if self._by_fd.pop(worker.channel.fd, None) is not None:
            self._poll.unregister(worker.channel.fd)
            worker.dismissed_at = time.monotonic()

    def _dismiss(self, worker: ProcessWorker, *, kill: bool) -> None:
        worker.cells[board.CANCELLED] = sys.maxsize
        worker.channel.hang_up()
        self._stop_listening(worker)
        if kill:
            self.template.kill(worker.token)

    def tend(self) -> None:
        """Kill those that were told to leave, or have closed their channel, and still live."""
        self._oom_kills.keep_up()
        for worker in self._by_token.values():
            if worker.dismissed_at and time.monotonic() - worker.dismissed_at > 5 * GRACE_SECONDS:
                self.template.kill(worker.token)

    def wake_template(self) -> None:
        """A stopped template would neither report deaths nor end its workers."""
        if self.template.alive and proc.is_stopped(self.template.pid):
            self.template.resume()

    def _hear_template(self) -> None:
        for message in self.template.receive():
            if isinstance(message, Started):
                self._by_token[message.token].pid = message.pid
            elif isinstance(message, Exited):
                worker = self._by_token[message.token]
                if worker in self.workers:
                    self._read(worker)  # What it finished before it died is whole, and counts.
                if worker in self.workers:
                    self._bury(worker, message)
                self._by_token.pop(message.token).close()
        self.broken = not self.template.alive
        if self._short:
            self._fill()

    def _bury(self, worker: ProcessWorker, exited: Exited) -> None:
        cause = exited.refusal or deaths.cause_of(exited.code, self._oom_kills)
        death = deaths.Death(cause, worker.last_words(), worker.position)
        task = worker.running()[0] if worker.ready else None
        self._check_hope(worker, death)
        error = None
        if task is not None and task.ticket > worker.cells[board.CANCELLED]:
            error = deaths.charge(task, death, self.plan.options)
        if task is not None and error is not None:
            self.fail(task, error)
        self.remove(worker, kill=False)
        doing = f" while it was loading {describe(task.draw.indices, death.position)}" if task else ""
        self.record_loss(f"Worker {worker.index} (pid {worker.pid}) died ({cause}){doing}.", quietly=bool(error))

    def _check_hope(self, worker: ProcessWorker, death: deaths.Death) -> None:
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
                + "Further deaths in this epoch are listed in loader.report()."
            )

    def close(self, *, gently: bool = True) -> None:
        self.size = 0
        workers, self._by_token = list(self._by_token.values()), {}
        self.workers.clear()
        try:
            for worker in workers:
                self._dismiss(worker, kill=False)
            self.wake_template()
            self._starter.take_back(self.template, gently=gently)
        except BaseException:
            self.template.close(gently=False)
            raise
        finally:
            for worker in workers:
                worker.close()
