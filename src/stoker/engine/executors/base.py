"""What the engine asks of every executor."""

from __future__ import annotations

import contextlib
import queue
from typing import NamedTuple, TypeVar

from stoker.engine.protocol import Cancel, Command, Event, Offer, SetThreads, Start, Stop
from stoker.system.deadlocks import Deadlock
from stoker.transport import board
from stoker.tuning.messages import MAX_WORKERS

T = TypeVar("T")


class Status(NamedTuple):
    """What a worker is doing."""

    ticket: int = 0
    """0 between tasks."""
    seconds: float = 0.0
    """For how long it has been on that task."""
    position: int = board.NO_SAMPLE
    """Of the sample that it is reading, within the task."""
    pid: int = 0
    """Of the process of this machine that it waits for, if any: its own, or the template's until that has forked."""
    deadlock: Deadlock | None = None
    """Set once it is proven that the worker can never go on."""

    @classmethod
    def of(cls, cells: board.Cells, now_ns: int, pid: int = 0) -> Status:
        return cls(cells[board.TASK], (now_ns - cells[board.SINCE]) * 1e-9, cells[board.SAMPLE], pid)


class Executor:
    """It carries out commands and reports events, and decides nothing. Only ``wake`` may be called concurrently."""

    remote = False
    """True if its workers are on a cluster, whose size is then the best worker count."""
    forked = False
    """True if its workers are forks of the consumer. It then has a ``rival``."""
    may_inherit_locks = False
    """True if the consumer also had other threads at the fork."""

    def obey(self, command: Command) -> None:
        match command:
            case Offer():
                self.offer(command)
            case Start():
                self.start(command)
            case Stop():
                self.stop(command)
            case Cancel():
                self.cancel(command)
            case SetThreads():
                self.set_threads(command)

    def start(self, command: Start) -> None:
        raise NotImplementedError

    def offer(self, command: Offer) -> None:
        raise NotImplementedError

    def cancel(self, command: Cancel) -> None:
        raise NotImplementedError

    def stop(self, command: Stop) -> None:
        raise NotImplementedError

    def set_threads(self, command: SetThreads) -> None:
        """Only a process has thread pools of its own."""

    def flush(self) -> None:
        """Let the workers have what was commanded."""

    def poll(self, timeout: float) -> list[Event]:
        """What has happened, after waiting up to ``timeout`` seconds for anything to."""
        return []

    def wake(self) -> None:
        """Have the present ``poll``, or else the next, return at once."""

    def status(self, worker: int) -> Status:
        return Status()

    def stack(self, worker: int) -> str:
        return ""

    def capacity(self, threads: int) -> int:
        """The most workers that it has room for."""
        return MAX_WORKERS

    def tend(self) -> None:
        """Housekeeping, a few times a second."""

    def rival(self, threads: int) -> Executor:
        """One for the same job, whose workers are new interpreters."""
        raise NotImplementedError

    def stop_forking(self) -> None:
        """Drop every worker. Later ones start as the rival's did."""
        raise NotImplementedError

    def close(self, *, gently: bool = True) -> None:
        pass


def drain(inbox: queue.SimpleQueue[T | None], timeout: float) -> list[T]:
    """All that a queue holds, after waiting up to ``timeout`` for the first. None only ends the wait."""
    items = []
    with contextlib.suppress(queue.Empty):
        items.append(inbox.get(timeout > 0, timeout or None))
        while not inbox.empty():
            items.append(inbox.get_nowait())
    return [item for item in items if item is not None]
