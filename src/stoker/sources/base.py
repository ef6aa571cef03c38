"""``Source``: the base class of data that gives the loaders a finished batch for a list of rows."""

from __future__ import annotations

import abc
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeGuard, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from stoker.common import dtypes, objects, trees
from stoker.common.text import short
from stoker.engine.random import seeds
from stoker.engine.task import Skipped
from stoker.engine.worker.step import NothingLeft, Step

Rows = NDArray[np.int64]
Shuffle = Callable[[Rows], Rows]
"""One epoch's order: the row at each position."""
Permute = Callable[[int, Any], Shuffle]
"""Given a size and a name, a permutation that is keyed by the loader's seed and epoch."""
_WRAPPERS = ("Subset", "ConcatDataset", "StackDataset")


@runtime_checkable
class Foresight(Protocol):
    """A shuffle that can tell which stretches of rows to fetch from disk ahead of their use."""

    def upcoming(self, own: range, step: range, *, first: bool) -> list[range]:
        """``step`` is all ranks' positions in one step, and ``own`` this rank's. ``first``: nothing is fetched yet."""


class Foreseen(list[int]):
    """A batch's rows, with the stretches of rows to pass to ``Source.expect``."""

    upcoming: Sequence[range] = ()


class Reading:
    """The second argument of ``Source.batch``: the batch's random generator, and a way to report bad rows."""

    def __init__(self, rows: Rows, step: Step | None = None, threads: int = 1) -> None:
        self.rows = rows
        self.threads = threads
        """How many cores this call may use."""
        self.foreseen = False
        """Whether ``Source.expect`` was told of these rows."""
        self.is_part = False
        """True if the caller applies the source's transform of whole batches itself, to more rows than these."""
        self.refills = step is not None and step.fills
        """True if a batch that lacks a row is thrown away, and made again from the good ones."""
        self._step = step
        self._rng: np.random.Generator | None = None

    @property
    def rng(self) -> np.random.Generator:
        """The batch's own NumPy generator, which gives the same numbers at any number of workers.

        Outside stoker's loaders it is seeded from NumPy's global generator.
        """
        if self._rng is None:
            seed = np.random.randint(1 << 62) if self._step is None else self._step.private_seed(self.rows)
            self._rng = np.random.default_rng(seed)
        return self._rng

    def positions(self, among: Iterable[int] | None = None) -> Iterator[int]:
        """Yields the positions in ``rows`` to read, for a source that reads row by row.

        Loop over it so that a crash or a stall can name its row, and the batch can be cancelled. It leaves out the rows
        that the loader has decided to skip.

        Args:
            among: Only these positions. By default, all.
        """
        step = self._step
        for position in range(len(self.rows)) if among is None else among:
            if step is not None and position in step.excluded:
                step.skipped.append(Skipped(short(int(self.rows[position])), step.excluded[position]))
                continue
            if step is not None:
                step.now_reading(position)
            yield position

    def fail(self, position: int, error: Exception) -> None:
        """Report that the row at ``position`` is bad.

        It raises ``error``. Under ``on_error="skip"`` it returns instead, and you must leave that row out of the batch.
        """
        if self._step is None:
            raise error
        self._step.fail_sample(int(self.rows[position]), error)


