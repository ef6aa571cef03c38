"""Runs first in every interpreter below ``stoker run``, which puts this folder on ``PYTHONPATH``.

It imports no framework, nor NumPy, since a script may set their variables before it does.
"""

import importlib
import importlib.util
import os
import sys
from types import ModuleType

_PEERS = ("torch", "grain")


def _leave_the_path() -> None:
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != folder]


def _install_with_the_peers() -> None:
    text = os.environ.get("STOKER_RUN_OPTIONS")
    if text is None or importlib.util.find_spec("stoker") is None:  # The script may start some other Python.
        return
    import json

    from stoker.cli.summary import start
    from stoker.system.imports import when_imported

    # Two steps, because it may be the drop-in, still half made, that imports its peer.
    for peer in _PEERS:
        when_imported(f"stoker.{peer}", lambda module: module.install(**json.loads(text)))
    start.arrange()
    for peer in _PEERS:
        when_imported(peer, _import_the_drop_in)


def _import_the_drop_in(peer: ModuleType) -> None:
    if peer.__name__ != "grain" or hasattr(peer, "MapDataset"):  # A script may have a grain.py of its own.
        importlib.import_module(f"stoker.{peer.__name__}")


def _run_the_hidden_one() -> None:
    this = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__) is not None:
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, this)


_leave_the_path()
try:
    _run_the_hidden_one()
finally:
    _install_with_the_peers()
