"""What workers take of a GPU, read through the real nvidia-ml-py."""

import sys

import pytest

import stoker
from stoker.engine.assignment import assign
from stoker.engine.card import CardGauge
from stoker.engine.job import Description
from stoker.engine.options import Options
from stoker.engine.roster import Worker
from stoker.tuning import CardMemory
from tests.system.nvml_stand_in import UNKNOWN, describe
from tests.system.test_nvml import container, library, machine  # noqa: F401

GIB = 1 << 30
ON_GPUS = Options(executor="process", worker_gpus=True)
WORKERS = [Worker(at, at, pid=5 + at, completed=1) for at in range(2)]


def measured(folder, before, after, delivered=3):
    describe(folder, *before)
    gauge = CardGauge()
    gauge.start([])
    describe(folder, *after)
    gauge.look(WORKERS, delivered)
    return gauge.shared_by(1)


def test_workers_are_measured_on_whichever_card_they_use_once_the_trainer_has_taken_some_steps(tmp_path):
    cards = [{1: GIB}, {}], [{1: 9 * GIB}, {5: GIB, 6: 2 * GIB, 7: 4 * GIB}]
    assert measured(tmp_path, *cards) == CardMemory(16 * GIB, 9 * GIB, 3 * GIB, 2 * GIB)
    assert measured(tmp_path, *cards, delivered=2).worker_bytes is None


@pytest.mark.parametrize(
    ("users", "before", "after", "each"),
    [
        pytest.param([1, 5, 6], {901: GIB // 2}, {901: GIB // 2, 905: GIB, 906: 2 * GIB}, 2 * GIB, id="host's pids"),
        pytest.param([1, 5, 6], {}, {901: 9 * GIB, 905: GIB, 906: GIB}, GIB, id="the trainer came later"),
        pytest.param([1, 2], {}, {901: 9 * GIB, 902: GIB}, 0, id="workers have no context"),
    ],
)
def test_in_a_container_workers_are_the_smallest_newcomers(tmp_path, users, before, after, each):
    container(tmp_path, {pid: pid for pid in users})
    assert measured(tmp_path, [before], [after]).worker_bytes == each


def test_where_the_driver_gives_no_sizes_the_cards_growth_is_put_down_to_the_workers(tmp_path):
    container(tmp_path, {5: 5, 6: 6})
    unlisted = 0  # The stand-in counts this pid's memory, and lists it with no size.
    card = measured(tmp_path, [{unlisted: GIB}], [{unlisted: 5 * GIB, 5: UNKNOWN, 6: UNKNOWN}])
    assert card == CardMemory(16 * GIB, 11 * GIB, 4 * GIB, 2 * GIB)


def test_without_nvml_only_workers_with_a_context_stay_unmeasured_and_the_user_is_told(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert measured(tmp_path, [{}], [{}]).worker_bytes == 0
    container(tmp_path, {5: 5})
    with pytest.warns(stoker.StokerWarning, match=r"one worker.*'gpu' extra"):
        assert measured(tmp_path, [{}], [{}]).worker_bytes is None


def test_a_count_that_decides_the_batches_is_one_on_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr("stoker.system.limits.usable_workers", lambda: 8)
    describe(tmp_path, {})
    counts = [
        assign(Description(), ON_GPUS.but(worker_gpus=each), holds_generators=True).fixed for each in (True, False)
    ]
    assert counts == [1, 8]
