"""Values arrive unchanged, or are refused: in the collate, ``Table``, ``Mix``, ``map`` and ``Images``.

Values are compared as fractions, since NumPy's own comparison rounds just as its conversions do.
"""

import itertools
import random
from fractions import Fraction

import datasets
import grain
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tifffile
import torch
from PIL import Image
from tensordict import TensorDict
from torch.utils.data import default_collate

import stoker
import stoker.grain
import stoker.torch
from stoker.sources import Images, Mix, Table
from stoker.sources.base import Source
from tests.support import run_script

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
NUMBERS = ["bool", *INTEGERS, "float16", "float32", "float64"]
TIMES = ["datetime64[s]", "datetime64[ns]", "timedelta64[s]", "timedelta64[ns]"]
DTYPES = [*NUMBERS, "longdouble", "complex64", *TIMES, "U3", "S3"]
CAUSES = "common type|masked values|[Cc]olumn 'x'"
MASKED = np.ma.masked_equal([1, -999], -999)
NULLABLE = pd.array([2**60 + 1, None])


def drawn(rng, name, count=2):
    """Values at the type's limits, or just past those of a narrower type."""
    dtype = np.dtype(name)
    if dtype.kind in "iumM":
        low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (-(2**36), 2**36)
        edges = [low, high, *(sign * (2**bits + 1) for bits in (1, 11, 24, 53, 63) for sign in (1, -1))]
        return np.array(rng.choices([each for each in edges if low <= each <= high], k=count), dtype)
    if dtype.kind in "fc":
        limits = np.finfo(dtype)
        return np.array(rng.choices([0.5, -3, 1 + limits.eps, limits.max, limits.tiny], k=count), dtype)
    return np.array(rng.choices([True, False] if name == "bool" else ["1", "abc"], k=count), dtype)


def meaning(value):
    """Nested lists of values that are equal only if they are the same. What is masked or missing is None."""
    if value is None or value is np.ma.masked or value is pd.NA:
        return None
    if isinstance(value, (torch.Tensor, pd.api.extensions.ExtensionArray, pd.Series)):
        return meaning(value.tolist())
    if isinstance(value, (pa.Array, pa.ChunkedArray)):
        return meaning(value.to_pylist())
    if isinstance(value, dict):
        return {key: meaning(each) for key, each in value.items()}
    if isinstance(value, (list, np.ndarray)):
        return [meaning(each) for each in value] if getattr(value, "ndim", 1) else meaning(value[()])
    if hasattr(value, "isoformat") or hasattr(value, "total_seconds"):
        value = (pd.Timestamp if hasattr(value, "year") else pd.Timedelta)(value).to_numpy()
    if isinstance(value, (np.datetime64, np.timedelta64)):
        unit = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}[np.datetime_data(value.dtype)[0]]
        return value.dtype.kind, int(value.astype(np.int64)) * unit
    if isinstance(value, (str, bytes)):
        return value
    if isinstance(value, (int, np.integer, np.bool_)):
        return int(value)
    return Fraction(*value.real.as_integer_ratio()) if np.isfinite(value) and not value.imag else value


def arrives(deliver, values):
    """Whether they came through. They may be refused with the cause, and never changed."""
    try:
        delivered = deliver(values)
    except (ValueError, TypeError, OverflowError, pa.ArrowException) as error:
        with pytest.raises(type(error), match=CAUSES):
            raise
        return False
    assert meaning(delivered) == meaning(values), values
    return True


def masked(array):
    return np.ma.MaskedArray(array, [False, True])


FORMS = {
    "arrays": lambda array: array,
    "scalars": lambda array: array[0],
    "Python numbers": lambda array: array[0].item() if array.dtype.name in NUMBERS else array[0],
    "masked arrays": masked,
    "masked scalars": lambda array: masked(array)[int(array[0] == array[1])],
}


def cases(form, names):
    """Two rows for each pair of types, and whether they are of one."""
    rng = random.Random(0)
    for one, other in itertools.product(names, repeat=2):
        for _ in range(3):
            yield [form(drawn(rng, one)), form(drawn(rng, other))], one == other


def collate(samples):
    (batch,) = stoker.Loader(samples, len(samples), workers=0)
    return batch


def rows_of(source):
    batch = source[:]["x"]
    return [batch[at] for at in np.argsort([source.locate(at)[0] for at in range(len(source))])]


