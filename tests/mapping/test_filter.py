"""``datasets`` in one process defines the right answer."""

import asyncio
import contextlib
import inspect
import os
import pickle
import random
import subprocess
import sys
import traceback
import typing

import datasets
import numpy as np
import pandas as pd
import pyarrow.compute as pc
import pytest
from datasets import Dataset, DatasetDict
from PIL import Image as Pil

import stoker
from stoker.mapping.arguments import LEFT_OUT
from stoker.mapping.runner import MapRunner
from tests.mapping.test_against_datasets import assert_equal, table


def both(dataset, function, ours=None, **arguments):
    result = stoker.filter(dataset, function, **{"num_proc": 0, **(ours or {})}, **arguments)
    expected = dataset.filter(function, load_from_cache_file=False, **arguments)
    assert_equal(result, expected)
    assert result.info == expected.info
    if len(dataset):
        assert result._indices.to_pydict() == expected._indices.to_pydict()
    return result


def on_disk(dataset, folder):
    dataset.save_to_disk(folder / "input")
    return datasets.load_from_disk(folder / "input")


def noting(log):
    def is_even(row):
        with open(log, "a") as file:
            file.write(f"{row['i']}\n")
        return row["i"] % 2 == 0

    return is_even


async def awaited(row, index):
    await asyncio.sleep(0.001 * (index % 3))
    return row["i"] % 3


async def awaited_batch(numbers):
    await asyncio.sleep(0)
    return [number % 4 for number in numbers]


CASES = [
    (None, {}),
    (lambda row: row["i"] % 3 == 0, {}),
    (lambda row: False, {}),
    (lambda row: row["text"], {}),
    (lambda row: row["meta"]["tag"], {}),
    (lambda row: type(row) is dict and len(row) == 6, {}),
    (lambda row, index, rank: index % 2 and rank != -1, {"with_indices": True, "with_rank": True}),
    (lambda ids, i, index: len(ids) + i > index, {"input_columns": ["ids", "i"], "with_indices": True}),
    (lambda i, *, by: i % by, {"input_columns": "i", "fn_kwargs": {"by": 3}}),
    (lambda batch: [i == max(batch["i"]) for i in batch["i"]], {"batched": True}),
    (lambda batch, indices: (index % 3 for index in indices), {"batched": True, "with_indices": True}),
    (lambda batch: batch["label"], {"batched": True}),
    (lambda i: np.asarray(i) % 5 > 1, {"batched": True, "input_columns": "i"}),
    (awaited, {"with_indices": True}),
    (awaited_batch, {"batched": True, "input_columns": "i"}),
]


