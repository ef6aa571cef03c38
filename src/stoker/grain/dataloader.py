"""``grain.DataLoader``'s arguments, translated for the engine."""

from __future__ import annotations

import dataclasses
import os
import weakref
from collections.abc import Mapping, Sequence, Sized
from typing import Any

import grain

from stoker.common.checks import check_count
from stoker.engine.options import NAMES, Count, Options
from stoker.explain.report import Report
from stoker.grain import internals, operations, sampling
from stoker.grain.feeds import GrainSession, Plan
from stoker.grain.iterator import Cursor, DataLoaderIterator
from stoker.grain.operations import Kind, Pipeline
from stoker.grain.state import Format, Place
from stoker.loader import state
from stoker.loader.holder import session_of

_ENGINE_OPTIONS = tuple(name for name in NAMES if name != "workers")


class DataLoader(internals.CheckedArguments):
    """Grain's elements in Grain's order, from workers that see no GPU and never run the script again.

    Args:
        worker_count: The number of streams, as in Grain: it decides what the batches are. ``"auto"`` gives the
            elements of 0, made by as many workers as the trainer needs.
        worker_buffer_size: Elements that each worker makes ahead, at least.
        read_options: A limit on reading threads. They are used only while the source is slow.
        enable_profiling: Accepted and unused; ``report()`` is always available.
        options: The engine options but ``workers``. They are attributes, read afresh by each ``iter()``.
    """

    def __init__(
        self,
        *,
        data_source: Any,
        sampler: Any,
        operations: Sequence[Any] = (),
        worker_count: Count | None = 0,
        worker_buffer_size: int = 1,
        shard_options: Any = None,
        read_options: Any = None,
        enable_profiling: bool = False,
        **options: Any,
    ) -> None:
        if unknown := sorted(set(options) - set(_ENGINE_OPTIONS)):
            raise TypeError(
                f"DataLoader takes no argument {unknown[0]!r}. Besides Grain's, such as worker_count, "
                f"it takes {', '.join(_ENGINE_OPTIONS)}."
            )
        _check_kinds(data_source, sampler, shard_options, read_options)
        super().__init__(
            data_source=data_source,
            sampler=sampler,
            operations=operations,
            shard_options=shard_options,
            read_options=read_options,
        )
        self.worker_count = (os.cpu_count() or 1) if worker_count is None else worker_count
        self.worker_buffer_size = worker_buffer_size
        self.enable_profiling = enable_profiling
        self.__dict__.update({name: options.get(name, getattr(Options, name)) for name in _ENGINE_OPTIONS})
        self._passes = 0
        self._cursor: Cursor | None = None
        self._resuming = False
        self._iterators: weakref.WeakSet[DataLoaderIterator] = weakref.WeakSet()
        self._options()
        self._replays()

    @property
    def _session(self) -> GrainSession:
        return session_of(self, GrainSession)

    @property
    def _streams(self) -> int:
        """The count that Grain would need to give the same elements."""
        return 0 if self.worker_count == "auto" else int(self.worker_count)

    @property
    def multiprocessing_options(self) -> Any:
        return grain.MultiprocessingOptions(self._streams, self.worker_buffer_size, self.enable_profiling)

    def _options(self) -> Options:
        check_count("worker_count", self.worker_count, 0, auto=True)
        check_count("worker_buffer_size", self.worker_buffer_size, 0)
        options = Options(self.worker_count, **{name: getattr(self, name) for name in _ENGINE_OPTIONS})
        if options.timeout and options.workers == 0:
            raise ValueError('timeout needs workers: pass worker_count="auto", which gives the same elements as 0.')
        return options

    def _pipeline(self) -> Pipeline:
        arguments = internals.arguments_of(self)
        return Pipeline(**arguments, length=sampling.shard_length(arguments["sampler"], arguments["shard_options"]))

    def _replays(self) -> bool:
        return bool(operations.count(operations.classify(internals.arguments_of(self)["operations"]), Kind.CALLABLE))

    def __iter__(self) -> DataLoaderIterator:
        pipeline, options = self._pipeline(), self._options()
        state_format = Format(pipeline, self._streams)
        if self._resuming and self._cursor is not None and not self._cursor.finished:
            cursor = dataclasses.replace(self._cursor)
            state_format.checked(cursor.place)
        else:
            cursor = Cursor(state_format.beginning(), state_format.beginning())
        plan = Plan(pipeline, options, int(self.worker_buffer_size), self._passes, self._session)
        iterator = DataLoaderIterator(plan, state_format, cursor, replays=self._replays())
        self._cursor, self._resuming, self._passes = cursor, False, self._passes + 1
        self._iterators.add(iterator)
        return iterator

    def _identity(self, pipeline: Pipeline) -> dict[str, Any]:
        """Unlike Grain's, it has no repr of the user's, which may hold an address."""
        sampler, source = pipeline.sampler, pipeline.data_source
        return {
            "loader type": "stoker.grain.DataLoader",
            "worker_count": self._streams,
            "sampler": repr(sampler) if internals.is_stock(sampler) else type(sampler).__name__,
            "sampler's seed": internals.seed_of(sampler),
            "shard": [int(pipeline.shard_options.shard_index), int(pipeline.shard_options.shard_count)],
            "records": pipeline.length,
            "dataset length": len(source) if isinstance(source, Sized) else None,
        }

    def state_dict(self) -> dict[str, Any]:
        """Where the latest ``iter()`` stands, counting the elements delivered."""
        pipeline = self._pipeline()
        beginning = Format(pipeline, self._streams).beginning()
        cursor = self._cursor or Cursor(beginning, beginning, finished=True)
        order = {"origin": _stored(cursor.origin), "place": _stored(cursor.place), "delivered": cursor.delivered}
        number = self._passes - (not self._resuming or cursor.finished)
        return state.encode(state.State(self._identity(pipeline), number, finished=cursor.finished, order=order))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Have the next ``iter()`` go on from a state. After an empty or a finished one it starts afresh."""
        pipeline = self._pipeline()
        saved = state.decode(state_dict, self._identity(pipeline))
        if saved is None:
            self._cursor, self._resuming, self._passes = None, False, 0
            return
        checked = Format(pipeline, self._streams).checked
        origin, place = (checked(_restored(saved.order[name])) for name in ("origin", "place"))
        self._cursor = Cursor(origin, place, saved.order["delivered"], saved.finished)
        self._resuming, self._passes = True, saved.epoch + saved.finished

    def report(self) -> Report:
        return self._session.report()

    def close(self) -> None:
        """Stop all workers. Elements stay valid, and the loader can be iterated again."""
        for iterator in list(self._iterators):
            iterator.close()
        self._session.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_iterators": None}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        self.__dict__.update(fields, _iterators=weakref.WeakSet())

    def __enter__(self) -> DataLoader:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _check_kinds(data_source: Any, sampler: Any, shard_options: Any, read_options: Any) -> None:
    for name, value in (("data_source", data_source), ("sampler", sampler)):
        if not hasattr(type(value), "__getitem__"):
            raise TypeError(f"{name} must have __getitem__, as in Grain; a {type(value).__name__} will not do.")
    for name, value, kind in (
        ("shard_options", shard_options, grain.sharding.ShardOptions),
        ("read_options", read_options, grain.ReadOptions),
    ):
        if value is not None and not isinstance(value, kind):
            raise TypeError(f"{name} must be one of Grain's {kind.__name__}, not {value!r}.")


def _stored(place: Place) -> dict[str, Any]:
    return {"marks": [list(mark) for mark in place.marks], "turn": place.turn}


def _restored(stored: dict[str, Any]) -> Place:
    return Place(tuple(map(tuple, stored["marks"])), stored["turn"])
