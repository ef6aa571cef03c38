import datetime
import decimal
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stoker
from stoker.errors import ShardError
from stoker.streams.formats import FORMATS
from stoker.streams.shards import LocalStore
from tests.streams.formats.reading import RangeStore, opened, read, shard_for
from tests.streams.shards import local_shard, write_bytes, write_parquet

Parquet = FORMATS["parquet"]
POOL = pa.proxy_memory_pool(pa.default_memory_pool())
"""It must outlive whatever it allocates."""

COLUMNS = {
    "int": pa.array([1, None, 2**64 - 1], pa.uint64()),
    "float": pa.array([0.1, None, float("inf")], pa.float32()),
    "bool": pa.array([True, None, False]),
    "text": pa.array(["é", None, ""]),
    "large": pa.array(["a", None, "b"], pa.large_string()),
    "view": pa.array(["a" * 40, None, "b"], pa.string_view()),
    "null": pa.nulls(3),
    "label": pa.array(["x", None, "y"]).dictionary_encode(),
    "ids": pa.array([[1, 2], None, []]),
    "fixed": pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.int8(), 2)),
    "image": pa.array([{"bytes": b"\0", "path": None}, None, {"bytes": None, "path": "p"}]),
    "image.path": pa.array([1, 2, 3]),
    "turns": pa.array([[{"role": "a", "parts": ["b"]}], [], None]),
    "labels": pa.array([["x"], None, ["y", "x"]], pa.list_(pa.dictionary(pa.int32(), pa.string()))),
    "map": pa.array([[("k", 1)], None, []], pa.map_(pa.string(), pa.int32())),
    "time": pa.array([0, None, 10**12], pa.timestamp("ms", "UTC")),
    "date": pa.array([datetime.date(2020, 2, 29), None, None]),
    "decimal": pa.array([decimal.Decimal("1.50"), None, None]),
    "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(12).reshape(3, 2, 2)),
}


def chunk_ranges(path, columns, groups):
    metadata = pq.read_metadata(path)
    for group in map(metadata.row_group, groups):
        for chunk in map(group.column, range(group.num_columns)):
            if chunk.path_in_schema in columns:
                start = chunk.dictionary_page_offset or chunk.data_page_offset
                yield start, start + chunk.total_compressed_size


@pytest.mark.parametrize("options", [{}, {"compression": "zstd", "data_page_version": "2.0", "write_page_index": True}])
def test_rows_of_every_type_are_those_of_pyarrow(tmp_path, options):
    path = write_parquet(tmp_path / "a.parquet", pa.concat_tables([pa.table(COLUMNS)] * 5), row_group_size=2, **options)
    expected = pq.ParquetFile(path).read().to_pylist()
    assert read(path) == read(path, step=1000, store=RangeStore()) == expected
    for name in COLUMNS:
        assert read(path, (name,)) == [{name: row[name]} for row in expected]
    assert list(read(path, ("text", "int"))[0]) == ["text", "int"]


def test_rows_are_those_of_datasets(tmp_path):
    import datasets

    features = {
        "image": datasets.Image(decode=False),
        "label": datasets.ClassLabel(names=["a", "b"]),
        "grid": datasets.Array2D((1, 2), "int32"),
    }
    rows = [{"image": {"bytes": b"%d" % i, "path": None}, "label": i % 2, "grid": [[i, 1]]} for i in range(9)]
    dataset = datasets.Dataset.from_list(rows, datasets.Features(features))
    dataset.to_parquet(tmp_path / "a.parquet", batch_size=4)
    assert read(tmp_path / "a.parquet") == list(dataset)


def test_large_shards_are_counted_by_the_extents_that_open_them(tmp_path):
    rng = random.Random(0)
    rows = [{"n": n, "data": rng.randbytes(100_000)} for n in range(450)]
    path = write_parquet(tmp_path / "a.parquet", rows, row_group_size=400, compression="none", use_dictionary=False)
    assert Parquet().count(local_shard(path), LocalStore()) == [(0, 16 << 20, 400), (32 << 20, path.stat().st_size, 50)]
    assert read(path) == rows
    with opened(path, 32 << 20) as contents:
        assert contents.describe(3) == f"row 403 of {path}"


