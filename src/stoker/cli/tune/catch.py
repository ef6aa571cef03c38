"""Run an unchanged script until it begins to iterate over a loader, and hand that loader over.

Nothing here imports NumPy or torch, since the script may set their variables before it does.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from stoker.cli import script
from stoker.cli.ending import exit_now
from stoker.common.patches import Patches
from stoker.common.user_code import call_site
from stoker.errors import StokerError
from stoker.explain.words import counted
from stoker.system.imports import when_imported

_ENTRANCES = (
    ("torch", "utils.data.DataLoader", "__iter__"),
    ("stoker.torch.epochs", "", "iterate"),  # A torch loader that runs on the engine never reaches the line above.
    ("stoker.loader.loader", "Loader", "__iter__"),
    ("grain", "DataLoader", "__iter__"),
    ("stoker.grain.dataloader", "DataLoader", "__iter__"),
)
"""The functions that begin a pass over a loader: each one's module, its owner in there, and its name."""


@dataclass(frozen=True)
class Script:
    words: list[str]
    """The script and its arguments."""
    number: int = 1
    """Which of its loaders is wanted, in the order in which they are first iterated."""

    def run(self, use: Callable[[Any], int]) -> BaseException:
        """Call ``use(loader)``, and end the process with the code that it returns.

        This returns only if the script fails before that, with the script's error.
        """
        catcher = _Catcher(self.number, use)
        for module, owner, name in _ENTRANCES:
            when_imported(module, functools.partial(catcher.attach, owner, name))
        error = script.execute(self.words)
        catcher.stop()
        if os.getpid() != catcher.pid:  # A child that the script forked ends here too.
            return error or SystemExit()
        if error is not None and not (isinstance(error, SystemExit) and not error.code):
            return error
        name, count = self.words[0], catcher.count
        if count:
            raise StokerError(f"there is no --loader {self.number}: {name} iterated over {counted(count, 'loader')}.")
        raise StokerError(
            f"{name} iterated over no loader of torch's, Grain's or stoker's in its own process. "
            "Name a function that makes the loader instead: pkg.module:make_loader or file.py:make_loader."
        )


class _Catcher:
    def __init__(self, number: int, use: Callable[[Any], int]) -> None:
        self.pid = os.getpid()
        self.count = 0
        self._number, self._use = number, use
        self._seen: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._turn = threading.RLock()
        """Held from the catch on, so that the script's other threads start no loader beside the trials."""

    def attach(self, owner: str, name: str, module: Any) -> None:
        for part in filter(None, owner.split(".")):
            module = getattr(module, part, None)  # A script may have a grain.py of its own.
        Patches().wrap(module, name, self._iterate)

    def stop(self) -> None:
        """Wait, in case another of the script's threads has caught a loader."""
        if os.getpid() == self.pid:
            with self._turn:
                self._number = 0

    def _iterate(self, plain: Any, loader: Any, *arguments: Any, **keywords: Any) -> Any:
        if os.getpid() == self.pid and self.count < self._number:
            with self._turn:
                if id(loader) not in self._seen:
                    self._seen[id(loader)], self.count = loader, self.count + 1
                    if self.count == self._number:
                        self._hand_over(loader)
        return plain(loader, *arguments, **keywords)

    def _hand_over(self, loader: Any) -> None:
        code = 1
        try:
            print(_introduction(loader, self.count), file=sys.stderr)
            code = self._use(loader)
        except StokerError as error:
            print(f"stoker tune: {error}", file=sys.stderr)
        except Exception:
            traceback.print_exc()
        finally:
            exit_now(code)


def _introduction(loader: Any, number: int) -> str:
    """Enough to tell the loader from the script's others, which a trainer iterates from the same line."""
    from stoker.integrations import lightning  # It imports NumPy, which must wait for the script.

    text = f"Tuning the script's loader {number}, a {type(loader).__name__}"
    if type(size := getattr(loader, "batch_size", None)) is int:
        text += f" with batch_size={size}"
    if line := call_site()[0]:
        text += f", first iterated at {line}"
    if lightning.is_sanity_checking():
        text += f".\nThis is a validation loader, which Lightning tries first. For the next, pass --loader {number + 1}"
    return f"{text}."