@pytest.mark.parametrize("number", range(len(CASES)))
def test_the_result_equals_that_of_datasets_for_any_input_chunks_and_workers(number, cut, tmp_path):
    rng, (function, arguments) = random.Random(number), CASES[number]
    cut(1, 2, 7)
    for turn in range(4):
        dataset = table(rng.choice([1, 17, 150, 300]))
        if rng.random() < 0.4:
            dataset = on_disk(dataset, tmp_path / str(turn))
        if rng.random() < 0.5:
            dataset = dataset.shuffle(seed=turn).select(range(len(dataset) // 2 + 1))
        if rng.random() < 0.3:
            dataset = datasets.concatenate_datasets([dataset, dataset])
        sizes = {"batch_size": rng.choice([None, 0, 1, 7, 1000]), "writer_batch_size": rng.choice([3, 1000])}
        ours = [{}, {"num_proc": 2}, {"num_proc": 2, "executor": "thread"}, {"num_proc": LEFT_OUT}][turn]
        result = both(dataset, function, ours, keep_in_memory=rng.random() < 0.3, **sizes, **arguments)
        both(result, lambda row: row["i"] % 2)


@pytest.mark.parametrize("kind", [None, "numpy", "torch", "pandas"])
@pytest.mark.parametrize("columns", [None, ["i", "score"]])
def test_a_format_shapes_the_rows_and_is_kept(kind, columns):
    dataset, ours, theirs = table(30).shuffle(seed=0).with_format(kind, columns), [], []
    stoker.filter(dataset, lambda row: ours.append(repr(row)), batch_size=8)
    dataset.filter(lambda row: theirs.append(repr(row)), batch_size=8)
    assert ours == theirs
    both(dataset, lambda row: row["i"] % 3 == 0)
    both(dataset, lambda i: i > 4, input_columns="i")
    if kind is not None:
        both(dataset, lambda batch: batch["i"] % 3 == 0, batched=True, batch_size=7)


def test_images_are_decoded_for_the_function():
    dataset = Dataset.from_dict({"image": [Pil.new("L", (width, 2)) for width in range(1, 6)]})
    assert len(both(dataset, lambda row: row["image"].width > 2, {"num_proc": 2})) == 3


def test_rows_that_are_sent_with_their_chunks_give_the_same_result(monkeypatch):
    monkeypatch.setattr(MapRunner, "is_remote", True)
    both(table(200).shuffle(seed=0), lambda row, index: (row["i"] + index) % 3, with_indices=True)


def test_a_filter_never_reuses_a_map_of_the_same_function(tmp_path):
    dataset, function = on_disk(table(5), tmp_path), lambda row: {"i": 0} if row["i"] else {}
    assert len(stoker.map(dataset, function)) == 5 and len(both(dataset, function)) == 4


def test_arrow_masks_drop_their_nulls():
    dataset = table(30).with_format("arrow")
    assert len(both(dataset, lambda batch: pc.equal(pc.struct_field(batch["meta"], "tag"), "t"), batched=True)) == 24
    with pytest.raises(TypeError, match="batched=True or input_columns"):
        stoker.filter(dataset, bool)


def test_a_transform_gets_the_batches_that_datasets_gives_it():
    dataset = table(200).with_transform(lambda batch: {"gap": [max(batch["i"]) - i for i in batch["i"]]})
    assert both(dataset, lambda row: row["gap"] < 2, batch_size=50)[:2] == {"gap": [1, 0]}
    with pytest.raises(ValueError, match="transform made 1 rows of 200"):
        stoker.filter(dataset.with_transform(lambda batch: {"one": [1]}), bool)


def test_the_signature_starts_as_that_of_datasets():
    ours, theirs = (list(inspect.signature(each).parameters.values())[1:] for each in (stoker.filter, Dataset.filter))
    assert [each.name for each in ours[: len(theirs)]] == [each.name for each in theirs]
    assert [a.name for a, b in zip(ours, theirs, strict=False) if a.default != b.default] == ["num_proc"]
    assert set(list(inspect.signature(DatasetDict.filter).parameters)[1:]) <= {each.name for each in ours}
    assert "on_error" in typing.get_type_hints(stoker.filter)


def test_a_dataset_dict_is_filtered_split_by_split(tmp_path):
    splits = DatasetDict(train=table(40).shuffle(seed=1), test=table(9), none=table(3).select([]))
    files = {"train": str(tmp_path / "train.arrow"), "test": None, "none": None}
    result = stoker.filter(splits, lambda row: row["i"] % 4, cache_file_names=files)
    assert type(result) is DatasetDict and list(result) == list(splits) and result["none"] is splits["none"]
    assert result["train"].cache_files == [{"filename": files["train"]}]
    for name, expected in splits.filter(lambda row: row["i"] % 4).items():
        assert_equal(result[name], expected)


def test_the_rows_are_shared_and_the_result_is_an_ordinary_dataset(tmp_path):
    dataset = on_disk(table(50), tmp_path)
    for function in (lambda row: row["i"] % 2, lambda row: False):
        result, expected = both(dataset, function), dataset.filter(function)
        assert result.data.table is dataset.data.table and len(dataset) == 50
        assert_equal(pickle.loads(pickle.dumps(result)), expected)
        assert_equal(result.sort("text").flatten_indices(), expected.sort("text").flatten_indices())
        assert stoker.map(result, lambda row: {"i": 1}).to_list() == expected.map(lambda row: {"i": 1}).to_list()


def test_the_fingerprint_follows_the_function_and_the_input():
    dataset, above = table(9), lambda least: lambda row: row["i"] > least
    calls = [(dataset, above(1)), (dataset, above(2)), (dataset.shuffle(seed=0), above(1)), (dataset, None)]
    names = [stoker.filter(*call)._fingerprint for call in calls]
    assert len({*names, dataset._fingerprint}) == 5 and stoker.filter(*calls[0])._fingerprint == names[0]
    assert stoker.filter(dataset, new_fingerprint="mine")._fingerprint == "mine"


def test_a_result_is_cached_where_that_of_datasets_is(tmp_path):
    dataset, log = on_disk(table(10).shuffle(seed=0), tmp_path), tmp_path / "log"

    def calls(**arguments):
        log.write_text("")
        result = stoker.filter(dataset, noting(str(log)), **arguments)
        assert sorted(result["i"]) == [0, 2, 4, 6, 8]
        return len(log.read_text().split()), len(result.cache_files)

    assert [calls(), calls(num_proc=2), calls(load_from_cache_file=False)] == [(10, 2), (0, 2), (10, 2)]
    assert calls(keep_in_memory=True) == (10, 1)
    dataset, file = dataset.shuffle(seed=1, keep_in_memory=True), tmp_path / "ours.arrow"
    assert [calls(cache_file_name=file), calls(cache_file_name=file)] == [(10, 2), (0, 2)]
    dataset.filter(lambda row: row["i"] % 2 == 0, cache_file_name=str(tmp_path / "theirs.arrow"))
    assert_equal(Dataset.from_file(str(file)), Dataset.from_file(str(tmp_path / "theirs.arrow")))


def test_a_filter_that_failed_goes_on_from_what_was_finished(tmp_path, cut):
    dataset, log, gate = on_disk(table(20), tmp_path), tmp_path / "log", str(tmp_path / "gate")
    is_even = noting(str(log))
    function = lambda row: (row["i"] < 15 or os.stat(gate)) and is_even(row)  # noqa: E731
    cut(5)
    with pytest.raises(FileNotFoundError):
        stoker.filter(dataset, function, num_proc=0)
    open(gate, "w").close()
    assert stoker.filter(dataset, function, num_proc=0)["i"][:] == list(range(0, 20, 2))
    assert log.read_text().split() == list(map(str, range(20)))


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_function_that_keeps_state_sees_each_row_once_in_this_process(on_error):
    seen = set()

    def is_new(row):
        if on_error == "skip" and row["i"] == 3:
            raise ValueError("bad")
        return row["text"] not in seen and not seen.add(row["text"])

    with pytest.warns(stoker.StokerWarning) if on_error == "skip" else contextlib.nullcontext():
        kept = stoker.filter(table(600), is_new, on_error=on_error)["i"][:]
    assert kept == ([0, 1, 2, *range(4, 11), 14] if on_error == "skip" else list(range(11)))
    assert stoker.filter.report().decisions == ["no workers, since the function changes seen"]


def test_a_generator_that_the_function_holds_gives_the_same_rows_at_any_worker_count():
    def sample(num_proc):
        rng = np.random.default_rng(0)
        return stoker.filter(range(640), lambda _: rng.random() < 0.5, num_proc=num_proc)

    kept = sample(0)
    assert kept == sample(2) and len({tuple(i % 10 for i in kept if i // 10 == at) for at in range(64)}) > 32


def test_workers_share_fewer_rows_than_one_batch():
    here = os.getpid()
    assert len(stoker.filter(table(100), lambda row, rank: rank is not None, with_rank=True, num_proc=2)) == 100
    assert len(stoker.filter(table(100), lambda row: os.getpid() != here)) >= 75


@pytest.mark.parametrize("batched", [False, True])
def test_a_row_that_fails_is_named_or_skipped(batched):
    function = (lambda numbers: [1 / (i - 131) for i in numbers]) if batched else (lambda i: 1 / (i - 131))
    arguments = {"input_columns": "i", "batched": batched, "batch_size": 10, "num_proc": 2}
    with pytest.raises(ZeroDivisionError) as caught:
        stoker.filter(table(200), function, **arguments)
    assert ("rows 130 to 139" if batched else "filtering row 131") in "".join(traceback.format_exception(caught.value))
    with pytest.warns(stoker.StokerWarning):
        result = stoker.filter(table(200), function, on_error="skip", **arguments)
    assert result["i"][:] == [i for i in range(200) if i != 131]


def test_any_other_sequence_gives_a_list_of_its_own_items():
    rows = [{"i": i} for i in range(300)]
    kept = stoker.filter(rows, lambda row, index: index % 2 and row["i"], with_indices=True, num_proc=2)
    assert list(map(id, kept)) == list(map(id, rows[1::2]))
    assert stoker.filter(np.arange(9), lambda batch: batch > 6, batched=True) == [7, 8]
    assert stoker.filter(rows, awaited, with_indices=True) == [row for row in rows if row["i"] % 3]
    frame = pd.DataFrame({"i": [1, 2, 3]}, index=[2, 1, 0])
    assert [row.name for row in stoker.filter(frame, lambda row: row["i"] > 1)] == [1, 0]
    assert stoker.filter((0, None)) == [0, None] and stoker.filter([], bool) == []


def test_a_sequence_needs_no_pyarrow_and_a_clean_start_works():
    script = (
        "import sys, stoker; assert stoker.filter(range(4), bool, num_proc=1, start='clean') == [1, 2, 3];"
        "assert not {'pyarrow', 'datasets'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_a_dataset_with_a_search_index_is_refused_as_by_datasets():
    dataset = table(3)
    dataset._indexes["text"] = object()
    for call in (dataset.filter, lambda: stoker.filter(dataset)):
        with pytest.raises(datasets.arrow_dataset.DatasetTransformationNotAllowedError, match="drop_index"):
            call()


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"function": lambda batch: [True], "batched": True}, ValueError, "1 values for 5 rows"),
        ({"function": lambda batch: True, "batched": True}, TypeError, "for each row, not bool"),
        ({"function": lambda batch: batch, "batched": True}, TypeError, "for each row"),
        ({"function": "i"}, TypeError, "callable"),
        ({"input_columns": "absent"}, ValueError, "absent"),
        ({"cache_file_names": {}}, TypeError, "DatasetDict"),
        ({"keep_in_memory": True, "cache_file_name": "kept.arrow"}, ValueError, "not both"),
        ({"remove_columns": "i"}, TypeError, "remove_columns"),
        ({"dataset": iter([1])}, TypeError, "stoker.filter takes"),
        ({"dataset": [1], "input_columns": "i"}, TypeError, "for a Dataset"),
    ],
)
def test_a_wrong_call_is_refused_by_name(arguments, error, words):
    with pytest.raises(error, match=words):
        stoker.filter(**{"dataset": table(5), **arguments})