@pytest.mark.parametrize(("columns", "requests"), [("abc", 1), ("ab", 4), ("b", 4), ("ac", 5)])
def test_only_the_chosen_chunks_are_fetched_and_neighbours_together(tmp_path, columns, requests):
    rows = [{"a": n, "b": str(n), "c": n / 2} for n in range(1000)]
    path, store = write_parquet(tmp_path / "a.parquet", rows, row_group_size=100), RangeStore()
    format = Parquet(tuple(columns)).like(shard_for(path, store), store)
    assert len(store.requests) == 1
    start, stop = (next(chunk_ranges(path, "a", [group]))[0] for group in (3, 7))
    with opened(path, start, stop, format=format, store=store) as contents:
        assert contents.take(np.arange(400)) == [{name: row[name] for name in columns} for row in rows[300:700]]
    asked, wanted = (
        sorted(byte for each in ranges for byte in range(*each))
        for ranges in (store.requests[1:], chunk_ranges(path, columns, range(3, 7)))
    )
    assert asked == wanted
    assert len(store.requests) == 1 + requests


def test_a_long_footer_takes_two_requests(tmp_path):
    path, store = write_parquet(tmp_path / "a.parquet", pa.table({"n": range(2000)}), row_group_size=1), RangeStore()
    assert [extent.rows for extent in Parquet().count(shard_for(path, store), store)] == [2000]
    assert len(store.requests) == 2


def test_empty_files_and_row_groups_have_no_rows(tmp_path):
    table = pa.table({"n": [1]})
    assert read(path := write_parquet(tmp_path / "a.parquet", table[:0])) == []
    assert Parquet().count(local_shard(path), LocalStore()) == []
    with pq.ParquetWriter(tmp_path / "b.parquet", table.schema) as writer:
        for part in (table[:0], table, table[:0], table):
            writer.write_table(part)
    assert read(tmp_path / "b.parquet") == [{"n": 1}] * 2


def like(tmp_path, table, columns=None):
    return Parquet(columns).like(local_shard(write_parquet(tmp_path / "first.parquet", pa.table(table))), LocalStore())


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"a": [1], "b": [1]}, "'b' is int64 in .*other.parquet, but struct.* in .*first.parquet"),
        ({"a": [1], "b": [{"y": 1}]}, "'b' is struct<y: int64> in .*other.parquet, but struct<x.* in .*first.parquet"),
        ({"a": [1]}, "'b' is missing in .*other.parquet, but struct.* in .*first.parquet"),
        ({"a": [1], "b": [{"x": 1}], "c": [1]}, "'c' is int64 in .*other.parquet, but missing in .*first.parquet"),
    ],
)
def test_a_schema_that_differs_is_named_with_both_shards_unless_the_column_is_left_out(tmp_path, other, message):
    first, path = {"a": [1], "b": [{"x": 1}]}, write_parquet(tmp_path / "other.parquet", pa.table(other))
    format = like(tmp_path, first)
    with pytest.raises(ShardError, match=message):
        read(path, format=format)
    with pytest.raises(ShardError, match=message):
        format.count(local_shard(path), LocalStore())
    assert read(path, format=like(tmp_path, first, ("a",))) == [{"a": 1}]


def test_shards_may_differ_in_layout_order_and_columns_of_nulls(tmp_path):
    format = like(tmp_path, {"a": ["x"], "b": [[1]], "c": ["y"]})
    other = {"c": pa.array(["y"]).dictionary_encode(), "b": [[]], "a": pa.array(["x"], pa.large_string())}
    [row] = read(write_parquet(tmp_path / "other.parquet", pa.table(other)), format=format)
    assert list(row.items()) == [("a", "x"), ("b", []), ("c", "y")]


