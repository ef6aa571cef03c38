import dataclasses
import functools
import importlib
import os
import re
import sqlite3
import sys
import threading
import tracemalloc

import numpy as np
import pytest
import torch
from datasets import Dataset

import stoker
from stoker.mapping import fingerprint
from tests.support import run_script


def key(*values):
    digest, opaque = fingerprint.of(*values)
    assert opaque == []
    return digest


def holding(value):
    return lambda row: (row, value)


def defined(source, name="f"):
    names = {"__name__": "__main__"}
    exec(source, names)
    return names[name]


@dataclasses.dataclass
class Settings:
    scale: float


class Shared:
    def __init__(self, real):
        self.real, self.socket = real, sqlite3.connect(":memory:")

    def __stoker_fingerprint__(self):
        return self.real


def test_whatever_the_function_reaches_changes_its_hash():
    def variants():
        values = [1, 1.0, True, "1", b"1", [1], (1,), {1}, {1: 2}, {1: 3}, [[1], 2], [[1, 2]], list(range(9000))]
        values += [[*range(8999), 0], Settings(1), Settings(2), re.compile("a"), re.compile("b"), "a".join, "b".join]
        values += [np.zeros(4), np.zeros((2, 2)), np.zeros(4, np.int64), np.eye(3)[:, :2], np.eye(3)[:, 1:]]
        values += [torch.zeros(4), torch.ones(4), torch.ones(4).bfloat16(), torch.eye(2).to_sparse(), torch.tensor(1)]
        values += [functools.partial(max, 1), functools.partial(max, 2), functools.partial(min, 1), np.sin, np.cos]
        values += [np.random.default_rng(1), np.random.default_rng(2), {Settings, 1}, {Settings, 2}, threading.Lock()]
        values += [Dataset.from_dict({"a": [1, 2]}), Dataset.from_dict({"a": [1, 3]})]
        values += [values[-1].select([1]), values[-1].select([1, 0]), values[-1].with_format("numpy")]
        sources = ["def f(x): return x + {}", "def f(x, k={}): return x", "K = {}\ndef f(x): return [K for _ in x]"]
        sources += ["def g(): return {}\ndef f(x): return f(g())", "class C:\n def m(self): return {}\nf = C().m"]
        sources += [
            "import torch\n@torch.no_grad()\ndef f(x): return {}",
            "import functools\nf = functools.cache(lambda: {})",
        ]
        return [*map(holding, values), *(defined(source.format(n)) for source in sources for n in (1, 2))]

    keys = list(map(key, variants()))
    assert len(set(keys)) == len(keys)
    assert keys == list(map(key, variants()))


def test_moving_a_function_in_its_file_keeps_its_hash():
    assert key(defined("def f(x): return x")) == key(defined("UNUSED = 1\n\n# A comment.\ndef f(x):\n    return x"))


