"""What a stream adds to a loader's state, and ``stoker.merge_states``."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from stoker.errors import StateError
from stoker.loader import state
from stoker.loader.state import State

if TYPE_CHECKING:
    from stoker.streams.pipeline import Pipeline

FORMAT_VERSION = 1
"""Of the order: the deal of extents, the windows, the blocks and the cursors."""


def identity(pipeline: Pipeline) -> dict[str, Any]:
    """The same for every front door, at every batch size and world size."""
    return {
        "loader type": "stoker.stream",
        "stream format": FORMAT_VERSION,
        "shards and columns of digest": [f"{each.source.digest:x}" for each in pipeline.inputs],
        "stages": pipeline.signature,
    }


def unstarted(seed: int, lanes: int) -> State:
    return State({}, order={"seed": seed, "done": 0, "holes": 0, "lanes": lanes, "cursors": {}})


def merge_states(states: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Join the states of all ranks into one, which every rank of a new run loads, at any world size.

    It matters for a :func:`stoker.stream`, where each rank knows its place only in the shards that it reads. One
    rank's state alone resumes exactly too, but reads the other ranks' shards again from their start.

    Args:
        states: Each rank's ``state_dict()``, all taken after the same step. They must come from
            :class:`stoker.Loader`, or from a torch loader that reads a :func:`stoker.stream`.

    Returns:
        A state for ``load_state_dict``.

    Raises:
        stoker.StateError: The states are from different runs or steps, or from another kind of loader.
    """
    if isinstance(states, Mapping) or not (stored := list(states)):
        raise TypeError("merge_states takes a list with the state_dict() of each rank.")
    same = state.identity_of(stored[0])
    if same.get("loader type") not in ("stoker.stream", "stoker.Loader"):
        raise StateError(f"The ranks of a {same.get('loader type')} each resume from their own state. Keep them apart.")
    decoded = [state.decode(each, same) for each in stored]
    parts = [each for each in decoded if each is not None]
    chosen = next((each for each in parts if not each.finished), parts[0])
    for rank, each in enumerate(parts):
        _check_step(each, rank, chosen, parts.index(chosen))
    if "cursors" not in chosen.order:
        return state.encode(chosen)
    cursors = {lane: cursor for each in parts for lane, cursor in each.order["cursors"].items()}
    return state.encode(dataclasses.replace(chosen, order={**chosen.order, "cursors": cursors}))


def _check_step(part: State, number: int, chosen: State, chosen_number: int) -> None:
    """A rank whose lanes have ended may have finished while others go on."""
    for name in ("seed", "lanes", "rank"):
        if part.order.get(name) != chosen.order.get(name):
            raise StateError(
                f"states[{number}] and states[{chosen_number}] differ in their {name}: they are not of one run."
            )
    done, chosens = part.order["done"], chosen.order["done"]
    if part.epoch != chosen.epoch or not (done == chosens or chosen.finished or (part.finished and done < chosens)):
        raise StateError(
            f"states[{number}] is at row {done} of epoch {part.epoch}, but states[{chosen_number}] is at row {chosens} "
            f"of epoch {chosen.epoch}. Take every rank's state after the same step."
        )
