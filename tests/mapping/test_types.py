import numpy as np
import pyarrow.parquet as pq
import pytest
from datasets import Dataset, List, Value

import stoker

NUMBERS = Dataset.from_dict({"i": range(12)})
INT, FLOAT, TEXT = Value("int64"), Value("float64"), Value("string")


@pytest.mark.parametrize(
    ("values", "feature"),
    [
        ([None, "a", None], TEXT),
        ([1, 2, 2.5], FLOAT),
        ([np.int8(1), None, 1 << 40], INT),
        ([[], None, ["a"]], List(TEXT)),
        ([[[]], [[1], None], [[0.5]]], List(List(FLOAT))),
        (
            [{"a": None, "b": []}, {"a": 1, "b": [{"c": 1}]}, {"a": 1.5, "b": [None]}],
            {"a": FLOAT, "b": List({"c": INT})},
        ),
    ],
)
@pytest.mark.parametrize("sizes", [(1,), (100,)])
def test_types_that_differ_between_chunks_are_unified_at_any_depth(values, feature, sizes, cut):
    cut(*sizes)
    expected = [value for value in values for _ in range(4)]
    for result in (
        stoker.map(NUMBERS, lambda batch: {"v": [expected[i] for i in batch["i"]]}, batched=True, batch_size=2),
        stoker.map(NUMBERS, lambda row: {"v": expected[row["i"]]}, writer_batch_size=3, num_proc=0),
    ):
        assert result.features["v"] == feature
        assert list(result["v"]) == expected


def test_a_column_or_key_that_some_rows_lack_is_null_there(cut):
    cut(1, 3)
    result = stoker.map(
        NUMBERS, lambda row: {"s": {"a": 1}} if row["i"] < 6 else {"s": {"b": 2}, "t": 3}, writer_batch_size=2
    )
    assert result[0] == {"i": 0, "s": {"a": 1, "b": None}, "t": None}
    assert result[11] == {"i": 11, "s": {"a": None, "b": 2}, "t": 3}


def test_an_old_column_widens_when_its_values_outgrow_it(cut):
    cut(1)
    small = NUMBERS.cast_column("i", Value("int8"))
    result = stoker.map(small, lambda batch: {"i": [i * 20 for i in batch["i"]]}, batched=True, batch_size=2)
    assert (result.features["i"], list(result["i"])) == (INT, list(range(0, 240, 20)))


@pytest.mark.parametrize("sizes", [(1,), (100,)])
def test_columns_without_a_common_type_are_refused_with_their_rows(sizes, cut):
    cut(*sizes)
    with pytest.raises(
        TypeError, match=r"Column 'v' has list<item: int64> in rows 0 to \d and .*string.* in rows 8 to"
    ):
        stoker.map(NUMBERS, lambda b: {"v": [[i] if i < 8 else ["x"] for i in b["i"]]}, batched=True, batch_size=4)
    with pytest.raises(TypeError, match=r"Column 'v' has int64 in rows? 0.* in rows? (8|10)"):
        stoker.map(NUMBERS, lambda row: {"v": 1 if row["i"] < 10 else "x"}, writer_batch_size=4)
    with pytest.raises(TypeError, match=r"Column 'v' has int64 .* do not fit the double"):
        stoker.map(NUMBERS, lambda b: {"v": [2**60 + 1 if i < 8 else 0.5 for i in b["i"]]}, batched=True, batch_size=4)


def test_a_buffer_that_the_function_reuses_is_stored_as_it_was(cut):
    cut(100)
    buffer = np.zeros(2)

    def fill(batch):
        buffer[:] = batch["i"]
        return {"v": buffer}

    assert list(stoker.map(NUMBERS, fill, batched=True, batch_size=2, num_proc=0)["v"]) == list(range(12))


def test_parquet_files_have_one_schema_and_only_the_latest_map(tmp_path, cut):
    cut(1)
    for scale in (0.5, 1.5):
        result = stoker.map(
            NUMBERS,
            lambda batch, scale: {"v": [None if i < 4 else i * scale for i in batch["i"]]},
            fn_kwargs={"scale": scale},
            batched=True,
            batch_size=2,
            output=tmp_path / "out",
            format="parquet",
        )
        assert pq.read_table(tmp_path / "out").to_pylist() == result.to_list()
        assert result[11]["v"] == 11 * scale
    assert {path.suffix for path in (tmp_path / "out").glob("part-*")} == {".parquet"}
