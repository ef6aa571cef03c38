"""``datasets`` in one process defines the right answer."""

import asyncio
import inspect
import os
import pickle
import random

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from datasets import Array2D, ClassLabel, Dataset, DatasetDict, Features, Image, List, Value
from PIL import Image as Pil

import stoker

FEATURES = Features(
    {
        "i": Value("int32"),
        "text": Value("string"),
        "label": ClassLabel(names=["a", "b", "c"]),
        "score": Value("float32"),
        "ids": List(Value("int16")),
        "meta": {"n": Value("int64"), "tag": Value("string")},
    }
)


def table(rows):
    return Dataset.from_list(
        [
            {
                "i": i,
                "text": "w " * (i * 7 % 11),
                "label": i % 3,
                "score": i / 4,
                "ids": list(range(i % 4 + 1)),
                "meta": {"n": i, "tag": None if i % 5 == 1 else "t"},
            }
            for i in range(rows)
        ],
        features=FEATURES,
        split="train",
    )


def assert_equal(ours, theirs):
    assert list(ours.features.items()) == list(theirs.features.items())
    assert ours.with_format("arrow")[:].to_pylist() == theirs.with_format("arrow")[:].to_pylist()
    assert (ours.format, ours.split) == (theirs.format, theirs.split)


def both(dataset, function, ours=None, **arguments):
    result = stoker.map(dataset, function, **{"num_proc": 0, **(ours or {})}, **arguments)
    assert_equal(result, dataset.map(function, load_from_cache_file=False, **arguments))
    return result


def in_place(row):
    row["text"] += "!"
    row["ids"].append(9)
    del row["score"]
    return row


async def awaited(row):
    await asyncio.sleep(0.001 * (row["i"] % 3))
    return {"twice": 2 * row["i"]}


ROWS = [
    (None, {}),
    (lambda row: {"n": len(row["text"])}, {}),
    (lambda row: {"i": row["i"] + 1, "score": row["score"] * 1.1, "label": 2 - row["label"]}, {}),
    (lambda row: {"i": row["i"] + 0.5, "label": "abc"[row["label"]], "text": row["text"].split() or ["-"]}, {}),
    (lambda row: {"i": str(row["i"]), "ids": [] if row["i"] % 2 else row["ids"]}, {}),
    (lambda row: {"text": None if row["i"] % 3 else row["text"]}, {}),
    (lambda row, at: {"at": at, "input_ids": [at, 1], "attention_mask": [1, 0]}, {"with_indices": True}),
    (lambda row, rank: {"some": rank is None or rank >= 0}, {"with_rank": True}),
    (lambda i, text, k: {"sum": i + len(text) * k}, {"input_columns": ["i", "text"], "fn_kwargs": {"k": 3}}),
    (lambda row: {"v": np.full((2, 3), row["i"], np.float32), "t": torch.tensor([row["i"], 2])}, {}),
    (lambda row: {"x": 0.5 if row["i"] % 4 == 0 else 1, "s": {"a": [row["i"]], "b": {"c": "d"}}}, {}),
    (lambda row: {"text": row["text"].upper()}, {"remove_columns": ["text", "meta"]}),
    (lambda row: row, {"remove_columns": "ids"}),
    (lambda row: {}, {"disable_nullable": True}),
    (lambda row: None, {"remove_columns": "ids"}),
    (lambda row: {"y": row["i"]}, {"features": Features({**FEATURES, "y": Value("float32")})}),
    (in_place, {}),
    (awaited, {}),
]
BATCHES = [
    (None, {}),
    (lambda batch: {"size": [len(batch["i"])] * len(batch["i"]), "first": [batch["i"][0]] * len(batch["i"])}, {}),
    (lambda batch, at: {"at": at}, {"with_indices": True}),
    (lambda batch: {"i": [i + 1 for i in batch["i"]]}, {"try_original_type": False}),
    (lambda batch: {"score": np.array(batch["score"]) / 3, "i": pd.Series(batch["i"]) * 2}, {}),
    (lambda batch: {"e": torch.tensor(batch["i"])[:, None].expand(-1, 4).to(torch.bfloat16)}, {}),
    (lambda batch: {"input_ids": np.ones((len(batch["i"]), 2, 3), np.int64)}, {}),
    (lambda batch: {"j": [i for i in batch["i"] for _ in range(i % 3)]}, {"remove_columns": list(FEATURES)}),
    (lambda batch: {"total": [sum(batch["i"])]}, {"remove_columns": list(FEATURES)}),
    (lambda batch: {name: values[:0] for name, values in batch.items()}, {}),
    (lambda batch: pa.table({"only": batch["text"]}), {}),
    (lambda batch: pd.DataFrame({"only": batch["i"]}), {}),
    (lambda ids: {"n": [len(each) for each in ids]}, {"input_columns": "ids"}),
    (
        lambda batch: {"grid": np.ones((len(batch["i"]), 2, 2))},
        {"features": Features({**FEATURES, "grid": Array2D((2, 2), "float32")})},
    ),
    (lambda batch: None, {}),
]


