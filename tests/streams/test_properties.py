"""Random pipelines give the same global batches however they are run, stopped and resumed."""

import itertools
import json
import os
import random
import signal

import numpy as np
import pytest

import stoker
from stoker.streams import pipeline, plan
from tests.streams.corpus import id_of, ranks, rows, write_corpus

GLOBAL_BATCH = 12
pytestmark = pytest.mark.filterwarnings("ignore:.*ranks do not divide", "ignore:Worker . .* died")


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder, kinds = tmp_path_factory.mktemp("corpus"), ("parquet", "jsonl.zst", "tar", "jsonl")
    shards = [stoker.stream(write_corpus(folder / kind, kind, first=1000 * at)) for at, kind in enumerate(kinds)]
    return shards, [stoker.stream(rows(5000, 5000 + count)) for count in (5, 150, 333)]


@pytest.fixture(autouse=True)
def small_windows_and_blocks(monkeypatch):
    monkeypatch.setattr(plan, "_MOST_EXTENTS", 2)
    monkeypatch.setattr(pipeline.Pipeline, "block_size", pipeline.BlockSize(1, 5))


def noisy(row):
    return {"id": row["id"], "noise": row.get("noise", 0) + random.random() + np.random.rand()}


def plain(row):
    return {"id": id_of(row)}


STAGES = [
    lambda stream: stream.map(noisy),
    lambda stream: stream.filter(lambda row: row["id"] % 3),
    lambda stream: stream.filter(lambda row: random.random() < 0.7),
    lambda stream: stream.flat_map(lambda row: [row] * (row["id"] % 3)),
    lambda stream: stream.map(lambda batch: {**batch, "size": [len(batch["id"])] * len(batch["id"])}, batch_size=4),
]


def random_stream(rng, sources, depth=0):
    if depth < 2 and rng.random() < 0.35:
        parts = [random_stream(rng, sources, depth + 1) for _ in range(2)]
        stream = stoker.mix(parts, [rng.randint(1, 3), rng.randint(1, 3)])
    else:
        stream = rng.choice(sources).map(plain)
        stream = stream.shuffle(rng.randrange(9)) if rng.random() < 0.7 else stream
    for stage in rng.choices(STAGES, k=rng.randrange(3)):
        stream = stage(stream)
    if depth == 0 and rng.random() < 0.25:
        stream = stream.map(lambda row: [row["id"] + 1] * (row["id"] % 11 + 1)).pack(8)
    return stream


def global_batches(loaders, count=None):
    steps = itertools.islice(zip(*loaders, strict=True), count)
    return [sorted(repr(row) for batch in step for row in batch) for step in steps]


def run_in_pieces(rng, stream, steps, **options):
    found, state = [], None
    while len(found) < steps:
        world = rng.choice([1, 2, 3, 4])
        with ranks(stream, world, GLOBAL_BATCH // world, state, **options) as loaders:
            found += global_batches(loaders, min(rng.randint(1, steps // 2 + 1), steps - len(found)))
            states = json.loads(json.dumps([each.state_dict() for each in loaders]))
        state = stoker.merge_states(states) if rng.random() < 0.75 else states[0]
        options.pop("lanes", None)
    return found


@pytest.mark.parametrize("seed", range(32))
def test_any_chain_of_resumes_and_world_sizes_gives_the_same_global_batches(inputs, seed):
    rng, steps, (shards, lists) = random.Random(seed), 30, inputs
    stream = random_stream(rng, shards if seed < 4 else lists).repeat().take(steps * GLOBAL_BATCH)
    lanes = rng.choice([1, 4, 8, 12])
    with ranks(stream, 1, GLOBAL_BATCH, lanes=lanes, workers=2 * (seed % 4 == 0)) as loaders:
        expected = global_batches(loaders)
    assert list(map(len, expected)) == [GLOBAL_BATCH] * steps
    assert run_in_pieces(rng, stream, steps, lanes=lanes) == expected


@pytest.mark.parametrize("seed", range(16))
def test_a_finite_stream_gives_each_row_once_across_resumes_at_any_batch_size(inputs, seed):
    rng, (shards, lists) = random.Random(seed), inputs
    stream = (shards[seed] if seed < 4 else rng.choice(lists)).map(plain)
    stream = stream.shuffle(seed) if rng.random() < 0.7 else stream
    for stage in rng.sample([STAGES[1], STAGES[3], STAGES[4]], rng.randrange(3)):
        stream = stage(stream)
    stream = stream.repeat(rng.randint(1, 3)) if seed >= 4 else stream
    found, state, lanes = [], None, rng.choice([1, 3, 8])
    for count in (2, 3, None):
        with ranks(stream, 1, rng.choice([1, 5, 16]), state, lanes=lanes) as (loader,):
            batches = list(itertools.islice(iter(loader), count))
            found, state = found + [row["id"] for batch in batches for row in batch], loader.state_dict()
        if len(batches) != count:
            break
    assert sorted(found) == sorted(row["id"] for row in stream)


@pytest.mark.parametrize("seed", range(6))
def test_deaths_of_workers_change_nothing(inputs, seed, tmp_path):
    rng, trainer = random.Random(seed), os.getpid()

    def deadly(row):
        mark = tmp_path / str(id_of(row) % 2)
        if os.getpid() != trainer and id_of(row) % 5 == 1 and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return row

    stream = random_stream(rng, [each.map(deadly) for each in inputs[seed >= 2]]).repeat().take(360)
    with ranks(stream, 1, GLOBAL_BATCH) as loaders:
        expected = global_batches(loaders)
    with ranks(stream, 1, GLOBAL_BATCH, workers=3, retries=4) as loaders:
        assert global_batches(loaders) == expected
        assert loaders[0].report().deaths
