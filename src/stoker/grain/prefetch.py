"""``IterDataset.mp_prefetch``, translated for the engine."""

from __future__ import annotations

import contextlib
import functools
import pickle
import secrets
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import grain

from stoker.common.checks import check_count
from stoker.engine.dispatcher import Delivery
from stoker.engine.engine import Origin
from stoker.engine.options import Options, OptionsButWorkers, takes, with_defaults
from stoker.engine.position import Position
from stoker.engine.run import Run
from stoker.engine.task import Draw, RunKey
from stoker.errors import StokerError
from stoker.explain.report import Report
from stoker.grain import internals
from stoker.grain.chunks import ChunkRequest, ChunkRequests
from stoker.grain.dataloader import ENGINE_OPTIONS
from stoker.grain.feeds import GrainSession, Streams
from stoker.grain.slices import SliceJob, first_state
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
    """The elements of ``dataset.mp_prefetch(options)``, from workers that see no GPU and are replaced if they die.

    Args:
        dataset: A ``grain.IterDataset``. The result is one too, with Grain's states, ``report()`` and ``close()``.
        options: ``grain.MultiprocessingOptions``. As in Grain, ``num_workers`` decides the elements, None means 10
            workers, and with 0 the result is ``dataset`` itself.
        worker_init_fn: Called in each worker with its index and the count.
        sequential_slice: Whether each worker takes one stretch of the source, in place of every n-th element.
        engine_options: The engine options but ``workers``.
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
    if worker_init_fn is not None and not callable(worker_init_fn):
        raise TypeError(
            f"worker_init_fn must be a function of the worker's index and the count, not {worker_init_fn!r}."
        )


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

    def open(self, start: Bookmark, dataset_options: Any) -> Streams:
        job = SliceJob(self.dataset, self.workers, self._init, dataset_options, sequential=self._sequential)
        requests = ChunkRequests(job.numbering.index_at, self.session.engine.counters)
        return Streams(functools.partial(self._run, job, start), requests, start, opens_metadata=True)

    def _run(self, job: SliceJob, start: Bookmark, requests: Iterator[ChunkRequest]) -> Run:
        # Grain's workers have unseeded global generators, and nothing else here differs between hosts and passes.
        origin = Origin(RunKey(0, secrets.randbits(62), start.marks), Position(turn=start.turn))
        engine, delivery = self.session.engine, Delivery(prefetch_factor=self._buffer_size + 1)
        engine.announce(job, self._options)
        return engine.run(job, map(Draw, requests), self._options, origin, delivery)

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
        self._place = self._reached = Bookmark(((None, 0),) * prefetch.workers)
        self._lock = threading.RLock()
        self.take_options_of(prefetch.dataset)

    def __next__(self) -> Any:
        with self._lock:
            feed = self._feed or self._open()
            if feed is None:
                raise StopIteration
            try:
                element = feed.take()
            except BaseException as error:
                if isinstance(error, StopIteration):
                    self._place = self._reached = feed.bookmark()
                self._stop_workers()  # The next call starts others where these left off, so nothing is lost.
                raise
            self._session.elements += 1
            self._reached = feed.bookmark()
        self._place = self._reached  # Only now, so that a state from a signal handler leaves this element out.
        return element

    def _open(self) -> Streams | None:
        self.check_open()
        if self._session is not self._prefetch.session:
            raise StokerError("This iterator belongs to the process that made it. Call iter(dataset) here.")
        if len(self._place.ended) < self._prefetch.workers:
            self._feed = self._prefetch.open(self._place, self.dataset_options)
        return self._feed

    def _stop_workers(self) -> None:
        feed, self._feed = self._feed, None
        if feed is not None:
            feed.close()

    @functools.cached_property
    def _first_state(self) -> bytes:
        return codec.dumps(first_state(self._prefetch.dataset))

    def get_state(self) -> dict[str, Any]:
        """Grain's own format, counting the elements delivered."""
        place = self._place
        return interleaved(place, [pickle.loads(state or self._first_state) for state, _ in place.marks])

    def set_state(self, state: dict[str, Any]) -> None:
        """Go on from a state of this class or of Grain's. Each worker checks its own part, as it starts."""
        turn, states = from_interleaved(state, self._prefetch.workers)
        place = Bookmark(tuple((codec.dumps(each), 0) for each in states), turn)
        with self._lock:
            self._stop_workers()
            self._place = self._reached = place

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

    def __str__(self) -> str:
        return f"iter({self._prefetch})"

    def __reduce__(self) -> NoReturn:
        raise TypeError("A dataset's iterator cannot be pickled. Save its get_state() instead.")