class One(Source):
    def __init__(self, value):
        self.value = np.ma.masked_all((), bool) if value is np.ma.masked else value

    def __len__(self):
        return 1

    def batch(self, rows, reading):
        return {"x": np.asanyarray(self.value)[None][rows]}


DOORS = {
    "collate": lambda values: collate([{"x": each} for each in values])["x"],
    "Table": lambda values: Table({"x": values})[:]["x"],
    "Table, nested": lambda values: [row[0] for row in Table({"x": [[each] for each in values]})[:]["x"]],
    "Mix": lambda values: rows_of(Mix(map(One, values), [1] * len(values))),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("door", DOORS)
def test_any_two_types_arrive_unchanged_or_are_refused(door, form):
    for values, alike in cases(FORMS[form], DTYPES):
        if not (door == "collate" and isinstance(values[0], (str, bytes))):
            is_typed = door != "Mix" or not any(each is np.ma.masked for each in values)
            assert arrives(DOORS[door], values) or not (alike and is_typed), values


@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([2**63 + 5, 2**62 + 3], "uint64"),
        ([np.uint64(3), -1], "int64"),
        ([np.array([2**63 + 5], "u8"), np.array([7])], "uint64"),
        ([1, 0.5], "float64"),
        ([2**60, 0.5], "float64"),
        ([True, 2], "int64"),
        ([np.int8(-1), np.uint8(255)], "int16"),
        ([np.datetime64(1, "s"), np.datetime64(1, "ns")], "datetime64[ns]"),
        ([2**70, 1], None),
        ([MASKED, np.array([3, 4])], None),
        ([np.array([3, 4]), MASKED], None),
        ([2**60 + 1, np.ma.masked], None),
    ],
    ids=str,
)
def test_what_one_type_holds_is_not_refused(door, values, dtype):
    assert arrives(DOORS[door], values)
    assert dtype is None or np.array(DOORS[door](values)).dtype == dtype


@pytest.mark.parametrize(
    "column",
    [MASKED, NULLABLE, pd.Series(NULLABLE), pa.array(NULLABLE), pa.chunked_array([[[{"a": 2**60 + 1}, {"a": None}]]])],
    ids=type,
)
def test_missing_integers_stay_missing_and_the_others_whole(column):
    assert arrives(lambda values: Table({"x": values})[:]["x"], column)
    assert arrives(collate, [column, column])


@pytest.mark.parametrize("column", [MASKED, pd.Series(NULLABLE), pa.array(NULLABLE)], ids=type)
def test_a_table_with_missing_integers_gives_masked_arrays_and_mixes_with_one_without(column):
    table = Table({"x": column})
    assert np.ma.getmaskarray(table[:]["x"]).tolist() == [False, True]
    mixed = Mix([table, Table({"x": pd.Series([5, 6], dtype="Int64")})], [1, 1])[:]["x"]
    assert mixed.dtype == np.int64
    assert sorted(mixed.compressed().tolist()) == sorted([meaning(column)[0], 5, 6])


def test_a_data_frame_keeps_its_integers():
    assert collate([pd.DataFrame({"id": [3], "score": [0.5]})]).tolist() == [[[3, 0.5]]]
    with pytest.raises(ValueError, match="mixes int64 and float64"):
        collate([pd.DataFrame({"id": [2**60 + 1], "score": [0.5]})])


def test_tensors_of_two_types_arrive_unchanged_or_are_refused():
    def as_tensordicts(values):
        return collate([TensorDict({"x": each, "name": "a"}) for each in values])["x"]

    def mixed(values):
        return rows_of(Mix([Table({"x": each[None]}, tensordict=True) for each in values], [1, 1]))

    names = [name for name in NUMBERS if name not in ("uint16", "uint32", "uint64")]  # torch promotes none of these.
    for deliver in (collate, as_tensordicts, mixed):
        for values, alike in cases(torch.from_numpy, names):
            assert arrives(deliver, values) or not alike
        assert arrives(deliver, [torch.tensor([3]), torch.tensor([0.5])])


