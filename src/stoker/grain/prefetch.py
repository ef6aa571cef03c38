"""``IterDataset.mp_prefetch``, translated for the engine."""

from __future__ import annotations

import contextlib
import copy
import functools
import json
import pickle
import secrets
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import grain

from stoker.common.checks import check_count, check_function
from stoker.engine.dispatcher import Delivery
from stoker.engine.engine import Origin
from stoker.engine.options import Options, OptionsButWorkers, takes, with_defaults
from stoker.engine.position import Position
from stoker.engine.run import Run
from stoker.engine.task import Draw, RunKey
from stoker.errors import StokerError, warn
from stoker.explain.report import Report
from stoker.grain import internals
from stoker.grain.chunks import ChunkRequest, ChunkRequests
from stoker.grain.dataloader import ENGINE_OPTIONS
from stoker.grain.feeds import GrainSession, Streams
from stoker.grain.slices import SliceJob
from stoker.grain.state import Bookmark, from_interleaved, interleaved
from stoker.integrations.grain import has_workers
from stoker.loader.holder import session_of
from stoker.transport import codec

if TYPE_CHECKING:
    from typing_extensions import Unpack

_GRAINS_DEFAULT_WORKERS = 10


@takes(OptionsButWorkers)
def mp_prefetch(
    dataset: Any,
    options: Any = None,
    worker_init_fn: Callable[[int, int], None] | None = None,
    sequential_slice: bool = False,
    **engine_options: Unpack[OptionsButWorkers],
) -> Any:
    """A drop-in for ``dataset.mp_prefetch(options)``, with the same elements and states. It needs Grain 0.2.19.

    Its workers see no GPU and never run the script again. One that dies is replaced, and the new one goes on from the
    last state. A resume reads only what the pipeline's own ``set_state`` reads. If an iterator of your own has a stub
    for ``get_state`` or ``set_state``, the worker reads its slice again up to the saved point.

    Differences from Grain, beside those in arrays, dict keys and pickling that :class:`DataLoader` lists:

    - An exception comes in the place of its element, and the following ``next()`` tries that element again. If it
      fails again, you get a warning and the rest of that worker's slice is left out, which Grain does at once.
    - An error names a record by its index before ``to_iter_dataset``, or with ``sequential_slice`` by its index in
      the worker's part.
    - Grain 0.2.19 loses some datasets of a repeated interleave from the third epoch on, and after a resume in the
      second. stoker's worker processes lose none, so there the elements differ.
    - After the first epoch of a repeated ``mp_prefetch``, Grain's state wrongly marks workers as ended. stoker ignores
      those marks.
    - Grain's execution summaries and ``find_shard_states`` leave out the steps in the workers. Use ``report()``.

    Args:
        dataset: A ``grain.IterDataset`` that has no ``mp_prefetch`` yet.
        options: Grain's ``MultiprocessingOptions``. None means 10 workers. Each runs the whole pipeline on its own
            slice, so another ``num_workers`` gives other elements. ``per_worker_buffer_size`` is a minimum.
        worker_init_fn: Called with the worker's index and the number of workers, once the worker has the pipeline.
            Global random generators differ from run to run unless it seeds them. ``set_state`` starts new workers and
            so calls it again, except after the last element, as when the result is repeated.
        sequential_slice: Whether each worker takes one contiguous part of the source, in place of every n-th element.
        **engine_options: The engine options except ``workers``, see :class:`~stoker.engine.options.Options`.
            ``on_error="skip"`` leaves out an element that fails before ``to_iter_dataset``. A failure that comes
            later, or from inside a zip, an interleave or a thread prefetch, is raised.

    Returns:
        An ``IterDataset`` that also has ``report()`` and ``close()``. With ``num_workers=0`` it is ``dataset`` itself,
        and the engine options have no effect.
    """
    if "workers" in engine_options:
        raise TypeError(
            "mp_prefetch() got an unexpected keyword argument 'workers'. "
            "Pass grain.MultiprocessingOptions(num_workers=...) instead."
        )
    chosen = with_defaults("mp_prefetch", engine_options, ENGINE_OPTIONS)
    options = grain.MultiprocessingOptions(_GRAINS_DEFAULT_WORKERS) if options is None else options
    _check_kinds(dataset, options, worker_init_fn)
    check_count("num_workers", options.num_workers, 0)
    engine = Options(int(options.num_workers), **chosen)
    if not engine.workers:
        return dataset
    check_count("per_worker_buffer_size", options.per_worker_buffer_size, 1)
    if not internals.INTERLEAVES_WORKERS:
        raise StokerError(
            "This release of Grain has an older mp_prefetch, with other states. Upgrade to Grain 0.2.19, which needs "
            "Python 3.11, or use dataset.mp_prefetch()."
        )
    if has_workers(dataset):
        raise ValueError("This pipeline has an mp_prefetch already, and a worker cannot slice that. Keep only one.")
    return PrefetchDataset(dataset, engine, int(options.per_worker_buffer_size), worker_init_fn, bool(sequential_slice))


