"""``stoker.Loader``: batches of NumPy arrays from anything indexable or iterable."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from stoker.common.checks import check_count, check_flag, check_function
from stoker.device import copies
from stoker.engine.dispatcher import Delivery
from stoker.engine.engine import settled
from stoker.engine.options import NAMES, DatasetOptions, LoaderOptions, Options, takes, with_defaults
from stoker.engine.random import seeds
from stoker.engine.random.permutation import Permutation
from stoker.engine.task import Draw, RunKey
from stoker.errors import warn
from stoker.explain.subject import Subject
from stoker.integrations import grain, lightning
from stoker.loader import bundles, iterables, ranks
from stoker.loader.base import BaseLoader
from stoker.loader.batches import Batches
from stoker.loader.jobs import IndexedJob, IterableJob, SourceJob, SparseJob
from stoker.loader.order import Steps
from stoker.loader.state import State, View
from stoker.sources.base import Shuffle, Source, makes_batches
from stoker.streams import is_stream
from stoker.vision.job import ReplacingJob

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from stoker.loader.streaming.setup import StreamSetup

_OPTIONS = (*NAMES, *DatasetOptions.__annotations__)
_TORCHS_NAMES = {"collate_fn": "collate", "num_workers": "workers"}


class Loader(BaseLoader):
    """Load batches of NumPy arrays, with no framework needed. Each ``iter()`` begins the next epoch.

    Every argument is also an attribute, which each ``iter()`` reads afresh. As a context manager, the loader calls
    :meth:`close` at the end of the block.

    Args:
        source: One of these:

            - An object with ``__len__`` and ``__getitem__``. If it has ``__getitems__``, that gets each batch's
              indices. A list that it returns is taken as the samples, and anything else as the finished batch.
            - A :class:`stoker.sources.Source`, which makes a whole batch in one call. With ``transform`` or
              ``collate`` it is read sample by sample.
            - A :func:`stoker.stream`.
            - Any other iterable. One worker reads it, so each element comes once and in order. An iterator, such
              as a generator object, and a Grain pipeline with ``mp_prefetch`` are read in your own process, or
              ahead of time with ``executor="thread"``.

        batch_size: The number of samples in each of this rank's batches. None yields samples one by one.
        shuffle: Give each epoch its own order, from ``seed`` and the epoch's number. No array of indices is held.
            It is refused for a plain iterable.
        seed: Decides the order, and the random numbers that loading draws. Give all ranks the same one.
        drop_last: Leave out the samples that would not fill a batch on every rank.
        transform: A function that the worker calls on each sample.
        collate: A function that the worker calls on each list of samples, in place of the default below.
        shard: Which rank's part to load: ``(rank, world_size)``, None for everything, or ``"auto"`` to follow
            ``torch.distributed`` or JAX. Every rank reads the whole of a plain iterable and keeps its part, so pass
            None for one that already splits itself by rank.
        device: A torch device or its name, or a JAX device or sharding. Batches arrive there, as tensors or JAX
            arrays, and a thread copies up to two ahead. Without workers, the copy starts when you ask for the batch.

            - ``"cuda"`` is the device that is current at ``iter()``. Making the loader does not start CUDA.
            - Tensors and NumPy numbers move, also in containers, a ``TensorDict`` or a ``PackedSequence``.
              Strings and other objects stay as they are, and a masked value raises ``ValueError``.
            - Sparse, nested and quantized tensors, and those that need gradients or are on a device already, are
              moved inside ``next()``, which then waits for the GPU.
            - Under a JAX sharding that spans processes, each process supplies its own rows. Without
              ``jax_enable_x64``, float64 is rounded to float32, and an integer beyond 32 bits raises ``ValueError``.

        pad: Repeat a sample where nothing else gives all ranks the same number of batches. Pass False for
            evaluation: each sample then comes exactly once, and a rank may get one batch fewer.
        persistent_workers: Keep the workers, and their copy of the source, from one epoch to the next.
        **options: The engine options, see :class:`~stoker.engine.options.Options`.

    **The default collate** goes by the first sample. Mappings, lists, tuples, named tuples, dataclasses and
    TensorDicts keep their type and are collated field by field, with any other attributes taken from the first sample.
    A list counts as such a container, as in torch, so return an array for a sequence of tokens.

    - Numbers, arrays and objects with ``__array__`` become one NumPy array. Tensors become one tensor.
    - Masked values, and pandas or Arrow integers with missing values, become a masked array.
    - Strings and bytes become a list. A field that is None in every sample stays None.
    - Values never change. Samples of different types get their common type, and if that would change a value, as
      ``2**60 + 1`` beside ``0.5`` would, a ``ValueError`` names the field. Signed with unsigned 64-bit integers become
      int64 if all fit, or else uint64. Larger Python integers make an array of objects.
    """

    # For loaders that were pickled without them.
    reseed_generators, fill_batches, check_replays, replace_transforms = False, False, True, True
    lanes: int | None = None
    _source_epoch: int | None = None
    """What ``set_epoch`` has told the source for the next ``iter()``."""
    _warned: frozenset[str] = frozenset()

    @takes(LoaderOptions)
    def __init__(
        self,
        source: Any,
        batch_size: int | None = 1,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        transform: Callable[[Any], Any] | None = None,
        collate: Callable[[Any], Any] | None = None,
        shard: Literal["auto", False] | tuple[int, int] | None = "auto",
        device: Any = None,
        *,
        pad: bool = True,
        persistent_workers: bool = False,
        **options: Unpack[LoaderOptions],
    ) -> None:
        for theirs in _TORCHS_NAMES.keys() & options.keys():
            raise TypeError(
                f"{type(self).__name__} has no argument {theirs}: it is called {_TORCHS_NAMES[theirs]} here. "
                "stoker.torch.DataLoader takes torch's arguments."
            )
        self.source = source
        self.batch_size = batch_size
        self.shuffle = shuffle
        self.seed = seed
        self.drop_last = drop_last
        self.transform = transform
        self.collate = collate
        self.shard = shard
        self.device = device
        self.pad = pad
        self.persistent_workers = persistent_workers
        vars(self).update(with_defaults(type(self).__name__, options, _OPTIONS))
        self._next_epoch = 0
        self._kept: Batches | None = None
        self._checked_options()
        copies.check(device)

    @property
    def _indexed(self) -> bool:
        return (
            isinstance(self.source, Sized)
            and hasattr(type(self.source), "__getitem__")
            and not (is_stream(self.source) or _prefers_iteration(self.source))
        )

    def _checked_options(self) -> Options:
        options = Options(**{name: getattr(self, name) for name in _OPTIONS})
        is_one_value = isinstance(self.source, (str, bytes)) or (
            type(self.source) is np.ndarray and not self.source.ndim
        )
        if is_one_value or not (self._indexed or hasattr(self.source, "__iter__")):
            raise TypeError(
                f"source must have __len__ and __getitem__, or be iterable; a {type(self.source).__name__} will not do."
            )
        if type(self.source) is dict and self.source and 0 not in self.source:
            raise TypeError(
                "source is read as source[0], source[1] and so on, but this dict has other keys. "
                "Pass a list of samples, or an object whose __getitem__ makes one from the columns."
            )
        if self.batch_size is not None:
            check_count("batch_size", self.batch_size, 1)
        check_count("seed", self.seed, 0)
        for name in ("shuffle", "drop_last", "pad", "persistent_workers"):
            check_flag(name, getattr(self, name))
        for name in ("transform", "collate"):
            check_function(name, getattr(self, name))
        if self.shard != "auto":
            ranks.resolve(self.shard)
        if is_stream(self.source):
            return options
        if self.lanes is not None:
            raise ValueError("lanes is for a stoker.stream. Leave it out, or pass stoker.stream(source).")
        if self.shuffle and not self._indexed:
            raise ValueError("shuffle=True needs a source with __len__ and __getitem__. Shuffle inside the iterable.")
        return self._fit_to_source(options)

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned |= {message}
            warn(message)

    def _fit_to_source(self, options: Options) -> Options:
        if not self._indexed and options.workers not in ("auto", 0, 1):
            self._warn_once(
                f"An iterable source is read by one worker, so workers={options.workers} has no effect. "
                "Give it __len__ and __getitem__, or split it by get_worker_info() and use stoker.torch.DataLoader."
            )
        if not self._indexed and options.executor != "thread" and (kind := _why_no_worker(self.source)):
            if options.timeout:
                raise ValueError(
                    f'timeout needs executor="thread" when the source is {kind}, which is read in this process.'
                )
            return dataclasses.replace(options, workers=0)
        if options.timeout and options.workers == 0:
            raise ValueError("timeout needs workers: a batch that is loaded inline cannot be interrupted.")
        if not self._indexed and options.workers not in ("auto", 0):
            return dataclasses.replace(options, workers=1)
        return options

    def _steps(self) -> Steps:
        shard = ranks.resolve(self.shard)
        return Steps(len(self.source), int(self.batch_size or 1), shard, self.drop_last, self.pad, self._indexed)

    def __len__(self) -> int:
        """The number of this rank's batches in a whole epoch. It raises ``TypeError`` if the source has no length."""
        if is_stream(self.source):
            return self._stream_setup().batch_count()
        if not isinstance(self.source, Sized):
            raise TypeError(f"The loader has no length, because a {type(self.source).__name__} has none.")
        return self._steps().count()

    def __bool__(self) -> bool:
        return True

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next ``iter()``. Without this call, epochs count up from 0.

        It also calls the source's own ``set_epoch``, if there is one, except while resuming an epoch that began
        without that call. A loaded state from the middle of another epoch is dropped.
        """
        check_count("epoch", epoch, 0)
        saved = self._stoker_session.pending
        if saved is not None and not saved.finished and saved.epoch != epoch:
            self._stoker_session.pending = None
        self._next_epoch = int(epoch)
        tells = not _began_without_set_epoch(self._stoker_session.pending)
        self._source_epoch = self._next_epoch if tells and iterables.set_epoch(self.source, self._next_epoch) else None

    def __iter__(self) -> Iterator[Any]:
        return lightning.iterate(self, self._start_stream if is_stream(self.source) else self._start)

    def _stream_setup(self) -> StreamSetup:
        from stoker.loader.streaming.setup import StreamSetup

        return StreamSetup(self, self._stoker_session)

    def _start_stream(self) -> Batches:
        options = self._checked_options()
        persistent = self.persistent_workers and options.workers != 0
        delivery = Delivery(transfer=copies.transfer_to(self.device), keeps_workers=persistent)
        batches = self._stream_setup().start(self._stoker_session.kept(self._kept), options, delivery, self._next_epoch)
        self._kept, self._next_epoch = batches if persistent else None, self._next_epoch + 1
        return batches

    def _start(self) -> Batches:
        session = self._stoker_session
        options = session.with_saved_workers(self._checked_options())
        number, seed, job = self._next_epoch, int(self.seed), self._job()
        persistent = self.persistent_workers and options.workers != 0
        # Under seeding="worker" nothing else tells a new worker which epoch it is in.
        key = RunKey(number, seeds.digest(seed, number if options.seeding == "worker" and not persistent else 0))
        key = key._replace(extra=self._source_epoch if persistent else None)  # Kept workers have copies of the source.
        shuffle = self._shuffle(seeds.digest(seed, number)) if self.shuffle else None
        steps = self._steps() if self._indexed else None
        order = _Order(steps, seed, shuffle, options, session.pending, self._source_epoch is not None)
        if not self._indexed and ranks.resolve(self.shard).world == 1:  # The source may split itself.
            order.rank = ranks.current().rank
        if session.pending is not None and session.pending.order.get("rank", 0) != order.rank:
            session.pending.adopt()
        if type(job) is SourceJob and self._may_bundle(settled(options, job)):
            order.bundled = bundles.count_for(self.source, int(self.batch_size or 1))
            job = bundles.BundleJob(self.source) if order.bundled else job
        job.replaces = options.replace_transforms
        delivery = Delivery(transfer=copies.transfer_to(self.device), keeps_workers=persistent)
        shuffled = None if self._indexed else iterables.shuffled_in(self.source)
        session.engine.announce(job, options, Subject(shuffled=shuffled, reseeds=options.reseed_generators))
        batches = session.open(session.kept(self._kept) or Batches(), job, order, options, key, delivery)
        self._kept, self._next_epoch = batches if persistent else None, number + 1
        self._source_epoch = None
        return batches

    def _may_bundle(self, options: Options) -> bool:
        """False if an option, such as ``timeout``, needs each batch to be a task of its own."""
        plain = options.executor == "thread" and options.on_error == "raise" and not options.timeout
        return plain and options.memory_limit is None and self.device is None

    def _shuffle(self, key: int) -> Shuffle:
        def permute(size: int, name: Any) -> Shuffle:
            return Permutation(size, seeds.digest(key, name))

        own = self.source.shuffle(permute) if isinstance(self.source, Source) else None
        return own or Permutation(len(self.source), key)

    def _job(self) -> ReplacingJob:
        parts = (self.source, self.transform, self.collate)
        if makes_batches(self.source) and self.batch_size and self.transform is None and self.collate is None:
            return SourceJob(self.source)
        if grain.has_gaps(self.source):
            keeps_step = self.pad and ranks.resolve(self.shard).world > 1
            return SparseJob(*parts, batched=self.batch_size is not None, keeps_step=keeps_step)
        if self._indexed:
            return IndexedJob(*parts, batched=self.batch_size is not None)
        shard = ranks.resolve(self.shard)
        if shard.world > 1 and iterables.is_split_by_rank(self.source):
            self._warn_once(
                f"The source seems to take this rank's share by itself, and the loader keeps one part in {shard.world} "
                "of that, so most samples reach no rank. Pass shard=None, or leave the splitting to the loader."
            )
        return IterableJob(*parts, batch_size=self.batch_size, shard=shard, drop_last=self.drop_last, pad=self.pad)

    def _stoker_data(self) -> tuple[Any, bool]:
        return self.source, ranks.resolve(self.shard).world > 1

    def _identity(self) -> dict[str, Any]:
        if is_stream(self.source):
            return self._stream_setup().identity()
        return {
            "loader type": "stoker.Loader",
            "dataset length": len(self.source) if self._indexed else None,
            "batch size": self.batch_size and int(self.batch_size),
            "shuffle": bool(self.shuffle),
            "source's shuffle": self.source.shuffle_name if self.shuffle and isinstance(self.source, Source) else None,
            "seeding": self.seeding,
            "reseed_generators": self.reseed_generators or None,
        }

    def _to_save(self, saved: State | None, view: View | None) -> State:
        if saved is None and is_stream(self.source):
            saved = self._stream_setup().unstarted()
        saved = saved or State({}, order={"seed": int(self.seed), "done": 0})
        epoch = self._next_epoch - 1 if saved.finished else saved.epoch  # set_epoch may have been called since.
        # An iterable has one reader at any count, but under seeding="worker" it draws otherwise when read inline.
        streams = saved.streams if self._indexed or self.seeding == "worker" else None
        return dataclasses.replace(saved, epoch=epoch, streams=streams)

    def _take_over(self, saved: State | None) -> None:
        self._next_epoch = 0 if saved is None else saved.epoch + saved.finished
        if saved is not None:
            self.seed = saved.order["seed"]
        if saved is not None and not saved.finished and saved.order.get("sets_epoch"):
            self.set_epoch(saved.epoch)
        elif _began_without_set_epoch(saved) and self._source_epoch is not None:
            warn(
                "set_epoch() has told the source its epoch, but this state is from an epoch in which it was not told. "
                "If its order depends on that, samples are lost and repeated. Load the state before set_epoch()."
            )


def _began_without_set_epoch(saved: State | None) -> bool:
    """True within an epoch whose number the source was not told. Telling it now could change its order."""
    return saved is not None and not saved.finished and not saved.order.get("sets_epoch")


def _why_no_worker(source: Any) -> str:
    """What kind of iterable it is, if a worker process cannot read it. Otherwise empty."""
    if isinstance(source, Iterator):
        return "an iterator"  # A copy in a worker would never advance the original.
    return "a pipeline with mp_prefetch" if grain.has_workers(source) else ""


def _prefers_iteration(source: Any) -> bool:
    """torch's ``IterableDataset`` inherits a ``__getitem__`` that only raises."""
    return any(cls.__name__ == "IterableDataset" for cls in type(source).__mro__)


@dataclass
class _Order:
    steps: Steps | None
    seed: int
    shuffle: Shuffle | None
    options: Options
    saved: State | None
    sets_epoch: bool
    """True if the source was told the epoch."""
    bundled: int = 0
    rank: int = 0
    """Whose iterable it is, where ranks may have different ones."""

    def draws(self) -> tuple[Iterator[Draw] | None, Any]:
        if self.steps is None:
            return None, None
        done = 0 if self.saved is None or self.saved.finished else self.saved.order["done"]
        if self.bundled:
            return self.steps.bundles(done, self.shuffle, self.bundled), done
        spares = self.options.on_error == "skip" and self.steps.shard.world > 1 and self.steps.pad
        return self.steps.draws(done, self.shuffle, spares=spares), done

    def save(self, saved: State) -> None:
        saved.order = {"seed": self.seed, "done": saved.position.mark or 0}
        if self.sets_epoch:
            saved.order["sets_epoch"] = True
        if self.rank:
            saved.order["rank"] = self.rank
