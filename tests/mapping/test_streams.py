import json
import os
import random
import shutil
import signal
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset

import stoker
from stoker.mapping import feed
from tests.streams.corpus import rows, write_corpus
from tests.streams.shards import write_bytes, write_jsonl, write_parquet
from tests.support import run_script

DATASET = Dataset.from_list(rows(0, 200))


def run(stream, function=None, **arguments):
    return list(stoker.map(stream, function, progress=False, **arguments))


def sizes(batch):
    return {"size": [len(batch["id"])] * len(batch["id"]), "first": [batch["id"][0]] * len(batch["id"])}


def words(batch):
    return {"letter": [letter for text in batch["text"] for letter in text[:3]]}


def edit(row):
    row["id"] += 1
    return row


CASES = [
    (lambda row, at: {"text": row["text"].upper(), "at": at}, {"with_indices": True}),
    (sizes, {"batched": True, "batch_size": 7}),
    (sizes, {"batched": True, "batch_size": 7, "drop_last_batch": True}),
    (words, {"batched": True, "batch_size": 50, "remove_columns": ["id", "text"]}),
    (lambda text, by: {"n": len(text) * by}, {"input_columns": "text", "fn_kwargs": {"by": 2}}),
    (edit, {"remove_columns": "text"}),
    (None, {}),
]


@pytest.mark.parametrize(("kind", "workers"), [("parquet", {"num_proc": 2}), ("jsonl.gz", {})])
def test_it_gives_what_datasets_does(kind, workers, tmp_path, cut):
    cut(1, 3, 20)
    stream = stoker.stream(write_corpus(tmp_path / "in", kind))
    for number, (function, arguments) in enumerate(CASES[:3] if workers else CASES[2:]):
        output = None if number % 3 == 1 else tmp_path / "out"
        found = run(stream, function, output=output, **workers, **arguments)
        assert found == DATASET.map(function, **arguments).to_list(), number
        assert not any("no workers" in each for each in stoker.map.report().decisions)


def test_stages_give_the_rows_of_iterating(tmp_path, cut):
    cut(1, 4, 30)
    tar = stoker.stream(write_corpus(tmp_path / "tar", "tar")).decode().map(lambda row: row["json"])
    other = stoker.stream(rows(500, 560)).map(edit_copy).filter(lambda row: random.random() < 0.5).repeat()
    mixed = stoker.mix([tar.shuffle(1).repeat(), other], [2, 1]).take(333)
    assert run(mixed, output=tmp_path / "out", num_proc=2) == list(mixed)
    assert run(tar, num_proc=2, start="clean") == rows(0, 200)


def edit_copy(row):
    return edit(dict(row))


def test_rows_and_results_that_are_no_dicts_are_those_of_a_sequence(tmp_path):
    numbers = stoker.stream(range(20)).filter(lambda i: i % 2)
    assert run(numbers, lambda batch: [sum(batch)], batched=True, batch_size=4) == [16, 48, 36]
    vectors = run(stoker.stream(rows(0, 3)), lambda batch: np.eye(3), batched=True, output=tmp_path)
    assert vectors == np.eye(3).tolist()
    assert list(stoker.imap(numbers, str, progress=False)) == [str(i) for i in range(1, 20, 2)]


def test_a_stream_without_rows_gives_none(tmp_path):
    assert run(stoker.stream(range(9)).filter(lambda i: False), str, output=tmp_path, format="parquet") == []
    assert run(stoker.stream(range(9)).take(0), str) == []
    assert run(stoker.stream(range(9)), list, batched=True, drop_last_batch=True, output=tmp_path) == []


@pytest.mark.parametrize("drop_last_batch", [False, True])
def test_sorting_makes_the_batches_of_a_dataset(drop_last_batch, tmp_path, cut):
    cut(5, 70)
    stream = stoker.stream(write_corpus(tmp_path / "in", "jsonl", (300, 301))).map(edit)
    arguments = {"batched": True, "batch_size": 2, "sort_by": "text", "drop_last_batch": drop_last_batch, "num_proc": 2}
    expected = run(Dataset.from_list(rows(0, 601)).map(edit), sizes, **arguments)
    assert run(stream, sizes, output=tmp_path / "out", **arguments) == expected


def test_rows_that_a_worker_hands_back_are_mapped_once(tmp_path, cut, monkeypatch):
    cut(9, 40)
    monkeypatch.setattr("stoker.engine.chunker.Chunker.patience", lambda *_: 0.0)
    stream = stoker.stream(write_corpus(tmp_path / "in", "jsonl")).filter(lambda row: row["id"] % 3).map(edit)
    assert run(stream, num_proc=2) == list(stream)