def _check_kinds(dataset: Any, options: Any, worker_init_fn: Any) -> None:
    if not isinstance(dataset, grain.IterDataset):
        cure = " Pass dataset.to_iter_dataset()." * isinstance(dataset, grain.MapDataset)
        raise TypeError(f"mp_prefetch needs a grain.IterDataset, not a {type(dataset).__name__}.{cure}")
    if not isinstance(options, grain.MultiprocessingOptions):
        raise TypeError(f"options must be grain.MultiprocessingOptions(num_workers=...), not {options!r}.")
    check_function("worker_init_fn", worker_init_fn, of="the worker's index and the count")


class PrefetchDataset(internals.SameSpecDataset):
    def __init__(
        self,
        dataset: Any,
        options: Options,
        buffer_size: int,
        init: Callable[[int, int], None] | None,
        sequential: bool,
    ) -> None:
        super().__init__()
        self.dataset = dataset
        self.workers = int(options.workers)
        self._options = options
        self._buffer_size = buffer_size
        self._init = init
        self._sequential = sequential

    @property
    def session(self) -> GrainSession:
        return session_of(self, GrainSession)

    def __iter__(self) -> PrefetchIterator:
        iterator = PrefetchIterator(self)
        self.session.iterators.add(iterator)
        return iterator

    def open(self, start: Bookmark, dataset_options: Any, after: Run | None) -> Streams:
        """``after`` has ended, and its workers go on."""
        job = SliceJob(self.dataset, self.workers, self._init, dataset_options, sequential=self._sequential)
        requests = ChunkRequests(job.numbering.index_at, self.session.engine.counters)
        return Streams(functools.partial(self._run, job, start, after), requests, start, opens_metadata=True)

    def _run(self, job: SliceJob, start: Bookmark, after: Run | None, requests: Iterator[ChunkRequest]) -> Run:
        # Grain's workers have unseeded global generators, and nothing else here differs between hosts and passes.
        seed = secrets.randbits(62) if after is None or after.closed else after.pool.seed
        slices = [(mark, worker in start.ended) for worker, mark in enumerate(start.marks)]
        origin, engine = Origin(RunKey(0, seed, slices), Position(turn=start.turn)), self.session.engine
        # In a repeat, new workers would be seeded as the first were, and draw the same numbers again.
        delivery = Delivery(prefetch_factor=self._buffer_size + 1, keeps_workers=self._init is not None)
        engine.announce(job, self._options)
        return engine.run(job, map(Draw, requests), self._options, origin, delivery, after)

    def report(self) -> Report:
        return self.session.report()

    def close(self) -> None:
        """Close all its iterators. Elements stay valid, and the dataset can be iterated again."""
        self.session.close()

    def __str__(self) -> str:
        return f"stoker.grain.mp_prefetch(num_workers={self.workers})"


