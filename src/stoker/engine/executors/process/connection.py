"""The consumer's end of one worker process: its channel and its arena."""

from __future__ import annotations

import contextlib
import errno
import os
import pickle
import sys
import time
from collections.abc import Callable
from typing import Any

from stoker.engine.protocol import Done, Event, Offer, Start
from stoker.engine.task import Kind, Outcome, Timing
from stoker.engine.worker.loop import Tag
from stoker.errors import NotPicklable, StokerError
from stoker.transport import blame, board, channel
from stoker.transport.leases import ArenaReader
from stoker.workers import stacks
from stoker.workers.template import Template

DESCRIPTORS = 2
"""What each worker costs the consumer."""

_STACK_SECONDS = 0.3
_WORK = int(Tag.WORK)

Pickled = tuple[int, Any, bytes | None]
"""An offer's ticket, its ``Begin``, and its pickled work if that can be sent."""


def pickled(offer: Offer, dumps: Callable[[Any], bytes], events: list[Event]) -> Pickled:
    """Work that cannot be pickled fails here, with an event."""
    indices = offer.work.indices
    plain = indices is None or type(indices[0] if type(indices) is list and indices else indices) is int
    try:
        return offer.ticket, offer.begin, pickle.dumps(offer.work[:], 5) if plain else dumps(offer.work[:])
    except Exception as error:
        part = blame.culprit(indices, "indices", dumps)
        message = f"The sampler's {part} cannot be pickled ({error}). Have it yield plain values."
        events.append(Done(offer.worker, offer.ticket, Outcome(Kind.FAILED, NotPicklable(message))))
        return offer.ticket, offer.begin, None


class Connection:
    def __init__(self, start: Start) -> None:
        self.id = start.worker
        self.token = self.pid = 0
        """The template's name for it, once it has been asked for, and its process, once that exists."""
        self.left_at = 0.0
        self.outbox: list[Pickled] = []
        self._start = start
        try:
            with contextlib.ExitStack() as undo:
                self.arena = undo.enter_context(contextlib.closing(ArenaReader()))
                self.channel, self._theirs = map(channel.Channel, channel.socket_pair())
                undo.pop_all()
        except OSError as error:
            raise self._explained(error) from error

    @property
    def cells(self) -> board.Cells:
        return self.arena.board.cells

    def spawn(self, template: Template) -> None:
        try:
            self.token = template.spawn(self._start, [self._theirs.fd, self.arena.fd])
        except OSError as error:
            raise self._explained(error) from error
        self._theirs.close()

    def _explained(self, error: OSError) -> Exception:
        if error.errno not in (errno.EMFILE, errno.ETOOMANYREFS):
            return StokerError(f"Worker {self._start.setup.index} cannot be started: {error}")
        return StokerError(
            f"There are no file descriptors left for worker {self._start.setup.index}; each takes {DESCRIPTORS}. "
            "Use fewer workers, or raise the limit with ulimit -n."
        )

    def send_work(self) -> None:
        outbox, self.outbox = self.outbox, []
        self.channel.send((_WORK, outbox, self.arena.take_returns()), wait=False)

    def set_threads(self, count: int) -> None:
        self.channel.send((Tag.THREADS, count), wait=False)

    def receive(self) -> list[Event]:
        messages = self.channel.receive(wait=False)
        return [message[1] if message[0] == Tag.READY else self._done(*message[1:]) for message in messages]

    def _done(self, ticket: int, kind: int, payload: Any, extents: Any, timing: Any, *rest: Any) -> Done:
        outcome = Outcome(kind, payload, Timing._make(timing), *rest)
        outcome.encoded = kind == Kind.BATCH or kind == Kind.FAILED
        if kind == Kind.BATCH:
            outcome.value = (payload, self.arena.lease(extents) if extents else [])
            outcome.size = len(payload or b"") + (sum(size for _, size in extents) if extents else 0)
        return Done(self.id, ticket, outcome)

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

    def hang_up(self) -> None:
        """It exits at its next sample."""
        self.cells[board.CANCELLED] = sys.maxsize
        self.channel.hang_up()

    def close(self) -> None:
        self._theirs.close()
        self.channel.close()
        self.arena.close()
