"""``stoker.torch.DataLoader``: torch's class, with the engine options and a resumable state."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sized
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch.utils import data

from stoker.common import torch_internals as internals
from stoker.common.checks import check_count, check_function
from stoker.device import copies
from stoker.engine.options import Count, Options, TorchOptions, takes
from stoker.integrations import lightning
from stoker.loader import ranks
from stoker.loader.base import BaseLoader
from stoker.loader.holder import session_of
from stoker.loader.state import State, View
from stoker.loader.streaming import states
from stoker.streams import is_stream
from stoker.torch import epochs
from stoker.torch.count import WorkerCount
from stoker.torch.kinds import stream_of
from stoker.torch.left_out import LEFT_OUT, asks_for_workers
from stoker.torch.order import SamplerOrder

if TYPE_CHECKING:
    from typing_extensions import Unpack

T_co = TypeVar("T_co", covariant=True)

_DEFAULTS = Options()
_OWN_OPTIONS = tuple(TorchOptions.__annotations__)
_CARRIED = (*_OWN_OPTIONS, "device")
"""The attributes of which ``num_workers`` holds a copy."""


class DataLoader(BaseLoader, data.DataLoader[T_co]):
    """A subclass of ``torch.utils.data.DataLoader`` that takes all of its arguments and loads on stoker's engine.

    The same seed gives torch's order of samples. Random numbers in the dataset, such as augmentation's, differ from
    torch's unless you pass ``seeding="worker"``. It adds ``with``, and :meth:`~stoker.Loader.state_dict`,
    :meth:`~stoker.Loader.load_state_dict`, :meth:`~stoker.Loader.report` and :meth:`~stoker.Loader.close` as on
    :class:`stoker.Loader`. The arguments that are not listed here mean what they mean in torch.

    Args:
        dataset: As in torch, or a :func:`stoker.stream`. That splits itself over ranks and workers and is shuffled
            only by its own ``shuffle(seed)``, so ``shuffle=True`` and samplers are refused with it. It gives the
            batches of :class:`stoker.Loader` at its default seed, and the two load each other's states. A new loader
            begins with epoch 0, so change the shuffle's seed if you build one for each epoch.
        num_workers: A number, or ``"auto"`` for as many as help, which may be none. With ``"auto"``, a dataset that
            visibly holds tensors that are on a device or need gradients is read in your process, unless another
            argument needs workers.

            If it is left out, batches load in your process as under torch, and one warning suggests ``"auto"`` when
            the trainer has waited half a second and a quarter of its time. Pass 0 to go without that warning.
            Leaving it out means ``"auto"`` in three cases:

            - You pass ``persistent_workers``, ``prefetch_factor``, ``timeout``, ``worker_init_fn`` (other than
              Lightning's own) or ``multiprocessing_context``, or change ``threads_per_worker``, ``executor``,
              ``start``, ``worker_gpus``, ``memory_limit`` or ``retries``.
            - A loaded state was saved with workers, and their number decides the batches.
            - The first batch raises ``AttributeError``, as it does if the dataset uses ``get_worker_info()`` without
              a check for None. The epoch then begins again with workers.

        timeout: The longest wait for the next batch, in seconds. The worker that has that batch is then ended.
        prefetch_factor: As in torch if the dataset is iterable, or it or the sampler has a state or a generator.
            The same holds for any sampler of your own. Otherwise more batches may be loaded ahead if they are small and
            quick, and up to 1 GiB while one slow batch is awaited. ``memory_limit`` bounds all of them.
        multiprocessing_context: ``"spawn"`` and ``"forkserver"`` mean ``start="clean"``, with workers that see the
            GPUs. Add ``worker_gpus=False`` to hide those: workers then start sooner and share one copy of the
            dataset. A context that makes threads, as MONAI's does, means ``executor="thread"``.
        device: As for :class:`stoker.Loader`, and tensors then need no ``pin_memory``. Other objects with a ``to``
            method, such as PyG's ``Batch``, are moved too, inside ``next()``. With ``pin_memory=True`` those are
            pinned ahead of time. The attribute can be changed later only if this argument was given.
        **kwargs: The engine options, see :class:`~stoker.engine.options.Options`. Each becomes an attribute, so a
            subclass cannot use these names for something else. ``executor="thread"`` has no ``get_worker_info()``,
            so an iterable dataset gets one worker there.

    **Errors.** An exception from a worker keeps its type and its picklable attributes, and its message names the
    sample and holds the worker's traceback. A type that cannot be built from one string arrives as a subclass of both
    itself and ``RuntimeError``. The iterator stays usable. A ``__getitems__`` that fails is called again for single
    samples, to find the bad one. A failure to collate names the field and the two samples that disagree.

    **Datasets that are read a batch at a time.** With the default collate, these need no call for each sample:

    - A ``TensorDataset`` of plain CPU tensors.
    - A dataset whose ``__getitem__`` only indexes its array or tensor attributes, as in ``return self.x[i],
      self.y[i]``. It may also test an attribute that is None, as in ``if self.transform``.
    - A ``datasets.Dataset``.
    - A ``Subset`` of one of those, as from ``random_split``. A ``datasets.Dataset`` must then hold only numbers.

    **Smaller differences from torch.**

    - Workers are not daemons, and may start processes and threads.
    - Each spawned worker gets a copy of the dataset's CUDA tensors at ``iter()``, where torch shares them.
    - When you leave an epoch early, persistent workers drop its tasks, unless those advance their generators or state.
    - A ``StopIteration`` from ``__getitem__`` ends the loop with a warning, not silently.
    - A tensor with gaps between its elements arrives contiguous.
    - A DataPipe's shuffle seed is set after ``worker_init_fn``, not before it.
    - With ``num_workers`` left out, a batch sampler's ``__iter__`` is called twice an epoch, as it is with workers.
    - ``terminate()`` on one of an iterator's private ``_workers`` ends them all, since one alone would be replaced.
    """

    # For loaders that were pickled without them.
    reseed_generators, fill_batches, check_replays, replace_transforms = False, False, True, True
    lanes: int | None = None

    @takes(TorchOptions)
    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: Count = LEFT_OUT,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: Any = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        device: Any = None,
        **kwargs: Unpack[TorchOptions],
    ) -> None:
        others: dict[str, Any] = dict(kwargs)  # A later torch may take more arguments.
        given = {name: others.pop(name) for name in _OWN_OPTIONS if name in others}
        chosen = {name: value for name, value in given.items() if value != getattr(_DEFAULTS, name)}
        options = dataclasses.replace(_carried_by(num_workers, _DEFAULTS), **chosen)
        for_workers = prefetch_factor is not None or persistent_workers or timeout or multiprocessing_context
        left_out = _is_left_out(num_workers)
        arguments = [*vars(options).items(), ("worker_init_fn", worker_init_fn)]
        if left_out and (for_workers or any(itertools.starmap(asks_for_workers, arguments))):
            options, left_out = dataclasses.replace(options, workers="auto"), False
        left_to_us = left_out or options.workers == "auto"
        may_stay = options.executor in ("auto", "process") and not (options.worker_gpus or for_workers)
        if left_to_us and may_stay and _is_bound_to_this_process(dataset):
            options, left_out = dataclasses.replace(options, workers=0), False
        vars(self).update(_attributes(options))
        timeout = 0 if timeout is None else timeout
        Options(timeout=timeout)
        check_function("collate_fn", collate_fn)
        check_function("worker_init_fn", worker_init_fn)
        if prefetch_factor is not None:
            check_count("prefetch_factor", prefetch_factor, 0)
        _check_dataset(dataset, shuffled=bool(shuffle) and sampler is None and batch_sampler is None)
        for name, order in (("sampler", sampler), ("batch_sampler", batch_sampler)):
            if order is not None and not any(hasattr(type(order), each) for each in ("__iter__", "__getitem__")):
                raise TypeError(f"{name} must be an iterable of indices, not {order!r}.")
        if generator is not None and not isinstance(generator, torch.Generator):
            raise TypeError(f"generator must be like torch.Generator().manual_seed(0), not {generator!r}.")
        if device is None and isinstance(num_workers, WorkerCount):
            device = num_workers.device  # Lightning rebuilds a subclass from torch's arguments alone.
        device = torch.device(device) if type(device) is int else device
        copies.check(device)
        if device is not None:
            vars(self).update(device=device, _stoker_has_device=True)
        if "workers" in others:
            raise TypeError("This loader's worker count is called num_workers, as in torch, not workers.")
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            WorkerCount(options, left_out),
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
            **others,
        )
        epochs.fitted(self, options)

    def __setattr__(self, name: str, value: Any) -> None:
        """Keep the options and the device in ``num_workers`` current: that is all that Accelerate copies."""
        count = vars(self).get("num_workers")
        current, left_out = getattr(count, "options", _DEFAULTS), _is_left_out(count)
        # Unless the argument was given, a ``device`` attribute is a subclass's, for purposes of its own.
        device = (value if name == "device" else self.device) if "_stoker_has_device" in vars(self) else None
        if name == "num_workers":
            value = WorkerCount(_carried_by(value, current), _is_left_out(value), device)
            vars(self).update(_attributes(value.options))
        elif count is not None and ((asks := left_out and asks_for_workers(name, value)) or name in _CARRIED):
            changes = ({name: value} if name in _OWN_OPTIONS else {}) | ({"workers": "auto"} if asks else {})
            options = dataclasses.replace(current, **changes)
            vars(self)["num_workers"] = WorkerCount(options, left_out and not asks, device)
        super().__setattr__(name, value)

    def check_worker_number_rationality(self) -> None:
        """More workers than cores is right for loading that waits on I/O, so torch's warning is left out."""

    def _stoker_data(self) -> tuple[Any, bool]:
        return self.dataset, False

    def _identity(self) -> dict[str, Any]:
        if (stream := stream_of(self)) is not None:
            return states.identity(stream.pipeline)
        indexed = isinstance(self.dataset, Sized) and not isinstance(self.dataset, data.IterableDataset)
        batch_size = getattr(internals.index_sampler(self), "batch_size", None)
        return {
            "loader type": "stoker.torch.DataLoader",
            "dataset length": len(self.dataset) if indexed else None,  # type: ignore[arg-type]
            "batch size": batch_size if type(batch_size) is int else None,
            "shuffle": isinstance(self.sampler, data.RandomSampler),
            "seeding": self.seeding,
            "reseed_generators": self.reseed_generators or None,
        }

    @property
    def _stoker_session(self) -> epochs.TorchSession:
        return session_of(self, epochs.TorchSession)

    def _to_save(self, saved: State | None, view: View | None) -> State:
        if stream_of(self) is not None:
            from stoker.torch import streaming

            return saved or streaming.unstarted(self)
        if saved is None:
            saved = State({})
            SamplerOrder(self).save(saved)
            if self.num_workers.options.workers == 0:  # type: ignore[attr-defined]
                epochs.save_unread_iterable(self, saved)
        elif view is not None:
            saved = dataclasses.replace(saved, order={**saved.order, "trainer": lightning.save_generators()})
        return saved

    def _take_over(self, saved: State | None) -> None:
        if saved is not None and stream_of(self) is None:
            SamplerOrder(self).take_over(saved)
            if trainer := saved.order.pop("trainer", None):
                lightning.restore_generators(trainer, same_rank=saved.order["rank"][0] == ranks.current().rank)


def _attributes(options: Options) -> dict[str, Any]:
    """Only ``num_workers`` tells whether ``worker_gpus`` was given."""
    return {name: getattr(options, name) for name in _OWN_OPTIONS} | {"worker_gpus": bool(options.worker_gpus)}


def _check_dataset(dataset: Any, *, shuffled: bool) -> None:
    if isinstance(dataset, type) and issubclass(dataset, data.Dataset):
        raise TypeError(f"dataset must be an instance, not the class {dataset.__name__} itself.")
    if is_stream(dataset) and shuffled:
        raise ValueError("A stream shuffles itself. Pass stream.shuffle(), and leave out shuffle=True.")
    if is_stream(dataset) or isinstance(dataset, data.IterableDataset):
        return
    if not (hasattr(dataset, "__getitem__") or hasattr(dataset, "__getitems__")):
        raise TypeError(
            f"dataset must have __getitem__ or be an IterableDataset; a {type(dataset).__name__} is neither. "
            "stoker.Loader takes any iterable."
        )
    if shuffled and not isinstance(dataset, Sized):
        raise TypeError(f"shuffle=True needs a dataset with a length, but {type(dataset).__name__} has no len().")
    if shuffled and len(dataset) == 0:
        raise ValueError("shuffle=True needs samples, but the dataset is empty (num_samples=0).")


def _is_bound_to_this_process(value: Any, depth: int = 4) -> bool:
    """Tensors on a device or in an autograd graph load under torch's default of no workers, and in no worker."""
    if isinstance(value, torch.Tensor):
        return not value.is_cpu or value.requires_grad
    if type(value) in (list, tuple, dict):
        parts = itertools.islice(value.values() if type(value) is dict else value, 8)
        return depth > 0 and any(_is_bound_to_this_process(part, depth - 1) for part in parts)
    if isinstance(value, data.Dataset):
        return depth > 0 and any(_is_bound_to_this_process(part, depth - 1) for part in vars(value).values())
    return False


def _is_left_out(num_workers: Any) -> bool:
    return num_workers is LEFT_OUT or getattr(num_workers, "left_out", False)


def _carried_by(num_workers: Any, otherwise: Options) -> Options:
    if isinstance(num_workers, WorkerCount):
        return num_workers.options
    check_count("num_workers", num_workers, 0, auto=True)
    return dataclasses.replace(otherwise, workers=num_workers if num_workers == "auto" else int(num_workers))
