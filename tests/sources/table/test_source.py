import ctypes
import itertools
import json
import os
import pickle
import sys
import threading
import warnings

import ml_dtypes
import numpy as np
import pyarrow as pa
import pytest
import torch
from pyarrow import feather
from tensordict import NonTensorStack, TensorDict, lazy_stack, tensorclass

import stoker
from stoker.common import dtypes
from stoker.errors import StateError
from stoker.sources import Table
from stoker.sources.table import columns as table_columns
from stoker.sources.table import gather as table_gather
from stoker.system import limits, mapped
from stoker.torch import DataLoader
from tests.support import descriptors

ROWS = 600
PICKS = [[], [5], [599, 0, 7, 7, -1], list(range(100, 400)), [*range(300, 600), *range(250)], list(range(599, 0, -2))]
DTYPES = [name for name in [*sorted(dtypes._SHARED), *dtypes._BYTES] if hasattr(torch, name)]


def arrays(rows=ROWS):
    rng = np.random.default_rng(0)
    return {
        "id": np.arange(rows),
        "obs": {"flag": rng.random(rows) < 0.5, "image": rng.random((rows, 3, 4), np.float32)},
    }


def flat(tree, prefix=()):
    if not hasattr(tree, "items"):
        return {prefix: tree}
    return {key: leaf for name, part in tree.items() for key, leaf in flat(part, (*prefix, name)).items()}


def assert_rows(batch, data, rows):
    assert list(flat(batch)) == list(flat(data))
    for key, leaf in flat(data).items():
        np.testing.assert_array_equal(flat(batch)[key], leaf[rows], strict=True)


def as_tensordict(folder, data):
    TensorDict(data, batch_size=[len(data["id"])]).memmap_(folder)
    return folder


def as_npy(folder, data):
    for key, leaf in flat(data).items():
        folder.joinpath(*key[:-1]).mkdir(exist_ok=True)
        np.save(folder.joinpath(*key), leaf)
    (folder / "._id.npy").write_text("junk")
    (folder / "meta.json").write_text('{"about": "mine"}')
    return folder


def arrow_table(data):
    image = pa.FixedShapeTensorArray.from_numpy_ndarray(data["obs"]["image"])
    return pa.table(
        {"id": data["id"], "obs": pa.StructArray.from_arrays([data["obs"]["flag"], image], ["flag", "image"])}
    )


def as_arrow(folder, data, compression="uncompressed", chunksize=None):
    feather.write_feather(arrow_table(data), folder / "t.arrow", compression, chunksize=chunksize)
    return folder / "t.arrow"


def as_stream(folder, data):
    table = data if isinstance(data, pa.Table) else arrow_table(data)
    with pa.ipc.new_stream(folder / "t.arrow", table.schema) as writer:
        writer.write_table(table, max_chunksize=71 if len(table) > 4 else 2)
    return folder / "t.arrow"


FORMATS = {
    "arrays": lambda _, data: data,
    "tensors": lambda _, data: TensorDict(data).to_dict(),
    "tensordict": lambda _, data: TensorDict(data, batch_size=[ROWS]),
    "tensordict folder": as_tensordict,
    "npy": as_npy,
    "arrow": as_arrow,
    "arrow in chunks": lambda folder, data: as_arrow(folder, data, chunksize=71),
    "compressed arrow": lambda folder, data: as_arrow(folder, data, "lz4", 71),
    "arrow stream": as_stream,
}


@pytest.mark.parametrize("kind", FORMATS)
def test_every_format_gives_the_rows_that_numpy_does(tmp_path, kind):
    data, before = arrays(), len(descriptors())
    origin = FORMATS[kind](tmp_path, data)
    table = Table(origin)
    assert (len(table), table.columns) == (ROWS, ["id", "obs.flag", "obs.image"])
    assert len(descriptors()) <= before or kind.startswith("tensor")
    for source, rows in itertools.product([table, pickle.loads(pickle.dumps(table))], [*PICKS, 3, -2]):
        assert_rows(source[rows], data, rows)
    assert isinstance(origin, os.PathLike) == (len(pickle.dumps(table)) < 1500)
    table[3]["obs"]["image"][:] = table[:]["obs"]["image"][:] = 0
    assert_rows(table[:], arrays(), slice(None))

    for columns in ("obs.image", ["obs/image"], [("obs", "image")]):
        assert_rows(Table(origin, columns)[[4, 2]], {"obs": {"image": data["obs"]["image"]}}, [4, 2])
    assert Table(origin, ["obs", "id", "obs.flag"]).columns == ["obs.flag", "obs.image", "id"]
    with pytest.raises(ValueError, match=r"no column 'ob'. It has id, obs\.flag"):
        Table(origin, ["ob"])


