"""Sources, which make a whole batch in one call: the built-in ones and their base class. Each loads on first use."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stoker.sources.base import Source
    from stoker.sources.images import Images
    from stoker.sources.mix import Mix
    from stoker.sources.shared_list import SharedList
    from stoker.sources.table import Table
    from stoker.sources.tokens import TokenShards, write_tokens

__all__ = ["Images", "Mix", "SharedList", "Source", "Table", "TokenShards", "write_tokens"]

_HOMES = {
    "Images": "images",
    "Mix": "mix",
    "SharedList": "shared_list",
    "Source": "base",
    "Table": "table",
    "TokenShards": "tokens",
    "write_tokens": "tokens",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