def test_an_unknown_or_ambiguous_column_is_refused(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", pa.table([[1], [2], [3]], names=["a", "a", "b"]))
    with pytest.raises(ShardError, match=r"a\.parquet has no column 'B'.*'b'"):
        read(path, ("B",))
    with pytest.raises(ShardError, match=r"a\.parquet has several columns called 'a'"):
        read(path)
    assert read(path, ("b",)) == [{"b": 3}]


def test_a_value_that_python_cannot_hold_is_an_error_in_its_own_place(tmp_path):
    table = pa.table({"text": pa.array([b"a", b"\xff", b"c"]).view(pa.string())})
    first, error, last = read(path := write_parquet(tmp_path / "a.parquet", table))
    assert (first, last) == ({"text": "a"}, {"text": "c"})
    assert isinstance(error, ShardError)
    assert f"'text' in row 1 of {path}" in str(error)


def test_page_checksums_are_verified(tmp_path):
    path = tmp_path / "a.parquet"
    write_parquet(path, [{"text": "right"}], compression="none", write_page_checksum=True, write_statistics=False)
    with pytest.raises(ShardError, match=r"a\.parquet cannot be read.*checksum"):
        read(write_bytes(path, path.read_bytes().replace(b"right", b"wrong")))


@pytest.mark.parametrize("data", [b"", b"PAR1", b"PAR1\xff\xff\xff\xffPAR1", b"version https://git-lfs"])
def test_a_file_without_a_footer_is_named(tmp_path, data):
    with pytest.raises(ShardError, match=r"a\.parquet does not end with a Parquet footer"):
        read(write_bytes(tmp_path / "a.parquet", data))


@pytest.mark.parametrize(("length", "group"), [(8 << 20, 10_000), (1 << 20, 100)])
def test_values_that_expand_past_the_limit_are_refused_in_bounded_memory(tmp_path, length, group):
    column = pa.DictionaryArray.from_arrays(np.zeros(10_000, np.int32), ["x" * length])
    path = tmp_path / "a.parquet"
    write_parquet(path, pa.table({"text": column}), row_group_size=group, store_schema=False, compression="zstd")
    before = pa.default_memory_pool()
    pa.set_memory_pool(POOL)
    try:
        with pytest.raises(ShardError, match=r"a\.parquet.* grows from"):
            read(path)
    finally:
        pa.set_memory_pool(before)
    assert 0 < POOL.max_memory() < 1 << 30


@pytest.mark.parametrize("store_schema", [True, False])
def test_lists_of_strings_that_might_expand_but_do_not_are_read(tmp_path, store_schema):
    words = [[f"{n:0100}", None, "é"] for n in range(3000)]
    columns = {
        "words": pa.array(words, pa.large_list(pa.large_string())),
        "fixed": pa.array(words, pa.list_(pa.binary(), 3)),
        "json": pa.array([[f'"{each[0]}"'] * 3 for each in words]).cast(pa.list_(pa.json_())),
        "turns": pa.array([[{"n": 1, "text": word} for word in each] for each in words]),
        "map": pa.array([[(each[0], each), ("k", None)] for each in words], pa.map_(pa.string(), pa.list_(pa.utf8()))),
    }
    options = {"compression": "zstd", "dictionary_pagesize_limit": 150_000, "store_schema": store_schema}
    path = write_parquet(tmp_path / "a.parquet", pa.table(columns), **options)
    assert read(path) == pq.ParquetFile(path).read().to_pylist()


def test_the_unnamed_index_of_pandas_is_left_out_unless_it_is_named(tmp_path):
    import pandas as pd

    pd.DataFrame({"a": [1, 2, 3]}, index=[7, 3, 4]).to_parquet(tmp_path / "0.parquet")
    pd.DataFrame({"a": [4]}).to_parquet(tmp_path / "1.parquet")
    assert list(stoker.stream(tmp_path)) == pd.read_parquet(tmp_path).to_dict("records")
    assert read(tmp_path / "0.parquet", ("__index_level_0__",))[0] == {"__index_level_0__": 7}