@pytest.mark.parametrize("options", [{"workers": 0}, {"workers": 1, "executor": "process"}], ids=str)
def test_masks_and_every_type_come_back_from_workers(options):
    rng = random.Random(0)
    rows = [{name: masked(drawn(rng, name)) for name in DTYPES} for _ in range(2)]
    rows = [{**row, **{f"plain {name}": each.data for name, each in row.items()}} for row in rows]
    with stoker.Loader(rows, 2, **options) as loader:
        assert meaning(*loader) == {name: meaning([row[name] for row in rows]) for name in rows[0]}
    with stoker.Loader(One(MASKED), **options) as loader:
        assert meaning(*loader) == {"x": [[1, None]]}


def test_a_tensor_or_a_device_refuses_a_masked_value():
    def on_device(values):
        return next(iter(stoker.Loader(values, workers=0, device="cpu")))

    def as_torch(values):
        return next(iter(stoker.torch.DataLoader(One(values[0]))))["x"]

    def as_tensordict(values):
        return Table({"x": values}, tensordict=True)[:]["x"]

    for deliver in (on_device, as_torch, as_tensordict):
        assert not arrives(deliver, [MASKED])
        assert arrives(deliver, [np.ma.MaskedArray([1, 2])])


def test_a_jax_device_refuses_masked_values_and_integers_that_it_would_wrap(tmp_path):
    script = """
        import jax, numpy as np, pytest, stoker

        def load(sample):
            return next(iter(stoker.Loader([sample], workers=0, device=jax.devices("cpu")[0]))).tolist()

        assert load(2**31 - 1) == [2**31 - 1]
        for sample, cause in ((2**31, "jax_enable_x64"), (np.ma.masked_equal([1, 2], 2), "masked values")):
            with pytest.raises(ValueError, match=cause):
                load(sample)
        jax.config.update("jax_enable_x64", True)
        assert load(2**60 + 1) == [2**60 + 1]
        """
    run_script(tmp_path, script)  # Once JAX has started in a process, its later loaders cannot fork.


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", [*FORMS, "masked, without axes"])
def test_the_drop_ins_give_what_their_peers_give(form):
    def outcome(function, values):
        try:
            batch = function(values)
        except Exception as error:
            return type(error)
        return batch.dtype, repr(batch.tolist())

    def drop_in(values):
        return next(iter(stoker.torch.DataLoader(values, len(values), num_workers=0)))

    def batched_by(loader):
        def batch(values):
            sampler, step = grain.samplers.SequentialSampler(len(values)), grain.transforms.Batch(2)
            return next(iter(loader(data_source=values, sampler=sampler, operations=[step], worker_count=0)))

        return batch

    make_batch, grains_batch = batched_by(stoker.grain.DataLoader), batched_by(grain.DataLoader)
    make = FORMS.get(form, lambda array: np.ma.MaskedArray(array[0], True))
    for values, _ in cases(make, ["bool", "int64", "uint64", "float32"]):
        for some in (values, values[:1]):
            assert outcome(make_batch, some) == outcome(grains_batch, some), some
            assert outcome(drop_in, some) == outcome(default_collate, some), some


def write_arrow(path, columns):
    table = pa.table(columns)
    with pa.ipc.new_file(path, table.schema) as writer:
        writer.write_table(table, 3)


def write_npy(path, columns):
    path.mkdir()
    for name, column in columns.items():
        np.save(path / f"{name}.npy", column)


FILES = {
    "Arrow": (write_arrow, NUMBERS + TIMES),
    "Parquet": (lambda path, columns: pq.write_table(pa.table(columns), path, 3), NUMBERS + TIMES),
    "npy": (write_npy, DTYPES),
    "TensorDict": (lambda path, columns: TensorDict(columns, [8]).memmap_(str(path)), NUMBERS),
}


@pytest.mark.parametrize("kind", FILES)
def test_a_file_of_every_type_is_read_as_it_was_written(tmp_path, kind):
    rng, (write, names) = random.Random(0), FILES[kind]
    columns = {name: drawn(rng, name, 8) for name in names}
    if kind in ("Arrow", "Parquet"):
        for name in INTEGERS:
            holed = columns[f"{name} with nulls"] = pa.array(columns[name], mask=np.arange(8) == 5)
            columns[f"lists of {name}"] = pa.ListArray.from_arrays(range(9), holed)
    write(tmp_path / "table", columns)
    assert meaning(Table(tmp_path / "table", cache_dir=tmp_path / "cache")[:]) == meaning(columns)


