import re
from dataclasses import replace

import pytest

from stoker.tuning import MAX_WORKERS, Controller, Decision, Limits, Window
from tests.tuning.simulator import MB, Machine, Simulation, sweep

DECODE = Machine(cpu=0.04, step_cpu=0.0004)
NETWORK = Machine(cpu=0.002, io=0.64, spread=0.02, read_ahead=64)
DISK = Machine(cpu=0.001, io=0.08, queue_depth=6, collapse=1)
TINY = Machine(cpu=15e-6, step=0.002, inline_allowed=True)


def counts(simulation: Simulation, since: float = 0) -> list[int]:
    return [d.workers for time, d in simulation.decisions if time >= since and d.reason[0].isdigit()]


def window(workers: int, wall: float, cpu: float, step: float = 0.001) -> Window:
    """One second of even tasks."""
    tasks = round(min(workers / wall, 1 / step))
    return Window(
        seconds=1,
        workers=workers,
        batches=tasks,
        waited=1 - tasks * step,
        tasks=tasks,
        task_wall=tasks * wall,
        task_cpu=tasks * cpu,
        task_wall_squares=tasks * wall**2,
        slowest_task=wall,
        batch_bytes=MB,
    )


@pytest.mark.parametrize(
    ("limits", "workers"),
    [
        (Limits(8), 8),
        (Limits(0.3), 1),
        (Limits(1000), MAX_WORKERS),
        (Limits(8, read_ahead=3), 3),
        (Limits(8, memory=100 * MB), 1),
        (Limits(8, fixed_workers=0), 0),
        (Limits(8, memory=MB, fixed_workers=20), 20),
    ],
)
def test_it_starts_at_the_cores_within_the_limits(limits: Limits, workers: int) -> None:
    assert Controller(limits).current.workers == workers


@pytest.mark.parametrize("machine", [DECODE, NETWORK, DISK, replace(DECODE, io=0.16), replace(DECODE, ranks=2)])
def test_it_reaches_90_percent_with_the_ramp_and_95_once_settled(machine: Machine) -> None:
    steady = sweep(replace(machine, fork=0), 2, 6, (1, 2, 4, 6, 8, 16, 64))
    fixed = Simulation(machine, max(steady, key=lambda count: steady[count].rate))
    tuned = Simulation(machine)
    ramp, settled, best_ramp, best = (run.run(15).rate for run in (tuned, tuned, fixed, fixed))
    assert ramp + settled >= 0.9 * (best_ramp + best)
    assert settled >= 0.95 * best


def test_waiting_on_the_network_takes_a_few_jumps_to_the_cap() -> None:
    simulation = Simulation(replace(NETWORK, read_ahead=None))
    simulation.run(8)
    assert counts(simulation) == [8, 32, 128, MAX_WORKERS]


def test_a_step_that_did_not_pay_is_undone_with_its_evidence() -> None:
    simulation = Simulation(DISK)
    simulation.run(10)
    pattern = r"\d+ -> \d+: throughput fell \d+%, tasks took .* ms and waited \d+% of it for I/O"
    assert any(re.fullmatch(pattern, decision.reason) for _, decision in simulation.decisions)


@pytest.mark.parametrize("reports_runqueue", [True, False])
def test_noise_does_not_move_a_pool_that_fills_its_cores(reports_runqueue: bool) -> None:
    simulation = Simulation(replace(DECODE, noise=0.2, spread=0.4, reports_runqueue=reports_runqueue))
    simulation.run(120)
    assert counts(simulation) == []


def test_probes_around_a_peak_become_rare() -> None:
    simulation = Simulation(replace(DISK, noise=0.1))
    simulation.run(500)
    assert len(counts(simulation, since=300)) <= 6


@pytest.mark.parametrize("load", [0.3, 0.95, 2.5, 3.05, 7.8, 20])
def test_a_slow_trainer_never_waits_on_at_most_one_worker_to_spare(load: float) -> None:
    machine = Machine(cores=8, cpu=0.01 * load, io=0.04 * load, step=0.05, noise=0.03)
    near = tuple(range(max(1, int(load) - 1), int(load) + 4))
    fewest = min(count for count, result in sweep(machine, 20, 40, near).items() if result.wait_share < 0.01)
    simulation = Simulation(machine)
    simulation.run(20)
    result = simulation.run(40)
    assert result.wait_share < 0.01
    assert result.workers <= fewest + 1


def test_the_trainer_keeps_the_cores_that_it_computes_on() -> None:
    simulation = Simulation(Machine(cores=4, cpu=0.15, step_cpu=0.05))
    assert simulation.run(60).workers in (3, 4)
    assert simulation.controller and simulation.controller.trainer_cores == pytest.approx(1, abs=0.2)


def test_it_follows_a_cache_that_warms_and_goes_cold() -> None:
    cold = replace(DECODE, io=0.4)
    simulation = Simulation(cold)
    assert simulation.run(10).workers >= 22
    simulation.machine = DECODE
    assert simulation.run(5).workers <= 3
    simulation.machine = cold
    assert simulation.run(6).workers >= 22


def test_a_new_workload_is_not_held_to_the_old_one_s_peak() -> None:
    simulation = Simulation(DISK)
    assert simulation.run(100).workers < 10
    simulation.machine = NETWORK
    assert simulation.run(10).workers == 64


def test_it_follows_a_validation_phase() -> None:
    training = Machine(cores=16, cpu=0.1, step=0.06)
    simulation = Simulation(training)
    assert simulation.run(10).workers == 2
    simulation.machine = replace(training, step=0.012)
    simulation.run(5)
    assert simulation.run(3).wait_share < 0.01
    simulation.machine = training
    assert simulation.run(10).workers <= 3


