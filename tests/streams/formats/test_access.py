"""What holds for the contents of every format."""

import os
import pickle
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

from stoker.errors import FetchError, ShardError
from stoker.streams.shards import Extent
from stoker.streams.spools import Spools
from tests.streams.formats.reading import RangeStore, format_for, opened, read, shard_for
from tests.streams.shards import write_bytes, write_jsonl, write_parquet, write_tar

WRITERS = {
    "a.parquet": write_parquet,
    "a.jsonl": write_jsonl,
    "a.jsonl.zst": write_jsonl,
    "a.jsonl.gz": write_jsonl,
    "a.tar": write_tar,
    "a.tar.gz": write_tar,
    "a.tar.bz2": write_tar,
    "a.tar.xz": write_tar,
}


def write(path, count=300):
    return WRITERS[path.name](path, [{"__key__": f"{i}", "txt": f"text {i}"} for i in range(count)])


@pytest.fixture(params=WRITERS)
def path(request, tmp_path):
    return write(tmp_path / request.param)


def test_rows_are_the_same_from_a_cache_and_from_a_spool_on_disk(path):
    rows = read(path)
    assert [row["__key__"] for row in rows] == [str(i) for i in range(300)]
    assert read(path, store=RangeStore()) == read(path, budget=0) == read(path, budget=3000) == rows


def test_positions_may_repeat_or_be_none_and_each_row_is_new(path):
    with opened(path) as contents:
        assert contents.take(np.array([], np.int64)) == []
        rows = contents.take(np.array([[7, 0], [299, 0], [7, 0]])[:, 0])
    assert [row["__key__"] for row in rows] == ["7", "299", "7"]
    assert rows[0] is not rows[2]


def test_used_contents_pickle_small_and_hold_no_descriptor_or_address(path):
    store = RangeStore()
    shard = shard_for(path, store)
    secret = path.parent / "secret"
    secret.symlink_to(path)
    shard = type(shard)(shard.name, shard.size, shard.version, str(secret))
    with ExitStack() as held:
        contents = format_for(path).open(Extent(shard, 0, shard.size), store, Spools(1 << 30, ""), held)
        before = os.listdir("/proc/self/fd")
        contents.take(np.arange(300))
        assert os.listdir("/proc/self/fd") == before
        pickled = pickle.dumps(contents)
    assert len(pickled) < 1000
    assert b"secret" not in pickled
    assert str(path) in contents.describe(3)


def test_threads_take_rows_at_once(path):
    with opened(path) as contents, ThreadPoolExecutor(4) as threads:
        taken = threads.map(contents.take, np.arange(300).reshape(-1, 10))
        assert [row for rows in taken for row in rows] == read(path)


def test_another_process_takes_rows(tmp_path):
    paths = [write(tmp_path / name) for name in WRITERS]
    code = (
        "import numpy, pickle, sys\n"
        "pickle.dump([each.take(numpy.array([5])) for each in pickle.load(sys.stdin.buffer)], sys.stdout.buffer)"
    )
    with ExitStack() as stack:
        contents = [stack.enter_context(opened(path)) for path in paths]
        output = subprocess.check_output([sys.executable, "-c", code], input=pickle.dumps(contents))
    assert pickle.loads(output) == [read(path)[5:6] for path in paths]


def test_released_contents_never_read_the_file_that_took_their_descriptor(path, tmp_path):
    with opened(path) as contents:
        pass
    with opened(write(tmp_path / "other" / path.name)), pytest.raises(FetchError, match=path.name):
        contents.take(np.array([0]))


@pytest.mark.parametrize("name", ["a.tar", "a.jsonl"])
@pytest.mark.parametrize("size", [0, 1 << 20])
def test_a_file_that_changes_while_it_is_open_is_refused(tmp_path, name, size):
    with opened(path := write(tmp_path / name)) as contents:
        contents.take(np.array([1]))
        os.truncate(path, size)
        with pytest.raises(FetchError, match=f"{name} has changed"):
            contents.take(np.array([1]))


@pytest.mark.parametrize("name", sorted(WRITERS.keys() - {"a.jsonl"}))
def test_a_cut_shard_is_named(tmp_path, name):
    data = write(path := tmp_path / name, 20).read_bytes()
    size = len(data.rstrip(b"\0"))
    for stop in {1, 3, size - 1, *random.Random(0).sample(range(1, size), 30)}:
        write_bytes(path, data[:stop])
        with pytest.raises(ShardError, match=name):
            raise read(path)[0]


def test_damage_gives_rows_or_an_error_that_names_the_shard(path):
    data, rng, refused = write(path, 10).read_bytes(), random.Random(0), 0
    for _ in range(200):
        damaged = bytearray(data)
        damaged[rng.randrange(len(data.rstrip(b"\0")))] ^= 1 << rng.randrange(8)
        try:
            errors = [row for row in read(write_bytes(path, damaged)) if type(row) is not dict]
        except ShardError as error:
            errors = [error]
        assert all(isinstance(error, ShardError) and str(path) in str(error) for error in errors)
        refused += bool(errors)
    assert refused > 20
