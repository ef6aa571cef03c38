import dataclasses
import functools
import importlib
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
