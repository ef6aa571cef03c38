"""One state from those of all ranks."""

from __future__ import annotations

from typing import Any

from torch import distributed

from stoker.loader import ranks
from stoker.loader.streaming.states import merge_states


def merged_over_ranks(own: dict[str, Any] | None) -> dict[str, Any] | None:
    """Every rank must call it. One that reads nothing itself passes None."""
    if (world := ranks.current().world) == 1:
        return own
    gathered: list[Any] = [None] * world
    distributed.all_gather_object(gathered, own)
    found = [each for each in gathered if each is not None]
    return merge_states(found) if found else None
