import itertools
import json
import os
import signal

import numpy as np
import pytest

import stoker
from stoker.sources import TokenShards
from tests.streams.corpus import rows, write_corpus
from tests.streams.shards import write_jsonl
from tests.support import run_script

BOS = 50256


def ids(row):
    return [row["id"]] * len(row["text"])


def write(stream, folder, size=300, **arguments):
    return stoker.write_token_shards(stream, folder, size, **{"progress": False, "workers": 0, **arguments})


def contents(paths, dtype="<u2"):
    return [np.fromfile(path, dtype, offset=1024).tolist() for path in paths]


def test_shards_are_full_of_whole_documents_in_order(tmp_path):
    stream = stoker.stream(write_corpus(tmp_path / "in", "parquet")).shuffle(3).map(lambda row: {"input_ids": ids(row)})
    shards = contents(write(stream, tmp_path / "out", bos_id=BOS, workers=2))
    tokens = [token for row in stream for token in (BOS, *row["input_ids"])]
    assert [token for shard in shards for token in shard] == tokens
    for shard, following in itertools.pairwise(shards):
        assert shard[0] == BOS and len(shard) <= 300 < len(shard) + [*following, BOS].index(BOS, 1)
    source = TokenShards(tmp_path / "out", seq_len=31, packing="bos", cache_dir=tmp_path / "indexes")
    assert source.total_tokens == len(tokens) and source[0].tolist() == tokens[:32]


def test_a_long_document_gets_a_shard_to_itself(tmp_path):
    stream = stoker.stream([[1], [2] * 9, [], [70_000], [4, 4]])
    assert contents(write(stream, tmp_path, 3, dtype="uint32"), "<u4") == [[1], [2] * 9, [70_000, 4, 4]]


def test_a_missing_or_cut_shard_is_written_again(tmp_path):
    stream = stoker.stream(rows(0, 200)).map(ids)
    paths = write(stream, tmp_path)
    before, first = contents(paths), paths[0].stat().st_ino
    os.truncate(paths[2], 1100)
    paths[4].unlink()
    assert contents(write(stream, tmp_path)) == before and paths[0].stat().st_ino == first


def test_shards_inside_the_folder_of_the_input_are_not_read_as_input(tmp_path):
    folder = write_corpus(tmp_path, "jsonl", (5,))
    first, second = (contents(write(stoker.stream(folder).map(ids), folder / "out")) for _ in range(2))
    assert first == second == [[token for row in rows(0, 5) for token in ids(row)]]


@pytest.mark.parametrize("count", [3, 256])
@pytest.mark.parametrize("bad", ["{oops", "{}", '{"ids": "text"}'])
def test_a_bad_row_after_the_last_that_is_taken_does_no_harm(bad, count, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"ids": [7]}\n' * count + bad)
    stream = stoker.stream(tmp_path / "a.jsonl").map(lambda row: row["ids"]).take(count)
    assert contents(write(stream, tmp_path / "out")) == [[7] * count]


def test_the_shards_of_another_call_are_left_alone(tmp_path):
    stream = stoker.stream(rows(0, 50))
    before = contents(paths := write(stream.map(ids), tmp_path))
    for other, size in ((stream.map(ids), 301), (stream.map(lambda row: [1]), 300)):
        with pytest.raises(FileExistsError, match="another folder"):
            write(other, tmp_path, size)
    assert contents(paths) == before
    (tmp_path / ".stoker" / "tokens.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(stoker.StateError, match="format 2"):
        write(stream.map(ids), tmp_path)


def test_a_function_that_cannot_be_hashed_resumes_by_a_name(tmp_path):
    stream = stoker.stream(range(9)).map(lambda at, held=(each for each in ()): [at])
    with pytest.warns(stoker.StokerWarning, match="new_fingerprint"):
        write(stream, tmp_path / "once")
    assert write(stream, tmp_path / "out", new_fingerprint="a") == write(stream, tmp_path / "out", new_fingerprint="a")


def test_a_bad_document_is_named_or_skipped(tmp_path):
    stream = stoker.stream([[1], [2], "text", [70_000], [5], [6]])
    with pytest.raises(TypeError, match=r"write_token_shards\(\) needs token ids"):
        write(stream, tmp_path)
    for message in ("Skipped sample 2", "2 row"):
        with pytest.warns(stoker.StokerWarning, match=message):
            assert contents(write(stream, tmp_path, dtype="uint16", on_error="skip")) == [[1, 2, 5, 6]]


def test_bad_arguments_are_refused_before_any_shard(tmp_path):
    stream = stoker.stream([[1, 2]])
    for error, message, source, arguments in [
        (ValueError, "no end", stream.repeat(), {}),
        (ValueError, "Drop pack", stream.pack(8), {}),
        (ValueError, "no tokens", stream.filter(lambda row: False), {}),
        (ValueError, "shard_tokens must be at most", stream, {"size": 1 << 31}),
        (ValueError, "bos_id must be at most", stream, {"bos_id": 1 << 16, "dtype": "uint16"}),
        (ValueError, "uint16", stream, {"dtype": "int8"}),
        (TypeError, r"stoker\.stream", [[1, 2]], {}),
    ]:
        with pytest.raises(error, match=message):
            write(source, tmp_path, **arguments)
    assert not list(tmp_path.glob("*.bin"))


SCRIPT = """
import os, random, signal, sys
import stoker

def kill_at_rename(event, _, left=[int(sys.argv[3])]):
    if event == "os.rename" and sys.argv[1] in os.fspath(_[1]).split(os.sep):
        left[0] -= 1
        if not left[0]:
            os.killpg(os.getsid(0), signal.SIGKILL)

def tokenize(batch):
    with open("log", "a") as log:
        log.write(f"{batch['id'][0]}\\n")
    return [[each, random.randrange(999)] * len(text) for each, text in zip(batch["id"], batch["text"])]

sys.addaudithook(kill_at_rename)
stream = stoker.stream("in").filter(lambda row: row["id"] % 7).map(tokenize, batch_size=16)
stoker.write_token_shards(stream, sys.argv[1], 4000, bos_id=50256, workers=int(sys.argv[2]), progress=False)
"""


def test_after_kills_the_shards_are_the_same_and_none_is_redone(tmp_path):
    for first in range(0, 1600, 200):  # Large enough for several blocks.
        part = [{**row, "padding": "." * 2000} for row in rows(first, first + 200)]
        write_jsonl(tmp_path / "in" / f"{first:04}.jsonl.gz", part)
    run_script(tmp_path, SCRIPT, "whole", 0, 0)
    seen = {}
    for workers, renames in ((2, 6), (1, 7), (0, 0)):  # Before a shard appears, and before the next is listed.
        (tmp_path / "log").unlink()
        done = run_script(tmp_path, SCRIPT, "out", workers, renames, check=False)
        assert done.returncode == (-signal.SIGKILL if renames else 0), done.stderr
        now = {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in tmp_path.glob("out/*.bin")}
        assert seen.items() < now.items()
        seen = now
    assert min(map(int, (tmp_path / "log").read_text().split())) >= 600
    files = lambda name: {path.name: path.read_bytes() for path in (tmp_path / name).iterdir() if path.is_file()}  # noqa: E731
    assert files("out") == files("whole")
