"""What the consumer runs for its worker processes' sake, and only while it has any."""

from __future__ import annotations

import contextlib
import os
import weakref
from typing import Protocol


class Service(Protocol):
    def acquire(self) -> None:
        """Be available until the matching ``release``."""

    def release(self) -> None: ...


_services: weakref.WeakValueDictionary[int, Service] = weakref.WeakValueDictionary()


def register(service: Service) -> None:
    _services[id(service)] = service


def hold() -> contextlib.ExitStack:
    """Keep every present service available until the result is closed."""
    with contextlib.ExitStack() as held:
        for reference in _services.valuerefs():
            if (service := reference()) is not None:
                service.acquire()
                held.callback(service.release)
        return held.pop_all()


os.register_at_fork(after_in_child=_services.clear)
