"""WebDataset's rule by which neighbouring files with one key are a sample, and the table that results."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.errors import ShardError
from stoker.streams.formats.members import Members

_KEY_AND_FIELD = re.compile(r"(?:(?!__[^/\0]*__[/\0])((?:[^\0]*/)?[^./\0]+)\.([^/\0]*)|[^\0]*)\0")
"""For a path that ends with NUL. The key is empty for a dotless name, a dot-file, and anything in ``__…__``."""
ADDED = ("__key__", "__url__")
_PACK_AGAIN = "Write the shard again with tar --sort=name --hard-dereference."


class Samples(NamedTuple):
    keys: list[str]
    counts: NDArray[np.int64]
    """How many fields each sample has."""
    fields: NDArray[np.int64]
    """For each field of each sample: where its bytes start, their size, and the number of its name."""
    names: list[str]


def group(shard: str, members: Members, columns: tuple[str, ...] | None) -> Samples:
    """It works on all members at once, since a loop would hold the GIL for much longer."""
    paths = b"\0".join([*members.paths, b""]).decode("utf-8", "surrogateescape")
    parts = _KEY_AND_FIELD.split(paths)[1:]
    keys, _, _ = found = np.fromiter(parts, object, len(parts)).reshape(-1, 3).T
    kept = np.flatnonzero(keys)
    keys, spellings = keys[kept], found[1, kept].tolist()
    numbers = {name: number for number, name in enumerate(ADDED)}
    by_spelling = {each: numbers.setdefault(each.lower(), len(numbers)) for each in dict.fromkeys(spellings)}
    codes = np.fromiter(map(by_spelling.__getitem__, spellings), np.int64, len(kept))
    begins = np.ones(len(kept), bool)
    begins[1:] = keys[1:] != keys[:-1]
    owners, keys, names = np.cumsum(begins) - 1, keys[begins], list(numbers)
    _refuse_repeats(shard, keys, names, owners, codes)
    _refuse_scattered(shard, keys, owners, codes)
    chosen = np.array([columns is None or name in columns for name in names])[codes]
    starts, sizes = (np.array(column, np.int64)[kept] for column in (members.starts, members.sizes))
    if len(links := kept[chosen & (sizes < 0)]):
        path = members.paths[links[0]][:200].decode(errors="replace")
        raise ShardError(f"The member {path!r} of {shard} is a hard link, which holds no bytes. {_PACK_AGAIN}")
    fields = np.stack([starts, sizes, codes], axis=1)[chosen]
    return Samples(keys.tolist(), np.bincount(owners[chosen], minlength=len(keys)), fields, names)


def _refuse_repeats(shard: str, keys: Any, names: list[str], owners: Any, codes: Any) -> None:
    pairs = np.sort(owners * len(names) + codes, kind="stable")
    repeated = pairs[(np.diff(pairs, prepend=-1) == 0) | (pairs % len(names) < len(ADDED))]
    if len(repeated):
        owner, code = divmod(int(repeated[0]), len(names))
        raise ShardError(
            f"The sample {keys[owner][:200]!r} of {shard} has the field {names[code][:200]!r} twice. "
            "Write the shard again, with another key for each sample."
        )


def _refuse_scattered(shard: str, keys: Any, owners: Any, codes: Any) -> None:
    """A key may come again as another sample. Then a field comes again too, which in a packed folder none does."""
    if len(set(keys)) < len(keys) and len(set(zip(keys[owners], codes.tolist(), strict=True))) == len(codes):
        ((key, _),) = Counter(keys).most_common(1)
        raise ShardError(
            f"The files of the sample {key[:200]!r} are not neighbours in {shard}, so its fields would be in "
            f"separate rows. {_PACK_AGAIN}"
        )
