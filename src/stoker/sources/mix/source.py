"""``Mix``: several sources as one, in set proportions."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Iterable, Iterator, Sequence, Sized
from fractions import Fraction
from typing import Any

import numpy as np

from stoker.common import dtypes, exact, trees
from stoker.common.checks import check_count, checked_weights
from stoker.engine.random import seeds
from stoker.sources import batch_transforms
from stoker.sources.base import Permute, Reading, Rows, Shuffle, Source, files_digest_of, has_fields, makes_batches
from stoker.sources.mix.order import Interleaving, MixShuffle, RowCycle
from stoker.transport import arena

_MOST_ROWS = 1 << 48


class Mix(batch_transforms.TransformsBatches):
    """One indexable source made of several, in which every stretch of rows holds each in proportion to its weight.

    A source repeats no row until it has given all. ``stoker.Loader(shuffle=True)`` keeps the proportions in each
    batch, while other loaders' samplers keep them only on average. A source's own ``state_dict`` and a table's block
    shuffle are not used. For streams, there is :func:`stoker.mix`.

    Args:
        sources: Anything with ``__len__`` and ``__getitem__``. Their samples must have the same structure. Give them
            the same types too: a batch takes the common type of its rows, and is refused if that would change a
            value. If all are built-in sources, each makes its part of a batch in one call.
        weights: Each source's share of the rows. They need not add up to 1.
        seed: Decides the order of each source's rows, and which are chosen if not all fit. Every epoch has the same
            rows, so change the seed for others.
        length: The number of rows, up to 2**48. By default it is the least in which every row of every source with
            a weight comes, so the other sources repeat.
    """

    def __init__(self, sources: Iterable[Any], weights: Iterable[float], seed: int = 0, *, length: int | None = None):
        self.sources, self.weights = _checked(sources, weights)
        check_count("seed", seed, 0)
        if length is not None:
            check_count("length", length, 1)
        self._seed = int(seed)
        sizes = [len(source) for source in self.sources]
        self.counts = _row_counts(sizes, self.weights, None if length is None else int(length))
        """How many rows each source gives."""
        self._length = sum(self.counts)
        if self._length > _MOST_ROWS:
            raise ValueError(
                f"The mixture would have {self._length:.3g} rows, and the limit is {_MOST_ROWS:.3g}. "
                "Raise the smallest weight, or pass length=."
            )
        self._pattern = Interleaving(self.counts, seeds.digest("mix", self._seed))
        self._walks = [RowCycle(size, seeds.digest("walk", self._seed, at)) for at, size in enumerate(sizes)]
        self._used = [source for source, count in zip(self.sources, self.counts, strict=True) if count]
        self.whole_batches = all(map(makes_batches, self._used))
        self.runs_user_code = not self.whole_batches or any(source.runs_user_code for source in self._used)
        if self.whole_batches and type(self).batch is Mix.batch and all(source.row_bytes for source in self._used):
            self.row_bytes = max(source.row_bytes for source in self._used)
        if self.whole_batches and (shared := batch_transforms.shared_by(self._used)) is not None:
            self._batch_transform = shared

    def __len__(self) -> int:
        return self._length

    def locate(self, index: int) -> tuple[int, int]:
        """Return the number of the source that ``mix[index]`` comes from, and its index in that source."""
        number, turn = self._pattern.turn_at(int(self.checked([index])[0]))
        return number, self._walks[number].row(turn)

    def sample(self, row: int) -> Any:
        number, turn = self._pattern.turn_at(row)
        return self.sources[number][self._walks[number].row(turn)]

    def batch(self, rows: Rows, reading: Reading) -> Any:
        if not self.whole_batches:
            return [self.sample(row) for row in rows.tolist()]
        parts, places, numbers = [], [], []
        for number, positions, turns in self._pattern.split(rows):
            part = _PartialReading(self._walks[number].rows(turns), reading, positions)
            part.is_part = self._batch_transform is not None
            batch = self.sources[number].batch(part.rows, part)
            if len(kept := part.kept()):
                parts.append(batch)
                places.append(kept)
                numbers.append(number)
        if not parts:
            return None if len(rows) else self._used[0].batch(rows, reading)
        if len(parts) == 1:
            return self._transformed(parts[0], reading)
        if sum(map(len, places)) < len(rows):
            remaining = np.sort(np.concatenate(places))
            places = [remaining.searchsorted(each) for each in places]
        return self._transformed(_merge(places, numbers, parts), reading)

    def prepare(self) -> None:
        for source in self._used:
            source.prepare()

    def files_digest(self) -> str | None:
        return files_digest_of(self._used)

    def as_torch(self, batch: Any) -> Any:
        return self._used[0].as_torch(batch)

    @property
    def shuffle_name(self) -> str:
        return f"a mixture of {list(self.counts)} rows with seed {self._seed}"

    def shuffle(self, permute: Permute) -> Shuffle:
        return MixShuffle(self._pattern, self.counts, permute)

    def __repr__(self) -> str:
        """Grain compares it with the one in a checkpoint, so it holds no address."""
        names = [repr(each) if isinstance(each, Source) else f"{len(each):,} rows" for each in self.sources]
        return f"Mix([{', '.join(names)}], {list(self.weights)}, seed={self._seed}, length={self._length})"


def _checked(sources: Any, weights: Any) -> tuple[tuple[Any, ...], tuple[float, ...]]:
    sources, weights = checked_weights("Mix", "source", sources, weights)
    for at, (source, weight) in enumerate(zip(sources, weights, strict=True)):
        if isinstance(source, (str, bytes)) or not (isinstance(source, Sized) and hasattr(source, "__getitem__")):
            raise TypeError(
                f"sources[{at}] is a {type(source).__name__}, but Mix needs sources with __len__ and __getitem__."
            )
        if weight and not len(source):
            raise ValueError(f"sources[{at}] is empty. Leave it out, or give it a weight of 0.")
    return sources, weights


def _row_counts(sizes: Sequence[int], weights: Sequence[float], length: int | None) -> tuple[int, ...]:
    exact = [Fraction(repr(weight)) for weight in weights]  # 0.1 stands for a tenth.
    total = sum(exact)
    shares = [weight / total for weight in exact]
    if length is None:
        longest = max(size / share for size, share in zip(sizes, shares, strict=True) if share)
        return tuple(round(share * longest) for share in shares)
    counts = [math.floor(share * length) for share in shares]
    for at in sorted(range(len(counts)), key=lambda at: counts[at] - shares[at] * length)[: length - sum(counts)]:
        counts[at] += 1
    return tuple(counts)


class _PartialReading(Reading):
    """One source's rows of a batch. It reports to the batch's own ``Reading``, under the mixture's row numbers."""

    def __init__(self, rows: Rows, whole: Reading, positions: Rows) -> None:
        super().__init__(rows, None, whole.threads)
        self._whole = whole
        self._positions = positions
        self._skipped: list[int] = []

    @property
    def rng(self) -> np.random.Generator:
        return self._whole.rng

    def positions(self, among: Iterable[int] | None = None) -> Iterator[int]:
        for position in range(len(self.rows)) if among is None else among:
            if list(self._whole.positions([int(self._positions[position])])):
                yield position
            else:
                self._skipped.append(position)

    def fail(self, position: int, error: Exception) -> None:
        self._whole.fail(int(self._positions[position]), error)
        self._skipped.append(position)

    def kept(self) -> Rows:
        return np.delete(self._positions, self._skipped) if self._skipped else self._positions