def test_arrays_of_any_layout_are_read_in_place(tmp_path):
    base = np.arange(ROWS * 6.0).reshape(ROWS, 6)
    data = {
        "fortran": np.asfortranarray(base),
        "strided": base[::-1, ::2],
        "broadcast": np.broadcast_to(base[0], base.shape),
        "unaligned": np.frombuffer(b"x" + base.tobytes(), offset=1).reshape(base.shape),
        "empty": base[:, :0],
        "text": base[:, 0].astype(str),
        "time": np.arange(ROWS).astype("M8[s]"),
        "record": np.rec.fromarrays([base[:, 0], base[:, 1].astype("i2")]).view(np.ndarray),
    }
    for origin in (data, as_npy(tmp_path, data)):
        for rows in PICKS:
            assert_rows(Table(origin, list(data))[rows], data, rows)
    assert_rows(Table({"x": base.astype(">f8")})[[3, 1]], {"x": base}, [3, 1])


def bits(tensor):
    return tensor.contiguous().view(torch.uint8).tolist()


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_that_tensordict_stores_comes_back_bit_for_bit(tmp_path):
    raw = torch.randint(2, (20, 32), dtype=torch.uint8) * 63
    plain = [name for name in DTYPES if not name.startswith("q")]
    data = TensorDict({name: (raw % 2 if name == "bool" else raw).view(getattr(torch, name)) for name in plain}, [20])
    data.memmap(tmp_path)
    for origin in (tmp_path, data):
        loaders = [
            DataLoader(Table(origin), 3, sampler=[7, 2, 19], num_workers=0),
            DataLoader(Table(origin), 3, sampler=[7, 2, 19], num_workers=1, executor="process"),
            torch.utils.data.DataLoader(Table(origin), 3, sampler=[7, 2, 19]),
            [Table(origin, tensordict=True)[[7, 2, 19]]],
        ]
        for [batch] in loaders:
            for name, tensor in data.items():
                assert batch[name].dtype == tensor.dtype
                assert bits(batch[name]) == [bits(tensor[row]) for row in (7, 2, 19)]
    for transform in (None, dict):
        [batch] = stoker.Loader(Table(tmp_path, "bfloat16"), 20, transform=transform, workers=1, executor="process")
        assert batch["bfloat16"].dtype == ml_dtypes.bfloat16
        assert batch["bfloat16"].astype("f4").tolist() == data["bfloat16"].tolist()


def test_without_ml_dtypes_bfloat16_cannot_pass_for_integers(monkeypatch):
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    monkeypatch.setattr(dtypes, "from_torch", dtypes.from_torch.__wrapped__)
    table = Table({"x": torch.tensor([1.5, 2], dtype=torch.bfloat16)})
    assert table[:]["x"].dtype.names == ("bfloat16",)
    assert table.as_torch(table[:])["x"].tolist() == [1.5, 2]


@tensorclass
class Point:
    x: torch.Tensor


def test_a_tensordict_comes_back_as_tensordict_itself_gives_it(tmp_path):
    data = TensorDict(
        {
            "a/b %": torch.arange(12).view(4, 3),
            "none": torch.zeros(4, 0),
            "steps": TensorDict({"reward": torch.rand(4, 5, 2)}, [4, 5]),
            "point": Point(torch.rand(4), batch_size=[4]),
            "name": NonTensorStack(*"wxyz"),
            "split": "train",
        },
        [4],
    )
    data.memmap(tmp_path)
    for origin, rows in itertools.product([tmp_path, data], [[3, 1], 2]):
        ours, theirs = Table(origin, tensordict=True)[rows], data[rows]
        assert type(ours) is TensorDict
        assert (ours.batch_size, ours["steps"].batch_size) == (theirs.batch_size, theirs["steps"].batch_size)
        for key in ("a/b %", "none", ("steps", "reward"), ("point", "x")):
            assert torch.equal(ours[key], theirs.get(key))
        assert ours.get("name").tolist() == theirs.get("name").tolist()
    assert Table(tmp_path, ["name", "split"])[[3, 1]] == {"name": ["z", "x"], "split": ["train"] * 2}
    table = Table(tmp_path, "steps", tensordict=True)
    loaders = [stoker.Loader(table, 4, workers=1, executor="process"), stoker.Loader(table, 4, device="cpu")]
    loaders.append(stoker.Loader(table, 4, transform=TensorDict.clone, workers=0))
    for [batch] in [*loaders, DataLoader(table, 4), torch.utils.data.DataLoader(table, 4)]:
        assert (batch.batch_size, batch["steps"].batch_size) == ((4,), (4, 5))
        assert (batch == data.select("steps")).all()


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_rows_of_uneven_length_and_other_objects_come_as_lists(tmp_path):
    pieces = [torch.arange(3), torch.arange(1), torch.arange(5)]
    data = TensorDict({"x": torch.nested.nested_tensor(pieces)}, [3])
    data.memmap(tmp_path)
    for origin in (tmp_path, data, {"x": [each.numpy() for each in pieces]}):
        assert [each.tolist() for each in Table(origin)[[2, 1]]["x"]] == [[0, 1, 2, 3, 4], [0]]
    batch = Table({"text": ["a", "bc"], "maybe": [1, None], "number": [[1, 2], [3, 4]]})[[1, 0]]
    assert (batch["text"], batch["maybe"], batch["number"].tolist()) == (["bc", "a"], [None, 1], [[3, 4], [1, 2]])


