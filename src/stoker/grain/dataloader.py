"""``grain.DataLoader``'s arguments, translated for the engine."""

from __future__ import annotations

import os
from collections.abc import Sequence, Sized
from typing import TYPE_CHECKING, Any

import grain

from stoker.common.checks import check_count
from stoker.engine.options import Count, Options, OptionsButWorkers, takes, with_defaults
from stoker.grain import internals, sampling
from stoker.grain.feeds import GrainSession, LoaderPass
from stoker.grain.iterator import Cursor, DataLoaderIterator
from stoker.grain.operations import Pipeline, classify
from stoker.grain.state import StateFormat
from stoker.loader.base import BaseLoader
from stoker.loader.holder import session_of
from stoker.loader.state import State, View

if TYPE_CHECKING:
    from typing_extensions import Unpack

ENGINE_OPTIONS = tuple(OptionsButWorkers.__annotations__)


class DataLoader(BaseLoader, internals.CheckedArguments):
    """Grain's elements in Grain's order, from workers that see no GPU and never run the script again.

    Args:
        worker_count: The number of streams, as in Grain: it decides what the batches are. ``"auto"`` gives the
            elements of 0, made by as many workers as the trainer needs.
        worker_buffer_size: Elements that each worker makes ahead, at least.
        read_options: A limit on reading threads. They are used only while the source is slow.
        enable_profiling: Accepted and unused; ``report()`` is always available.
        options: The engine options but ``workers``. They are attributes, read afresh by each ``iter()``.
    """

    @takes(OptionsButWorkers)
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
        **options: Unpack[OptionsButWorkers],
    ) -> None:
        if "workers" in options:
            raise TypeError("DataLoader() got an unexpected keyword argument 'workers'. Pass worker_count instead.")
        self.__dict__.update(with_defaults("DataLoader", options, ENGINE_OPTIONS))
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
        self._passes = 0
        self._options()
        classify(operations)

    @property
    def _stoker_session(self) -> GrainSession:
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
        options = Options(self.worker_count, **{name: getattr(self, name) for name in ENGINE_OPTIONS})
        if options.timeout and options.workers == 0:
            raise ValueError('timeout needs workers: pass worker_count="auto", which gives the same elements as 0.')
        return options

    def _pipeline(self) -> Pipeline:
        arguments = internals.arguments_of(self)
        return Pipeline(**arguments, length=sampling.shard_length(arguments["sampler"], arguments["shard_options"]))

    def __iter__(self) -> DataLoaderIterator:
        pipeline, options = self._pipeline(), self._options()
        state_format, session = StateFormat(pipeline, self._streams), self._stoker_session
        if session.pending is not None and not session.pending.finished:
            cursor = Cursor.of(session.pending)
            state_format.checked(cursor.place)
        else:
            cursor = Cursor(state_format.beginning(), state_format.beginning(), number=self._passes)
        this_pass = LoaderPass(pipeline, options, int(self.worker_buffer_size), self._passes, session)
        iterator = DataLoaderIterator(this_pass, state_format, cursor)
        session.latest, session.pending, self._passes = cursor, None, self._passes + 1
        session.iterators.add(iterator)
        return iterator

    def _stoker_data(self) -> tuple[Any, bool]:
        return self._pipeline().data_source, False

    def _identity(self) -> dict[str, Any]:
        """Unlike Grain's, it has no repr of the user's, which may hold an address."""
        pipeline = self._pipeline()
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

    def _to_save(self, saved: State | None, view: View | None) -> State:
        beginning = StateFormat(self._pipeline(), self._streams).beginning()
        return saved or Cursor(beginning, beginning, finished=True, number=self._passes - 1).state()

    def _take_over(self, saved: State | None) -> None:
        if saved is not None:
            cursor, checked = Cursor.of(saved), StateFormat(self._pipeline(), self._streams).checked
            checked(cursor.origin)
            checked(cursor.place)
        self._passes = 0 if saved is None else saved.epoch + saved.finished

    def __setstate__(self, fields: dict[str, Any]) -> None:
        self.__dict__.update(fields)
        if (cursor := self.__dict__.pop("_cursor", None)) is not None:  # As version 0.1.0 pickled it.
            cursor.number = self._passes - (not self._resuming or cursor.finished)
            session = self._stoker_session
            session.latest, session.pending = cursor, cursor.state() if self._resuming else None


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
