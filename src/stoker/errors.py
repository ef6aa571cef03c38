"""The exceptions and warnings that stoker raises."""

from __future__ import annotations

import importlib
import os
import sys
import warnings
from types import ModuleType


class StokerError(RuntimeError):
    """The base of stoker's own errors. It is a ``RuntimeError``, which is what torch raises for such faults.

    An exception from your own code keeps its type, and its message gains the sample and the worker's traceback.
    """


class WorkerCrashed(StokerError):
    """A batch killed its worker more often than ``retries`` allows, a worker deadlocked, or no worker could start.

    The message names the sample, the signal and the Python stack, of which SIGKILL leaves none. After an error about
    one batch you can go on with the next, but an iterable dataset loses the rest of that worker's samples.

    A deadlock is an error only if it is proven: every thread of the worker waits for another with no time limit, or it
    waits for a ``multiprocessing`` lock that no live process holds. So use a semaphore if one process takes a lock
    for another to release. Any other wait gives only warnings, and ``timeout`` bounds it. That includes a sleep, a
    read, a queue, a wait with a time limit, and any wait under ``executor="thread"``.
    """


class LoaderTimeout(StokerError, TimeoutError):
    """A batch did not arrive within ``timeout`` seconds. The message shows what its worker was doing."""


class TooManyFailures(StokerError):
    """``on_error="skip"`` met so many bad samples that the data as a whole must be at fault.

    That is over half of the last 100 samples, or over half of an epoch that was not resumed.
    """


class NotPicklable(StokerError, TypeError):
    """A part of a dataset, a function or a batch cannot be sent to another process. The message names the part."""


class StateError(StokerError, ValueError):
    """A saved state is damaged, too new or from another loader, or the data has changed: see ``check_replays``."""


class ShardError(StokerError, ValueError):
    """A shard or one of its rows is damaged, exceeds a limit, or does not match the others."""


class FetchError(StokerError, OSError):
    """A shard is missing or has changed, or its store denies access or does not answer. It is never skipped."""


class MissingExtra(StokerError, ImportError):
    """An optional dependency is not installed. The message names the extra that brings it."""


class StokerWarning(RuntimeWarning):
    """Something went wrong and stoker carried on: a worker was replaced, say, or a sample was skipped.

    Use ``warnings.filterwarnings`` with this category to silence these warnings or to make them errors.
    """


def warn(message: str) -> None:
    """Issue a ``StokerWarning`` that points at the user's line rather than at ours."""
    package = os.path.dirname(__file__) + os.sep
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, StokerWarning, stacklevel=level)


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name is None or not f"{module}.".startswith(f"{error.name}."):
            raise
        raise MissingExtra(
            f"This needs {module}, which is not installed. Install stoker's {extra!r} extra: "
            f'pip install ".[{extra}]" in a clone of stoker.'
        ) from error


def add_note(error: BaseException, note: str) -> None:
    """``BaseException.add_note``, which Python 3.10 lacks."""
    vars(error).setdefault("__notes__", []).append(note)


def show_notes(error: BaseException) -> None:
    """Python 3.10 prints no notes, so there they become part of a plain message."""
    if sys.version_info < (3, 11) and len(error.args) == 1 and type(error.args[0]) is str:
        error.args = ("\n".join([error.args[0], *vars(error).pop("__notes__", ())]),)
