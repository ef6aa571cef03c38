"""A fast data-loading runtime for machine learning.

Names load on first use, so that importing the package costs nothing and imports no framework.
"""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING, Any

from stoker.common import moved as _moved
from stoker.errors import (
    FetchError,
    LoaderTimeout,
    MissingExtra,
    NotPicklable,
    ShardError,
    StateError,
    StokerError,
    StokerWarning,
    TooManyFailures,
    WorkerCrashed,
)

if TYPE_CHECKING:
    from stoker.explain.memory.run import MemoryRun as explain
    from stoker.explain.report import Report
    from stoker.loader.loader import Loader
    from stoker.loader.streaming.states import merge_states
    from stoker.mapping.api import imap, map
    from stoker.mapping.filtering import filter as filter  # Not in __all__: import * would hide the built-in.
    from stoker.mapping.token_shards import write_token_shards
    from stoker.sharing.shared import share
    from stoker.streams.description import Stream, mix, stream

__version__ = "0.1.0"
__all__ = [
    "FetchError",
    "Loader",
    "LoaderTimeout",
    "MissingExtra",
    "NotPicklable",
    "Report",
    "ShardError",
    "StateError",
    "StokerError",
    "StokerWarning",
    "Stream",
    "TooManyFailures",
    "WorkerCrashed",
    "explain",
    "imap",
    "map",
    "merge_states",
    "mix",
    "share",
    "stream",
    "write_token_shards",
]

_HOMES = {
    "map": "stoker.mapping.api",
    "imap": "stoker.mapping.api",
    "filter": "stoker.mapping.filtering",
    "write_token_shards": "stoker.mapping.token_shards",
    "Loader": "stoker.loader.loader",
    "share": "stoker.sharing.shared",
    "Stream": "stoker.streams.description",
    "stream": "stoker.streams.description",
    "mix": "stoker.streams.description",
    "merge_states": "stoker.loader.streaming.states",
    "Report": "stoker.explain.report",
}
_MODULES = ("dgl", "explain", "grain", "graph", "pyg", "sources", "torch")

sys.meta_path.append(_moved.OldModules())


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"stoker.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'stoker' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_HOMES})
