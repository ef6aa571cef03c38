"""``TokenShards``: rows of tokens for a language model, from memory-mapped files."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from stoker.common.checks import check_choice, check_count, check_flag
from stoker.engine.random import seeds
from stoker.sources import caches
from stoker.sources.base import Reading, Rows, Source
from stoker.sources.identity import Files
from stoker.sources.tokens import files, index, losses, megatron
from stoker.sources.tokens.files import PathLike, TokenFile, integer_dtype
from stoker.sources.tokens.rows import RowReader, check_shard_count
from stoker.transport import arena

_PACKINGS = ("bos", "stream", "best_fit")
_TOKENS_AT_ONCE = 1 << 19
"""A larger batch is made in parts, whose temporary arrays stay in the CPU's cache."""
_JOINED_AT_ONCE = 1 << 16
"""Best fit needs two int64 places for each token."""
_INT32 = np.dtype(np.int32)
_CURE = "Make a new TokenShards."
# These equal plain values, but ``is`` tells them from the same value passed by the user.
_DEFAULT_PACKING = type("Default", (str,), {})("bos")
_DEFAULT_BOS = type("Default", (int,), {})(50256)


class TokenShards(Source):
    """Rows of ``seq_len + 1`` tokens from memory-mapped files: ``row[:-1]`` is the input, and ``row[1:]`` the target.

    It needs only NumPy, and is also an ordinary dataset for torch and Grain. A row is never padded and never spans
    shards, so each shard's incomplete last row is dropped. Small batches from ``stoker.Loader`` may be views of one
    array of up to 2 MiB, so copy a batch that you keep for long.

    Args:
        paths: A file, a folder, a glob or a list of them. The files are llm.c shards, ``.npy`` files, tokens without
            a header, or Megatron's pairs of ``.bin`` and ``.idx``, by either name or their prefix. A folder gives all
            its ``.bin`` and ``.npy`` files, sorted by name, including any validation shards.
        seq_len: The length of the model's input. A row has one token more.
        packing: How rows are made. All but ``"stream"`` drop any tokens before a shard's first ``bos_id``.

            - ``"bos"``, the default, begins each row with a document, and drops the rest of the document that
              overflows it. If ``packing`` is left out and 20% or more of the tokens are dropped, it warns.
            - ``"stream"`` takes consecutive slices that overlap by one token, and drops nothing else.
            - ``"best_fit"`` chooses among 16,384 neighbouring documents to fill each row. A document longer than a
              row gives only its first row. Of the others' tokens, under 2% are dropped, unless the shard is tiny.
              Where more would be, the rest of a cut document goes into another row, behind a ``bos_id`` of its own.

        bos_id: The token that begins each document, by default GPT-2's 50256. One that looks wrong gets a warning.
            It is not used for Megatron's pairs, whose ``.idx`` lists the documents, and to which no token is added.
        dtype: The integer type of the rows, int32 by default. torch's and JAX's types work too. A token that does
            not fit is an error.
        file_dtype: The type of the tokens in files without a header, such as nanoGPT's ``"uint16"``. The default is
            ``dtype``, if that is given. A Megatron ``.bin`` that is passed with its own type is read without its
            ``.idx``; pass the prefix to avoid that.
        segment_ids: Whether to number each row's documents from 1. A sample is then a dict of ``"tokens"`` and an
            int32 array of this name.
        positions: Likewise, whether to count each document's tokens from 0, starting again in each row.
        cache_dir: Where the indexes of rows are kept. The default is ``~/.cache/stoker/tokens``, and follows
            ``XDG_CACHE_HOME``. Machines may share it, unless each has its own copy of the shards.
    """

    def __init__(
        self,
        paths: PathLike | Iterable[PathLike],
        seq_len: int,
        packing: Literal["bos", "stream", "best_fit"] = _DEFAULT_PACKING,
        bos_id: int = _DEFAULT_BOS,
        *,
        dtype: Any = None,
        file_dtype: Any = None,
        segment_ids: bool = False,
        positions: bool = False,
        cache_dir: PathLike | None = None,
    ) -> None:
        check_count("seq_len", seq_len, 1)
        check_count("bos_id", bos_id, 0)
        check_flag("segment_ids", segment_ids)
        check_flag("positions", positions)
        check_choice("packing", packing, _PACKINGS)
        self._recipe = index.RowFormat(str(packing), int(seq_len) + 1, int(bos_id))
        self._dtype = _INT32 if dtype is None else integer_dtype("dtype", dtype)
        self._certain = file_dtype is not None
        self._file_dtype = None if dtype is None else self._dtype
        if file_dtype is not None:
            self._file_dtype = integer_dtype("file_dtype", file_dtype)
        self._extras = [name for name, wanted in (("segment_ids", segment_ids), ("positions", positions)) if wanted]
        if type(self).batch is TokenShards.batch:  # A subclass's batches may not be fit to cut apart.
            self.row_bytes = self._recipe.width * (self._dtype.itemsize + _INT32.itemsize * len(self._extras))
        self._cache = None if cache_dir is None else os.path.abspath(os.path.expanduser(cache_dir))
        self.paths = tuple(files.find(paths, self._file_dtype, certain=self._certain))
        self._stoker_files = Files(_CURE)
        self._open(None)
        scanned = [at for at, path in enumerate(self.paths) if not megatron.is_index(path)]
        warned = False
        if scanned and (packing != "stream" or self._extras):
            path, tokens = self.paths[scanned[0]], self._rows.tokens_of(scanned[0])
            warned = losses.check_bos(path, tokens, int(bos_id), self.dropped_fraction, left_out=bos_id is _DEFAULT_BOS)
        if packing is _DEFAULT_PACKING and not warned:
            losses.check_default_packing(self.dropped_fraction)

    def _open(self, expected: list[tuple[int, int]] | None) -> None:
        check_shard_count(len(self.paths), 1 + (bool(self._extras) and any(map(megatron.is_index, self.paths))))
        shards = [
            files.inspect(self._stoker_files, path, self._file_dtype, certain=self._certain) for path in self.paths
        ]
        if not self._certain:
            _check_headerless(shards)
        self._contents = [(shard.tokens, shard.sample) for shard in shards]
        for shard, now, before in zip(shards, self._contents, expected or self._contents, strict=True):
            if now != before:
                raise self._stoker_files.changed(shard.path)
        cache = self._cache or caches.default_folder("tokens")
        self._rows = RowReader(self._stoker_files, shards, self._recipe, cache, marks=bool(self._extras))
        self._length = int(self._rows.ends[-1])
        self._may_overflow = not all(np.can_cast(shard.dtype, self._dtype) for shard in shards)
        if not self._length:
            raise ValueError(
                f"No row of {self._recipe.width:,} tokens can be made from {self._names()}, with "
                f"{self.total_tokens:,} tokens in all. A row never spans shards; lower seq_len."
            )

    @property
    def total_tokens(self) -> int:
        """How many tokens the shards hold."""
        return sum(tokens for tokens, _ in self._contents)

    @property
    def dropped_tokens(self) -> int:
        """How many of the shards' tokens are in no row."""
        return self.total_tokens - int(self._rows.kept)

    @property
    def dropped_fraction(self) -> float:
        """The share of the tokens that are in no row. ``print(source)`` and the loader's report show it too."""
        return self.dropped_tokens / self.total_tokens

    def __len__(self) -> int:
        return self._length

    def files_digest(self) -> str:
        return self._stoker_files.digest()

    def prepare(self) -> None:
        self._stoker_files.check_mapped(everything=True)

    def batch(self, rows: Rows, reading: Reading) -> Any:
        self._stoker_files.check_mapped()
        shape = (len(rows), self._recipe.width)
        tokens = arena.empty(shape, self._dtype)
        extras = {name: arena.empty(shape, _INT32) for name in self._extras}
        at_once = (_JOINED_AT_ONCE if self._recipe.packing == "best_fit" else _TOKENS_AT_ONCE) // shape[1] or 1
        for start in range(0, len(rows), at_once):
            part = slice(start, start + at_once)
            tokens[part] = stored = self._rows.read(rows[part])
            if self._may_overflow:
                self._check_fit(stored, rows[part])
            if extras:
                mark_documents(
                    self._rows.starts(rows[part], stored), {name: each[part] for name, each in extras.items()}
                )
        return {"tokens": tokens, **extras} if extras else tokens

    def _check_fit(self, stored: NDArray[Any], rows: Rows) -> None:
        limits = np.iinfo(self._dtype)
        if int(stored.max()) > limits.max or (stored.dtype.kind == "i" and int(stored.min()) < limits.min):
            row, column = np.argwhere(stored.astype(self._dtype) != stored)[0]
            path = self.paths[self._rows.ends.searchsorted(rows[row], "right")]
            raise ValueError(
                f"{path} holds the token {stored[row, column]}, too large for {self._dtype}. Widen dtype=."
            )

    def _names(self) -> str:
        first, others = os.path.basename(self.paths[0]), len(self.paths) - 1
        return f"{first} and {others:,} more" if others else first

    def __repr__(self) -> str:
        """Grain compares it with the one in a checkpoint, so it holds nothing that differs between machines."""
        packing, width, bos_id = self._recipe
        return (
            f"TokenShards({self._names()}, seq_len={width - 1}, packing={packing!r}, bos_id={bos_id}: "
            f"{self._length:,} rows, {self.dropped_fraction:.1%} of {self.total_tokens:,} tokens dropped, "
            f"contents {seeds.digest(self._contents) >> 31:08x})"
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_rows"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_stoker_files": Files(_CURE), **state})
        self._open(self._contents)
        if self._length != state["_length"]:
            raise self._stoker_files.changed(self._names())


def _check_headerless(shards: list[TokenFile]) -> None:
    """If shards with headers hold another type, ``dtype`` was meant for the output, not for headerless files."""
    bare = next((shard for shard in shards if shard.headerless), None)
    other = bare and next((shard for shard in shards if shard.dtype != bare.dtype), None)
    if bare and other:
        raise ValueError(
            f"{bare.path} has no known magic number, unlike {other.path}. "
            'If it is tokens without a header, pass their type, such as file_dtype="uint16".'
        )


def mark_documents(is_start: NDArray[np.bool_], out: dict[str, NDArray[Any]]) -> None:
    is_start[:, 0] = True
    starts = np.flatnonzero(is_start)
    lengths = np.diff(starts, append=is_start.size)
    if "positions" in out:
        counted = np.arange(is_start.size, dtype=_INT32)
        np.subtract(counted, starts.astype(_INT32).repeat(lengths), out=out["positions"].reshape(-1))
    if "segment_ids" in out:
        first_of_row = starts.searchsorted(starts - starts % is_start.shape[1])
        numbers = np.arange(1, len(starts) + 1) - first_of_row
        out["segment_ids"].reshape(-1)[:] = numbers.astype(_INT32).repeat(lengths)
