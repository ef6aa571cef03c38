"""The engine options that every front door takes, defined and validated once."""

from __future__ import annotations

import dataclasses
import enum
import functools
import inspect
import math
import numbers
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypedDict, TypeVar, get_args, get_type_hints

from stoker.common.checks import check_choice, check_count, check_flag
from stoker.common.units import parse_size

Count = int | Literal["auto"]
ExecutorName = Literal["auto", "process", "thread", "ray"]
StartMethod = Literal["auto", "fork", "clean"]
Seeding = Literal["batch", "worker"]
OnError = Literal["raise", "skip"]

_CHOICES = {"executor": ExecutorName, "start": StartMethod, "seeding": Seeding, "on_error": OnError}

F = TypeVar("F", bound=Callable[..., Any])


class _LeftOut(enum.Enum):
    """What ``worker_gpus`` is if it was not given.

    Each is false or true, but equal to neither, or caches would confuse them with a value that was given.
    """

    UNSET = False
    IMPLIED = True

    def __bool__(self) -> bool:
        return self.value

    def __repr__(self) -> str:
        return "<left out>"


UNSET: Any = _LeftOut.UNSET
IMPLIED: Any = _LeftOut.IMPLIED
"""By torch's ``multiprocessing_context``, so the workers may well never use a GPU."""


class SharedOptions(TypedDict, total=False):
    """For signatures, as ``**options: Unpack[...]``. These have no counterpart in any peer."""

    threads_per_worker: Count
    executor: ExecutorName
    start: StartMethod
    worker_gpus: bool
    memory_limit: int | str | None
    seeding: Seeding
    on_error: OnError
    retries: int


class DatasetOptions(TypedDict, total=False):
    """For the loaders that read a user's dataset sample by sample."""

    reseed_generators: bool
    fill_batches: bool
    check_replays: bool
    replace_transforms: bool
    lanes: int | None


class TorchOptions(SharedOptions, DatasetOptions, total=False):
    pass


class OptionsButWorkers(SharedOptions, total=False):
    timeout: float | None


class AllOptions(OptionsButWorkers, total=False):
    workers: Count


class LoaderOptions(AllOptions, DatasetOptions, total=False):
    pass


