"""From a URL to batches, as a user goes."""

import itertools
import json
import os
import random
import re
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest

import stoker
from stoker.errors import FetchError, ShardError, StateError
from stoker.streams import plan
from tests.streams.corpus import id_of, ranks
from tests.streams.servers import KEY, SECRET, Server, s3_options
from tests.streams.shards import write_jsonl, write_parquet, write_tar
from tests.support import descendants

SHARDS, ROWS, FIRST = 24, 10, 1000


def write_shard(folder, kind, number, seed=0):
    """All are of one size, which is more than the tail that is fetched for a Parquet footer."""
    rng, path = random.Random(f"{number} {seed}"), folder / f"{number:03}.{kind}"
    rows = [{"id": FIRST + number * ROWS + at, "text": rng.randbytes(5000).hex()} for at in range(ROWS)]
    if kind == "parquet":
        write_parquet(path, rows, compression="none", write_statistics=False)
    elif kind == "tar":
        write_tar(path, [{"__key__": str(row["id"]), "json": row} for row in rows])
    else:
        write_jsonl(path, rows)
    os.utime(path, (10**9 + seed, 10**9 + seed))


def write_shards(folder, kind):
    for number in range(SHARDS):
        write_shard(folder, kind, number)
    return sum(path.stat().st_size for path in folder.iterdir())


def content(row):
    return id_of(row), row.get("text") or row["json"]


def contents(batches):
    return [[content(row) for row in batch] for batch in batches]


def ranges(server):
    return [(each.path, each.headers["Range"]) for each in server.requests]


def shards_read(server):
    """A Parquet shard's footer does not count, since every rank needs them all."""
    return {int(Path(path).stem) for path, span in ranges(server) if re.match(r"bytes=[04]-", span)}


@pytest.fixture(autouse=True)
def one_shard_a_window(monkeypatch):
    monkeypatch.setattr(plan, "_MOST_EXTENTS", 1)


@pytest.fixture
def counted(s3):
    with Server(upstream=s3.url) as server:
        yield server


@pytest.fixture
def on_s3(counted, bucket, tmp_path):
    def stream(pattern="", **options):
        options = {"storage_options": s3_options(counted.url), "cache_dir": tmp_path / "cache", **options}
        return stoker.stream(f"s3://{bucket.name}/{pattern}", **options).shuffle(1)

    def on_a_new_machine(stream, rank, state=None, count=None):
        for path in tmp_path.glob("cache/*/*"):
            path.unlink()
        counted.reset()
        with stoker.Loader(stream, 4, shard=(rank, 2), lanes=2, pad=False, collate=list, workers=0) as loader:
            loader.load_state_dict(state or {})
            steps = [(batch, loader.state_dict()) for batch in itertools.islice(loader, count)]
        return contents(batch for batch, _ in steps), [state for _, state in steps]

    return SimpleNamespace(stream=stream, run=on_a_new_machine)


def from_disk(folder, world=1, **options):
    with ranks(stoker.stream(folder).shuffle(1), world, 4, lanes=2, pad=False, **options) as loaders:
        return [contents(each) for each in loaders]