@pytest.fixture(params=["sequence", "sequence in batches", "Dataset", "Dataset in batches"])
def mapped(request, tmp_path):
    """Maps each row's number to its value, and reads the results from their files."""
    folders, batched = (tmp_path / str(at) for at in itertools.count()), "batches" in request.param
    options = {"batched": True, "batch_size": 1} if batched else {}
    datasets.disable_progress_bars()

    def deliver(values):
        def function(at):
            return {"x": [values[each] for each in at] if batched else values[at]}

        rows, more = list(range(len(values))), {}
        if "Dataset" in request.param:
            rows, more = datasets.Dataset.from_dict({"at": rows}), {"input_columns": "at"}
        result = stoker.map(rows, function, output=next(folders), num_proc=0, **options, **more)
        return [row["x"] for row in result]

    deliver.kind = request.param
    yield deliver
    datasets.enable_progress_bars()


def test_a_map_stores_any_two_types_unchanged_or_names_the_column(mapped):
    every = [case for form in FORMS.values() for case in cases(form, [*NUMBERS[1:], "longdouble", *TIMES[1::2]])]
    for values, alike in random.Random(mapped.kind).sample(every, 100):
        first = np.asarray(values[0]).dtype
        if mapped.kind == "Dataset in batches" and first in ("float16", "float32") and not alike:
            continue  # As in datasets, later floats are rounded to the type of the first batch.
        if mapped.kind == "Dataset" and not alike and any(np.asarray(each).dtype.kind in "mM" for each in values):
            continue  # As in datasets, times among other values become JSON.
        too_wide = first == np.longdouble or any(type(each) is int and each >= 2**63 for each in values)
        assert arrives(mapped, values) or too_wide or not alike, values


@pytest.mark.parametrize(
    "values",
    [
        [1, 0.5],
        [np.uint64(2**63 + 1), np.uint64(1)],
        [np.float16(0.5), 3001],
        [MASKED, np.array([3, 4])],
        [np.ma.masked, 2**60 + 1],
        [{"a": np.ma.stack([MASKED, MASKED])}, {"a": np.zeros((2, 2), int)}],
        [np.datetime64(1, "ns"), np.datetime64(2**60 + 1, "ns")],
        [pd.Timestamp(1), pd.Timestamp(2000)],
        [pd.Timedelta(1), pd.NA],
    ],
    ids=str,
)
def test_a_map_does_not_refuse_what_one_type_holds(mapped, values):
    assert arrives(mapped, values)


@pytest.mark.parametrize("values", [[2**63 + 1], [[2**70]], [2**60 + 1, 0.5], [np.uint64(2**64 - 1), 0.5]], ids=str)
def test_a_map_names_the_column_whose_integers_do_not_fit(mapped, values):
    assert not arrives(mapped, values)


def test_a_map_widens_an_old_column_that_would_round_its_integers():
    halves = datasets.Dataset.from_dict({"x": np.zeros(2, np.float16)})
    assert list(stoker.map(halves, lambda row: {"x": 3001}, num_proc=0, keep_in_memory=True)["x"]) == [3001] * 2


@pytest.mark.parametrize("output", ["float32", "float64"])
@pytest.mark.parametrize(
    ("name", "dtype", "channels"),
    [
        *((name, "uint16", 1) for name in ("a.png", "a.pgm")),
        *(("a.tif", dtype, 1) for dtype in ("uint16", ">u2", "int16", "int32", "uint32", "float32")),
        *(("a.tif", dtype, channels) for dtype in ("uint16", ">u2") for channels in (3, 4)),
    ],
)
def test_an_image_keeps_every_level(tmp_path, name, dtype, channels, output):
    rng, shape = np.random.default_rng(0), (16, 24, channels)
    for most in (1,) if dtype == "float32" else (255, np.iinfo(dtype).max):
        stored = (rng.random(shape) * most).astype(dtype)
        if name == "a.tif":
            tifffile.imwrite(tmp_path / name, stored.squeeze(), photometric="rgb" if channels > 1 else "minisblack")
        else:
            Image.fromarray(stored[..., 0]).save(tmp_path / name)
        images = Images(tmp_path, size=None, crop=None, flip=False, normalize=None, dtype=output, channels_last=True)
        expected = stored[..., :3].astype(float) / (1 if dtype == "float32" else 65535)
        assert (images[0][0] == expected.astype(output)).all()
