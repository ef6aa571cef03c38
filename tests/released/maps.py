"""The maps whose folders are held."""

import functools
import importlib.metadata
import os
import random
import sys
from pathlib import Path

import datasets

import stoker
from tests.released.sources import SOURCES
from tests.released.stored import HERE

FAILING_ROW = "RELEASED_FAILING_ROW"
WORDS = ["w" * (1 + (row + 1) * 4 % 11) for row in range(11)]
LAST_ROW = 10
"""Also under ``sort_by``, since its word is the shortest. A half-finished map failed there."""


# The stored hashes cover the bytecode of these two, docstrings included. They use a file and the environment because
# the hash sees neither, and only the standard library because it has no version.
def one(row, index):
    if os.environ.get("RELEASED_FAILING_ROW") == str(index):
        raise InterruptedError
    with open("calls.txt", "a") as calls:
        print(index, file=calls)
    return {"index": index, "draw": random.randrange(1000)}


def many(rows, indices):
    return [one(None, index) for index in indices]


def words():
    return datasets.Dataset.from_dict({"text": WORDS})


def call(items, function=one, **options):
    arguments = {"with_indices": True, "num_proc": 0, "progress": False, **options}
    return lambda output: list(stoker.map(items(), function, output=f"{HERE}/{output}", **arguments))


STORED = {
    "list": call(WORDS.copy),
    "sorted-parquet": call(WORDS.copy, many, batched=True, batch_size=2, sort_by=len, format="parquet"),
    "dataset": call(words, remove_columns="text", new_fingerprint="first"),
    "table-npy": call(SOURCES["table-npy"]),
}
"""A half-finished and a finished folder of each is stored."""

MAPS = {
    **STORED,
    "dataset-no-function": call(words, None),
    "worker-seeds": call(WORDS.copy, seeding="worker"),
    **{
        name: call(SOURCES[name])
        for name in ("tokens-bos", "images-folder", "images-zip", "images-pack", "mix-built-in", "list-strings")
    },
}


@functools.cache
def versions(name):
    """What this map's hash depends on, apart from stoker."""
    packages = {"dataset": ["datasets", "pyarrow"], "tokens": ["numpy"], "mix": ["numpy"]}.get(name.split("-")[0], [])
    return {
        "python": "{}.{}".format(*sys.version_info),
        **{each: importlib.metadata.version(each) for each in packages},
    }


def folder_in(output):
    (folder,) = Path(output, ".stoker").iterdir()
    return folder


def names_in(output):
    return [folder_in(output).name, *sorted(path.name for path in Path(output).glob("part-*"))]


def outcome(name, output):
    """The results, and the rows for which the function was called."""
    calls = Path("calls.txt")
    calls.write_text("")
    return {"results": MAPS[name](output), "called": sorted(map(int, calls.read_text().split()))}
