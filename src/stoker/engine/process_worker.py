"""The consumer's end of one worker process: its channel and its arena."""

from __future__ import annotations

import contextlib
import errno
import os
import time
from collections.abc import Callable
from typing import Any

from stoker.engine.pool import Worker
from stoker.engine.task import Kind, Outcome, Timing
from stoker.engine.worker.loop import Setup, Tag
from stoker.errors import StokerError
from stoker.transport import board, channel
from stoker.transport.leases import ArenaReader
from stoker.workers import stacks
from stoker.workers.template import Template

DESCRIPTORS = 2
"""What each worker costs the consumer."""

_STACK_SECONDS = 0.3
_WORK = int(Tag.WORK)


class ProcessWorker(Worker):
    def __init__(self, template: Template, setup: Setup) -> None:
        super().__init__(setup.place.worker)
        self.pid = 0
        self.outbox: list[tuple[int, bytes]] = []
        self.dismissed_at = 0.0
        try:
            with contextlib.ExitStack() as undo:
                self.arena = undo.enter_context(contextlib.closing(ArenaReader()))
                ours, theirs = channel.socket_pair()
                with theirs:
                    self.channel = undo.enter_context(contextlib.closing(channel.Channel(ours)))
                    self.token = template.spawn(setup, [theirs.fileno(), self.arena.fd])
                undo.pop_all()
        except OSError as error:
            if error.errno not in (errno.EMFILE, errno.ETOOMANYREFS):
                raise
            raise StokerError(
                f"There are no file descriptors left for worker {self.index}; each takes {DESCRIPTORS}. "
                "Use fewer workers, or raise the limit with ulimit -n."
            ) from error

    @property
    def cells(self) -> board.Cells:
        return self.arena.board.cells

    def send_work(self) -> None:
        outbox, self.outbox = self.outbox, []
        self.channel.send((_WORK, outbox, self.arena.take_returns()), wait=False)

    def stack(self) -> str:
        """Ask the live worker where it is."""
        notes = self.arena.board
        if not self.pid or not notes.cells[board.LISTENING]:
            return ""
        notes.take_text()
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, stacks.DUMP_SIGNAL)
        deadline, seen = time.monotonic() + _STACK_SECONDS, 0
        while time.monotonic() < deadline:
            time.sleep(0.02)
            if seen == (seen := notes.text_size()) and seen:
                break
        return self.last_words()

    def last_words(self) -> str:
        return stacks.readable(self.arena.board.take_text())

    def close(self) -> None:
        self.channel.close()
        self.arena.close()


def outcome_of(message: tuple[Any, ...], lease: Callable[[Any], list[Any]]) -> Outcome:
    """``lease`` gives the contents of a message's extents."""
    _, kind, payload, extents, timing, checkpoint, skipped = message
    outcome = Outcome(kind, None, Timing._make(timing), checkpoint, skipped)
    if kind == Kind.BATCH:
        outcome.value = (payload, lease(extents) if extents else [])
        outcome.encoded = True
        outcome.size = len(payload or b"") + (sum(size for _, size in extents) if extents else 0)
    elif kind == Kind.FAILED:
        outcome.value = payload.rebuild()
    return outcome
