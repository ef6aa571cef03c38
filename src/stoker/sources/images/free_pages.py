"""Tell an LMDB that is cut short from one whose last pages are free, which LMDB may never write.

Reading past a file's end would kill the process. lmdb does not show its list of free pages, and ``lmdb.verify`` passes
a file that is cut within a value, so the list is read here.
"""

from __future__ import annotations

import functools
import mmap
import struct
from collections.abc import Iterator
from typing import Any

from stoker.sources.identity import Stamp

MAGIC = struct.pack("=I", 0xBEEFC0DE)
_ROOT_OF_FREE_LIST = 64
_BRANCH = _OVERFLOWS = 1


def check_whole(environment: Any, path: str) -> None:
    # In this order, since the user may be writing.
    info, page, stamp = environment.info(), environment.stat()["psize"], Stamp.of(path)
    missing = range(stamp.size // page, info["last_pgno"] + 1)
    if missing and not _are_free(missing, path, stamp, page, meta=info["last_txnid"] % 2):
        needed = missing.stop * page
        raise ValueError(f"The LMDB {path} is cut short: it has {stamp.size:,} bytes of {needed:,}. Copy it again.")


@functools.lru_cache
def _are_free(pages: range, path: str, stamp: Stamp, page: int, meta: int) -> bool:
    """``stamp`` is there for the cache."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        header = data.find(MAGIC)  # The size of a page's header: 16 in LMDB 0.9, and 24 in 1.0.
        try:
            (root,) = struct.unpack_from("Q", data, meta * page + header + _ROOT_OF_FREE_LIST)
            return sum(number in pages for number in _listed(data, root, page, header)) == len(pages)
        except (struct.error, OverflowError, RecursionError):  # The list is empty, or is itself cut off or damaged.
            return False


def _listed(data: mmap.mmap, number: int, page: int, header: int) -> Iterator[int]:
    """The pages that are listed in the tree under page ``number``."""
    start, base = number * page, 0 if header == 16 else header
    kind, end = struct.unpack_from("HH", data, start + header - 6)
    for offset in struct.unpack_from(f"{(base + end - header) // 2}H", data, start + header):
        node = start + base + offset
        child, flags, key_size = struct.unpack_from("IHH", data, node)
        if kind & _BRANCH:
            yield from _listed(data, child | flags << 32, page, header)
            continue
        value = node + 8 + key_size
        if flags & _OVERFLOWS:
            value = struct.unpack_from("Q", data, value)[0] * page + header
        (count,) = struct.unpack_from("Q", data, value)
        yield from struct.unpack_from(f"{count}Q", data, value + 8)
