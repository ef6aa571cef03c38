"""The process executor: one wait on every worker's results and on the template's news of deaths."""

from __future__ import annotations

import contextlib
import functools
import os
import selectors
import time
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle

from stoker.engine import retries
from stoker.engine.executors.base import Executor, Status
from stoker.engine.executors.process import exits
from stoker.engine.executors.process.connection import DESCRIPTORS, Connection, Pickled, pickled
from stoker.engine.executors.process.launcher import Launcher
from stoker.engine.job import Job
from stoker.engine.options import Options
from stoker.engine.protocol import Cancel, Died, Done, Event, Lost, Offer, SetThreads, Start, Stop
from stoker.errors import WorkerCrashed
from stoker.system import deadlocks, forks, proc
from stoker.transport import board, codec
from stoker.workers import control, services
from stoker.workers.template import GRACE_SECONDS, Template

_STARTS_IN_FLIGHT = 8
"""More would fill the template's socket, and block the consumer while it forks."""
_TEMPLATE_DIED = (
    "The process that starts the workers died, and took them with it. New ones have the dataset as it is now, "
    "and run the lost tasks with the same seeds."
)
_TEMPLATE_CRASHED = (
    "The fork that starts the workers crashed ({}), so a library in this process does not survive a fork. "
    'This loader now uses start="clean"; pass that yourself.'
)
_SLOW_SECONDS = 0.5
"""A worker is not looked at for a deadlock until it has been on one task for this long."""


