import collections
import dataclasses
import functools
import hashlib
import importlib
import io
import itertools
import logging
import queue
import random
import re
import threading
import types

import numpy as np
import pandas as pd
import pytest
import torch

from stoker.engine.objects.holdings import Holdings

TOTAL = 0


def change_made_by(function):
    holdings = Holdings({"self": function}, everything=True)
    assert holdings.changed() is None
    function()
    return holdings.changed()


@dataclasses.dataclass(slots=True)
class Slotted:
    count: int = 0

    def add(self):
        self.count += 1


def numbers():
    yield from range(1000, 2000)


def started(iterator):
    next(iterator)
    return iterator


CHANGES = {
    "Counter": (lambda: collections.Counter(a=1), lambda held: held.update("a")),
    "defaultdict": (lambda: collections.defaultdict(int), lambda held: held["a"]),
    "set": (set, lambda held: held.add(1)),
    "full deque": (lambda: collections.deque([1, 2], 2), lambda held: held.append(3)),
    "nested": (lambda: ({"a": [[]]},), lambda held: held[0]["a"][0].append(1)),
    "large dict": (lambda: dict.fromkeys(range(200_000), 0), lambda held: held.update({150_000: 1})),
    "namespace": (types.SimpleNamespace, lambda held: setattr(held, "cache", 1)),
    "slots": (Slotted, Slotted.add),
    "thread-local": (threading.local, lambda held: setattr(held, "n", 1)),
    "array": (lambda: np.zeros(500_000), lambda held: np.add.at(held, 333_333, 1)),
    "start of a huge array": (lambda: np.zeros(1 << 25), lambda held: np.add.at(held, 7, 1)),
    "strided array": (lambda: np.zeros((4, 4)).T, lambda held: np.add.at(held, (1, 2), 1)),
    "array of lists": (lambda: np.array([[], [1]], object), lambda held: held[0].append(1)),
    "bytearray": (lambda: bytearray(4), lambda held: held.__setitem__(2, 1)),
    "tensor": (lambda: torch.zeros(4, 4, dtype=torch.bfloat16).T, lambda held: held[3, 3].add_(1)),
    "running statistics": (lambda: torch.nn.BatchNorm1d(2), lambda held: held(torch.rand(4, 2))),
    "frame": (lambda: pd.DataFrame({"a": [0, 0], "b": ["x", "y"]}), lambda held: held.iloc.__setitem__((1, 0), 5)),
    "count": (itertools.count, next),
    "list iterator": (lambda: enumerate([1, 2]), next),
    "range iterator": (lambda: iter(range(9)), next),
    "generator": (lambda: started(each for each in range(9)), next),
    "delegating generator": (lambda: started(numbers()), next),
    "queue": (queue.Queue, lambda held: held.put(1)),
    "digest": (hashlib.md5, lambda held: held.update(b"a")),
    "file": (io.StringIO, lambda held: held.write("a")),
}
HARMLESS = {
    "lru_cache": (lambda: functools.lru_cache(lambda key: [key]), lambda held: held(1)),
    "logger": (lambda: logging.getLogger("held"), lambda held: held.debug("a")),
    "pattern": (lambda: re.compile("a"), lambda held: held.match("a")),
    "generators": (lambda: (random.Random(0), np.random.default_rng(0)), lambda held: [g.random() for g in held]),
    "lock": (threading.Lock, lambda held: held.acquire()),
    "equal value": (lambda: types.SimpleNamespace(n=0.5), lambda held: setattr(held, "n", held.n * 2 / 2)),
    "model": (lambda: torch.nn.LSTM(2, 2), lambda held: held.eval().to("cpu")(torch.ones(1, 2))),
    "frame": (lambda: pd.DataFrame({"a": [0.5, None], "b": ["x", None]}), lambda held: (held["a"], held.loc[1, "b"])),
    "shared tensor": (lambda: torch.zeros(2).share_memory_(), lambda held: held.add_(1)),
}


@pytest.mark.parametrize("kind", CHANGES)
def test_a_change_in_place_is_seen(kind):
    make, change = CHANGES[kind]
    held = make()
    assert change_made_by(lambda: change(held)).startswith("held")


@pytest.mark.parametrize("kind", HARMLESS)
def test_a_harmless_change_is_passed_over(kind):
    make, change = HARMLESS[kind]
    held = make()
    assert change_made_by(lambda: change(held)) is None


def test_writes_that_all_processes_see_are_passed_over(tmp_path):
    mapped = np.memmap(tmp_path / "out", np.uint8, "w+", shape=4)
    view = np.asarray(mapped)[2:]
    assert change_made_by(lambda: (mapped.fill(1), view.fill(2))) is None


def test_a_change_is_named_however_the_function_reaches_it(tmp_path, monkeypatch):
    (tmp_path / "held_tally.py").write_text("rows = 0\nseen = set()\ndef note():\n    seen.add(1)\n")
    monkeypatch.syspath_prepend(tmp_path)
    tally, count = importlib.import_module("held_tally"), 0

    def closure():
        nonlocal count
        count += 1

    def with_global():
        global TOTAL
        TOTAL += 1

    def default(rows=[]):  # noqa: B006
        rows.append(1)

    def attribute():
        attribute.calls += 1

    def importing():
        import held_tally

        held_tally.rows += 1

    class Base:
        made = 0

        @classmethod
        def helper(cls):
            Base.made += 1

    class Callable(Base):
        def __call__(self):
            self.helper()

    attribute.calls, note = 0, tally.note
    expected = {
        closure: "count",
        with_global: "TOTAL",
        default: "rows",
        attribute: "calls",
        importing: "held_tally.rows",
        Callable(): "Base.made",
        Slotted().add: "self.count",
        functools.partial(lambda rows: rows.append(1), rows=[]): "rows",
        functools.partial(list.append, [], 1): "an argument of its partial",
        functools.cache(closure): "count",
        torch.no_grad()(closure): "count",
        lambda: note(): "seen",
    }
    assert {function: change_made_by(function) for function in expected} == expected