class PrefetchIterator(internals.Iterator):
    """Orbax's ``save`` and ``load`` are inherited. Workers start at the first ``next`` or ``start_prefetch``."""

    def __init__(self, prefetch: PrefetchDataset) -> None:
        super().__init__()
        self._prefetch = prefetch
        self._session = prefetch.session
        self._feed: Streams | None = None
        self._ended: Run | None = None
        """It may have kept its workers."""
        self._bookmark = Bookmark(((None, 0),) * prefetch.workers)
        self._has_failed = False
        self._lock = threading.RLock()
        self.take_options_of(prefetch.dataset)

    def __next__(self) -> Any:
        with self._lock:
            while feed := self._feed or self._open():
                try:
                    element = feed.take()
                except StopIteration:
                    self._bookmark, self._ended, self._feed = feed.bookmark(), feed.run, None
                    break
                except BaseException as error:
                    self._stop_workers()  # The next call starts others where these left off.
                    if not self._gives_up(error, feed.stream):
                        raise
                else:
                    self._session.elements += 1
                    self._has_failed = False
                    self._bookmark = feed.bookmark()  # Last, so that a state from a signal handler leaves it out.
                    return element
        raise StopIteration

    def _gives_up(self, error: BaseException, worker: int) -> bool:
        """A script that catches the pipeline's error and goes on must not meet it for ever."""
        if isinstance(error, StokerError) or not isinstance(error, Exception):
            return False
        has_failed, self._has_failed = self._has_failed, not self._has_failed
        if has_failed:
            warn(
                f"Worker {worker} of mp_prefetch failed again with {type(error).__name__}. As in Grain, the rest of "
                'its slice is left out. Pass on_error="skip" to lose only the records that fail.'
            )
            marks, _, ended = self._bookmark
            self._bookmark = Bookmark(marks, (worker + 1) % len(marks), ended | {worker})
        return has_failed

    def _open(self) -> Streams | None:
        self.check_open()
        if self._session is not self._prefetch.session:
            raise StokerError("This iterator belongs to the process that made it. Call iter(dataset) here.")
        if len(self._bookmark.ended) < self._prefetch.workers:
            after, self._ended = self._ended, None
            for other in list(self._session.iterators):  # One that has ended may wait long for the collector.
                other._stop_kept_workers()
            self._feed = self._prefetch.open(self._bookmark, self.dataset_options, after)
        return self._feed

    def _stop_workers(self) -> None:
        feed, self._feed = self._feed, None
        if feed is not None:
            feed.close()

    def _stop_kept_workers(self) -> None:
        if (ended := self._ended) is not None:
            ended.close()

    @functools.cached_property
    def _first_state(self) -> Any:
        """Of the whole dataset. As in Grain, it stands for that of a worker that has not delivered."""
        with contextlib.closing(iter(self._prefetch.dataset)) as iterator:
            return copy.deepcopy(iterator.get_state())

    def get_state(self) -> dict[str, Any]:
        """Grain's own format, counting the elements delivered."""
        bookmark = self._bookmark
        states = [pickle.loads(state) if state else copy.deepcopy(self._first_state) for state, _ in bookmark.marks]
        return interleaved(bookmark, states, [since for _, since in bookmark.marks])

    def set_state(self, state: dict[str, Any]) -> None:
        """Go on from a state of this class or of Grain's. Each worker checks its own part, as it starts."""
        turn, states, replays = from_interleaved(state, self._prefetch.workers)
        # The whole dataset's first state may not fit a slice.
        pickled = [None if not each or _same(each, self._first_state) else codec.dumps(each) for each in states]
        with self._lock:
            self._stop_workers()
            self._bookmark, self._has_failed = Bookmark(tuple(zip(pickled, replays, strict=True)), turn), False

    @property
    def next_index(self) -> int:
        with self._only_slice() as iterator:
            iterator.set_state(self.get_state()["iterators_in_use_states"][0])
            return int(grain.experimental.get_next_index(iterator))

    @next_index.setter
    def next_index(self, index: int) -> None:
        with self._only_slice() as iterator:
            grain.experimental.set_next_index(iterator, index)
            self.set_state(interleaved(Bookmark((None,)), [iterator.get_state()]))

    def _only_slice(self) -> contextlib.closing[Any]:
        if self._prefetch.workers > 1:
            raise NotImplementedError("As in Grain, several workers have no next index. Use get_state and set_state.")
        return contextlib.closing(iter(self._prefetch.dataset))

    def start_prefetch(self) -> None:
        with self._lock:
            if self._feed is None:
                self._open()

    def close(self) -> None:
        """Stop the workers, for good. Elements stay valid."""
        super().close()
        self._stop_workers()
        self._stop_kept_workers()

    def __str__(self) -> str:
        return f"iter({self._prefetch})"

    def __reduce__(self) -> NoReturn:
        raise TypeError("A dataset's iterator cannot be pickled. Save its get_state() instead.")


def _same(state: Any, other: Any) -> bool:
    """Orbax stores a state as JSON, which makes lists of its tuples."""
    with contextlib.suppress(TypeError, ValueError):
        return json.dumps(state, sort_keys=True) == json.dumps(other, sort_keys=True)
    return codec.dumps(state) == codec.dumps(other)