def test_large_rows_make_short_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(feed, "_CHUNK_BYTES", 1 << 20)
    write_parquet(tmp_path / "a.parquet", [{"data": os.urandom(100_000)} for _ in range(100)], row_group_size=10)
    assert run(stoker.stream(tmp_path), len, num_proc=0) == [1] * 100
    assert stoker.map.report().batches >= 10


def logged(path, row):
    with open(path, "a") as log:
        log.write(f"{row['id']}\n")
    return row


def taken(path):
    found = sorted(map(int, path.read_text().split())) if path.exists() else []
    path.unlink(missing_ok=True)
    return found


def test_a_result_is_reused_only_for_the_same_shards_and_stages(tmp_path):
    folder, log = write_corpus(tmp_path / "in", "jsonl", (5,)), tmp_path / "log"
    function = lambda row, path=str(log): logged(path, row)  # noqa: E731

    def is_redone(stream, **arguments):
        run(stream, function, output=tmp_path / "out", num_proc=0, **arguments)
        return bool(taken(log))

    above = lambda least: stoker.stream(folder).filter(lambda row: row["id"] > least)  # noqa: E731
    assert is_redone(above(1))
    assert is_redone(above(2))
    assert is_redone(above(1).take(2))
    assert is_redone(above(1).map(edit))
    assert is_redone(above(1), remove_columns="text")
    folder = shutil.copytree(folder, tmp_path / "copy")
    assert not is_redone(above(1))
    write_jsonl(folder / "000.jsonl", rows(0, 5)[::-1])
    assert is_redone(above(1))


def test_a_bad_line_is_named_and_can_be_skipped_without_starting_again(tmp_path, cut):
    cut(5)
    lines = [json.dumps(row) for row in rows(0, 40)]
    write_bytes(tmp_path / "a.jsonl", "\n".join([*lines[:30], "{oops", *lines[30:]]).encode())
    stream, log = stoker.stream(tmp_path / "a.jsonl"), tmp_path / "log"
    function = lambda row, path=str(log): logged(path, row)  # noqa: E731
    with pytest.raises(stoker.ShardError, match=r"a\.jsonl"):
        run(stream, function, output=tmp_path / "out", num_proc=0)
    assert taken(log) == list(range(30))
    with pytest.warns(stoker.StokerWarning, match=r"a\.jsonl"):
        assert run(stream, function, output=tmp_path / "out", num_proc=2, on_error="skip") == rows(0, 40)
    assert taken(log) == list(range(30, 40))


@pytest.mark.parametrize("kind", ["parquet", "jsonl.gz"])
def test_output_that_lacks_a_damaged_shard_is_not_reused_as_whole(kind, tmp_path):
    folder = write_corpus(tmp_path / "in", kind, (10, 10, 10, 10))
    os.truncate(folder / f"002.{kind}", 30)
    stream = stoker.stream(folder)
    with pytest.warns(stoker.StokerWarning, match="002"):
        assert run(stream, output=tmp_path / "out", on_error="skip", num_proc=2) == rows(0, 20) + rows(30, 40)
    assert stoker.map.report().skips == 1
    with pytest.raises(stoker.ShardError, match="002"):
        run(stream, output=tmp_path / "out", num_proc=2)


def test_what_makes_no_sense_is_refused_with_a_cure():
    stream = stoker.stream(rows(0, 10))
    with pytest.raises(ValueError, match=r"no end.*take"):
        run(stream.repeat())
    with pytest.raises(ValueError, match="positive batch_size"):
        run(stream, batched=True, batch_size=None)
    with pytest.raises(TypeError, match="cache_file_name is for a Dataset"):
        run(stream, cache_file_name="a.arrow")
    with pytest.raises(ValueError, match="remove_columns"):
        run(stream, words, batched=True)
    with pytest.raises(ValueError, match=r"input_columns names \['txet'\]"):
        run(stream, len, input_columns="txet")
    with pytest.raises(TypeError, match=r"stream\.filter\(function\)"):
        stoker.filter(stream, bool)


TYPED = pa.table(
    {
        "id": pa.array(range(4), pa.int32()),
        "hash": pa.array([1, None, 2**63 + 5, 2**64 - 1], pa.uint64()),
        "counts": pa.array([[], [("a", 1)], None, [("b", 2)]], pa.map_(pa.string(), pa.int64())),
        "vector": pa.array([[0.1], [float("nan")], [], None], pa.list_(pa.float32())),
        "time": pa.array([0, 1, 2, 3], pa.timestamp("ms", "UTC")),
        "unset": pa.nulls(4, pa.int16()),
    }
)


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (lambda row: {"n": 1}, {"num_proc": 2, "format": "parquet"}),
        (lambda row: {**row, "n": 1}, {}),
        (lambda batch: {"n": [1] * len(batch["id"])}, {"batched": True, "batch_size": 2, "sort_by": lambda row: 1}),
    ],
)
def test_parquet_columns_that_pass_through_keep_their_types(function, arguments, tmp_path, cut):
    cut(1, 2)
    pq.write_table(TYPED, tmp_path / "a.parquet")
    stream = stoker.stream(tmp_path / "a.parquet").filter(bool)
    found = stoker.map(stream, function, output=tmp_path / "out", progress=False, **arguments).table
    expected = TYPED.append_column("n", pa.array([1] * 4))
    assert found.schema == expected.schema and repr(found.to_pylist()) == repr(expected.to_pylist())


