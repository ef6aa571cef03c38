"""An exception on its way from a worker to the place of its batch."""

from __future__ import annotations

import contextlib
import pickle
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple


class Failure(NamedTuple):
    kind: bytes
    attributes: dict[str, bytes]
    message: str

    @classmethod
    def of(cls, error: BaseException, worker: int, dumps: Callable[[Any], bytes]) -> Failure:
        """``error``'s notes say what it was doing, and become part of the message."""
        notes = vars(error).pop("__notes__", [])
        attributes = {}
        for name, value in vars(error).items():
            with contextlib.suppress(Exception):
                attributes[name] = dumps(value)
        if isinstance(error, OSError) and error.errno is not None:
            attributes["errno"] = dumps(error.errno)
        heading = "\n".join([f"Caught {type(error).__name__} in DataLoader worker process {worker}.", *notes])
        original = "".join(traceback.format_exception(error))
        return cls(dumps(type(error)), attributes, f"{heading}\nOriginal {original}")

    def rebuild(self) -> BaseException:
        """An exception of the original type whose text holds the worker's traceback."""
        try:
            error = _instantiate(pickle.loads(self.kind), self.message)
        except Exception:
            return RuntimeError(self.message)
        for name, value in self.attributes.items():
            with contextlib.suppress(Exception):
                if name != "message":
                    setattr(error, name, pickle.loads(value))
        return error


def add_note(error: BaseException, note: str) -> None:
    """``BaseException.add_note``, which Python 3.10 lacks."""
    vars(error).setdefault("__notes__", []).append(note)


class _Verbatim(str):
    """``KeyError`` shows the repr of its argument, which would put a traceback on one line."""

    def __repr__(self) -> str:
        return str(self)


def _instantiate(kind: type[BaseException], message: str) -> BaseException:
    with contextlib.suppress(Exception):
        error = kind(_Verbatim(message) if issubclass(kind, KeyError) else message)
        if message in str(error):
            return error
    # torch raises a RuntimeError for a type that cannot be built from a message. This one is both.
    bases = (kind,) if issubclass(kind, RuntimeError) else (kind, RuntimeError)
    members = {"__module__": kind.__module__, "__init__": lambda *_: None, "__str__": lambda _: message}
    both: BaseException = type(kind.__name__, bases, members)(message)
    return both
