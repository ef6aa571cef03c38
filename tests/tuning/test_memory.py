from dataclasses import replace

import pytest

from stoker.tuning import Controller, Limits, Window, replacement_reason
from tests.tuning.simulator import Machine, Simulation

MB, GB = 2**20, 2**30
ON_A_CARD = Machine(cores=64, cpu=0.1, card_bytes=80 * GB, trainer_on_card=10 * GB, worker_on_card=3 * GB)


@pytest.mark.parametrize(("ranks", "each", "fit"), [(1, 3, 20), (2, 3, 8), (4, 3, 2), (1, 40, 1)])
def test_workers_fill_a_card_up_to_its_reserve_however_many_ranks_share_it(ranks: int, each: int, fit: int) -> None:
    simulation = Simulation(replace(ON_A_CARD, ranks=ranks, worker_on_card=each * GB))
    assert simulation.setting.workers == 1
    result = simulation.run(20)
    assert result.workers == fit
    assert result.peak_on_card <= 72 * GB


def test_workers_that_hold_nothing_on_the_card_are_not_held_back_by_it() -> None:
    machine = replace(ON_A_CARD, cores=16, trainer_on_card=79 * GB, worker_on_card=0)
    assert Simulation(machine).run(10).workers >= 16


def test_workers_retire_when_the_trainer_takes_half_of_the_reserve_and_not_before() -> None:
    simulation = Simulation(ON_A_CARD)
    simulation.run(10)
    simulation.machine = replace(ON_A_CARD, trainer_on_card=15 * GB)
    assert simulation.run(2).workers == 20
    simulation.machine = replace(ON_A_CARD, trainer_on_card=20 * GB)
    assert simulation.run(2).workers == 18
    assert any("20 -> 18: a worker takes 3.0 GiB of the GPU" in each.reason for _, each in simulation.decisions)


def test_a_batch_over_the_budget_runs_alone() -> None:
    controller = Controller(Limits(4))
    decision = controller.observe(Window(seconds=0.1, workers=4, batch_bytes=38 * MB), Limits(4, memory=8 * MB))
    assert decision and (decision.workers, decision.prefetch) == (1, 1)
    assert "a batch 38.0 MiB, of 8.0 MiB" in decision.reason


@pytest.mark.parametrize("leak", [1, 10, 100])
def test_a_leaking_worker_is_replaced_late_but_within_its_share(leak: int) -> None:
    size = 100
    while replacement_reason(100 * MB, (size - leak) * MB, size * MB, 1000 * MB) is None:
        size += leak
    assert 500 < size < 1000


@pytest.mark.parametrize(
    ("baseline", "previous", "current"),
    [(100, 900, 900), (990, 995, 999), (100, 300, 310)],
    ids=["filled a cache", "large from the start", "has room"],
)
def test_a_worker_stays_when_replacing_it_would_not_help(baseline: int, previous: int, current: int) -> None:
    assert replacement_reason(baseline * MB, previous * MB, current * MB, 1000 * MB) is None