class ProcessExecutor(Executor):
    """It makes its template when it first needs one, unless it is given one."""

    def __init__(self, job: Job, options: Options, launcher: Launcher, template: Template | None = None) -> None:
        self._job = job
        self._options = options
        self._launcher = launcher
        self._template: Template | None = None
        self._dumps: Callable[[Any], bytes] = cloudpickle.dumps
        self._workers: dict[int, Connection] = {}
        self._unreaped: list[Connection] = []
        """Those, and the workers that were stopped and have yet to exit."""
        self._events: list[Event] = []
        self._throttled = False
        """The first workers are all asked for at once, since the consumer has nothing else to do."""
        self._templates_lost = 0
        self._oom_kills: exits.OomKills | None = None
        self._watch = deadlocks.Watch()
        self._services = contextlib.ExitStack()
        self._alarm = os.pipe()
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._alarm[0], selectors.EVENT_READ)
        forks.keep_from_children(self)
        if template is not None:
            self._use(template)

    def fileno(self) -> int:
        """It is readable when ``poll`` has something to do."""
        return self._selector.fileno()

    def _use(self, template: Template) -> None:
        self._template, self.forked = template, not self._launcher.is_clean(template)
        self._dumps = codec.dumps if self.forked else cloudpickle.dumps
        self.may_inherit_locks = self.forked and template.had_threads
        self._services = services.hold()
        self._oom_kills = self._oom_kills or exits.OomKills()
        for fd in template.fds:
            self._selector.register(fd, selectors.EVENT_READ)

    def start(self, command: Start) -> None:
        if self._template is None:
            self._use(self._launcher.start(self._job, self._options, command.setup.threads))
        worker = self._workers[command.worker] = Connection(command)
        self._unreaped.append(worker)
        self._selector.register(worker.channel.fd, selectors.EVENT_READ, worker)
        self._spawn()

    def _spawn(self) -> None:
        assert self._template is not None
        starting = sum(bool(worker.token and not worker.pid) for worker in self._unreaped)
        waiting = [worker for worker in self._workers.values() if not worker.token]
        for worker in waiting[: max(0, _STARTS_IN_FLIGHT - starting)] if self._throttled else waiting:
            worker.spawn(self._template)

    def offer(self, command: Offer) -> None:
        self.send(command.worker, pickled(command, self._dumps, self._events))

    def send(self, worker: int, offer: Pickled) -> None:
        if worker in self._workers:
            self._workers[worker].outbox.append(offer)

    def cancel(self, command: Cancel) -> None:
        if (worker := self._workers.get(command.worker)) is not None:
            worker.cells[board.CANCELLED] = command.ticket

    def set_threads(self, command: SetThreads) -> None:
        if (worker := self._workers.get(command.worker)) is not None:
            worker.set_threads(command.threads)

    def stop(self, command: Stop) -> None:
        if (worker := self._workers.pop(command.worker, None)) is None:
            return
        self._stop_listening(worker)
        worker.hang_up()
        if not worker.token:
            self._unreaped.remove(worker)
            worker.close()
        elif command.kill and self._template is not None:
            self._template.kill(worker.token)

    def _stop_listening(self, worker: Connection) -> None:
        if not worker.left_at:
            worker.left_at = time.monotonic()
            self._selector.unregister(worker.channel.fd)

    def flush(self) -> None:
        for worker in self._workers.values():
            if worker.outbox or worker.arena.urgent:
                worker.send_work()
            if worker.channel.unsent and not worker.left_at:
                self._selector.modify(worker.channel.fd, selectors.EVENT_READ | selectors.EVENT_WRITE, worker)

    def poll(self, timeout: float) -> list[Event]:
        self._throttled = True
        news = self._template is not None and not self._template.alive
        for key, ready_for in self._selector.select(0 if news or self._events else timeout):
            if (worker := key.data) is not None:
                if ready_for & selectors.EVENT_WRITE:
                    worker.channel.flush(wait=False)
                    if not worker.channel.unsent:
                        self._selector.modify(key.fd, selectors.EVENT_READ, worker)
                self._read(worker)
            elif key.fd == self._alarm[0]:
                os.read(key.fd, 4096)
            else:
                news = True
        if news and self._template is not None:
            self._hear(self._template)
        events, self._events = self._events, []
        return events

    def wake(self) -> None:
        os.write(self._alarm[1], b"!")

    def _read(self, worker: Connection) -> None:
        if events := worker.receive():
            self._events += events
            if isinstance(events[-1], Done):
                self._templates_lost = 0
        if worker.channel.ended:
            self._stop_listening(worker)

    def _hear(self, template: Template) -> None:
        for message in template.receive():
            worker = next(each for each in self._unreaped if each.token == message.token)
            if isinstance(message, control.Started):
                worker.pid = message.pid
            else:
                self._reap(worker, message)
        if template.alive:
            self._spawn()
            return
        lost = tuple(self._workers)
        self._release(gently=False)
        if self.forked and (cause := exits.cause_of(template.exit_code)) in retries.CRASHES:
            self.stop_forking()
            self._events.append(Lost(lost, _TEMPLATE_CRASHED.format(cause)))
            return
        self._events.append(Lost(lost, _TEMPLATE_DIED))
        self._templates_lost += 1
        if self._templates_lost > max(1, self._options.retries):
            raise WorkerCrashed(
                f"The process that starts the workers died {self._templates_lost} times in a row. "
                'Check the kernel log for a kill, or try start="clean".'
            )

    def _reap(self, worker: Connection, exited: control.Exited) -> None:
        if self._workers.pop(worker.id, None) is not None:
            self._read(worker)  # What it finished before it died is whole, and counts.
            self._stop_listening(worker)
            ticket, position = worker.cells[board.TASK], worker.cells[board.SAMPLE]
            cause = exited.refusal or exits.cause_of(exited.code, self._oom_kills)
            self._events.append(Died(worker.id, ticket, position, cause, worker.last_words(), f"pid {worker.pid}"))
        self._unreaped.remove(worker)
        worker.close()

    def status(self, worker: int) -> Status:
        if (each := self._workers.get(worker)) is None or self._template is None:
            return Status()
        status = Status.of(each.cells, time.monotonic_ns(), each.pid or self._template.pid)
        return status._replace(deadlock=found) if (found := self._watch.verdict(status.pid)) else status

    def stack(self, worker: int) -> str:
        return self._workers[worker].stack() if worker in self._workers else ""

    @functools.cached_property
    def _most(self) -> int:
        return max(1, proc.spare_descriptors() // (2 * DESCRIPTORS))

    def capacity(self, threads: int) -> int:
        return self._most

    def tend(self) -> None:
        """Kill those that were told to leave, or have closed their channel, and still live. Look for deadlocks."""
        if self._oom_kills is not None:
            self._oom_kills.keep_up()
        if (template := self._template) is not None:
            _resume(template)
            for worker in self._unreaped:
                if worker.left_at and time.monotonic() - worker.left_at > 5 * GRACE_SECONDS:
                    template.kill(worker.token)
            self._watch.look(self._slow(), idle=self._idle(template))

    def _slow(self) -> Iterator[int]:
        """Those that have yet to begin a task count too: they may be stuck as they start."""
        for status in map(self.status, self._workers):
            if status.seconds > _SLOW_SECONDS:
                yield status.pid

    def _idle(self, template: Template) -> list[int]:
        between_tasks = (
            each for each in self._workers.values() if each.cells[board.SINCE] and not each.cells[board.TASK]
        )
        return [template.pid, *(each.pid for each in between_tasks)]

    def rival(self, threads: int) -> ProcessExecutor:
        template = self._launcher.start_clean(self._job, self._options, threads, fork_failed=True)
        return ProcessExecutor(self._job, self._options, self._launcher, template)

    def stop_forking(self) -> None:
        self._release(gently=False)
        self._launcher.stop_forking()
        self.forked = False

    def _release(self, *, gently: bool) -> None:
        """End every worker, and give the template back."""
        template, self._template, self._throttled = self._template, None, False
        if template is None:
            return
        try:
            for worker in list(self._workers):
                self.stop(Stop(worker, kill=False))
            for fd in template.fds:
                self._selector.unregister(fd)
            _resume(template)
            self._launcher.take_back(template, gently=gently)
        except BaseException:
            template.close(gently=False)
            raise
        finally:
            self._workers.clear()
            while self._unreaped:
                self._unreaped.pop().close()
            self._services.close()

    def close(self, *, gently: bool = True) -> None:
        try:
            self._release(gently=gently)
        finally:
            self.disown()

    def disown(self) -> None:
        forks.forget(self)
        self._selector.close()
        for fd in self._alarm:
            os.close(fd)


def _resume(template: Template) -> None:
    """A stopped template would neither report deaths nor end its workers."""
    if template.alive and proc.is_stopped(template.pid):
        template.resume()