@pytest.mark.parametrize("kind", ["parquet", "tar", "jsonl"])
def test_ranks_fetch_their_own_shards_once_and_a_resume_only_what_is_left(on_s3, counted, bucket, kind):
    write_shards(bucket, kind)
    stream, expected, states = on_s3.stream(), from_disk(bucket, 2), []
    for rank in range(2):
        batches, after_each = on_s3.run(stream, rank)
        assert batches == expected[rank]
        assert shards_read(counted) == {(id - FIRST) // ROWS for batch in batches for id, _ in batch}
        assert len(shards_read(counted)) == SHARDS // 2
        assert len(set(ranges(counted))) == len(counted.requests)
        states.append(after_each[25])
    batches, _ = on_s3.run(stream, 1, json.loads(json.dumps(stoker.merge_states(states))))
    assert batches == expected[1][26:]
    assert len(shards_read(counted)) == 2


def test_a_state_is_refused_once_an_object_has_changed(on_s3, bucket):
    write_shards(bucket, "jsonl")
    _, (state,) = on_s3.run(on_s3.stream("*.jsonl"), 0, count=1)
    write_shard(bucket, "jsonl", 7, seed=1)
    with pytest.raises(StateError, match="shards"):
        on_s3.run(on_s3.stream("*.jsonl"), 0, state)


def test_workers_get_the_same_batches_from_a_faulty_store_through_a_small_cache(on_s3, counted, bucket, tmp_path):
    limit = write_shards(bucket, "tar") // 8
    stream, found = on_s3.stream("{000..023}.tar", cache_limit=limit), []
    counted.fail(*random.Random(0).choices([None, 429, 503, "cut", "reset"], k=20))
    with stoker.Loader(stream.map(content), 4, lanes=2, collate=list, workers=2) as loader:
        for batch in loader:
            found.append(batch)
            assert sum(size_or_0(path) for path in tmp_path.glob("cache/ranges-1/*")) <= limit
    assert [found] == from_disk(bucket)


def size_or_0(path):
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def test_a_second_epoch_and_a_second_run_fetch_nothing(web, bucket, tmp_path):
    total = write_shards(bucket, "tar")
    stream = stoker.stream(f"{web.url}/{bucket.name}/", cache_dir=tmp_path).shuffle(1)
    web.reset()
    for epochs in 2, 1:
        with stoker.Loader(stream, 4, collate=list, workers=0) as loader:
            assert sum(len(batch) for _ in range(epochs) for batch in loader) == epochs * SHARDS * ROWS
    assert web.bytes_sent == total


def test_a_run_whose_reader_is_killed_in_a_fetch_goes_on(web, bucket, tmp_path):
    write_shards(bucket, "jsonl")
    stream = stoker.stream(f"{web.url}/{bucket.name}/", cache_dir=tmp_path).shuffle(1)

    def kill_the_reader():
        (reader,) = set(descendants()) - others
        os.kill(reader.pid, signal.SIGKILL)

    others = set(descendants())
    web.fail(*[None] * 8, "stall", kill_the_reader)
    with ranks(stream, 1, 4, lanes=2) as (loader,):
        assert [contents(loader)] == from_disk(bucket)
    assert not list(tmp_path.rglob("*.partial"))


def test_skipping_passes_over_a_damaged_shard_but_not_over_a_changed_one(web, bucket, tmp_path):
    write_shards(bucket, "tar")
    os.truncate(bucket / "005.tar", 20_000)
    stream = stoker.stream(f"{web.url}/{bucket.name}/", cache_dir=tmp_path, cache_limit="500kB")
    with pytest.raises(ShardError, match=re.escape(f"{web.url}/{bucket.name}/005.tar")):
        list(stream)
    write_shard(bucket, "tar", 22, seed=1)
    with (
        pytest.warns(match=r"005\.tar"),
        pytest.raises(FetchError, match=r"022\.tar has changed"),
        ranks(stream, 1, 4, lanes=1, on_error="skip") as (loader,),
    ):
        list(loader)


def test_credentials_reach_no_state_report_error_output_or_cache(counted, s3, bucket, tmp_path, capfd, monkeypatch):
    monkeypatch.setenv("STOKER_LEDGER_DIR", str(tmp_path / "ledger"))
    write_shards(bucket, "tar")
    paths = [f"s3://{bucket.name}/00*.tar", f"s3://{KEY}:{SECRET}@{bucket.name}/01*.tar"]
    stream = stoker.stream(paths, storage_options=s3_options(counted.url), cache_dir=tmp_path / "cache")
    with stoker.Loader(stream.map(dict), 4, lanes=2, collate=list, workers=1) as loader:
        texts = [repr([(batch, loader.state_dict()) for batch in loader]), repr(stream), repr(stream.pipeline)]
        report = loader.report()
        texts += [repr(report), repr(report.to_dict()), report.to_html()]
        texts += [" ".join(each.cmdline()) for each in descendants() if "rclone" not in each.name()]
        texts += [f"{path} {path.read_bytes()}" for path in tmp_path.rglob("*") if path.is_file()]
        for path in tmp_path.glob("cache/*/*"):
            path.unlink()
        counted.fail(*[403] * 100)
        with pytest.raises(FetchError, match=r"Access to s3://bucket-\d+/\d+\.tar is denied") as caught:
            list(loader)
    text = " ".join([*texts, str(caught.getrepr(style="native")), *capfd.readouterr()])
    assert f"s3://{bucket.name}/010.tar" in text
    assert SECRET not in text and KEY not in text
