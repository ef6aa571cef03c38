"""An exception on its way from a worker to the place of its batch."""

from __future__ import annotations

import contextlib
import pickle
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

from stoker.errors import add_note, show_notes
from stoker.transport import codec, parcel
from stoker.workers import gpus


class Failure(NamedTuple):
    kind: bytes
    attributes: dict[str, bytes]
    message: str

    @classmethod
    def of(cls, error: BaseException, worker: int, dumps: Callable[[Any], bytes]) -> Failure:
        """``error``'s notes say what it was doing, and become part of the message."""
        if gpus.was_missed(error):
            add_note(error, f"It tried to use a GPU. {parcel.GPU_CURE}")
        notes = vars(error).pop("__notes__", [])
        attributes = {}
        for name, value in vars(error).items():
            with contextlib.suppress(Exception):
                attributes[name] = dumps(value)
        if isinstance(error, OSError) and error.errno is not None:
            attributes["errno"] = dumps(error.errno)
        heading = "\n".join([f"Caught {type(error).__name__} in DataLoader worker process {worker}.", *map(str, notes)])
        original = "".join(traceback.format_exception(error))
        return cls(_nearest_kind(type(error), dumps), attributes, f"{heading}\nOriginal {original}")

    def rebuild(self) -> BaseException:
        """An exception of the original type whose text holds the worker's traceback."""
        try:
            error = self._instantiate(pickle.loads(self.kind))
        except Exception:
            return RuntimeError(self.message)
        for name, value in self.attributes.items():
            with contextlib.suppress(Exception):
                self._restore(error, name, pickle.loads(value))
        return error

    def _instantiate(self, kind: type[BaseException]) -> BaseException:
        message = self.message
        with contextlib.suppress(Exception):
            error = kind(_Verbatim(message) if issubclass(kind, KeyError) else message)
            if self._shows_in(error):
                return error
        # torch raises a RuntimeError for a type that cannot be built from a message. This one is both.
        bases = (kind,) if issubclass(kind, RuntimeError) else (kind, RuntimeError)
        members = {
            "__module__": kind.__module__,
            "__init__": lambda *_: None,
            "__str__": lambda _: message,
            "__reduce__": lambda _: (Failure.rebuild, (self,)),
        }
        both: type[BaseException] = type(kind.__name__, bases, members)
        return both(message)

    def _restore(self, error: BaseException, name: str, value: Any) -> None:
        """An attribute that the exception's text is made from keeps the message."""
        before = dict(vars(error))
        object.__setattr__(error, name, value)
        if not self._shows_in(error):
            vars(error).clear()
            vars(error).update(before)

    def _shows_in(self, error: BaseException) -> bool:
        try:
            return self.message in str(error)
        except Exception:
            return False


class Raised:
    """An exception in the place of one of a task's many results, so that the others are still delivered."""

    def __init__(self, error: BaseException | Failure, worker: int = 0) -> None:
        self._error = error
        self._worker = worker

    def exception(self) -> BaseException:
        error = self._error.rebuild() if isinstance(self._error, Failure) else self._error
        show_notes(error)
        return error

    def __reduce__(self) -> tuple[Any, ...]:
        if not isinstance(self._error, Failure):
            self._error = Failure.of(self._error, self._worker, codec.dumps)
        return Raised, (self._error,)


def _nearest_kind(kind: type, dumps: Callable[[Any], bytes]) -> bytes:
    """A class that cannot be pickled is stood in for by its nearest base that can."""
    for each in kind.__mro__:
        if issubclass(each, BaseException):
            with contextlib.suppress(Exception):
                return dumps(each)
    return dumps(RuntimeError)


class _Verbatim(str):
    """``KeyError`` shows the repr of its argument, which would put a traceback on one line."""

    def __repr__(self) -> str:
        return str(self)
