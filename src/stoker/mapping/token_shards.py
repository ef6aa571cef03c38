"""Write a stream of documents as token shards, so that the same call goes on after a crash.

A shard is listed in the folder's record before it appears, and appears whole. So a listed shard that is there is done.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import json
from collections.abc import Generator
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from stoker.common.checks import check_count, check_flag
from stoker.common.files import create_synced, replacing, target_of
from stoker.common.progress import ProgressBar
from stoker.engine.options import AllOptions, Options, takes, with_defaults
from stoker.engine.skips import SkipGuard
from stoker.engine.task import Skipped
from stoker.errors import ShardError, StateError, warn
from stoker.mapping import arguments, fingerprint, folders, reading
from stoker.sources.identity import Files
from stoker.sources.tokens import files
from stoker.streams.description import Stream
from stoker.streams.epoch import Runtime
from stoker.streams.packing import ids_of
from stoker.streams.pipeline import Pipeline

if TYPE_CHECKING:
    from typing_extensions import Unpack

FORMAT = 1
_RECORD, _LOCK = "tokens.json", "tokens.lock"
_ROWS_AT_ONCE = 256
_MOST = 2**31 - 1
_ID = np.dtype(np.int32)


class _Entry(NamedTuple):
    """A shard, and where the next begins."""

    tokens: int
    skipped: int
    next_row: int | None
    """None for the last."""
    cursor: Any


@takes(AllOptions)
def write_token_shards(
    stream: Stream,
    folder: str | PathLike[str],
    shard_tokens: int = 100_000_000,
    *,
    bos_id: int | None = None,
    dtype: Any = None,
    new_fingerprint: str | None = None,
    progress: bool = True,
    **options: Unpack[AllOptions],
) -> list[Path]:
    """Write a stream's documents, in order, as shards for :class:`stoker.sources.TokenShards`.

    After a crash or a full disk, the same call keeps the finished shards and writes the rest. The shards are the same
    byte for byte at any number of workers, if the stream's stages give the same rows each time. A second process that
    names the same folder waits for the first.

    Args:
        stream: Each row is a list or array of token ids, or a dict with them as ``"input_ids"`` or ``"tokens"``. The
            stream must end, and must not use ``pack`` or ``bucket``.
        folder: Where ``tokens-000000.bin`` and the following shards are written, in llm.c's format.
        shard_tokens: The most tokens in a shard. Documents stay whole, so a longer one gets a shard to itself. One
            shard at a time is in memory, at 4 bytes a token.
        bos_id: A token to put before each document.
        dtype: ``"uint16"`` or ``"uint32"``. By default, each shard has the smaller one that holds its tokens.
        new_fingerprint: Stands in for what the hash of the call cannot read or see, as in :func:`stoker.map`.
        progress: Whether to show a bar on stderr.
        **options: The engine options that apply, see :class:`~stoker.engine.options.Options`. They are for the
            workers that run the stream's stages. ``on_error="skip"`` leaves out bad rows and damaged input shards.

    Returns:
        The paths of the shards.

    Raises:
        FileExistsError: The folder has ``.bin`` files that another call wrote.
    """
    if not isinstance(stream, Stream):
        raise TypeError(f"The stream comes first, not a {type(stream).__name__}. stoker.stream() makes one of a list.")
    chosen, path = Options(**with_defaults("write_token_shards", options)), arguments.local_path("folder", folder)
    if path is None:
        raise TypeError("folder must be a path, not None.")
    reading.check("write_token_shards", stream.pipeline, chosen)
    if stream.pipeline.groups:
        raise ValueError("Token shards hold documents, which TokenShards packs as it reads. Drop pack and bucket.")
    check_flag("progress", progress)
    stored = None if dtype is None else files.stored_dtype(dtype).name
    largest = min(_MOST, np.iinfo(stored or _ID).max)
    size, bos = _checked("shard_tokens", shard_tokens, 1, _MOST), b""
    if bos_id is not None:
        bos = _ID.type(_checked("bos_id", bos_id, 0, largest)).tobytes()
    identity = (new_fingerprint, reading.identity(stream.pipeline), size, bos, stored)
    key = (fingerprint.key_of(*identity, trusted=new_fingerprint is not None) or fingerprint.Key.random()).whole
    pipeline = reading.finished_in_blocks(stream.pipeline, functools.partial(_document, bos, largest), "ids")
    (path / folders.HIDDEN).mkdir(parents=True, exist_ok=True)
    with open(path / folders.HIDDEN / _LOCK, "ab") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)  # Unlike flock, it stays with no worker that outlives this process.
        entries = _finished(path, key)
        if skipped := sum(entry.skipped for entry in entries):
            warn(f"{skipped} row(s) or shard(s) were skipped in the run that this one goes on from, and stay so.")
        last = entries[-1] if entries else _Entry(0, 0, 0, None)
        if last.next_row is not None:
            with contextlib.closing(_shards(pipeline, chosen, size, last, progress)) as shards:
                for entry, tokens in shards:
                    entries.append(entry)
                    _save(path, key, entries)
                    files.write_tokens(_shard_path(path, len(entries) - 1), np.frombuffer(tokens, _ID), stored)
    return [_shard_path(path, number) for number in range(len(entries))]


def _checked(name: str, value: int, least: int, most: int) -> int:
    check_count(name, value, least)
    if value > most:
        raise ValueError(f"{name} must be at most {most:,}, not {value:,}.")
    return int(value)


def _document(bos: bytes, largest: int, row: Any) -> bytes:
    """As bytes, which cost a worker much less to send than an array."""
    try:
        ids = ids_of(row)
    except (TypeError, ValueError) as error:
        raise type(error)(str(error).replace("pack()", "write_token_shards()")) from None
    if largest < _MOST and len(ids) and ids.max() > largest:
        raise ValueError(f'The token {ids.max()} does not fit uint16. Pass dtype="uint32", or leave dtype out.')
    return bos + ids.tobytes()


def _shards(
    pipeline: Pipeline, options: Options, size: int, last: _Entry, progress: bool
) -> Generator[tuple[_Entry, bytearray], None, None]:
    """Those that follow ``last``. A shard's tokens are valid until the next is asked for."""
    row, runtime, tokens = last.next_row or 0, Runtime(), bytearray()
    counters, noted = runtime.engine.counters, 0
    guard = SkipGuard(counters, partial=row > 0)
    with (
        contextlib.closing(reading.Reading(pipeline, options, runtime)) as rows,
        ProgressBar("Tokens", None, row, shown=progress) as bar,
    ):
        rows.seek(row, last.cursor)
        while True:
            picks = rows.read(row, row + _ROWS_AT_ONCE)
            for at, document in enumerate(picks.values()):
                skips = [Skipped(picks.describe(at), str(document))] if type(document) is ShardError else []
                if options.on_error == "skip" and (error := guard.add(not skips, skips)):
                    raise error
                if skips:
                    continue
                if tokens and document and len(tokens) + len(document) > size * _ID.itemsize:
                    skipped, noted = counters.skips - noted, counters.skips
                    yield _Entry(len(tokens) // _ID.itemsize, skipped, row + at, rows.cursor(row + at)), tokens
                    tokens.clear()
                tokens += document
            bar.show(row := row + len(picks))
            if len(picks) < _ROWS_AT_ONCE:
                break
    if error := guard.at_end():
        raise error
    if not tokens:
        raise ValueError("The stream has no tokens, so there is nothing to write. Check its shards and filters.")
    yield _Entry(len(tokens) // _ID.itemsize, counters.skips - noted, None, None), tokens


def _shard_path(folder: Path, number: int) -> Path:
    return folder / f"tokens-{number:06}.bin"


def _finished(folder: Path, key: str) -> list[_Entry]:
    """The shards before the first that is missing or cut short. Later ones are removed."""
    record = _load(folder / folders.HIDDEN / _RECORD)
    entries = [_Entry(*each) for each in record["shards"]] if record.get("key") == key else []
    own = [_shard_path(folder, number) for number in range(len(entries))]
    if others := sorted(set(folder.glob("*.bin")) - set(own)):
        raise FileExistsError(
            f"{others[0]} was not written by this call: the stream's shards or functions, or the arguments, differ. "
            "Delete the .bin files there, or name another folder."
        )
    count = next((at for at, path in enumerate(own) if not _is_whole(path, entries[at])), len(own))
    drafts = [path for path in folder.glob(".tokens-*") if target_of(path.name)]
    for path in (*own[count:], *drafts):
        path.unlink(missing_ok=True)
    return entries[:count]


def _is_whole(path: Path, entry: _Entry) -> bool:
    try:
        return files.inspect(Files(""), str(path), None, certain=True).tokens == entry.tokens
    except (FileNotFoundError, ValueError):
        return False


def _load(path: Path) -> dict[str, Any]:
    try:
        record: dict[str, Any] = json.loads(path.read_bytes())
        found = record["format"]
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError, KeyError):
        raise StateError(f"{path} is damaged. Delete it and the shards to start again.") from None
    if found != FORMAT:
        raise StateError(f"{path} has format {found}, and this stoker reads format {FORMAT}. Upgrade stoker.")
    return record


def _save(folder: Path, key: str, entries: list[_Entry]) -> None:
    with replacing(folder / folders.HIDDEN / _RECORD) as draft, create_synced(draft) as file:
        file.write(json.dumps({"format": FORMAT, "key": key, "shards": entries}).encode())
