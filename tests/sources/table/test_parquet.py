import concurrent.futures
import datetime
import decimal
import os
import pickle

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import feather, parquet

import stoker
from stoker.sources import Table
from stoker.sources.table import conversion
from tests.support import run_script


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/stoker/tables"


def text_of(batch):
    with np.printoptions(threshold=10**6, floatmode="unique"):
        return repr(batch)


def varied(rows=50):
    ids = np.arange(rows)
    return pa.table(
        {
            "id": ids.astype(np.uint64) + np.uint64(2**63),
            "flag": ids % 2 == 0,
            "score": pa.array([None if row % 7 == 0 else row / 4 for row in ids], pa.float32()),
            "count": [None if row == 40 else 2**60 + row for row in range(rows)],
            "text": [f"row {row}" for row in ids],
            "kind": pa.array([f"kind {row // 9}" for row in ids]).dictionary_encode(),
            "tokens": [list(range(row % 4)) for row in ids],
            "vector": pa.FixedSizeListArray.from_arrays(np.arange(3 * rows, dtype=np.float16), 3),
            "image": [{"bytes": b"\xff" * row, "size": {"width": row}} for row in range(rows)],
            "time": pa.array(ids + 10**18, pa.timestamp("ns")),
            "day": [datetime.date(2020, 1, 1 + row % 28) for row in range(rows)],
            "price": [decimal.Decimal(row) / 100 for row in range(rows)],
        }
    )


@pytest.mark.parametrize("compression", ["none", "snappy", "zstd"])
def test_a_file_or_a_folder_reads_like_the_same_table_in_arrow(tmp_path, monkeypatch, compression):
    monkeypatch.setattr(conversion, "_ROWS_AT_ONCE", 7)
    feather.write_feather(table := varied(), tmp_path / "t.arrow")
    parquet.write_table(table, tmp_path / "no suffix", row_group_size=16, compression=compression)
    (folder := tmp_path / "parts [1]").mkdir()
    parquet.write_table(table[:20], folder / "part-0.parquet", compression=compression)
    parquet.write_table(table[:0], folder / "part-1.parquet")
    parquet.write_table(table[20:].select(table.column_names[::-1]), folder / "part-2.PARQUET")
    for junk in ("_SUCCESS", "._part-0.parquet", "README.md"):
        (folder / junk).write_text("junk")
    order = np.random.default_rng(0).permutation(len(table))
    for columns in (None, ["vector", "image.size"]):
        expected = text_of(Table(tmp_path / "t.arrow", columns)[order])
        for origin in (tmp_path / "no suffix", folder, tmp_path / "parts*/part-*"):
            assert text_of(pickle.loads(pickle.dumps(Table(origin, columns)))[order]) == expected


def test_the_files_of_datasets_and_the_partitions_of_pandas_read_as_those_read_them(tmp_path):
    dataset = datasets.Dataset.from_dict({"label": [2, 0, 1], "ids": [[1, 2], [3, 4], [5, 6]], "text": list("abc")})
    dataset.class_encode_column("label").to_parquet(tmp_path / "hf/data/train-00000-of-00001.parquet")
    with stoker.torch.DataLoader(Table(tmp_path / "hf"), 3, num_workers=1, start="clean", executor="process") as loader:
        (batch,) = loader
    assert {name: list(column) if name == "text" else column.tolist() for name, column in batch.items()} == dataset[:]

    frame = pd.DataFrame({"x": np.arange(12.0), "label": [1, 10, 2] * 4, "city": ["a b", "c/d"] * 6})
    frame.to_parquet(tmp_path / "hive", partition_cols=["label", "city"])
    found = {name: list(column) for name, column in Table(tmp_path / "hive")[:].items()}
    assert found == pd.read_parquet(tmp_path / "hive").to_dict("list")
    assert Table(tmp_path / "hive", "label")[:]["label"].tolist() == found["label"]


def test_it_is_converted_once_with_a_bar_and_again_if_the_file_or_the_copy_changed(tmp_path, cache, capfd):
    def conversions():
        return capfd.readouterr().err.count("Converting t.parquet")

    datasets.enable_progress_bars()
    parquet.write_table(pa.table({"x": [1, 2]}), path := tmp_path / "t.parquet")
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert [table[1]["x"] for table in pool.map(Table, [path] * 4)] == [2] * 4
    assert conversions() == 1
    (copy,) = cache.glob("*.v1.arrows")
    copy.write_bytes(copy.read_bytes()[:-8])
    (cache / f".{copy.name}.{'0' * 12}.partial").write_text("left by a process that was killed")
    assert (Table(path)[1]["x"], conversions(), list(cache.glob(".*"))) == (2, 1, [])
    parquet.write_table(pa.table({"x": [1, 3]}), path)
    assert (Table(path)[1]["x"], Table(path, cache_dir=tmp_path / "own")[1]["x"], conversions()) == (3, 3, 2)
    with pytest.raises(OSError, match="cache_dir="):
        Table(path, cache_dir=path / "cache")


@pytest.mark.parametrize("kind", ["numbers", "repeated text"])
def test_one_huge_row_group_is_converted_in_far_less_memory(tmp_path, kind):
    if kind == "numbers":
        column = pa.FixedSizeListArray.from_arrays(np.random.default_rng(0).random(24 << 20), 256)
    else:
        column = pa.array(["x" * 4096] * (48 << 10))
    parquet.write_table(pa.table({"x": column}), tmp_path / "t.parquet", row_group_size=len(column), compression="none")
    script = """
        import pyarrow, stoker
        print(len(stoker.sources.Table("t.parquet")), pyarrow.default_memory_pool().max_memory())
    """
    rows, peak = map(int, run_script(tmp_path, script).stdout.split())
    assert rows == len(column)
    assert peak < column.nbytes / 3