class Source(abc.ABC):
    """The base class of data that is read a whole batch at a time. To write your own, define ``__len__`` and ``batch``.

    ``stoker.Loader`` and ``stoker.torch.DataLoader`` call ``batch`` once for each batch and collate nothing. They read
    sample by sample instead if they are given a transform or a collate function, or if the subclass overrides
    ``__getitem__``. ``source[i]`` is a sample and ``source[[i, j]]`` a batch, so any other loader can read it too.

    By default the workers are threads, which call ``batch`` on one object at the same time. So it must be thread-safe,
    spend most of its time outside the GIL, and draw random numbers only from ``reading.rng``.
    """

    runs_user_code = False
    """Set it to True if ``batch`` is not thread-safe, holds the GIL or uses global random generators. The workers are
    then processes, and the global generators are seeded.
    """
    whole_batches = True
    """False if ``batch`` only lists the samples. Loaders then read them one by one and collate them."""
    row_bytes = 0
    """A row's size in bytes. If it is set, a loader may make several small batches in one call and cut them apart. So
    set it only if a batch is an array or dicts of arrays, and a row is the same whenever it is read.
    """

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def batch(self, rows: Rows, reading: Reading) -> Any:
        """Make one batch.

        Args:
            rows: An int64 array of valid row numbers. It may repeat a row, or be empty.
            reading: This call's :class:`~stoker.sources.base.Reading`.

        Returns:
            A NumPy array with one entry for each row, a list of other objects, or any nesting of those in dicts,
            tuples, named tuples and dataclasses. The caller may change and keep them, so return no view of your data.
        """

    def sample(self, row: int) -> Any:
        """One row. By default it is taken out of a batch of one."""
        rows = np.array([row], np.int64)
        return row_of(self.batch(rows, Reading(rows)), 0)

    def prepare(self) -> None:  # noqa: B027
        """Load what every worker needs. It is called in the trainer's process, each time before workers start."""

    def shuffle(self, permute: Permute) -> Shuffle | None:
        """An order for ``stoker.Loader(shuffle=True)`` to use in place of a uniform permutation."""
        return None

    @property
    def shuffle_name(self) -> str | None:
        """Describes that order. A saved state holds it, and is refused by a source that gives another."""
        return None

    def expect(self, upcoming: Sequence[range]) -> None:  # noqa: B027
        """These rows will be read soon. It is called only if the source's own shuffle is a ``Foresight``."""

    def files_digest(self) -> str | None:
        """A text that identifies the contents of the source's files and is the same for copies of them, or None.

        A state that was saved within an epoch is refused by a source that gives another.
        """
        return None

    def as_torch(self, batch: Any) -> Any:
        """What torch's default collate would have made of the samples."""
        if not has_fields(batch):
            return dtypes.column_to_torch(batch)
        fields = [self.as_torch(field) for _, field in trees.items(batch)]
        return fields if type(batch) is tuple else trees.rebuild(batch, fields)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            index = np.arange(*index.indices(len(self)))
        if np.ndim(index):
            rows = self.checked(index)
            return self.batch(rows, Reading(rows))
        return self.sample(int(self.checked([operator.index(index)])[0]))

    def checked(self, indices: Any) -> Rows:
        """One bounds check for the batch. Negative indices count from the end."""
        rows, length = np.asarray(indices), len(self)
        if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
            raise TypeError(f"{type(self).__name__} takes an integer or a list of integers, not {short(indices)}.")
        low, high = (int(rows.min()), int(rows.max())) if rows.size else (0, -1)
        if low < -length or high >= length:
            raise IndexError(f"{type(self).__name__} has {length} rows, and no row {high if high >= length else low}.")
        rows = rows.astype(np.int64, copy=False)
        return np.where(rows < 0, rows + length, rows) if low < 0 else rows

    def load(self, indices: Sequence[int] | Rows, step: Step, threads: int) -> Any:
        """``batch`` as the engine calls it: with checked indices, and counting the samples that are kept."""
        rows, skipped = self.checked(indices), len(step.skipped)
        reading = Reading(rows, step, threads)
        if type(indices) is Foreseen:
            reading.foreseen = True
            self.expect(indices.upcoming)
        batch = self.batch(rows, reading)
        kept = len(rows) - (len(step.skipped) - skipped)
        if len(rows) and not kept:
            raise NothingLeft
        if step.fills and kept < len(rows):
            bad, step.excluded = {each.sample for each in step.skipped[skipped:]}, {}
            if good := [row for row in rows.tolist() if short(row) not in bad]:
                return self.load(np.resize(good, len(rows)), step, threads)
        step.samples += kept
        return batch


def makes_batches(source: Any) -> TypeGuard[Source]:
    """True if a loader may call ``batch``. That would bypass a subclass's own ``__getitem__``."""
    return isinstance(source, Source) and source.whole_batches and type(source).__getitem__ is Source.__getitem__


def files_digest_of(datasets: Iterable[Any]) -> str | None:
    """One digest of the files of all sources among ``datasets``, also those inside torch's wrappers."""
    digests = []
    for dataset in datasets:
        held = objects.attributes_of(dataset)
        inner = [held["dataset"]] if "dataset" in held else held.get("datasets")
        if isinstance(dataset, Source):
            digests.append(dataset.files_digest())
        elif type(inner) in (list, tuple, dict) and any(base.__name__ in _WRAPPERS for base in type(dataset).__mro__):
            digests.append(files_digest_of(inner.values() if type(inner) is dict else inner))
    return f"{seeds.digest(digests):016x}" if any(digests) else None


def has_fields(batch: Any) -> bool:
    """True if this part of a batch is a container of fields. A list or a TensorDict is not: it holds the rows."""
    if isinstance(batch, (np.ndarray, list)):
        return False
    return isinstance(batch, (dict, tuple)) or (trees.is_container(batch) and not trees.is_tensordict(batch))


def row_of(batch: Any, at: int) -> Any:
    if not has_fields(batch):
        return batch[at]
    return trees.rebuild(batch, [row_of(field, at) for _, field in trees.items(batch)])
