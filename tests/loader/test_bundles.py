import itertools
import time

import numpy as np
import pytest

import stoker
from stoker.sources import Mix, Source, Table, TokenShards, write_tokens
from stoker.tuning.controller import Controller


class Small(Source):
    def __init__(self, length, row_bytes, bad=None):
        self.length, self.row_bytes, self.bad = length, row_bytes, bad
        self.calls = 0

    def __len__(self):
        return self.length

    def batch(self, rows, reading):
        self.calls += 1
        if self.bad in rows:
            raise OSError("unreadable")
        return {"row": rows.copy(), "more": {"pair": np.stack([rows, -rows], axis=1)}}


def course(loader, steps=None):
    """Everything that the consumer can see."""
    seen, batches = [], iter(loader)
    for _ in itertools.islice(itertools.count(), steps):
        try:
            batch = next(batches)
            seen.append((batch["row"].tolist(), batch["more"]["pair"].tolist(), loader.state_dict()))
        except OSError as error:
            seen.append((str(error), loader.state_dict()))
        except StopIteration:
            return [*seen, loader.state_dict()]
    return seen


@pytest.mark.parametrize("seed", range(25))
def test_bundles_give_the_batches_errors_and_states_of_single_tasks(seed):
    rng = np.random.default_rng(seed)
    length, batch_size, world = (int(rng.integers(1, most)) for most in (rng.choice([12, 400]), 6, 4))
    shuffle, drop_last, pad = (bool(flag) for flag in rng.integers(2, size=3))
    options = {"drop_last": drop_last, "pad": pad, "shard": (int(rng.integers(world)), world), "workers": seed % 3}
    courses, stop = [], int(rng.integers(1, 30))
    for row_bytes in (0, 80_000):
        with stoker.Loader(Small(length, row_bytes, bad=20), batch_size, shuffle, **options) as loader:
            begun = course(loader, stop)
            loader.load_state_dict(loader.state_dict())
            courses.append([begun, course(loader), course(loader), loader.report().batches])
    assert courses[0] == courses[1]


@pytest.mark.parametrize(
    ("row_bytes", "options", "calls"),
    [(8, {}, 3), (1 << 20, {}, 100), (8, {"on_error": "skip"}, 100), (8, {"memory_limit": "1GB"}, 100)],
)
def test_only_small_batches_under_plain_options_are_bundled(row_bytes, options, calls):
    source = Small(200, row_bytes)
    assert len(list(stoker.Loader(source, 2, workers=0, **options))) == 100
    assert source.calls == calls


def test_persistent_workers_give_the_same_rows_when_a_changed_attribute_starts_or_ends_bundling():
    changes = [("batch_size", 50), ("batch_size", 2), ("transform", dict), ("transform", None), ("on_error", "skip")]
    with stoker.Loader(Small(200, 80_000), 2, workers=2, persistent_workers=True) as loader:
        for name, value in [("batch_size", 2), *changes]:
            setattr(loader, name, value)
            assert [batch["row"].tolist() for batch in loader] == np.arange(200).reshape(len(loader), -1).tolist()


def test_a_subclass_that_makes_its_own_batches_is_not_bundled(tmp_path):
    write_tokens(tmp_path / "a.bin", range(100))
    np.save(tmp_path / "a.npy", np.arange(100))
    kinds = {TokenShards: (tmp_path / "a.bin", 1, "stream"), Table: (tmp_path,), Mix: ([Table(tmp_path)], [1])}
    for kind, arguments in kinds.items():

        class Counted(kind):
            def batch(self, rows, reading):
                return super().batch(rows, reading), len(rows)

        assert next(iter(stoker.Loader(Counted(*arguments), 4, workers=0)))[1] == 4


def test_the_tuner_counts_a_bundle_as_one_step_of_the_trainer(monkeypatch):
    windows, observe = [], Controller.observe

    def watched(self, window, limits):
        windows.append(window)
        return observe(self, window, limits)

    monkeypatch.setattr(Controller, "observe", watched)
    with stoker.Loader(Small(10**6, row_bytes=8), 4) as loader:
        for _ in loader:
            time.sleep(0.0002)
            if sum(window.tasks for window in windows) > 30:
                break
    assert 0 < sum(window.batches for window in windows) < 2 * sum(window.tasks for window in windows)