def test_files_that_make_no_one_table_are_refused_by_name(tmp_path):
    def refused(tables, message, **options):
        (folder := tmp_path / str(len(list(tmp_path.iterdir())))).mkdir()
        for name, columns in tables.items():
            parquet.write_table(pa.table(columns), folder / f"{name}.parquet")
        with pytest.raises(ValueError, match=message):
            Table(folder, **options)
        return folder

    folder = refused({"train-0": {"x": [1]}, "test-0": {"x": [2]}}, "several splits: test, train")
    assert Table(folder / "train-*")[:]["x"].tolist() == [1]
    refused({"squad_train": {"x": [1]}, "squad_dev": {"x": [2]}}, "several splits: dev, train")
    refused({"a": {"x": [decimal.Decimal("0.1")]}, "b": {"x": [0.5]}}, "decimals would be rounded")
    folder = refused({"a": {"x": [1]}, "b": {"x": [2], "y": [3]}}, r"a\.parquet .* column 'y'")
    assert Table(folder, "x")[:]["x"].tolist() == [1, 2]
    refused({"a": {"x": [1]}, "b": {"x": ["2"]}}, r"b\.parquet has other types")
    refused({"a": {"x": [2**60 + 1]}, "b": {"x": [0.5]}}, r"x of .*a\.parquet does not fit")
    refused({"a": {"x": [1]}}, "no column 'z'", columns="z")


@pytest.mark.parametrize("damage", ["cut", "empty", "flipped bit"])
def test_a_damaged_file_is_named_and_leaves_no_copy(tmp_path, cache, damage):
    path, table = tmp_path / "bad.parquet", pa.table({"x": np.arange(1000)})
    parquet.write_table(table, path, compression="none", use_dictionary=False, write_page_checksum=True)
    data = path.read_bytes()
    path.write_bytes({"cut": data[:-20], "empty": b"", "flipped bit": data[:4000] + b"\x55" + data[4001:]}[damage])
    with pytest.raises(ValueError, match=r"bad\.parquet cannot be read as Parquet"):
        Table(path)
    assert {each.suffix for each in cache.iterdir()} == {".lock"}


def test_each_row_of_a_folder_comes_once_whatever_else_lies_in_it(tmp_path):
    (folder := tmp_path / "data/day=007").mkdir(parents=True)
    frame = pd.DataFrame({"x": [1, 2, 3]})
    frame[:1].to_parquet(folder / "a.parquet")
    frame.iloc[[2, 1, 1]][:2].rename(index={1: 9}).to_parquet(folder / "000000_0", index=True)
    pd.DataFrame({"x": []}).to_parquet(folder / "empty.parquet")
    (folder / "_temporary").mkdir()
    for name in ("a.parquet.bak", "_temporary/a.parquet"):
        frame.to_parquet(folder / name)
    (folder / "_SUCCESS").touch()
    (folder / "README").symlink_to("nowhere")
    for origin in ("data/**", "data/*/*", "data"):
        assert text_of(Table(tmp_path / origin)[:]) == text_of({"x": np.array([3, 2, 1]), "day": ["007"] * 3})
    (tmp_path / "data/latest").symlink_to(folder)
    assert len(Table(tmp_path / "data")) == 3
    with pytest.raises(ValueError, match="matches no Parquet file"):
        Table(folder / "READ*")
    (tmp_path / "data/_delta_log").mkdir()
    with pytest.raises(ValueError, match="Delta table"):
        Table(tmp_path / "data")


def test_the_far_dates_of_spark_do_not_wrap_around(tmp_path):
    times = np.array(["9999-12-31", "1500-01-01"], "M8[us]")
    parquet.write_table(pa.table({"x": times}), tmp_path / "t.parquet", use_deprecated_int96_timestamps=True)
    assert np.array_equal(Table(tmp_path / "t.parquet")[:]["x"], times)


def test_many_categories_or_a_wide_column_that_is_not_chosen_do_not_shrink_the_batches(tmp_path, cache):
    users = pd.Categorical([f"user{at:0100}" for at in range(20_000)])
    pd.DataFrame({"user": users, "wide": [os.urandom(1000) for _ in users]}).to_parquet(tmp_path / "t.parquet")
    assert Table(tmp_path / "t.parquet", "user")[-1]["user"] == users[-1]
    assert len(list(pa.ipc.open_stream(next(cache.glob("*.arrows"))))) == 1


def test_a_pickle_keeps_its_copy_through_new_permissions_and_refuses_other_files(tmp_path, cache, monkeypatch):
    monkeypatch.setattr("stoker.sources.identity._WHOLE_FILE", 0)
    (folder := tmp_path / "data").mkdir()
    parquet.write_table(pa.table({"x": [1]}), folder / "a.parquet")
    pickled = pickle.dumps(Table(folder))
    (folder / "a.parquet").chmod(0o600)
    assert (len(pickle.loads(pickled)), len(list(cache.glob("*.arrows")))) == (1, 1)
    (folder / "a.parquet").rename(folder / "b.parquet")
    with pytest.raises(ValueError, match="data has changed"):
        pickle.loads(pickled)
