"""Which states a stream's loader takes, and what a resume costs."""

import itertools
import json
import shutil

import numpy as np
import pytest

import stoker
from stoker.sources import Table
from tests.streams.corpus import id_of, ids, ranks, rows, write_corpus
from tests.streams.shards import write_parquet


def states_after(stream, steps, world=2, **options):
    with ranks(stream, world, 4, **options) as loaders:
        iterators = [iter(each) for each in loaders]
        for iterator in iterators:
            list(itertools.islice(iterator, steps))
        return json.loads(json.dumps([each.state_dict() for each in loaders]))


def test_cursors_spare_a_resume_the_work_that_was_done():
    calls = []
    stream = stoker.stream(range(40_000)).shuffle().filter(lambda row: calls.append(row) or True).repeat().take(40_000)
    states, work = states_after(stream, 4500), {}
    for name, state in {"merged": stoker.merge_states(states), "first": states[0]}.items():
        calls.clear()
        with ranks(stream, 1, 8, state) as (loader,):
            work[name] = next(iter(loader)), len(calls)
    assert work["merged"][0] == work["first"][0]
    assert work["merged"][1] < 4000 < 18_000 < work["first"][1]


def test_a_state_follows_the_shards_to_another_folder_but_not_to_other_shards(tmp_path):
    folder = write_corpus(tmp_path / "a", "jsonl")
    with stoker.Loader(stoker.stream(folder).shuffle(), 8) as loader:
        batches = iter(loader)
        next(batches)
        state, rest = loader.state_dict(), ids(batches)
    copy = shutil.copytree(folder, tmp_path / "b", copy_function=shutil.copyfile)
    with ranks(stoker.stream(copy).shuffle(), 1, 5, state) as (loader,):
        assert [id_of(row) for batch in loader for row in batch] == rest
    (copy / "002.jsonl").write_bytes((copy / "002.jsonl").read_bytes().replace(b"x", b"y").replace(b"teyt", b"text"))
    others = [stoker.stream(copy), stoker.stream(folder / "00{0..4}.jsonl"), stoker.stream(folder, columns="id")]
    for other in others:
        with pytest.raises(stoker.StateError, match="shards"):
            stoker.Loader(other.shuffle(), 8).load_state_dict(state)
    for other in (stoker.stream(folder).shuffle(1), stoker.stream(folder).shuffle().filter(bool)):
        with pytest.raises(stoker.StateError, match="stages"):
            stoker.Loader(other, 8).load_state_dict(state)


def test_a_state_from_other_files_of_a_built_in_source_is_refused(tmp_path):
    loaders = []
    for first in range(2):
        path = write_parquet(tmp_path / f"{first}.parquet", [{"id": first + at} for at in range(8)])
        loaders.append(stoker.Loader(stoker.stream(Table(path)), 2))
    with pytest.raises(stoker.StateError, match="digest"):
        loaders[1].load_state_dict(loaders[0].state_dict())


def test_a_state_from_before_the_first_batch_or_after_the_last_keeps_the_order():
    stream = stoker.stream(rows(0, 90)).shuffle()
    with stoker.Loader(stream, 8, seed=3, lanes=5) as loader:
        pairs = [(loader.state_dict(), ids(loader)) for _ in range(2)]
    for state, expected in pairs:
        with stoker.Loader(stream, 8, seed=3) as loader:
            loader.load_state_dict(stoker.merge_states([state]))
            assert ids(loader) == expected


def test_a_longer_take_goes_on_from_a_shorter_one():
    stream = stoker.stream(rows(0, 90)).shuffle().repeat()
    state = stoker.merge_states(states_after(stream.take(100), 5))
    with ranks(stream.take(200), 1, 8, state) as (resumed,), ranks(stream.take(200), 1, 8) as (whole,):
        assert list(resumed) == list(whole)[5:]
    with ranks(stream.take(20), 2, 4, state) as loaders:
        assert list(map(list, loaders)) == [[], []]


def test_numpy_numbers_leave_a_state_fit_for_json():
    states = states_after(stoker.stream(rows(0, 90)).shuffle(np.int64(1)).repeat(np.int64(2)), 1, lanes=np.int64(4))
    assert states[0]["loader"]["order"]["lanes"] == 4


def test_states_of_different_steps_or_runs_are_not_merged():
    stream = stoker.stream(rows(0, 90))
    first = states_after(stream, 3)[0]
    for other, message in [
        (states_after(stream, 4)[1], "after the same step"),
        (states_after(stream, 3, seed=1)[1], "seed"),
        (states_after(stream.shuffle(), 3)[1], "stages"),
        ({"step": 3}, "not a stoker loader's state"),
    ]:
        with pytest.raises(stoker.StateError, match=message):
            stoker.merge_states([first, other])
    with pytest.raises(TypeError, match="a list"):
        stoker.merge_states(first)
