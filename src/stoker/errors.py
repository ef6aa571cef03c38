"""The exceptions and warnings that stoker raises."""

from __future__ import annotations

import importlib
import os
import sys
import warnings
from types import ModuleType


class StokerError(RuntimeError):
    """Base of stoker's own errors. torch reports such faults as ``RuntimeError``, so this is one."""


class WorkerCrashed(StokerError):
    """A task killed its worker more often than ``retries`` allows or deadlocked it, or no worker could start."""


class LoaderTimeout(StokerError, TimeoutError):
    """A batch did not arrive within ``timeout`` seconds."""


class TooManyFailures(StokerError):
    """``on_error="skip"`` met so many bad samples that the source itself must be at fault."""


class NotPicklable(StokerError, TypeError):
    """A job or a result has a part that cannot travel between processes."""


class StateError(StokerError, ValueError):
    """A saved state is damaged, too new, or belongs to another loader."""


class ShardError(StokerError, ValueError):
    """A shard, or a row of one, is damaged, past a limit, or unlike the others."""


class FetchError(StokerError, OSError):
    """A shard is missing, denied or changed, or its store does not answer. It is never skipped."""


class MissingExtra(StokerError, ImportError):
    """An optional dependency is not installed."""


class StokerWarning(RuntimeWarning):
    """Something went wrong and stoker carried on."""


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