def test_parquet_columns_that_the_function_changes_are_not_forced_into_their_types(tmp_path, cut):
    def change(row):
        if row["vector"]:
            row["vector"][0] = 0.1
        return {"id": float(row["id"]), "hash": row["hash"] and str(row["hash"])}

    cut(1)
    pq.write_table(TYPED, tmp_path / "a.parquet")
    found = stoker.map(stoker.stream(tmp_path), change, output=tmp_path / "out", progress=False).table
    assert found["vector"].to_pylist() == [[0.1], [0.1], [], None]
    assert (found["id"].type, found["hash"].type) == (pa.float64(), pa.string())


@pytest.mark.parametrize(("values", "chunk"), [([1, 2**63], 2), ([1, "x"], 2), ([1, "x"], 1)])
def test_a_column_that_cannot_be_stored_names_remove_columns(values, chunk, tmp_path, cut):
    cut(chunk)
    stream = stoker.stream([{"id": 0, "odd": value} for value in values])
    with pytest.raises((OverflowError, TypeError, ValueError), match="remove_columns"):
        run(stream, output=tmp_path, num_proc=0)
    assert run(stream, output=tmp_path, remove_columns="odd") == [{"id": 0}] * 2


def test_without_pyarrow_it_names_the_extra_of_streams(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ImportError, match="'streams' extra"):
        run(stoker.stream(range(3)), output=tmp_path)


def test_it_does_not_read_its_own_output(tmp_path):
    folder = write_corpus(tmp_path / "in", "parquet", (5,))
    (tmp_path / "link").symlink_to(folder)
    arguments = {"output": tmp_path / "link" / "out", "format": "parquet"}
    assert run(stoker.stream(folder), **arguments) == rows(0, 5)
    with pytest.raises(ValueError, match=r"its own output.*pattern"):
        run(stoker.stream(folder), **arguments)
    assert run(stoker.stream(folder / "*.parquet"), **arguments) == rows(0, 5)


SCRIPT = """
import os, signal, sys, time
sys.modules["datasets"] = None
import numpy as np
import stoker
from stoker.mapping import feed

def note(name, number):
    with open(name, "a") as log:
        log.write(f"{number}\\n")

def keep(row):
    note("filtered", row["id"])
    return row["id"] % 5

def embed(batch):
    if 1601 in batch["id"] and os.path.exists("kill"):
        while sum(int(line) < 1500 for line in open("mapped")) < 1200:  # The other worker may lag with an early chunk.
            time.sleep(0.01)
        time.sleep(0.3)  # For that chunk to be saved.
        os.remove("kill")
        os.killpg(os.getsid(0), signal.SIGKILL)
    for each in batch["id"]:
        note("mapped", each)
    return {"vector": np.random.random((len(batch["id"]), 2))}

np.random.seed(0)
feed._MOST_ROWS = 40
stream = stoker.stream("in").filter(keep)
result = stoker.map(stream, embed, batched=True, batch_size=8, num_proc=int(sys.argv[2]), output=sys.argv[1],
                    format="parquet", progress=False)
print(len(result))
"""


def test_after_a_kill_it_reads_and_maps_only_the_rest_without_datasets(tmp_path):
    for first in range(0, 2000, 500):  # Large enough for several blocks.
        part = [{"id": at, "text": f"{at:1000}"} for at in range(first, first + 500)]
        write_parquet(tmp_path / "in" / f"{first:04}.parquet", part, row_group_size=200)
    (tmp_path / "kill").touch()
    assert run_script(tmp_path, SCRIPT, "out", 2, check=False).returncode == -signal.SIGKILL
    taken(tmp_path / "filtered"), taken(tmp_path / "mapped")
    assert run_script(tmp_path, SCRIPT, "out", 0).stdout.split() == ["1600"]
    assert taken(tmp_path / "filtered")[0] > 1000 and len(taken(tmp_path / "mapped")) < 800
    command = [sys.executable, "script.py", "shared", "1"]
    ranks = [subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, start_new_session=True) for _ in range(2)]
    assert [rank.communicate(timeout=100)[0].split() for rank in ranks] == [[b"1600"]] * 2
    kept = [at for at in range(2000) if at % 5]
    assert taken(tmp_path / "mapped") == kept
    resumed = list(stoker.stream(tmp_path / "out"))
    assert [row["id"] for row in resumed] == kept and resumed == list(stoker.stream(tmp_path / "shared"))
