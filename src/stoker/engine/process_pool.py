"""The process executor: one wait on every worker's results and on the template's news of deaths."""

from __future__ import annotations

import select
import sys
import time
from typing import Any

import cloudpickle

from stoker.engine import deaths
from stoker.engine.job import Place
from stoker.engine.pool import Plan
from stoker.engine.process_worker import ProcessWorker, outcome_of
from stoker.engine.recovery import RecoveringPool, pickled_order
from stoker.engine.starter import Starter
from stoker.engine.task import Brief, Task
from stoker.engine.worker.loop import Setup, Tag
from stoker.engine.worker.runner import Begin
from stoker.system import proc
from stoker.transport import board, codec
from stoker.workers import services
from stoker.workers.control import Exited, Started
from stoker.workers.template import GRACE_SECONDS, Template

_STARTS_IN_FLIGHT = 8
"""More would fill the template's socket, and block the consumer while it forks."""


class ProcessPool(RecoveringPool[ProcessWorker]):
    def __init__(self, plan: Plan, brief: Brief, threads: int, starter: Starter, template: Template) -> None:
        super().__init__(plan, brief, threads)
        self.template = template
        self.forked = not starter.is_clean(template)
        self._starter = starter
        self._dumps = codec.dumps if self.forked else cloudpickle.dumps
        self._poll = select.poll()
        self._by_fd: dict[int, ProcessWorker] = {}
        self._by_token: dict[int, ProcessWorker] = {}
        self._oom_kills = deaths.OomKills()
        self._services = services.hold()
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
        if (order := pickled_order(task, self._dumps)) is None:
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
                self._on_ready(worker, message[1])
            else:
                self._on_done(worker, outcome_of(message, worker.arena.lease))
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
                    cause = message.refusal or deaths.cause_of(message.code, self._oom_kills)
                    self._bury(worker, deaths.Death(cause, worker.last_words(), worker.position), f"pid {worker.pid}")
                self._by_token.pop(message.token).close()
        self.broken = not self.template.alive
        if self._short:
            self._fill()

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
            self._services.close()