@pytest.mark.parametrize("number", range(len(ROWS) + len(BATCHES)))
def test_the_result_equals_that_of_datasets_for_any_input_chunks_and_workers(number, cut, tmp_path):
    rng = random.Random(number)
    function, arguments = (ROWS + BATCHES)[number]
    table(70).save_to_disk(tmp_path / "input", num_shards=3)
    cut(1, 2, 5, 30)
    for workers in (0, 0, 0, rng.choice([1, 2, 3, "auto"])):
        dataset = rng.choice([table(rng.choice([1, 9, 40])), Dataset.load_from_disk(tmp_path / "input")])
        dataset = rng.choice([dataset, dataset.shuffle(number), dataset.select(range(len(dataset) // 3, len(dataset)))])
        more = {"writer_batch_size": rng.choice([1000, 1000, 16])}
        if number >= len(ROWS):
            size = rng.choice([1, 4, 7, 1000, None])
            more.update(batched=True, batch_size=size, drop_last_batch=size in (4, 1000) and rng.random() < 0.6)
        executor = rng.choice(["process", "process", "thread"])
        ours = {"num_proc": workers, "executor": executor, "output": rng.choice([None, tmp_path / "out"])}
        both(dataset, function, ours, **arguments, **more)


@pytest.mark.parametrize("batched", [False, True])
def test_a_format_shapes_the_input_and_is_inherited(batched, cut):
    cut(1, 3)
    dataset, arguments = table(20), {"batched": batched, "batch_size": 3}
    for kind in ("numpy", "torch"):
        both(dataset.with_format(kind, columns=["i"]), lambda row: {"j": row["i"] * row["score"]}, **arguments)
    both(dataset.with_format("arrow"), lambda rows: rows.append_column("j", rows["i"]), **arguments)
    both(dataset.with_format("pandas"), lambda frame: frame[["i"]].assign(j=frame["i"] / 2), **arguments)
    doubled = dataset.with_transform(lambda batch: {"d": [2 * i for i in batch["i"]]})
    both(doubled, lambda row: {"j": row["d"]}, **arguments)


@pytest.mark.parametrize("arguments", [{}, {"batched": True, "batch_size": 4, "sort_by": lambda row: row["text"]}])
def test_rows_that_are_sent_with_their_chunks_give_the_same_result(arguments, cut, monkeypatch):
    cut(1, 3)
    monkeypatch.setattr("stoker.mapping.runner.MapRunner.is_remote", True)  # The workers then get no table.
    dataset = table(30).shuffle(0)
    result = stoker.map(dataset, lambda rows: {"j": rows["i"]}, num_proc=1, start="clean", **arguments)
    assert result.to_list() == [{**row, "j": row["i"]} for row in dataset]


def test_images_are_inferred_decoded_and_encoded(cut):
    cut(1, 2)
    pictures = both(table(7), lambda row: {"image": Pil.new("L", (4, 4), row["i"])})
    assert pictures.features["image"] == Image()
    both(pictures, lambda row: {"image": row["image"].resize((2, 2)), "width": row["image"].width})
    both(pictures, lambda batch: {"image": [each.rotate(90) for each in batch["image"]]}, batched=True, batch_size=2)


MIXED = {
    "numbers and text": lambda i: i if i % 3 else "x",
    "keys that differ": lambda i: {"a": i} if i % 4 else {"b": [1.5]},
    "keys that differ late": lambda i: {"a": i, "b": 1 / 3} if i < 12 or i % 2 else {"a": i},
    "mixed within a struct": lambda i: {"same": i, "mixed": [i] if i % 2 else i},
    "whole floats late": lambda i: i if i < 12 else float(i),
    "narrow floats first": lambda i: np.float32(i / 3) if i < 12 else i / 3,
}


@pytest.mark.parametrize("case", MIXED)
def test_mixed_values_get_the_type_that_datasets_gives(case, cut):
    value, dataset = MIXED[case], table(30).select_columns("i")
    for sizes in [(1,), (2, 3), (100,)]:
        cut(*sizes)
        both(dataset, lambda row: {"v": value(row["i"])}, writer_batch_size=12)
        both(dataset, lambda batch: {"v": [value(i) for i in batch["i"]]}, batched=True, batch_size=6)


def test_a_dataset_dict_is_mapped_split_by_split(tmp_path):
    splits = DatasetDict(train=table(9), test=table(4), none=table(3).select([]))
    arguments = {"with_indices": True, "with_split": True, "remove_columns": "text"}

    def name(row, at, split):
        return {"name": f"{split}{at}"}

    ours, theirs = stoker.map(splits, name, output=tmp_path / "out", **arguments), splits.map(name, **arguments)
    assert isinstance(ours, DatasetDict)
    assert list(ours) == list(theirs)
    for split in theirs:
        assert_equal(ours[split], theirs[split])
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["test", "train"]


def test_the_signature_starts_as_that_of_datasets():
    theirs = list(inspect.signature(Dataset.map).parameters.values())[1:]
    ours = list(inspect.signature(stoker.map).parameters.values())[1 : len(theirs) + 1]
    assert [each.name for each in ours] == [each.name for each in theirs]
    differing = [own.name for own, other in zip(ours, theirs, strict=True) if own.default != other.default]
    assert differing == ["num_proc", "on_mixed_types"]
    assert set(inspect.signature(DatasetDict.map).parameters) - set(inspect.signature(stoker.map).parameters) == {
        "self"
    }


def test_the_rank_is_fixed_for_each_process_and_none_with_one(cut):
    cut(1)

    def who(row, rank):
        return {"rank": rank, "pid": os.getpid()}

    result = stoker.map(table(30), who, with_rank=True, num_proc=3)
    assert {rank for rank, _ in set(zip(result["rank"], result["pid"], strict=True))} == {0, 1, 2}
    assert len(set(zip(result["rank"], result["pid"], strict=True))) == 3
    alone = stoker.map(table(3), who, with_rank=True, num_proc=1)
    assert set(alone["rank"]) == {None}
    assert os.getpid() not in alone["pid"]
    assert set(stoker.map(table(3), who, with_rank=True, num_proc=None)["pid"]) == {os.getpid()}


def test_results_live_where_those_of_datasets_do(tmp_path, own_cache):
    def plus(row):
        return {"j": row["i"] + 1}

    assert both(table(5), plus).cache_files == []
    assert list(own_cache.iterdir()) == []
    table(5).save_to_disk(tmp_path / "input")
    on_disk = Dataset.load_from_disk(tmp_path / "input")
    cached = both(on_disk, plus)
    assert cached.cache_files[0]["filename"].startswith(str(tmp_path / "input"))
    assert_equal(pickle.loads(pickle.dumps(cached)), cached)
    assert cached._fingerprint == stoker.map(on_disk, plus)._fingerprint != on_disk._fingerprint
    assert stoker.map(on_disk, plus, new_fingerprint="mine")._fingerprint == "mine"
    assert both(on_disk, plus, keep_in_memory=True).cache_files == []
    named = stoker.map(table(5), plus, cache_file_name=tmp_path / "new" / "named.arrow")
    assert named.cache_files == [{"filename": str(tmp_path / "new" / "named.arrow")}]
    assert Dataset.from_file(named.cache_files[0]["filename"]).features == cached.features


def test_a_large_uncached_result_is_mapped_from_disk():
    wide = stoker.map(table(40), lambda row: {"v": np.full(1 << 16, row["i"])}, num_proc=2)
    assert wide.cache_files
    assert pickle.loads(pickle.dumps(wide))[39]["v"][-1] == 39


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"input_columns": "nope"}, ValueError, "input_columns names"),
        ({"remove_columns": ["nope"]}, ValueError, "remove_columns names"),
        ({"num_proc": -1}, ValueError, "num_proc must be"),
        ({"num_proc": 2, "workers": 3}, ValueError, "mean the same"),
        ({"num_workers": 2}, TypeError, "unexpected keyword argument 'num_workers'. Its engine options are"),
        ({"keep_in_memory": True, "cache_file_name": "a.arrow"}, ValueError, "not both"),
        ({"cache_file_name": "bare"}, ValueError, "extension"),
        ({"suffix_template": "_{rank}"}, ValueError, "suffix_template"),
        ({"new_fingerprint": "a/b"}, ValueError, "new_fingerprint"),
        ({"format": "csv"}, ValueError, "format must be"),
        ({"format": "parquet"}, ValueError, "needs output="),
        ({"output": "s3://bucket"}, ValueError, "mounted"),
        ({"output": __file__}, NotADirectoryError, "is a file"),
        ({"sort_by": "text"}, ValueError, "batched=True"),
        ({"sort_by": "nope", "batched": True}, ValueError, "sort_by names"),
        ({"sort_by": "meta", "batched": True}, TypeError, "no length"),
        ({"batched": True, "batch_size": 2.5}, TypeError, "batch_size"),
        ({"with_split": True}, TypeError, "DatasetDict"),
        ({"function": lambda row: 3}, TypeError, "must return a dict"),
        ({"function": lambda batch: {"n": 3}, "batched": True}, TypeError, "'n' is int"),
        ({"function": lambda batch: {"n": [3]}, "batched": True}, pa.ArrowInvalid, "remove_columns"),
        ({"function": lambda row: {"n": 1}, "features": FEATURES}, KeyError, "not in features"),
        ({"function": lambda row: None if row["i"] == 2 else {}}, TypeError, "None for row 2"),
    ],
)
def test_a_wrong_call_is_refused_by_name(arguments, error, words):
    with pytest.raises(error, match=words):
        stoker.map(table(4), **{"num_proc": 0, **arguments})


def test_the_progress_bar_counts_rows_and_obeys_both_switches(capsys):
    stoker.map(table(4), desc="[bold]Counting", num_proc=0)
    datasets.enable_progress_bars()
    stoker.map(table(4), progress=False, num_proc=0)
    assert capsys.readouterr().err == ""
    stoker.map(table(4), desc="[bold]Counting", num_proc=0)
    list(stoker.imap(iter("abc"), str.upper, num_proc=0))
    first, second = capsys.readouterr().err.splitlines()
    assert first.startswith("[bold]Counting")
    assert "4/4" in first
    assert "3/?" in second
