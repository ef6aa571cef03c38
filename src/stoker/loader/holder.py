"""Attach a session to a loader in a way that survives copying, pickling and forking the loader."""

from __future__ import annotations

import os
import weakref
from typing import Any, TypeVar

from stoker.loader.session import Session

S = TypeVar("S", bound=Session)


class _Holder:
    def __init__(self, owner: Any = None, session: Session | None = None) -> None:
        self.owner = weakref.ref(self if owner is None else owner)
        self.session = session

    def __reduce__(self) -> tuple[Any, ...]:
        return _Holder, ()


def session_of(loader: Any, kind: type[S]) -> S:
    """A copy of a loader, in this process or another, has workers of its own."""
    holder = vars(loader).get("_stoker")
    session = holder.session if holder is not None and holder.owner() is loader else None
    if not isinstance(session, kind) or session.pid != os.getpid():
        pending, session = session and session.pending, kind()
        session.load(pending)
        vars(loader)["_stoker"] = _Holder(loader, session)
    return session
