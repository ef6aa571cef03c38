"""The iterator that users hold, with Grain's checkpoint methods."""

from __future__ import annotations

import os
import threading
from dataclasses import dataclass
from typing import Any, NoReturn

import grain

from stoker.errors import StokerError, warn
from stoker.grain import feeds, operations
from stoker.grain.state import Bookmark, StateFormat
from stoker.loader.state import State, View

_PLACES = ("origin", "place")


@dataclass
class Cursor:
    """It outlives its iterator, for the loader's ``state_dict``. Pickled loaders name this class."""

    origin: Bookmark
    """Where the pipeline was last started afresh."""
    place: Bookmark
    delivered: int = 0
    """Since ``origin``."""
    finished: bool = False
    number: int = 0
    """Of the pass."""

    @classmethod
    def of(cls, saved: State) -> Cursor:
        stored = [saved.order[name] for name in _PLACES]
        origin, place = (Bookmark(tuple(map(tuple, each["marks"])), each["turn"]) for each in stored)
        return cls(origin, place, saved.order["delivered"], saved.finished, saved.epoch)

    def state(self, view: View | None = None) -> State:
        places = zip(_PLACES, (self.origin, self.place), strict=True)
        order = {name: {"marks": list(map(list, place.marks)), "turn": place.turn} for name, place in places}
        return State({}, self.number, finished=self.finished, order={**order, "delivered": self.delivered})


class DataLoaderIterator(grain.DataLoaderIterator):  # type: ignore[misc]
    """Orbax's ``save`` and ``load`` are inherited. Workers start at the first ``next`` or ``start_prefetch``."""

    def __init__(self, this_pass: feeds.LoaderPass, state_format: StateFormat, cursor: Cursor) -> None:
        self._pass = this_pass
        self._session = this_pass.session
        self._format = state_format
        self._cursor = cursor
        self._feed: feeds.Feed | None = None
        self._reached = (cursor.place, cursor.delivered)
        """What the cursor is set to as ``next`` returns."""
        self._to_discard = 0
        self._failed = False
        self._lock = threading.RLock()

    def __next__(self) -> Any:
        with self._lock:
            feed, cursor = self._feed or self._open(), self._cursor
            if feed is None:
                raise StopIteration
            try:
                while self._to_discard:
                    feed.take()
                    self._to_discard -= 1
                element = feed.take()
            except BaseException as error:
                self._stop(feed, error)
                del self, feed  # A traceback that is kept must not keep the workers.
                raise
            self._reached = (feed.bookmark(), self._reached[1] + 1)
            self._session.elements += 1
        # Only now, with no call left at which a signal handler could take a state that counts this element.
        cursor.place, cursor.delivered = self._reached
        return element

    def _stop(self, feed: feeds.Feed, error: BaseException) -> None:
        if isinstance(error, StopIteration):
            self._cursor.place, self._cursor.finished = feed.bookmark(), True
        elif isinstance(error, Exception):
            if feed.survives_errors:
                return
            self._failed = feed is self._feed  # Else another thread has closed it.
        self.close()  # After Ctrl-C nothing in flight can be trusted, and the next call starts from the cursor.

    def _open(self) -> feeds.Feed | None:
        cursor = self._cursor
        if self._session.engine.pid != os.getpid():
            raise StokerError("This iterator belongs to the process that made it. Call iter(loader) here.")
        if cursor.finished or self._failed:
            return None
        self._reached = (cursor.place, cursor.delivered)
        # A callable may hold records that a bookmark does not, so it is exact only from the origin.
        replays = operations.count(operations.classify(self._pass.pipeline.operations), operations.OpKind.CALLABLE)
        self._to_discard = cursor.delivered if replays else 0
        if self._to_discard:
            warn(
                f"A callable in operations may hold records, so the loader makes the {self._to_discard} elements "
                "that were delivered again and discards them. That is exact only if the pipeline is reproducible."
            )
        self._feed = self._pass.open(cursor.origin if replays else cursor.place)
        return self._feed

    def get_state(self) -> bytes:
        """Grain's own format, counting the elements delivered."""
        return self._format.dump(self._cursor.place)

    def set_state(self, state: bytes) -> None:
        """Go on from a state of this class or of Grain's. One that is refused changes nothing."""
        place, cursor = self._format.parse(state), self._cursor
        with self._lock:
            self.close()
            cursor.origin, cursor.place, cursor.delivered, cursor.finished = place, place, 0, False
            self._failed = False

    def start_prefetch(self) -> None:
        with self._lock:
            if self._feed is None:
                self._open()

    def close(self) -> None:
        """Stop the workers. Elements stay valid, and a later ``next`` starts new workers where these left off."""
        feed, self._feed = self._feed, None
        if feed is not None:
            feed.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("A loader's iterator cannot be pickled. Save its get_state() instead.")