def test_arrow_columns_are_arrays_where_their_rows_are_numbers_of_one_shape(tmp_path):
    data = {
        "even": [[1, 2], [3, 4], [5, 6], [7, 8]],
        "even by chunk": [[1], [2], [3, 4], [5, 6]],
        "uneven": [[1], [], None, [2, 3]],
        "float": [1.5, None, 2.5, 3.5],
        "int": [1, 2, None, 4],
        "text": ["a", None, "c", "d"],
        "category": pa.array(["x", "y", "x", "z"]).dictionary_encode(),
        "time": np.arange(4).astype("M8[ms]"),
    }
    batch = Table(as_stream(tmp_path, pa.table(data)))[[3, 1, 2]]
    assert batch["even"].tolist() == [[7, 8], [3, 4], [5, 6]]
    assert [each.tolist() for each in batch["even by chunk"]] == [[5, 6], [2], [3, 4]]
    assert [each if each is None else each.tolist() for each in batch["uneven"]] == [[2, 3], [], None]
    np.testing.assert_array_equal(batch["float"], [3.5, np.nan, 2.5])
    np.testing.assert_array_equal(batch["time"], data["time"][[3, 1, 2]], strict=True)
    assert (batch["int"], batch["text"], batch["category"]) == ([4, 2, None], ["d", None, "c"], ["z", "y", "x"])


def test_a_large_batch_is_spread_over_threads_and_a_run_is_one_copy(monkeypatch):
    calls, together = [], threading.Barrier(3, timeout=20)
    for name, original in [("take", table_columns.DenseColumn.take), ("copy", table_columns.DenseColumn.copy)]:

        def spy(column, rows, out, name=name, original=original):
            if spread and threading.current_thread() not in [thread for _, thread in calls]:
                together.wait()
            calls.append((name, threading.current_thread()))
            original(column, rows, out)

        monkeypatch.setattr(table_columns.DenseColumn, name, spy)
    monkeypatch.setattr(table_gather, "_BYTES_FOR_A_THREAD", 1000)
    monkeypatch.setattr(limits, "usable_cores", lambda: 3)
    data, spread = arrays(), False
    Table(data)[PICKS[4]]
    assert [name for name, _ in calls] == ["copy"] * 6
    for rows in PICKS[3:]:
        calls, spread = [], True
        [batch] = DataLoader(Table(data), len(rows), sampler=rows, num_workers=0)
        assert_rows(TensorDict(batch).numpy(), data, rows)
        assert len({thread for _, thread in calls}) == 3


def epoch(loader):
    return np.concatenate([batch["id"] for batch in loader])


