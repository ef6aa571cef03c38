"""Reads shards through a format, as the reader process and a worker do between them."""

import os
import pickle
from contextlib import ExitStack, contextmanager

import numpy as np

from stoker.streams.formats import FORMATS, format_of
from stoker.streams.shards import Extent, LocalStore, Part
from stoker.streams.spools import Spools
from stoker.system import shm
from tests.streams.shards import local_shard


class RangeStore:
    """Gives the bytes that were asked for and no others, at an offset of its own, as a cache does."""

    def __init__(self):
        self.requests = []

    def open(self, shard, start, stop):
        assert 0 <= start < stop <= shard.size
        self.requests.append((start, stop))
        fd = shm.create("test")
        with open(shard.address, "rb") as file:
            os.write(fd, b"\n!\n" + os.pread(file.fileno(), stop - start, start) + b"!\n")
        return Part(fd, 3)


def shard_for(path, store):
    shard = local_shard(path)
    return type(shard)(shard.name, shard.size, shard.version, shard.name) if isinstance(store, RangeStore) else shard


def format_for(path, columns=None):
    return FORMATS[format_of(str(path))](columns)


@contextmanager
def opened(path, start=0, stop=None, *, format=None, store=None, budget=1 << 30):
    shard, spools = shard_for(path, store), Spools(budget, str(path.parent / "spools"))
    extent = Extent(shard, start, shard.size if stop is None else stop)
    try:
        with ExitStack() as held:
            yield pickle.loads(
                pickle.dumps((format or format_for(path)).open(extent, store or LocalStore(), spools, held))
            )
    finally:
        assert spools.in_memory == 0


def read(path, columns=None, *, step=None, format=None, **options):
    """All rows in file order, though they are taken in a random one."""
    format, size, rows = format or format_for(path, columns), path.stat().st_size, []
    step = step or format.sizes(path.name).extent or size or 1
    for start in range(0, size or 1, step):
        with opened(path, start, min(size, start + step), format=format, **options) as contents:
            order = np.random.default_rng(0).permutation(contents.rows)
            taken = contents.take(order)
            rows += [taken[place] for place in np.argsort(order)]
    return rows
