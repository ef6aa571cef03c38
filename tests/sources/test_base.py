import collections
import dataclasses
import random
import threading
import time

import numpy as np
import pytest
import torch
from torch.utils.data import Subset

import stoker
from stoker.sources import Mix, Source
from stoker.torch import DataLoader
from stoker.transport import arena
from stoker.tuning import Controller


class Noisy(Source):
    def __init__(self, bad=()):
        self.bad = bad

    def __len__(self):
        return 40

    def batch(self, rows, reading):
        noise, kept = reading.rng.random(len(rows)), []
        for position in reading.positions():
            if rows[position] in self.bad:
                reading.fail(position, OSError("unreadable"))
            else:
                kept.append(position)
        wide = arena.empty((len(kept), 1 << 14), np.dtype("f8"))
        wide[:] = noise[kept, None]
        on_a_thread = np.full(len(kept), threading.current_thread().name == "StokerWorker")
        return wide, {"row": rows[kept], "on a thread": on_a_thread}


def noise_of(loader):
    return np.concatenate([np.asarray(wide)[:, -1] for wide, _ in list(loader)]).tolist()


def test_randomness_follows_the_batch_under_every_executor_and_differs_by_epoch():
    inline = stoker.Loader(Noisy(), 4, shuffle=True, workers=0)
    first = noise_of(inline)
    assert len({*first, *noise_of(inline)}) == 80
    for executor in ("thread", "process"):
        assert noise_of(stoker.Loader(Noisy(), 4, shuffle=True, workers=3, executor=executor)) == first


@pytest.mark.parametrize(
    ("options", "threads"), [({}, True), ({"timeout": 9}, False), ({"executor": "process"}, False)]
)
def test_threads_are_the_default_unless_an_option_needs_a_process(options, threads):
    for loader in (stoker.Loader(Noisy(), 20, workers=1, **options), DataLoader(Noisy(), 20, num_workers=1, **options)):
        assert [bool(fields["on a thread"].all()) for _, fields in loader] == [threads] * 2


def test_the_drop_in_gives_the_structure_and_rows_that_torch_does():
    subset = Subset(Subset(Noisy(), range(39, 0, -1)), [3, 9, 1, 30])
    for ours, theirs in zip(DataLoader(subset, 3), torch.utils.data.DataLoader(subset, 3), strict=True):
        assert (type(ours), ours[0].shape, ours[0].dtype) == (type(theirs), theirs[0].shape, theirs[0].dtype)
        assert torch.equal(ours[1]["row"], theirs[1]["row"])


Target = collections.namedtuple("Target", "square name")


@dataclasses.dataclass
class Example:
    inputs: dict
    target: Target


class Squares(Source):
    """Made of public names only, as a user's is."""

    by_sample = False

    def __len__(self):
        return 10

    def batch(self, rows, reading):
        return Example({"x": np.stack([rows, -rows], 1) / 2}, Target(rows**2, [f"row {row}" for row in rows]))

    def sample(self, row):
        assert self.by_sample, "a loader that can take a batch has asked for a sample"
        return super().sample(row)


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_a_user_s_own_source_gives_its_batches_to_both_loaders(executor):
    ours = stoker.Loader(Squares(), 4, workers=2, executor=executor)
    drop_in = DataLoader(Squares(), 4, num_workers=2, executor=executor)
    for loader, kind in ((ours, np.ndarray), (drop_in, torch.Tensor)):
        *_, last = batches = list(loader)
        assert (len(batches), type(last), type(last.target)) == (3, Example, Target)
        assert type(last.inputs["x"]) is type(last.target.square) is kind
        assert (last.inputs["x"].tolist(), last.target.square.tolist()) == ([[4, -4], [4.5, -4.5]], [64, 81])
        assert last.target.name == ["row 8", "row 9"]


def test_a_user_s_own_source_resumes_mixes_and_is_read_by_sample():
    source = Squares()
    with stoker.Loader(source, 3, shuffle=True) as loader, stoker.Loader(source, 3, shuffle=True) as resumed:
        names = next(iter(loader)).target.name
        resumed.load_state_dict(loader.state_dict())
        names += [name for batch in resumed for name in batch.target.name]
    assert sorted(names) == source[:].target.name != names
    mix = Mix([source, source], [1, 1])
    assert mix[:].target.square.tolist() == [mix.locate(row)[1] ** 2 for row in range(20)]
    source.by_sample = True
    assert (source[-1].inputs["x"].tolist(), source[-1].target) == ([4.5, -4.5], (81, "row 9"))
    assert next(iter(stoker.Loader(source, 3, transform=lambda each: each.target.square))).tolist() == [0, 1, 4]


def test_a_source_that_runs_user_code_gets_processes_with_seeded_generators():
    class Drawn(Source):
        runs_user_code = True

        def __len__(self):
            return 8

        def batch(self, rows, reading):
            return np.array([random.random() for _ in rows]), [threading.current_thread().name] * len(rows)

    inline, spread = (list(stoker.Loader(Drawn(), 2, workers=count)) for count in (0, 2))
    assert [each.tolist() for each, _ in inline] == [each.tolist() for each, _ in spread]
    assert {name for _, names in spread for name in names} == {"MainThread"}


def test_a_subclass_that_changes_its_samples_is_not_bypassed():
    class Doubled(Noisy):
        def __getitem__(self, index):
            return 2 * super().__getitem__(index)[1]["row"]

    for loader in (stoker.Loader(Doubled(), 40, workers=0), DataLoader(Doubled(), 40, num_workers=0)):
        assert next(iter(loader)).tolist() == list(range(0, 80, 2))


def test_a_bad_row_is_named_or_skipped():
    with pytest.raises(OSError, match="sample 5"):
        list(stoker.Loader(Noisy({5}), 4, workers=1))
    loader = stoker.Loader(Noisy({0, 1, 2, 3, 5}), 4, workers=1, on_error="skip")
    assert next(iter(loader))[1]["row"].tolist() == [4, 6, 7]


def test_indices_are_checked():
    assert Noisy()[-1][1]["row"] == 39
    assert Noisy()[[2, -2]][1]["row"].tolist() == Noisy()[2::36][1]["row"].tolist() == [2, 38]
    with pytest.raises(IndexError, match="no row 40"):
        Noisy()[[1, 40]]
    with pytest.raises(TypeError, match="integer"):
        Noisy()[[1.5]]


def test_cpu_time_that_threads_report_late_does_not_reach_the_tuner_as_negative(monkeypatch):
    windows, observe = [], Controller.observe
    monkeypatch.setattr(time, "process_time", lambda: 0.0)
    monkeypatch.setattr(Controller, "observe", lambda self, *seen: windows.append(seen[0]) or observe(self, *seen))
    monkeypatch.setattr(Noisy, "__len__", lambda _: 1 << 30)
    with stoker.Loader(Noisy(), 4) as loader:
        for _ in loader:
            if any(window.tasks for window in windows):
                break
    assert min(window.consumer_cpu for window in windows) == 0
