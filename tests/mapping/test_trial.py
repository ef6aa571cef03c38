"""With ``num_proc`` left out, the first chunk runs in process and decides where the rest does."""

import asyncio
import collections
import concurrent.futures
import contextlib
import functools
import os
import random
import socket
import types

import numpy as np
import pytest
import tokenizers
import torch
from datasets import Dataset, DatasetDict

import stoker
from tests.support import run_script

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")

LABELS = Dataset.from_dict({"label": [i % 3 for i in range(600)], "i": range(600)})
BATCHES = {"batched": True, "batch_size": 10}


def first_five(counts, broken=""):
    def keep(batch):
        if 300 in batch["i"] and os.path.exists(broken):
            raise KeyError("broken")
        kept = []
        for at, label in enumerate(batch["label"]):
            counts[label] += 1
            kept += [at] * (counts[label] <= 5)
        return {name: [batch[name][at] for at in kept] for name in ("label", "i")}

    return keep


def pids_of(function, rows=40, kind="map", **options):
    def mapped(i):
        function(i)
        return os.getpid()

    return list(getattr(stoker, kind)(range(rows), mapped, **options))


def test_a_function_that_counts_gives_the_rows_and_the_counter_of_datasets():
    ours, theirs = collections.Counter(), collections.Counter()
    result = stoker.map(LABELS, first_five(ours), **BATCHES)
    assert result.to_list() == LABELS.map(first_five(theirs), **BATCHES).to_list()
    assert (len(result), ours) == (15, theirs)
    assert stoker.map.report().workers == 0
    assert stoker.map.report().decisions == ["no workers, since the function changes counts"]


@pytest.mark.parametrize("awaited", [False, True])
def test_single_rows_and_splits_share_the_state_in_fn_kwargs(awaited):
    def number(row, seen):
        seen[row["label"]] += 1
        return {"n": int(seen[row["label"]])}

    async def later(row, seen):
        return number(row, seen)

    splits, function = DatasetDict(a=LABELS, b=LABELS.select(range(9))), later if awaited else number
    ours, theirs = np.zeros(3), np.zeros(3)
    result = stoker.map(splits, function, fn_kwargs={"seen": ours})
    expected = splits.map(number, fn_kwargs={"seen": theirs})
    assert [split.to_list() for split in result.values()] == [split.to_list() for split in expected.values()]
    assert ours.tolist() == theirs.tolist()


def test_imap_stays_in_process_too_and_the_first_row_need_not_show_the_change():
    seen = set()

    def is_new(i):
        return i > 2 and i % 7 not in seen and not seen.add(i % 7)

    assert sum(stoker.imap(iter(range(2000)), is_new)) == len(seen) == 7


@pytest.mark.parametrize("kind", ["map", "imap"])
def test_a_function_that_changes_nothing_goes_on_in_workers_after_one_slow_row(kind):
    pids = pids_of(lambda i: i or asyncio.run(asyncio.sleep(0.06)), kind=kind)
    assert len(pids) == 40
    assert pids[0] == os.getpid() not in pids[1:]


@pytest.mark.parametrize("options", [{"num_proc": 2}, {"num_proc": "auto"}, {"workers": 1}, {"timeout": 60}])
def test_workers_that_were_asked_for_run_every_row_and_a_change_warns_once(options):
    rows = []
    with pytest.warns(stoker.StokerWarning, match="changes rows in a worker.*Leave out num_proc") as caught:
        assert os.getpid() not in pids_of(lambda i: rows.append(i), **options)
    assert (len(caught), rows) == (1, [])


def test_a_change_after_the_first_chunk_warns():
    rows = []
    with pytest.warns(stoker.StokerWarning, match="changes rows in a worker.*num_proc=0"):
        pids_of(lambda i: i < 10 or rows.append(i))


def test_a_function_that_counts_is_not_resumed_and_its_finished_result_is_reused(tmp_path):
    broken = tmp_path / "broken"

    def run():
        return stoker.map(LABELS, first_five(collections.Counter(), str(broken)), output=tmp_path / "out", **BATCHES)

    broken.touch()
    with pytest.raises(KeyError, match="broken"):
        run()
    broken.unlink()
    with pytest.warns(stoker.StokerWarning, match="starts again in one process"):
        assert len(run()) == 15
    assert len(run()) == 15
    assert stoker.map.report().batches == 0


def test_what_workers_made_of_a_function_that_counts_is_not_taken_for_the_result_of_one_process(tmp_path):
    with pytest.warns(stoker.StokerWarning, match="in a worker"):
        assert len(stoker.map(LABELS, first_five(collections.Counter()), output=tmp_path, num_proc=2, **BATCHES)) > 15
    with pytest.warns(stoker.StokerWarning, match="starts again in one process"):
        assert len(stoker.map(LABELS, first_five(collections.Counter()), output=tmp_path, **BATCHES)) == 15


