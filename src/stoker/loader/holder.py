"""Attach a session to a loader in a way that survives copying, pickling and forking the loader."""

from __future__ import annotations

import os
import pickle
import weakref
from typing import Any, NamedTuple, TypeVar

from stoker.loader.session import Session
from stoker.loader.state import State, View

S = TypeVar("S", bound=Session)


class _Inherited(NamedTuple):
    """Where the original stood when it was copied."""

    saved: State

    def state(self, view: View | None = None) -> State:
        return self.saved


class _Holder:
    """Pickled loaders name this class."""

    def __init__(self, owner: Any = None, session: Session | None = None) -> None:
        self.owner = weakref.ref(self if owner is None else owner)
        self.session = session
        self._states: dict[str, State | None] = {}

    def states(self) -> dict[str, State | None]:
        """What goes with every copy: a state that was loaded, or else that of the latest epoch."""
        if self.session is None:
            return self._states
        return {"latest" if self.session.pending is None else "pending": self.session.state()}

    def __reduce__(self) -> tuple[Any, ...]:
        states = self.states()
        try:
            pickle.dumps(states.get("latest"))
        except Exception:  # A sampler's state that no checkpoint could hold must not stop the loader being pickled.
            states = {}
        return _Holder, (), states

    def __setstate__(self, states: dict[str, State | None]) -> None:
        self._states = states


def session_of(loader: Any, kind: type[S]) -> S:
    """A copy of a loader, in this process or another, has workers of its own."""
    holder = vars(loader).get("_stoker")
    session = holder.session if holder is not None and holder.owner() is loader else None
    if not isinstance(session, kind) or session.engine.pid != os.getpid():
        session, states = kind(), {} if holder is None else holder.states()
        session.load(states.get("pending"))
        if (latest := states.get("latest")) is not None:
            session.latest = _Inherited(latest)
        vars(loader)["_stoker"] = _Holder(loader, session)
    return session
