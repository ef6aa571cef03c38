import asyncio
import gc
import itertools
import mmap
import os
import pickle
import random
import signal
import time

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch
from datasets import Dataset

import stoker
from stoker.explain import processes
from stoker.mapping import chunks, parts
from tests.support import run_script, workers


def mapped(kind, items, function, **arguments):
    if kind == "imap":
        return list(stoker.imap(iter(items), function, **arguments))
    return stoker.map(items, function, **arguments)


@pytest.mark.parametrize("kind", ["map", "imap"])
@pytest.mark.parametrize("options", [{"num_proc": 0}, {"num_proc": 3}, {}, {"executor": "thread"}])
def test_results_come_in_order_and_batches_are_those_of_one_process(kind, options):
    assert mapped(kind, range(5000), lambda i, at: (i, at), with_indices=True, **options) == [
        (i, i) for i in range(5000)
    ]
    assert mapped(kind, range(10), lambda some: [some], batched=True, batch_size=4, **options) == [
        [0, 1, 2, 3],
        [4, 5, 6, 7],
        [8, 9],
    ]
    arguments = {"batched": True, "batch_size": 2, "drop_last_batch": True, "fn_kwargs": {"name": "n"}, **options}
    assert mapped(kind, range(3), lambda some, name: {name: some}, **arguments) == [{"n": 0}, {"n": 1}]
    assert mapped(kind, [], str, **options) == []


def test_arrays_are_batched_as_arrays_and_a_series_goes_by_position():
    grid = np.arange(12).reshape(6, 2)
    assert stoker.map(grid, lambda rows: rows.sum(1), batched=True, batch_size=4) == grid.sum(1).tolist()
    assert stoker.map(pd.Series([5, 6], index=[1, 0]), int) == [5, 6]


def test_sequences_need_neither_datasets_nor_pyarrow_and_start_clean(tmp_path):
    run_script(
        tmp_path,
        """
        import sys
        sys.modules.update(datasets=None, pyarrow=None, xxhash=None)
        import stoker

        k = 3
        assert stoker.map([1, 2], lambda i: i * k, start="clean") == [3, 6]
        assert stoker.map.report().start == "clean"
        assert list(stoker.imap(iter("ab"), str.upper)) == ["A", "B"]
        try:
            stoker.map([1], str, output="out")
        except stoker.MissingExtra:
            del sys.modules["pyarrow"]
        assert stoker.map([1], str, output="out") == ["1"] and "torch" not in sys.modules
        """,
    )


def test_a_sequence_with_an_output_folder_is_read_back_from_disk(tmp_path, cut):
    cut(1, 2)
    rows = stoker.map(range(5), lambda i: {"i": i, "v": torch.ones(2, 1) * i}, output=tmp_path, format="parquet")
    assert rows[-1] == {"i": 4, "v": [[4.0], [4.0]]}
    assert rows == pq.read_table(tmp_path).to_pylist() == rows[:] == pickle.loads(pickle.dumps(rows))
    assert stoker.map(range(3), lambda i: i / 2 if i else None, output=tmp_path) == [None, 0.5, 1.0]
    assert stoker.map(range(2), lambda i: {"value": i}, output=tmp_path) == [{"value": 0}, {"value": 1}]
    assert stoker.map(np.eye(3), lambda rows: rows, batched=True, batch_size=2, output=tmp_path) == np.eye(3).tolist()
    assert stoker.map([], str, output=tmp_path) == []


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: stoker.map(iter([1]), str), "imap takes any iterable"),
        (lambda: stoker.map(str, [1]), "function comes second"),
        (lambda: stoker.imap(3, str), "takes an iterable"),
        (lambda: stoker.map([1], str, remove_columns="a"), "is for a Dataset"),
        (lambda: stoker.map([1], len, batched=True, num_proc=0), "must return a sequence"),
    ],
)
def test_a_wrong_call_is_refused_by_name(call, words):
    with pytest.raises(TypeError, match=words):
        call()


def test_imap_reads_an_endless_iterable_lazily_and_its_workers_end_with_it():
    source = itertools.count()
    with stoker.imap(source, lambda i: -i, num_proc=2) as results:
        assert list(itertools.islice(results, 100)) == list(range(0, -100, -1))
        assert results.report().workers == len(workers()) == 2
    assert next(source) < 100_000
    assert workers() == []
    results = stoker.imap(source, abs, num_proc=1)
    next(results)
    del results
    gc.collect()
    assert workers() == []