@dataclass(frozen=True)
class Options:
    """The keyword arguments that say where and how loading runs. A wrong value fails when the loader is made.

    Pass them to a loader or a function, as in ``stoker.Loader(data, workers=4)``. You never make this class yourself.

    - ``stoker.Loader`` and ``stoker.torch.DataLoader`` take all of them. The latter calls ``workers`` ``num_workers``
      and has torch's default for it.
    - ``stoker.map``, ``imap``, ``filter``, ``write_token_shards`` and the graph loaders, DGL's and PyG's included, take
      the first ten, up to ``timeout``.
    - The Grain drop-ins take those ten but ``workers``, for which Grain has arguments of its own.

    Args:
        workers: How many workers load. With 0, your own process does. ``"auto"`` changes the number while the epoch
            runs, up to 256, and that never changes the batches or their order.

            - ``"auto"`` uses no workers where loading costs less than sending. It moves your own dataset into your
              process only after a worker has shown that loading changes nothing in it. A number, or ``timeout``, rules
              that out.
            - Where the number decides the batches, ``"auto"`` chooses it once, and a saved state keeps it. An iterable
              dataset gets one worker. With ``seeding="worker"``, or a dataset that has its own generator or
              ``state_dict``, it is this rank's share of the cores, at most 32, or 1 with ``worker_gpus=True``.
            - ``"auto"`` counts the cores that the calling thread may use, so give a number if OpenMP binds that thread.
        threads_per_worker: The size of each worker's torch, OpenMP, BLAS and OpenCV thread pools. ``"auto"`` is 1, and
            rises only if cores are idle and no worker can be added. That can change the last bits of a floating-point
            sum inside the dataset, which a number rules out.
        executor: What the workers are. ``"auto"`` is ``"process"``. It is ``"thread"`` for a built-in source that runs
            none of your code, unless ``timeout``, ``start``, ``worker_gpus`` or ``seeding`` needs processes.

            - ``"process"``: processes on this machine. They may use threads and start processes themselves. They have
              the CPU affinity of the thread that called ``iter()``, and OpenMP's variables that bind threads to cores
              are left out of their environment.
            - ``"thread"``: threads, for code that releases the GIL. The global generators are not seeded, and a crash
              ends your program. A dataset with a ``state_dict`` is read by one thread.
            - ``"ray"``: processes on the nodes of a Ray cluster, with the same results as local ones. The dataset is
              pickled as for a clean start, and each node holds one copy of its arrays. Workers have their node's
              environment variables. ``stoker.share`` and ``multiprocessing``'s shared values are refused.
        start: How workers get the dataset. ``"auto"`` forks, unless JAX, TensorFlow or ArrayRecord is running in your
            process or ``worker_gpus`` is set. Neither way runs your script again, so it needs no ``__main__`` guard.

            - ``"fork"``: workers are copies of your process, with its open handles and locks. Each has its own position
              in every file that is open for reading only.
            - ``"clean"``: workers come from a new interpreter, and get the dataset through cloudpickle. Large arrays
              are one shared copy, and memory-mapped files are mapped again. Open handles cannot be pickled, and shared
              locks must come from ``multiprocessing.get_context("spawn")``. Changes to imported modules are lost,
              except for ``sys.path``, the environment, torch's default dtype and collate map, and JAX's and absl's
              settings.
        worker_gpus: Whether workers see your GPUs. The default is False, and True needs a clean start. To keep one
            model on the GPU for all workers, use ``stoker.share`` instead.

            - ``workers="auto"`` then starts with one worker, and adds more only while a tenth of the GPU's memory stays
              free. That needs an NVIDIA GPU and the ``gpu`` extra. Give a number if the trainer's own memory can jump
              by more than that in one step.
            - On Ray, each worker gets a GPU of its own, as device 0. ``"auto"`` is one worker for each GPU.
        memory_limit: The most that the workers' private memory and the batches under way may take together: bytes, or
            text such as ``"8GB"`` or ``"8GiB"``. The default is this loader's share of the free memory. If one batch or
            a fixed number of workers exceeds it, you get a warning and batches load one at a time. On Ray it bounds the
            batches only.
        seeding: How the global generators of ``random``, NumPy and torch are seeded.

            - ``"batch"`` seeds them before each batch, from the seed, the epoch, the batch's number and its indices.
              Batches are then the same with any number of workers. An iterable dataset is seeded once for each worker
              and epoch. If ``worker_init_fn`` reseeds a generator, its seeds follow from what that left in worker 0.
            - ``"worker"`` seeds each worker once, and gives torch's random numbers bit for bit. With another number of
              workers, you get other numbers. Without workers, the dataset draws from the trainer's generators, which a
              saved state does not hold.
        on_error: ``"raise"`` raises a sample's exception in its batch's place. ``"skip"`` leaves out a sample that
            raises or, in an indexed dataset, keeps killing its worker. The batch is then smaller, even with
            ``drop_last=True``. On several ranks, a batch with no sample left is replaced by one of up to 8 neighbours,
            so that the ranks stay in step. Never skipped are an error in the collate function, an exception that ends
            a generator, a timeout and a deadlock. See also :class:`~stoker.TooManyFailures`.
        retries: How often a batch is loaded again after it has killed its worker. A kill from outside counts against
            the batch that was loading, but the loss of a Ray node does not.
        timeout: The seconds that you may wait for one batch, after which its worker is killed and
            :class:`~stoker.LoaderTimeout` is raised. None or 0 waits for ever. The workers' start and any replay
            count. A suspension of the whole job does not, nor does the wait for Ray's first node.
        reseed_generators: Whether to seed the dataset's own generators for each batch too, such as a
            ``np.random.default_rng()`` or those of albumentations. Otherwise every worker has a copy that draws the
            same numbers, as under torch. It overrides any seed that you gave them, a state resumes only with the same
            setting, and ``executor="thread"`` refuses it.

            - It finds ``random.Random``, NumPy's ``Generator`` and ``RandomState``, and ``torch.Generator``, within 8
              steps through attributes, containers, closures and globals. It misses one that is made on first use.
            - In an iterable dataset, it seeds them once for each worker and epoch. It then covers only those of the
              collate function, of ``transform``, and of albumentations, imgaug and MONAI, since any other may decide
              the order.
        fill_batches: Whether to make up for skipped samples by repeating the batch's first ones, so that every batch
            keeps its size.
        check_replays: Whether to raise :class:`~stoker.StateError` if the data is not what it was. After a crash or a
            resume, an iterable dataset without a ``state_dict`` is read again up to where it was, and a checksum of
            some of its samples is compared. Likewise, a state from within an epoch is refused if a built-in source's
            files have changed. With False, loading goes on, and may lose some samples and repeat others.
        replace_transforms: Whether to run torchvision's transforms through faster code that gives the same bits.
        lanes: Only for a ``stoker.stream``: the number of parts into which its shards are divided, and from which rows
            are taken in turn. With another number, you get another order. The default is the least common multiple of
            8 and the world size.
    """

    workers: Count = "auto"
    threads_per_worker: Count = "auto"
    executor: ExecutorName = "auto"
    start: StartMethod = "auto"
    worker_gpus: bool = UNSET
    """Left out it means False, unless torch's ``multiprocessing_context`` says otherwise."""
    memory_limit: int | str | None = None
    seeding: Seeding = "batch"
    on_error: OnError = "raise"
    retries: int = 2
    timeout: float | None = None
    reseed_generators: bool = False
    fill_batches: bool = False
    check_replays: bool = True
    replace_transforms: bool = True
    lanes: int | None = None

    def __post_init__(self) -> None:
        check_count("workers", self.workers, 0, auto=True)
        check_count("threads_per_worker", self.threads_per_worker, 1, auto=True)
        check_count("retries", self.retries, 0)
        if self.lanes is not None:
            check_count("lanes", self.lanes, 1)
        if not isinstance(self.worker_gpus, _LeftOut):
            check_flag("worker_gpus", self.worker_gpus)
        for name in ("reseed_generators", "fill_batches", "check_replays", "replace_transforms"):
            check_flag(name, getattr(self, name))
        for name, kind in _CHOICES.items():
            check_choice(name, getattr(self, name), get_args(kind))
        parse_size(self.memory_limit)
        self._check_timeout()
        if self.worker_gpus and self.start == "fork":
            raise ValueError('worker_gpus=True needs a clean start: a fork cannot use a GPU. Drop start="fork".')
        if self.executor == "ray" and self.start == "fork":
            raise ValueError('executor="ray" needs a clean start: a fork cannot reach other nodes. Drop start="fork".')
        if self.executor == "thread" and self.seeding == "worker":
            raise ValueError('seeding="worker" needs executor="process": threads share one set of global generators.')
        if self.executor == "thread" and self.reseed_generators:
            raise ValueError('reseed_generators=True needs executor="process": threads share the dataset.')

    def _check_timeout(self) -> None:
        if self.timeout is None:
            return
        if isinstance(self.timeout, bool) or not isinstance(self.timeout, numbers.Real):
            raise TypeError(f"timeout must be a number of seconds, not {self.timeout!r}.")
        if math.isnan(self.timeout) or self.timeout < 0:
            raise ValueError(f"timeout must not be negative, but is {self.timeout!r}.")

    def settled(self, *, releases_gil: bool) -> Options:
        """With the executor chosen: threads where they suit the job and no other option needs a process."""
        if self.worker_gpus is UNSET:
            return self.but(worker_gpus=False).settled(releases_gil=releases_gil)
        if self.executor != "auto":
            return self
        needs_process = self.timeout or self.worker_gpus or self.start != "auto" or self.seeding == "worker"
        return self.but(executor="thread" if releases_gil and not needs_process else "process")

    @functools.lru_cache(64, typed=True)  # noqa: B019  # Every iter() asks, and checking takes as long as a small batch.
    def but(self, **changes: Any) -> Options:
        return dataclasses.replace(self, **changes)

    @property
    def in_processes(self) -> bool:
        """False if loading is inline or on threads, and so uses the caller's own objects."""
        return self.executor != "thread" and self.workers != 0

    @property
    def memory_bytes(self) -> int | None:
        return parse_size(self.memory_limit)