def _merge(places: list[Rows], numbers: list[int], parts: Sequence[Any], path: str = "") -> Any:
    """One batch from the ``parts`` that the sources with these ``numbers`` made, with their rows at ``places``."""
    first, size = parts[0], sum(map(len, places))
    for number, part in zip(numbers[1:], parts[1:], strict=True):
        if _structure(part) != _structure(first):
            raise ValueError(
                f"sources[{numbers[0]}] and sources[{number}] cannot be in one batch: sample{path} is "
                f"{_describe(first)} in one and {_describe(part)} in the other. Give them the same settings."
            )
    if isinstance(first, np.ndarray):
        merged = exact.room_for(
            parts, (size, *first.shape[1:]), f"In the sources of the Mix, sample{path}", arena.empty
        )
        for part, where in zip(parts, places, strict=True):
            merged[where] = part
        return merged
    if has_fields(first):
        return trees.join(functools.partial(_merge, places, numbers), parts, path)
    order = np.argsort(np.concatenate(places))
    if isinstance(first, list):
        joined = [sample for part in parts for sample in part]
        return [joined[at] for at in order.tolist()]
    whole = sys.modules["torch"].cat(parts)  # Only a TensorDict is left.
    return dtypes.unchanged(whole, parts, f"In the sources of the Mix, sample{path}")[order]


def _structure(part: Any) -> Any:
    if isinstance(part, np.ndarray):
        return np.ndarray, part.shape[1:]
    return type(part), has_fields(part) and dict(trees.items(part)).keys()


def _describe(part: Any) -> str:
    if isinstance(part, np.ndarray):
        return f"an array of shape {part.shape[1:]}"
    if isinstance(part, (dict, tuple)):
        return f"a dict of {list(part)}" if isinstance(part, dict) else f"a tuple of {len(part)}"
    return "a Python object" if isinstance(part, list) else f"a {type(part).__name__}"
