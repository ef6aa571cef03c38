"""Where an iterator stands, and that as the bytes of Grain's ``get_state``."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from stoker.common import moved
from stoker.errors import StateError
from stoker.grain import operations
from stoker.grain.operations import OpKind, Pipeline
from stoker.grain.records import Mark

GRAIN_VERSION = 2
_REPLAY = "stoker_replay"
_KEEP_THE_COUNT = "Another number of workers gives other elements, so resume with the same."
__getattr__ = functools.partial(moved.find, __name__)


class Bookmark(NamedTuple):
    """Where all of an iterator's streams stand."""

    marks: tuple[Any, ...]
    """One for each stream: a loader's ``Mark``, or a dataset's ``SliceMark``."""
    turn: int = 0
    """The stream whose element comes next."""
    ended: frozenset[int] = frozenset()


class StateFormat:
    """Grain writes one of two formats: that of its datasets if there is a FlatMap, and else one of sampler indices."""

    def __init__(self, pipeline: Pipeline, worker_count: int) -> None:
        self._pipeline = pipeline
        self._worker_count = worker_count
        self._streams = max(1, worker_count)
        self._flat_maps = operations.count(operations.classify(pipeline.operations), OpKind.FLAT_MAP)

    def beginning(self) -> Bookmark:
        return Bookmark(((0,) * (1 + self._flat_maps),) * self._streams)

    def dump(self, bookmark: Bookmark) -> bytes:
        return json.dumps(self._nested(bookmark) if self._flat_maps else self._indexed(bookmark), indent=4).encode()

    def parse(self, state: Any) -> Bookmark:
        if not isinstance(state, (bytes, bytearray)):
            raise TypeError(f"set_state takes the bytes that get_state returned, not a {type(state).__name__}.")
        try:
            fields = json.loads(state)
            if ("last_seen_indices" in fields) == bool(self._flat_maps):
                raise KeyError("it was saved with other operations")
            return self.checked(self._from_nested(fields) if self._flat_maps else self._from_indexed(fields))
        except StateError:
            raise
        except (KeyError, TypeError, ValueError) as error:
            raise StateError(
                f"This state is damaged, or is not from a loader like this one ({type(error).__name__}: {error}). "
                "Pass what get_state() returned, to a loader with the same worker_count and FlatMaps."
            ) from None

    def checked(self, bookmark: Bookmark) -> Bookmark:
        if len(bookmark.marks) != self._streams:
            raise self._other_count(len(bookmark.marks))
        for stream, mark in enumerate(bookmark.marks):
            whole = len(mark) == 1 + self._flat_maps and all(type(number) is int and number >= 0 for number in mark)
            if not whole or mark[0] > len(self._pipeline.positions(stream, self._streams)):
                raise StateError(
                    f"This state puts worker {stream} at {list(mark)}, which is no place in this loader's "
                    f"{self._pipeline.length} records and {self._flat_maps} FlatMap(s). Build the loader as it was."
                )
        if bookmark.turn not in range(self._streams):
            raise StateError(f"This state is damaged: it gives the turn to worker {bookmark.turn} of {self._streams}.")
        return bookmark

    def _identity(self) -> dict[str, Any]:
        source = self._pipeline.data_source
        return {
            "worker_count": self._worker_count,
            "sampler": repr(self._pipeline.sampler),
            "data_source": str(type(source)) if isinstance(source, (list, tuple, np.ndarray)) else repr(source),
        }

    def _indexed(self, bookmark: Bookmark) -> dict[str, Any]:
        last_seen = {
            str(stream): self._pipeline.index_at(stream + (mark[0] - 1) * self._streams)
            for stream, mark in enumerate(bookmark.marks)
        }
        return {
            "version": GRAIN_VERSION,
            "last_seen_indices": last_seen,
            "last_worker_index": bookmark.turn - 1,
            **self._identity(),
        }

    def _from_indexed(self, fields: dict[str, Any]) -> Bookmark:
        if fields["version"] != GRAIN_VERSION:
            raise StateError(
                f"This state has Grain's format version {fields['version']}, and this stoker reads version "
                f"{GRAIN_VERSION}. Upgrade stoker to resume from a later one."
            )
        if fields["worker_count"] != self._worker_count:
            raise self._other_count(fields["worker_count"])
        for name, value in self._identity().items():
            if fields[name] != value:
                raise StateError(
                    f"The {name} in the checkpoint does not match the loader's.\n  saved: {fields[name]:.500}\n"
                    f"  now:   {value:.500}\nThey are compared by repr(). Build the loader as it was, give the {name} "
                    "a __repr__ that is the same in every run, or use loader.state_dict()."
                )
        index_at = self._pipeline.index_at
        stride = index_at(self._streams) - index_at(0)
        counts = [(fields["last_seen_indices"][str(at)] - index_at(at)) // stride + 1 for at in range(self._streams)]
        return Bookmark(tuple((count,) for count in counts), (fields["last_worker_index"] + 1) % self._streams)

    def _nested(self, bookmark: Bookmark) -> dict[str, Any]:
        states = [_nest(mark) for mark in bookmark.marks]
        return interleaved(bookmark, states) if self._worker_count else states[0]

    def _from_nested(self, fields: dict[str, Any]) -> Bookmark:
        if (saved := len(fields.get("iterators_in_use_states", ()))) != self._worker_count:
            raise self._other_count(saved)
        if not self._worker_count:
            return Bookmark((_flatten(fields),))
        ended = frozenset(stream for stream, flag in enumerate(fields["exhausted"]) if flag)
        return Bookmark(tuple(map(_flatten, fields["iterators_in_use_states"])), fields["next_index_in_cycle"], ended)

    def _other_count(self, saved: Any) -> StateError:
        return StateError(
            f"Worker count in checkpoint does not match the loader's: it was saved with worker_count={saved}, and "
            f'this loader has {self._worker_count} ("auto" counts as 0). {_KEEP_THE_COUNT}'
        )


def interleaved(bookmark: Bookmark, states: list[Any], replays: Sequence[int] = ()) -> dict[str, Any]:
    """The state of Grain's ``mp_prefetch``, given that of each worker and the elements that it leaves out."""
    return {
        **({_REPLAY: {"version": 1, "elements": list(replays)}} if any(replays) else {}),
        "next_index_in_cycle": bookmark.turn,
        "next_index_in_datasets": len(states),
        "iterators_in_use_indices": list(range(len(states))),
        "iterators_in_use_states": states,
        "exhausted": [int(stream in bookmark.ended) for stream in range(len(states))],
        "future_states": {},
    }


def from_interleaved(state: Any, workers: int) -> tuple[int, list[Any], list[int]]:
    """Whose turn it is, each worker's state, and the elements that each must read again after that.

    ``exhausted`` is not read. Grain leaves it set in later epochs of a repeated dataset, and then loses the rest of
    such an epoch. A worker that had ended finds that out again.
    """
    if not isinstance(state, Mapping):
        raise TypeError(f"set_state takes the dict that get_state returned, not a {type(state).__name__}.")
    turn, states = state.get("next_index_in_cycle"), state.get("iterators_in_use_states")
    if not (isinstance(states, (list, tuple)) and isinstance(turn, Integral) and int(turn) in range(len(states))):
        raise StateError(
            "This state is damaged, or is not from mp_prefetch with workers. Pass what get_state() returned, to a "
            "pipeline that is built as it was."
        )
    if len(states) != workers:
        raise StateError(
            f"This state was saved with num_workers={len(states)}, and this mp_prefetch has {workers}. "
            + _KEEP_THE_COUNT
        )
    if state.get("next_index_in_datasets") != workers:
        raise StateError(
            "This state is from an InterleaveIterDataset, not from mp_prefetch. Build the pipeline as it was."
        )
    replay = state.get(_REPLAY, {"version": 1, "elements": [0] * workers})
    if replay["version"] > 1:
        raise StateError(f"This state has format version {replay['version']}. Upgrade stoker to use it.")
    return int(turn), list(states), list(map(int, replay["elements"]))


def _nest(mark: Mark) -> dict[str, Any]:
    return {"next_index": mark[0]} if len(mark) == 1 else {"parent": _nest(mark[:-1]), "next_index_in_buffer": mark[-1]}


def _flatten(state: dict[str, Any]) -> Mark:
    return (*_flatten(state["parent"]), state["next_index_in_buffer"]) if "parent" in state else (state["next_index"],)