_HINTS = get_type_hints(Options)
_DEFAULTS = {**vars(Options()), "worker_gpus": False}
NAMES = tuple(name for name in _HINTS if name in AllOptions.__annotations__)


def with_defaults(who: str, given: Mapping[str, Any], names: Collection[str] = NAMES) -> dict[str, Any]:
    """A value for each of ``names``. ``who`` was called with the keywords in ``given``."""
    for name in given:
        if name not in names:
            raise TypeError(
                f"{who}() got an unexpected keyword argument {name!r}. Its engine options are {', '.join(names)}."
            )
    return {name: given.get(name, _DEFAULTS[name]) for name in names}


def takes(options: type) -> Callable[[F], F]:
    """Spell out a function's ``**options`` for ``help()``, notebooks and whatever else reads signatures at run time."""

    def decorate(function: F) -> F:
        signature = inspect.signature(function)
        *named, rest = signature.parameters.values()
        hints = {name: hint for name, hint in _HINTS.items() if name in options.__annotations__}
        named += (
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=_DEFAULTS[name], annotation=hint)
            for name, hint in hints.items()
        )
        function.__annotations__.update({**hints, rest.name: Any})  # Unpack is imported for type checkers only.
        vars(function)["__signature__"] = signature.replace(parameters=[*named, rest.replace(annotation=Any)])
        return function

    return decorate
