"""The simulator against cases that can be worked out by hand."""

from dataclasses import replace

import pytest

from tests.tuning.simulator import MB, Machine, Simulation

IDEAL = Machine(cores=4, cpu=0.1, crowding=0, spread=0, send=0)


@pytest.mark.parametrize(
    ("machine", "workers", "rate"),
    [
        (IDEAL, 2, 20),
        (IDEAL, 16, 40),
        (replace(IDEAL, step=0.05), 0, 1 / 0.15),
        (replace(IDEAL, step=0.2), 4, 5),
        (replace(IDEAL, ranks=2), 4, 20),
        (replace(IDEAL, neighbours=4), 4, 20),
        (replace(IDEAL, sibling_gain=0.25), 4, 25),
        (replace(IDEAL, cpu=0, io=0.5), 20, 40),
        (replace(IDEAL, cpu=0, io=0.1, queue_depth=4, collapse=1), 8, 20),
    ],
)
def test_a_fixed_count_gives_the_rate_that_arithmetic_does(machine: Machine, workers: int, rate: float) -> None:
    simulation = Simulation(machine, workers)
    simulation.run(2)
    assert simulation.run(20).rate == pytest.approx(rate, rel=0.03)


def test_a_slow_task_holds_up_a_shallow_queue() -> None:
    uneven = replace(IDEAL, spread=1.2)
    assert Simulation(replace(uneven, read_ahead=4), 4).run(30).rate < 0.7 * Simulation(uneven, 4).run(30).rate


def test_memory_counts_workers_and_undelivered_batches() -> None:
    machine = replace(IDEAL, step=1, worker_bytes=100 * MB, batch_bytes=10 * MB, read_ahead=6)
    assert Simulation(machine, 3).run(5).peak_bytes == 360 * MB