def test_an_edit_to_an_imported_module_changes_the_hash(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    sources = ["from own_steps import f", "import own_steps\nf = lambda: own_steps.f()", "def f(): import own_steps"]
    keys = []
    for scale in (1, 2):
        (tmp_path / "own_steps.py").write_text(f"SCALE = {scale}\ndef f(): return SCALE")
        importlib.invalidate_caches()
        keys += [key(defined(source)) for source in sources]
        sys.modules["own_steps"].SCALE += 10
        keys.append(key(defined(sources[1])))
        del sys.modules["own_steps"]
    assert len(set(keys)) == 8


def test_one_weight_changes_the_hash_and_none_is_copied():
    model = torch.nn.Sequential(torch.nn.Linear(2048, 2048), torch.nn.Dropout())
    turned, array = model[0].weight.t(), np.ones((2048, 2048)).T
    copies = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.untyped_storage().data_ptr() != turned.data_ptr():
                copies.append(result.nbytes)
            return result

    tracemalloc.start()
    with Watch():
        before = key(holding(model), turned, array)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert max(peak, max(copies)) < 4 << 20
    model[0].weight.data[1234, 567] += 1e-3
    assert len({before, key(holding(model), turned, array), key(holding(model.eval()), turned, array)}) == 3


def test_a_stand_in_is_hashed_as_what_it_stands_for():
    assert key(Shared([1])) == key(Shared([1])) != key(Shared([2]))


def test_the_hash_is_the_same_in_every_process(tmp_path):
    source = """
        import dataclasses, enum, logging, random, re
        import numpy as np
        from stoker.mapping import fingerprint

        class Kind(enum.Enum):
            A = 1

        @dataclasses.dataclass(frozen=True)
        class Word:
            text: str

        STOP, LOG, DRAW = {Word(text) for text in "abcdef"}, logging.getLogger("x"), np.random.rand

        def f(row, draw=random.random):
            return row in {"p", "q", "r", "s"}, STOP, LOG, Kind.A, re.sub, DRAW()

        print(fingerprint.of(f))
    """
    printed = {run_script(tmp_path, source, env={"PYTHONHASHSEED": seed}).stdout for seed in "12"}
    assert len(printed) == 1
    assert printed.pop().endswith("[])\n")


def test_a_changed_argument_or_input_never_reuses_old_output(tmp_path):
    def sizes(batch, k=1):
        return {"n": [k * len(batch["i"]) + i for i in batch["i"]]}

    out = tmp_path / "out"
    for values in ([1, 2, 3], [1, 2, 4]):
        dataset = Dataset.from_dict({"i": values})
        dataset._fingerprint = "stale"
        dataset.save_to_disk(tmp_path / "input")
        dataset = Dataset.load_from_disk(tmp_path / "input")
        for arguments in ({}, {"batch_size": 2}, {"fn_kwargs": {"k": 2}}, {"remove_columns": "i"}):
            ours = stoker.map(dataset, sizes, batched=True, output=out, num_proc=0, **arguments)
            assert ours.to_list() == dataset.map(sizes, batched=True, keep_in_memory=True, **arguments).to_list()


def test_what_cannot_be_hashed_is_never_reused_unless_the_user_names_it(tmp_path):
    database = sqlite3.connect(":memory:")

    def version(_):
        return database.execute("pragma user_version").fetchone()[0]

    for number in (1, 2):
        database.execute(f"pragma user_version = {number}")
        with pytest.warns(stoker.StokerWarning, match="sqlite3.Connection"):
            assert stoker.map([0], version, output=tmp_path, num_proc=0) == [number]
        assert stoker.map([0], version, output=tmp_path, num_proc=0, new_fingerprint="same") == [1]


def test_what_an_import_inside_the_function_leads_to_changes_the_hash(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "own_kit" / "inner").mkdir(parents=True)
    (tmp_path / "own_kit" / "inner" / "steps.py").write_text("from ..scales import SCALE")
    function, keys = defined("def f():\n from own_kit.inner.steps import SCALE\n return SCALE"), []
    for scale in (1, 2):
        (tmp_path / "own_kit" / "scales.py").write_text(f"SCALE = {scale}")
        importlib.invalidate_caches()
        keys.append(key(function))
    try:
        for scale in (3, 4):
            importlib.import_module("own_kit.inner.steps").SCALE = scale
            keys.append(key(function))
    finally:
        for name in [name for name in sys.modules if name.startswith("own_kit")]:
            del sys.modules[name]
    assert len(set(keys)) == 4


class Forgetful:
    def __init__(self, weight):
        self.weight, self.database = weight, sqlite3.connect(":memory:")

    def __getstate__(self):
        return {}


def test_what_pickle_would_miss_changes_the_hash():
    table = Dataset.from_dict({"a": [1, 2], "b": [3, 4]})
    values = [Forgetful(1), Forgetful(2), table, table.filter(lambda _: False), table.with_format(columns=["a"])]
    values += [dataclasses.make_dataclass("Made", [], namespace={"scale": scale}) for scale in (1, 2)]
    assert len(set(map(key, values))) == len(values)
    assert key(Forgetful(1)) == key(Forgetful(1))


def test_large_files_of_one_size_and_time_differ(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint, "LARGE_FILE", 0)
    keys = []
    for value in (1, 2):
        np.save(path := tmp_path / f"{value}.npy", np.full(100_000, value))
        os.utime(path, (0, 0))
        keys.append(key(np.load(path, "r")))
    writable = np.load(path, "r+")
    for value in (3, 4):
        writable[-1] = value
        keys.append(key(writable))
    assert len(set(keys)) == 4


def test_an_input_is_known_by_its_rows_after_its_file_was_replaced(tmp_path):
    def mapped(dataset, function, **arguments):
        return stoker.map(dataset, function, num_proc=0, **arguments)

    file, zero = tmp_path / "step.arrow", Dataset.from_dict({"i": [0]})
    steps = [mapped(zero, lambda _, i=i: {"i": i}, cache_file_name=file) for i in (1, 2)]
    assert [mapped(step, None)["i"][0] for step in steps] == [1, 2]
    file.unlink()
    assert [mapped(step, None)["i"][0] for step in steps] == [1, 2]

    for _ in range(2):
        noise = mapped([0], lambda _: np.random.random(), output=tmp_path / "noise", load_from_cache_file=False)
        assert mapped(noise, None, output=tmp_path / "copy") == noise
