import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from zlib import crc32

import numpy as np
import pytest

from examples.memmap_table.table import WIDTH, make_table

EXAMPLES = Path(__file__).parents[1] / "examples"
STOKER_IMPORT = "from stoker.torch import DataLoader"
ROWS = 2000

# The example's own loader, over a table that also tells how the worker that read it is set up.
PROBE = """
import json, os, sys
from zlib import crc32
import torch
from table import Table
from train import make_loader

class Probed(Table):
    def __getitem__(self, indices):
        rows = super().__getitem__(indices)
        torch.ones(1 << 20).sum()
        threads = len(os.listdir("/proc/self/task"))
        return rows, indices, {"pid": os.getpid(), "pool": torch.get_num_threads(), "threads": threads}

torch.set_num_threads(2)
torch.ones(1 << 20).sum()
for batch_size in (4096, None):
    with make_loader(Probed(sys.argv[1]), 100, batch_size) as loader:
        for epoch in range(10):
            rows, indices, worker = next(iter(loader))
            leaves = {"/".join(key): crc32(leaf.numpy()) for key, leaf in rows.items(True, True)}
            print(json.dumps({"batch_size": batch_size, "leaves": leaves, "indices": indices, **worker}))
"""


def python(example, *arguments):
    path = os.pathsep.join(filter(None, [str(EXAMPLES / example), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def side_by_side(example, *commands):
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda command: python(example, *command), commands))


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    make_table(folder, ROWS)
    return folder


@pytest.fixture(scope="module")
def probed(table):
    return [json.loads(line) for line in python("memmap_table", "-c", PROBE, table).splitlines()]


@pytest.mark.parametrize("example", ["memmap_table", "imagenet_lmdb"])
def test_an_example_uses_nothing_of_stoker_but_the_import(example):
    lines = [line for file in (EXAMPLES / example).glob("*.py") for line in file.read_text().splitlines()]
    assert [line for line in lines if "stoker" in line] == [STOKER_IMPORT]


def test_the_table_program_gets_the_same_batches_with_and_without_its_mistake():
    program = [EXAMPLES / "memmap_table/train.py", "--rows", ROWS, "--rows-per-batch", 100]
    mistaken, corrected = (
        re.findall(r"(\d+) rows, spread ([\d.]+)", output)
        for output in side_by_side("memmap_table", program, [*program, "--batch-size", "none"])
    )
    assert [rows for rows, _ in mistaken] == ["100"] * 10
    assert mistaken == corrected
    assert [float(spread) for _, spread in mistaken] == pytest.approx([1 / 12] * 10, rel=0.1)


@pytest.mark.parametrize("batch_size", [4096, None])
def test_workers_with_24_threads_return_the_rows_on_disk(table, probed, batch_size):
    epochs = [epoch for epoch in probed if epoch["batch_size"] == batch_size]
    layout = {"features": (np.float32, (ROWS, WIDTH)), "ids": (np.int64, ROWS), "flags": (np.bool_, ROWS)}
    assert len({tuple(epoch["indices"]) for epoch in epochs}) == 10
    assert len({epoch["pid"] for epoch in epochs}) <= 4
    for epoch in epochs:
        assert epoch["pool"] == 24
        assert epoch["threads"] >= 24
        assert len(epoch["indices"]) == 100
        assert len(epoch["leaves"]) == 22 + 12
        for name, checksum in epoch["leaves"].items():
            dtype, shape = layout[name.split("/")[0]]
            on_disk = np.fromfile(table / f"{name}.memmap", dtype).reshape(shape)
            assert checksum == crc32(on_disk[epoch["indices"]]), name


def test_the_lmdb_program_trains_as_it_does_with_torch():
    program = EXAMPLES / "imagenet_lmdb/train.py"
    with_torch = program.read_text().replace(STOKER_IMPORT, "from torch.utils.data import DataLoader")
    small = ["--images", 30, "--batch-size", 4, "--workers", 2, "--epochs", 2]
    ours, theirs = (
        re.findall(r"(\d+) images, loss ([\d.]+)", output)
        for output in side_by_side("imagenet_lmdb", [program, *small], ["-c", with_torch, *small])
    )
    np.testing.assert_allclose(np.array(ours, float), np.array(theirs, float), rtol=1e-4)
    assert [images for images, _ in ours] == ["30", "30"]
    assert float(ours[1][1]) < float(ours[0][1])
