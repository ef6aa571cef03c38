"""Sizes past which a shard is refused, so that a damaged one cannot fill the memory or the disk."""

from __future__ import annotations

from stoker.common.units import format_bytes
from stoker.errors import ShardError

LINE = 64 << 20
MEMBER = 2 << 30
LONG_HEADER = 1 << 20
DECOMPRESSED = 256 << 20
RATIO = 200


def most_decompressed(stored: int) -> int:
    return max(DECOMPRESSED, RATIO * stored)


def check_decompressed(what: str, stored: int, size: int) -> None:
    if size > most_decompressed(stored):
        raise ShardError(
            f"{what} grows from {format_bytes(stored)} to over {format_bytes(most_decompressed(stored))} when it is "
            f"read. The limit is {format_bytes(DECOMPRESSED)} or {RATIO} times the stored size, whichever is more. "
            "If the data is right, write it in smaller pieces."
        )
