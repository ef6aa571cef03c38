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
    """A drop-in for ``grain.DataLoader``, with the same elements in the same order.

    Its workers see no GPU, never run the script again, and are replaced if they die. The iterator has Grain's
    ``get_state``, ``set_state`` and ``start_prefetch``, and a ``close``. Its states are Grain's bytes, in which
    ``"auto"`` counts as 0. They are checked by ``worker_count`` and by the ``repr`` of the sampler and the source.

    The loader also has ``state_dict``, ``load_state_dict``, ``report`` and ``close``, as :class:`stoker.Loader` does.
    That state is checked by ``worker_count``, the shard, the lengths and the arguments of Grain's own samplers. It is
    exact even if a plain callable holds records back, because the pass is then made again up to the saved point.
    ``set_state`` loses those records, as in Grain.

    Differences from Grain:

    - An exception names the record's key. With workers it ends the iterator; ``set_state(get_state())`` tries again.
    - Global random generators are seeded in workers, differently for each worker and pass. Under ``"auto"`` their
      draws vary from run to run, so use a ``RandomMap``.
    - Arrays arrive as plain ``ndarray`` objects, and a batch of mixed dtypes is promoted at every worker count.
    - A ``SharedMemoryArray`` that an operation makes arrives as one, but takes no room in ``/dev/shm`` and is freed
      with its last view. If the trainer asks for its ``metadata`` or ``shm.name``, a named copy is made.
    - Dict keys keep their order, except that batching sorts them. Grain's workers sort those of every element.
    - A forked worker runs the ``__getstate__`` and ``__setstate__`` of the source, sampler and operations, but not of
      objects inside them. If such an object drops a connection that way, pass ``start="clean"``.

    Args:
        data_source: Anything with ``__getitem__``, as in Grain.
        sampler: One of Grain's samplers, or your own.
        operations: Grain's ``Map``, ``RandomMap``, ``Filter``, ``FlatMap`` and ``Batch``, or plain callables that turn
            an iterator of records into another.
        worker_count: As in Grain, each worker takes every n-th record and batches on its own, so another count gives
            other batches. None means the CPU count. With 0, each element is made in the trainer when it is asked for.

            ``"auto"`` gives the elements of 0, from as many workers as help. They run the operations up to the first
            that depends on earlier records, and the trainer runs the rest, which ``report()`` points out. Such an
            operation is a plain callable, one that holds a random generator, or a ``Batch`` that follows a ``Filter``
            or ``FlatMap`` or runs under ``on_error="skip"``. If the source holds a generator, one worker runs
            everything. Other state in an operation, such as a counter, goes unnoticed: pass a number for those.
        worker_buffer_size: The least number of elements that each worker makes ahead.
        shard_options: Grain's ``ShardOptions``.
        read_options: Grain's ``ReadOptions``, as an upper limit: threads are used only while reads take over 0.5 ms.
        enable_profiling: Has no effect. Use ``report()``.
        **options: The engine options except ``workers``, see :class:`~stoker.engine.options.Options`. They are
            attributes, read afresh by each ``iter()``. Under ``on_error="skip"`` a failing record counts as filtered
            out, so batches stay full, but a failure in a ``batch_fn`` or a plain callable is raised.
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