def test_the_rows_of_a_list_are_never_left_half_edited():
    def double(row):
        row["x"] *= 2
        row["tags"].append("seen")
        return int(row["x"][0]), os.getpid()

    rows = [{"x": np.ones(1), "tags": []} for _ in range(20)]
    doubled, pids = zip(*stoker.map(rows, double), strict=True)
    assert doubled == (2,) * 20
    assert pids[-1] != os.getpid()
    assert [(row["x"][0], row["tags"]) for row in rows] == [(1, [])] * 20

    objects = [types.SimpleNamespace(x=1) for _ in range(20)]
    stoker.map(objects, lambda row: setattr(row, "x", 2))
    assert [row.x for row in objects] == [2] * 20


def test_a_tokenizer_costs_neither_the_workers_nor_the_cache(tmp_path):
    from transformers import PreTrainedTokenizerFast

    model = tokenizers.models.WordLevel({"a": 0, "[PAD]": 1}, unk_token="a")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(model), pad_token="[PAD]")

    def encode(batch):
        ids = tokenizer(["a"] * len(batch["i"]), truncation=True, padding="max_length", max_length=2)["input_ids"]
        return {"ids": ids, "pid": [os.getpid()] * len(ids)}

    for is_reused in (False, True):
        last = stoker.map(LABELS, encode, output=tmp_path, **BATCHES)[-1]
        assert last["ids"] == [0, 1]
        assert last["pid"] != os.getpid()
        assert (stoker.map.report().batches == 0) == is_reused


def test_a_function_that_opens_a_connection_or_starts_a_thread_is_not_forked():
    with contextlib.ExitStack() as stack:
        made = []
        stack.callback(lambda: [end.close() for end in made[0]])
        connect = functools.cache(socket.socketpair)
        for why in ("leaves socket:", "holds a connection"):
            assert set(pids_of(lambda _: connect())) == {os.getpid()}
            assert why in stoker.map.report().decisions[0]
            made.append(connect())
        pool = stack.enter_context(concurrent.futures.ThreadPoolExecutor(1))
        for why in ("starts a thread", "holds a thread"):
            assert set(pids_of(lambda i: pool.submit(abs, i).result())) == {os.getpid()}
            assert why in stoker.map.report().decisions[0]


def test_coroutines_go_on_in_workers_unless_they_share_a_semaphore():
    async def free(_):
        await asyncio.to_thread(int)
        return os.getpid()

    async def limited(_):
        async with limit:
            await asyncio.sleep(0)
        return os.getpid()

    limit = asyncio.Semaphore(2)
    assert stoker.map(range(3000), limited)[-1] == os.getpid()
    assert stoker.map(range(1200), free)[-1] != os.getpid()


def test_workers_can_be_forked_after_a_first_chunk_that_used_all_threads():
    weights = torch.ones(300, 300)
    assert pids_of(lambda _: (weights @ weights).exp(), rows=8)[-1] != os.getpid()
    assert (stoker.map.report().start, stoker.map.report().incidents) == ("fork", [])


def test_random_numbers_are_those_of_workers_alone():
    def run(**options):
        own = np.random.default_rng(5)
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        rows = stoker.map(range(30), lambda _: (random.random(), torch.rand(()).item(), own.random()), **options)
        return rows, random.random(), own.random()

    assert run() == run(num_proc=2)


def test_a_torch_that_the_first_chunk_imports_is_seeded_as_in_a_worker(tmp_path):
    run_script(
        tmp_path,
        """
        import stoker
        from stoker.engine.random import generators

        def is_seeded(_):
            import torch
            return torch.initial_seed() == generators.last_torch_seed

        assert stoker.map([0], is_seeded) == [True]
        """,
    )


@pytest.mark.parametrize("kind", ["map", "imap"])
def test_skipped_rows_are_judged_over_the_whole_map(kind):
    def run(function):
        with pytest.warns(stoker.StokerWarning, match="Skipped sample"):
            return list(getattr(stoker, kind)(range(4), function, on_error="skip"))

    assert run(lambda i: 6 // i) == [6, 3, 2]
    assert run(lambda i: 1 // (i < 2)) == [1, 1]
    with pytest.raises(stoker.TooManyFailures):
        run(lambda i: 1 // (i < 1))


def test_a_state_that_goes_round_within_the_first_chunk_keeps_the_map_here():
    state = {"turn": 0}

    def deal(_):
        state["turn"] = (state["turn"] + 1) % 2
        return state["turn"]

    assert list(stoker.map(range(2048), deal, progress=False)) == [1, 0] * 1024
    assert stoker.map.report().decisions == ["no workers, since the function changes state"]