@pytest.mark.parametrize(
    ("rows", "block", "window"), [(1, 4, 4), (7, 8, 2), (640, 16, 4), (1003, 16, 4), (1003, 16, 1), (20_011, 3, 2000)]
)
def test_a_block_shuffle_gives_each_row_once_from_a_few_blocks_at_a_time(rows, block, window):
    table = Table({"id": np.arange(rows)}, shuffle_block=block, shuffle_window=window)
    loader = stoker.Loader(table, 100, shuffle=True, workers=0)
    first, second = epoch(loader), epoch(loader)
    assert sorted(first) == sorted(second) == epoch(stoker.Loader(table, 100, workers=0)).tolist() == [*range(rows)]
    for stretch in np.split(first, range(block * window, rows, block * window)):
        assert len(set(stretch // block)) <= window + 2
    if rows > 100:
        assert np.mean(first == second) < 0.2
        assert (np.mean(np.diff(first) == 1) > 0.9) == (window == 1)


def test_a_block_shuffle_resumes_exactly_and_only_under_the_same_blocks():
    def make(block=16, **options):
        return stoker.Loader(Table(arrays(), shuffle_block=block, shuffle_window=4), 7, shuffle=True, **options)

    whole = epoch(make(workers=0))
    assert whole[:8].tolist() == [443, 169, 542, 173, 591, 434, 543, 583]
    with make(workers=2, executor="process") as loader:
        begun = epoch(itertools.islice(loader, 11))
        saved = json.loads(json.dumps(loader.state_dict()))
    resumed = [make(transform=dict, workers=1), make(shard=(0, 2)), make(shard=(1, 2))]
    for loader in resumed:
        loader.load_state_dict(saved)
    assert np.array_equal(np.r_[begun, epoch(resumed[0])], whole)
    assert sorted(np.r_[begun, epoch(resumed[1]), epoch(resumed[2])]) == list(range(ROWS))
    for block in (32, None):
        with pytest.raises(StateError, match="blocks of 16 rows"):
            make(block).load_state_dict(saved)


@pytest.mark.parametrize("transform", [None, dict])
@pytest.mark.parametrize("window", [1, 4])
def test_each_row_is_announced_once_before_it_is_read_also_after_a_resume(window, transform):
    class Watched(Table):
        def expect(self, upcoming):
            told.extend(itertools.chain(*upcoming))

    loader = stoker.Loader(
        Watched(arrays(), shuffle_block=16, shuffle_window=window),
        7,
        True,
        transform=transform,
        shard=(1, 2),
        workers=0,
    )
    for steps in (10, None):
        told, leads = [], []
        for batch in itertools.islice(loader, steps):
            assert set(batch["id"]) <= set(told)
            leads.append(len(told))
        assert len(set(told)) == len(told)
        assert leads[0] > 64 if window > 1 else leads[0] == 7
        loader.load_state_dict(loader.state_dict())


@pytest.mark.parametrize("kind", ["npy", "arrow", "arrow in chunks", "arrow stream"])
def test_the_kernel_is_told_of_the_right_bytes_only_for_blocks_or_a_table_beyond_memory(tmp_path, monkeypatch, kind):
    told = []
    monkeypatch.setattr(mapped, "will_need", lambda *stretch: told.append(stretch))
    data = arrays(20_000)
    origin, ids = FORMATS[kind](tmp_path, data), [19_000, 5, 6, 9000]
    Table(origin, "id")[ids]
    assert not told
    monkeypatch.setattr(limits, "memory_budget", lambda: limits.MemoryBudget(1000, 1000))
    Table(data)[ids]
    assert not told
    table = Table(origin, "id")
    table[ids]
    table.expect([range(60, 200)])
    read = b"".join(map(ctypes.string_at, *zip(*told, strict=True)))
    assert np.frombuffer(read, np.int64).tolist() == [5, 6, 9000, 19_000, *range(60, 200)]


def test_bad_input_is_named(tmp_path):
    def refused(origin, message, **options):
        with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
            Table(origin, **options)

    refused(tmp_path / "missing", "missing")
    refused(tmp_path, "no .npy file")
    refused({}, "no columns")
    refused(np.zeros(3), "Name a single array")
    refused({"a": np.zeros(3), "b": {"c": np.zeros(4)}}, r"b\.c has 4 rows, but a has 3")
    refused({"a": 3}, "column a .* no rows")
    refused({"a": torch.eye(2).to_sparse()}, "column a .* dense")
    refused(arrays(), "shuffle_block", shuffle_block=0)
    for content, message in [(b"", "not an Arrow"), (b"a,b\n", "not an Arrow"), (b"PAR1....", "Parquet")]:
        (tmp_path / "file").write_bytes(content)
        refused(tmp_path / "file", message)
    for write, name in [
        (as_npy, "id.npy"),
        (as_tensordict, "id.memmap"),
        (as_arrow, "t.arrow"),
        (as_stream, "t.arrow"),
    ]:
        (folder := tmp_path / write.__name__).mkdir()
        origin = write(folder, arrays())
        os.truncate(folder / name, 2000)
        refused(origin, f"{name} is truncated")
    folder = tmp_path / "as_tensordict"
    assert len(Table(folder, "obs")) == ROWS
    (folder / "meta.json").write_text(json.dumps({"_type": "", "shape": [3], "_format_version": 2}))
    refused(folder, "format version 2")
    (folder / "meta.json").write_text("{")
    refused(folder, "meta.json is damaged")
    np.save(tmp_path / "as_npy/id.npy", np.array([{}]))
    refused(tmp_path / "as_npy", "id.npy holds pickled")
    lazy_stack([TensorDict(a=torch.zeros(2))] * 2).memmap(tmp_path / "lazy")
    refused(tmp_path / "lazy", "lazy stack")


def test_a_pickle_refuses_a_table_that_changed(tmp_path):
    data = pickle.dumps(Table(as_npy(tmp_path, arrays())))
    as_npy(tmp_path, arrays(10))
    with pytest.raises(ValueError, match="changed"):
        pickle.loads(data)


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_records_with_field_names_in_any_script_are_read(tmp_path):
    np.save(tmp_path / "x.npy", np.array([(3,), (4,)], [("é価格", "i4")]))
    assert Table(tmp_path)[[1, 0]]["x"]["é価格"].tolist() == [4, 3]


@pytest.mark.parametrize("has_numba", [True, False])
@pytest.mark.parametrize("options", [{"workers": 0, "threads_per_worker": 2}, {"workers": 1, "executor": "process"}])
def test_large_columns_give_the_same_rows_with_and_without_the_kernel(monkeypatch, has_numba, options):
    monkeypatch.setattr(table_columns, "_WORTH_COMPILING", 0)
    monkeypatch.setattr(table_columns, "_kernel", table_columns._kernel.__wrapped__)
    if not has_numba:
        monkeypatch.setitem(sys.modules, "stoker.system.rows", None)
    rng = np.random.default_rng(0)
    columns = {
        "row": np.arange(9001),
        "lines": rng.random((9001, 2, 128), np.float32),
        "odd": rng.integers(256, size=(9001, 67), dtype=np.uint8),
        "strided": rng.random((9001, 64))[:, ::2],
    }
    table = Table(columns)
    assert (table._arrays["lines",]._kernel is not None) == has_numba
    with stoker.Loader(table, 4000, shuffle=True, **options) as loader:
        batches = list(loader)
    assert sorted(np.concatenate([batch["row"] for batch in batches])) == list(range(9001))
    for batch in batches:
        for name, column in columns.items():
            np.testing.assert_array_equal(batch[name], column[batch["row"]], strict=True)


@pytest.mark.parametrize("legacy", [False, True])
def test_an_arrow_stream_that_lacks_its_end_or_goes_on_after_it_is_said_to(tmp_path, legacy):
    path, batch = tmp_path / "t.arrows", pa.record_batch({"x": np.tile(np.array([-1, 0], np.int32), 500)})
    options, ends = pa.ipc.IpcWriteOptions(use_legacy_format=legacy), []
    with pa.OSFile(str(path), "wb") as sink, pa.ipc.new_stream(sink, batch.schema, options=options) as writer:
        for _ in range(3):
            writer.write(batch)
            ends.append(sink.tell())
    data = path.read_bytes()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert Table(path)[:]["x"].tolist() == batch["x"].to_pylist() * 3
    for name, content, message in [
        ("cut", data[: ends[1]], "cut after these 2,000"),
        ("two", data * 2, "only the 3,000"),
    ]:
        (tmp_path / name).write_bytes(content)
        with pytest.warns(stoker.StokerWarning, match=message):
            Table(tmp_path / name)


def test_choosing_columns_looks_at_each_name_a_fixed_number_of_times():
    class Name(str):
        looks = 0

        def __eq__(self, other):
            Name.looks += 1
            return str.__eq__(self, other)

        __hash__ = str.__hash__

    names = [f"c{at}" for at in range(500)]
    assert Table({Name(name): np.zeros(2) for name in names}, names[::-1]).columns == names[::-1]
    assert Name.looks < 10 * len(names)


@pytest.mark.parametrize("shape", [[4.0], ["4"], [None], [-4], None])
def test_a_shape_that_is_no_list_of_sizes_is_refused(tmp_path, shape):
    TensorDict({"x": torch.arange(4)}, [4]).memmap_(tmp_path)
    meta = json.loads((tmp_path / "meta.json").read_text())
    (tmp_path / "meta.json").write_text(json.dumps({**meta, "x": {**meta["x"], "shape": shape}}))
    with pytest.raises(ValueError, match=r"meta\.json beside .*x\.memmap is damaged"):
        Table(tmp_path)


def test_a_clean_worker_that_first_imports_torch_through_tensordict_makes_tensordicts():
    table = Table({"x": np.arange(4)}, tensordict=True)
    with stoker.Loader(table, 4, workers=1, executor="process", start="clean") as loader:
        assert [batch["x"].tolist() for batch in loader] == [[0, 1, 2, 3]]
