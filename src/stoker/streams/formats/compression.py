"""Shards that are compressed as a whole: telling them by their first bytes, and undoing it in bounded memory."""

from __future__ import annotations

import re
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from stoker.errors import ShardError, require
from stoker.streams.formats import limits
from stoker.streams.formats.access import CHUNK, Range

SUFFIXES = (".gz", ".zst", ".zstd", ".bz2", ".xz")
MAGIC_BYTES = 10

_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b\x08)|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"
    rb"|(?P<bzip2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))|(?P<xz>\xfd7zXZ\x00)"
)
_INPUT_BYTES = 256 << 10
_ZSTD_WINDOW_LOG = 31


def named_compressed(name: str) -> bool:
    return name.lower().endswith((*SUFFIXES, ".tgz"))


def codec_of(head: bytes) -> str | None:
    match = _MAGIC.match(head)
    return match.lastgroup if match else None


def decompress(whole: Range, codec: str) -> Iterator[bytes]:
    """Every frame's bytes. Python's own file classes would take a damaged later frame for the end."""
    name, size = whole.shard.name, 0
    new_frame, damage = _decompressor(codec)
    frame = None
    for data in whole.chunks(0, whole.stop, _INPUT_BYTES):
        while True:
            if frame is None:
                if not (data := data.lstrip(b"\0")):  # gzip and xz allow padding.
                    break
                frame = new_frame()
            try:
                chunk = frame.decompress(data, CHUNK)
            except damage as error:
                raise ShardError(f"{name} is damaged ({codec}: {error}). Restore it, or leave it out.") from None
            size += len(chunk)
            limits.check_decompressed(name, whole.stop, size)
            yield chunk
            if frame.eof:
                data, frame = frame.unused_data, None
            elif len(chunk) == CHUNK:
                data = getattr(frame, "unconsumed_tail", b"")  # Only zlib hands its input back.
            else:
                break
    if frame is not None:
        raise ShardError(f"{name} is cut short: its {codec} data has no end. Restore it, or leave it out.")


def _decompressor(codec: str) -> tuple[Callable[[], Any], type[Exception]]:
    if codec == "gzip":
        return lambda: zlib.decompressobj(16 + zlib.MAX_WBITS), zlib.error
    if codec == "bzip2":
        import bz2

        return bz2.BZ2Decompressor, OSError
    if codec == "xz":
        import lzma

        return lzma.LZMADecompressor, lzma.LZMAError
    # The zstandard package either bounds its output or reports a cut frame, but not both.
    zstd = require("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd", "streams")
    options = {zstd.DecompressionParameter.window_log_max: _ZSTD_WINDOW_LOG}
    return lambda: zstd.ZstdDecompressor(options=options), zstd.ZstdError
