"""A small corpus in every format, and ways to run a stream on several ranks within one process."""

import contextlib
import json

import numpy as np

import stoker
from tests.streams.shards import write_jsonl, write_parquet, write_tar


def rows(start, stop):
    return [{"id": at, "text": "x" * (at * 7 % 23 + 1)} for at in range(start, stop)]


def write_corpus(folder, kind, sizes=(40, 3, 71, 25, 60, 1), first=0):
    """Row ``i`` has the ``id`` ``first + i``. In a tar that is in the field ``json``."""
    ends = np.cumsum([first, *sizes]).tolist()
    for number in range(len(sizes)):
        part, path = rows(ends[number], ends[number + 1]), folder / f"{number:03}.{kind}"
        if kind == "parquet":
            write_parquet(path, part, row_group_size=16)
        elif kind.startswith("tar"):
            write_tar(path, [{"__key__": f"{row['id']:05}", "json": row} for row in part])
        else:
            write_jsonl(path, part)
    return folder


def id_of(row):
    return json.loads(row["json"])["id"] if "json" in row else row["id"]


def ids(batches):
    return [int(each) for batch in batches for each in batch["id"]]


@contextlib.contextmanager
def ranks(stream, world, batch_size, state=None, **options):
    """A loader for each rank. Its batches are lists of rows."""
    with contextlib.ExitStack() as stack:
        options = {"collate": list, "workers": 0, **options}
        loaders = [stoker.Loader(stream, batch_size, shard=(rank, world), **options) for rank in range(world)]
        for loader in loaders:
            stack.enter_context(loader).load_state_dict(state or {})
        yield loaders
