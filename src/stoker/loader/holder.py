"""Attach a session to a loader in a way that survives copying, pickling and forking the loader."""

from __future__ import annotations

import os
import weakref
from typing import Any, TypeVar

from stoker.loader.session import Session
from stoker.loader.state import State

S = TypeVar("S", bound=Session)


class _Holder:
    def __init__(self, owner: Any = None, session: Session | None = None) -> None:
        self.owner = weakref.ref(self if owner is None else owner)
        self.session = session
        self._pending: State | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Holder, (), {"pending": self.pending}

    @property
    def pending(self) -> State | None:
        """A state that was loaded goes with every copy."""
        return self._pending if self.session is None else self.session.pending

    def __setstate__(self, fields: dict[str, Any]) -> None:
        self._pending = fields["pending"]


def session_of(loader: Any, kind: type[S]) -> S:
    """A copy of a loader, in this process or another, has workers of its own."""
    holder = vars(loader).get("_stoker")
    session = holder.session if holder is not None and holder.owner() is loader else None
    if not isinstance(session, kind) or session.pid != os.getpid():
        session = kind()
        session.load(holder and holder.pending)
        vars(loader)["_stoker"] = _Holder(loader, session)
    return session