@pytest.mark.parametrize("count", [0, 2])
def test_imap_yields_everything_before_an_error(count, cut):
    cut(7)

    def failing():
        yield from range(10)
        raise OSError("the source")

    for items, function, error in [(range(20), lambda i: i // (i < 10), ZeroDivisionError), (failing(), int, OSError)]:
        seen = []
        with pytest.raises(error):
            seen.extend(stoker.imap(items, function, num_proc=count))
        assert seen == list(range(10))


def test_random_functions_give_one_result_at_any_worker_count(cut):
    def run(count):
        own = np.random.default_rng(5)
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        return stoker.map(
            range(30),
            lambda _: (random.random(), np.random.rand(), torch.rand(()).item(), own.random()),
            num_proc=count,
        )

    cut(1, 4, 9)
    first = run(0)
    assert first == run(1) == run(3)
    assert len({number for row in first for number in row}) == 120
    assert stoker.map([0], lambda _: random.random()) != stoker.map([0], lambda _: random.random())


def test_assigned_workers_draw_the_same_streams_in_every_run():
    def run():
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        return stoker.map(range(20), lambda _: random.random(), num_proc=2, seeding="worker")

    assert run() == run()


def test_assigned_workers_get_batches_larger_than_a_streamed_chunk():
    sizes = stoker.imap(range(5000), lambda rows: [len(rows)], batched=True, batch_size=2000, seeding="worker")
    assert list(sizes) == [2000, 2000, 1000]


def test_coroutines_run_at_once_even_inside_a_running_loop():
    async def main():
        arrived, everyone = [], asyncio.Event()

        async def meet(i):
            arrived.append(i)
            if len(arrived) == 50:
                everyone.set()
            await asyncio.wait_for(everyone.wait(), 20)
            return i

        return stoker.map(range(50), meet, num_proc=0)

    assert asyncio.run(main()) == list(range(50))


@pytest.mark.parametrize("batched", [False, True])
def test_a_failing_row_is_named_or_skipped(batched):
    def invert(i):
        return [1 / (each - 7) for each in i] if batched else 1 / (i - 7)

    async def awaited(i):
        return invert(i)

    arguments = {"batched": batched, "batch_size": 4, "num_proc": 2}
    for function in (invert, awaited):
        with pytest.raises(ZeroDivisionError, match="mapping rows 4 to 7" if batched else "mapping row 7"):
            stoker.map(range(12), function, **arguments)
        with pytest.warns(stoker.StokerWarning, match="Skipped sample 7"):
            result = stoker.map(range(12), function, on_error="skip", **arguments)
        assert result == [1 / (i - 7) for i in range(12) if i != 7]
        assert [each["sample"] for each in stoker.map.report().skipped] == ["7"]


@pytest.mark.filterwarnings("ignore::stoker.StokerWarning")
@pytest.mark.parametrize("batched", [False, True])
def test_a_row_that_kills_its_worker_is_named_or_skipped(batched, cut):
    cut(2)

    def fatal(rows):
        if 7 in (rows["i"] if batched else [rows["i"]]):
            os.kill(os.getpid(), signal.SIGKILL)
        return {"j": rows["i"]}

    dataset, arguments = Dataset.from_dict({"i": range(12)}), {"batched": batched, "batch_size": 4, "num_proc": 2}
    with pytest.raises(stoker.WorkerCrashed, match="sample 7 killed"):
        stoker.map(dataset, fatal, **arguments)
    result = stoker.map(dataset, fatal, on_error="skip", **arguments)
    assert list(result["i"]) == list(result["j"]) == [i for i in range(12) if i != 7]


def test_a_hung_row_times_out():
    with pytest.raises(stoker.LoaderTimeout):
        stoker.map([0, 60], time.sleep, num_proc=2, timeout=1)


def test_costly_rows_after_cheap_ones_are_handed_back(cut):
    cut(1000)
    pids = stoker.map(range(110), lambda i: time.sleep(0.02 * (i >= 20)) or os.getpid(), num_proc=2)
    assert len(pids) == 110
    assert stoker.map.report().batches > 5


def test_free_workers_go_on_while_one_is_held_up(tmp_path):
    def wait_for_the_last(i):
        if i == 199:
            (tmp_path / "last").touch()
        deadline = time.monotonic() + 30
        while i == 0 and not (tmp_path / "last").exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        return (tmp_path / "last").exists()

    assert stoker.map(range(200), wait_for_the_last, num_proc=2)[0]


def test_the_cores_are_divided_among_the_workers(monkeypatch):
    monkeypatch.setattr("stoker.mapping.runner.usable_workers", lambda: 8)

    def threads(items, **options):
        return set(stoker.map(items, lambda _: torch.get_num_threads(), **options))

    assert threads(range(9), num_proc=4) == {2}
    assert threads(range(9), num_proc=4, threads_per_worker=3) == {3}
    assert threads(range(2), num_proc="auto") == {4}


@pytest.mark.parametrize("kind", ["column", "function", "list", "stored", "imap"])
def test_sort_by_batches_rows_of_like_length_and_restores_the_order(kind, cut, monkeypatch, tmp_path):
    cut(1, 3)
    monkeypatch.setattr(chunks, "SORTED_BATCHES", 5)
    monkeypatch.setattr(parts, "_SLICE_BYTES", 100)
    rng = random.Random(0)
    rows = [{"text": "x" * rng.randrange(50), "i": i} for i in range(47)]

    def padded(texts, at):
        return {"at": at, "width": [max(map(len, texts))] * len(texts)}

    arguments = {"batched": True, "batch_size": 4, "with_indices": True, "num_proc": 2}
    arguments["sort_by"] = "text" if kind in ("column", "imap") else lambda row: len(row["text"])
    if kind in ("column", "function"):
        dataset = Dataset.from_list(rows[::-1]).select(range(46, -1, -1))
        result = stoker.map(dataset, padded, input_columns="text", **arguments).to_list()
        assert [{"text": row["text"], "i": row["i"]} for row in result] == rows
    else:
        arguments.update({"output": tmp_path / "out"} if kind == "stored" else {})
        result = mapped(kind, rows, lambda some, at: padded([row["text"] for row in some], at), **arguments)
    expected = {}
    for start in range(0, 47, 20):
        window = sorted(rows[start : start + 20], key=lambda row: -len(row["text"]))
        expected.update({row["i"]: len(window[place - place % 4]["text"]) for place, row in enumerate(window)})
    assert [(row["at"], row["width"]) for row in result] == sorted(expected.items())


def test_sort_by_refuses_a_function_that_changes_the_number_of_rows():
    texts = ["a", "bb", "ccc"]
    with pytest.raises(ValueError, match="one result for each row"):
        stoker.map(texts, lambda some: some[:1], batched=True, sort_by=len, num_proc=0)
    with pytest.raises(ValueError, match="one result for each row"):
        stoker.map(Dataset.from_dict({"t": texts}), lambda b: {"t": []}, batched=True, sort_by="t", num_proc=0)


def test_a_table_is_never_taken_for_a_sequence_of_its_columns(tmp_path):
    import pandas as pd
    import pyarrow as pa

    for make in (pd.DataFrame, pa.table):
        for output in (None, tmp_path):
            rows = stoker.map([1, 2], lambda items, make=make: make({"a": items}), batched=True, output=output)
            assert rows == [{"a": 1}, {"a": 2}]
        with pytest.raises(TypeError, match="gives its columns"):
            stoker.imap(make({"a": [1]}), str)
    with pytest.raises(TypeError, match="no sequence of rows"):
        stoker.map(pa.table({"a": [1]}), str)
    with pytest.raises(TypeError, match="a dict with a str"):
        stoker.map([1, 2], lambda _: {"a": "xy"}, batched=True, num_proc=0)


def test_maps_in_a_row_walk_the_trainers_page_tables_once_and_still_follow_its_memory(monkeypatch):
    monkeypatch.setattr("stoker.explain.processes._latest_trainer", processes._TrainerReading())
    monkeypatch.setattr("stoker.explain.processes._TRAINER_TIME_SHARE", 1e-9)

    def trainer():
        stoker.map([1], str, num_proc=0)
        return stoker.map.report().processes[0]

    first = trainer()
    with mmap.mmap(-1, 64 << 20, flags=mmap.MAP_PRIVATE) as memory:
        memory[::4096] = bytes(len(memory) // 4096)
        second = trainer()
    assert (first.estimated, second.estimated) == (False, True)
    assert second.private_bytes - first.private_bytes == pytest.approx(64 << 20, rel=0.5)
    assert not stoker.Loader([1], workers=0).report().processes[0].estimated


def test_mapping_a_list_loads_neither_streams_nor_arrow_nor_pandas(tmp_path):
    run_script(
        tmp_path,
        """
        import sys
        import stoker

        assert stoker.map([-1, 0], abs) == list(stoker.imap([-1, 0], abs)) == stoker.filter([1, 0], lambda _: True)
        assert not {"stoker.streams.pipeline", "pyarrow", "pandas"} & set(sys.modules)
        """,
    )


def test_a_random_state_over_another_bit_generator_is_seeded_for_each_row():
    def draws(num_proc):
        random.seed(0)
        held = np.random.RandomState(np.random.PCG64(1))
        return stoker.map(range(8), lambda _: held.rand(), num_proc=num_proc)

    first = draws(0)
    assert len(set(first)) == 8
    assert draws(2) == first