def test_it_gives_up_cores_to_another_rank_and_takes_them_back() -> None:
    alone = replace(DECODE, cores=8, cpu=0.1)
    simulation = Simulation(alone)
    simulation.run(5)
    simulation.machine = replace(alone, ranks=4)
    assert simulation.run(10).workers == 2
    simulation.machine = alone
    assert simulation.run(20).workers >= 7


def test_tiny_batches_go_inline_until_they_become_costly() -> None:
    simulation = Simulation(TINY)
    assert simulation.run(3).workers == 0
    simulation.machine = replace(TINY, cpu=0.02)
    assert simulation.run(4).workers >= 2


def test_tiny_batches_stay_in_a_worker_where_inline_is_not_allowed() -> None:
    simulation = Simulation(replace(TINY, inline_allowed=False))
    simulation.run(4)
    assert counts(simulation) == [1]


def test_going_inline_is_undone_when_a_worker_was_cheaper() -> None:
    simulation = Simulation(replace(TINY, cpu=100e-6))
    assert simulation.run(5).workers > 0
    assert counts(simulation).count(0) == 1


def test_uneven_tasks_get_a_deeper_queue() -> None:
    even, uneven = Simulation(DECODE), Simulation(replace(DECODE, spread=1.3))
    even.run(20)
    uneven.run(20)
    assert even.setting.prefetch <= 8
    assert uneven.setting.prefetch >= 24


def depths_under_hiccups(batch_bytes: int) -> list[int]:
    limits = Limits(cores=2)
    controller, depths = Controller(limits), []
    for second in range(120):
        usual = window(2, 0.0002, 0.0002, step=0.00001)
        hiccup = replace(usual, batch_bytes=batch_bytes, slowest_task=0.0002 if second % 4 else 0.02)
        if (decision := controller.observe(hiccup, limits)) and decision.reason.startswith("prefetch"):
            depths.append(decision.prefetch)
    return depths


def test_a_hiccup_every_few_seconds_does_not_swing_the_depth() -> None:
    assert len(depths_under_hiccups(1000)) == 1


def test_a_hiccup_costs_little_memory_when_batches_are_large() -> None:
    assert max(depths_under_hiccups(38 * MB), default=6) <= 10


def test_workers_that_grow_are_retired_before_memory_runs_out() -> None:
    machine = Machine(cores=8, cpu=0.1, worker_bytes=500 * MB, batch_bytes=20 * MB, memory=6000 * MB)
    simulation = Simulation(machine)
    for tenth in range(200):
        simulation.machine = replace(machine, worker_bytes=(500 + 4 * tenth) * MB)
        assert simulation.run(0.1).peak_bytes <= machine.memory
    assert simulation.setting.workers == 4


def test_what_was_learnt_outlasts_a_gap_and_the_gap_teaches_nothing() -> None:
    limits = Limits(2)
    controller = Controller(limits)
    for _ in range(20):
        controller.observe(window(controller.current.workers, 0.2, 0.001, step=0.02), limits)
    learnt = controller.current
    assert learnt.workers == 11
    for _ in range(10):
        controller.gap()
        assert controller.observe(Window(seconds=5, workers=11, waited=5), limits) is None
        assert controller.observe(window(11, 1, 0.001), limits) is None
        assert controller.observe(window(11, 0.2, 0.001, step=0.02), limits) is None
    assert controller.current == learnt


def test_a_pool_that_cannot_grow_is_not_waited_for_forever() -> None:
    limits = Limits(2)
    controller = Controller(limits)
    decisions = [controller.observe(window(2, 0.1, 0.001), limits) for _ in range(8)]
    assert [decision.workers for decision in decisions if decision][:2] == [8, 2]


@pytest.mark.parametrize(("scales", "fixed_threads", "threads"), [(True, None, 4), (False, None, 1), (True, 2, 2)])
def test_a_fixed_count_gets_threads_if_they_help(scales: bool, fixed_threads: int | None, threads: int) -> None:
    limits = Limits(8, fixed_workers=2, fixed_threads=fixed_threads)
    controller = Controller(limits)
    for _ in range(8):
        wall = 0.1 / controller.current.threads if scales else 0.1
        controller.observe(window(2, wall, 0.1), limits)
    assert (controller.current.workers, controller.current.threads) == (2, threads)


def test_a_budget_that_shrinks_is_obeyed_even_during_a_gap() -> None:
    controller = Controller(Limits(8))
    sizes = Window(seconds=0.1, workers=8, batch_bytes=10 * MB, worker_bytes=100 * MB)
    assert controller.observe(sizes, Limits(8, memory=350 * MB)) == Decision(
        3, 5, 1, "8 -> 3: a worker takes 100.0 MiB and a batch 10.0 MiB, of 350.0 MiB"
    )


@pytest.mark.parametrize(
    "odd",
    [
        Window(seconds=0, workers=2),
        Window(seconds=1, workers=2, batches=50),
        Window(seconds=1, workers=2, tasks=50, batches=50),
        Window(seconds=1, workers=2, tasks=50, batches=50, waited=2, task_wall=1, task_cpu=9, task_runqueue=9),
    ],
)
@pytest.mark.parametrize("limits", [Limits(2), Limits(0, memory=0), Limits(2, inline_allowed=True)])
def test_odd_measurements_leave_a_usable_setting(odd: Window, limits: Limits) -> None:
    controller = Controller(limits)
    for _ in range(40):
        controller.observe(replace(odd, workers=controller.current.workers), limits)
        assert (not limits.inline_allowed) <= controller.current.workers <= MAX_WORKERS
        assert controller.current.prefetch >= 1


def test_a_disk_that_one_worker_a_core_swamps_is_never_given_more() -> None:
    simulation = Simulation(replace(DISK, cores=96))
    assert simulation.run(90).workers <= 8
    assert max(counts(simulation)) < 96
