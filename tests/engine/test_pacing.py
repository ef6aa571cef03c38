from stoker.engine.counters import Counters
from stoker.engine.pacing import Pacing

MB = 1 << 20


def seen(size, wall=0.1):
    return Counters(tasks=10, batch_bytes=size, typical_wall=wall, last_wall=wall)


def test_a_fed_trainer_gets_the_plain_depth():
    assert Pacing(8, 10_000 * MB, strict=False).window(4, seen(40 * MB), None) == (8, 2)


def test_large_batches_stretch_only_once_the_wait_is_longer_than_a_task_explains():
    pacing = Pacing(8, 10_000 * MB, strict=False)
    assert pacing.window(4, seen(40 * MB), 0.15)[0] == 8
    assert pacing.window(4, seen(40 * MB), 0.35)[0] == 25


def test_small_batches_stretch_at_once():
    assert Pacing(8, 10_000 * MB, strict=False).window(4, seen(100), 0.0)[0] == 4096


def test_quick_tasks_are_queued_deeper():
    assert Pacing(4, 10_000 * MB, strict=False).window(2, seen(100, wall=50e-6), None) == (32, 16)


def test_the_budget_bounds_every_depth_but_lets_one_task_run():
    assert Pacing(8, 130 * MB, strict=True).window(4, seen(40 * MB), 9.0)[0] == 3
    assert Pacing(8, MB, strict=True).window(4, seen(40 * MB), 9.0)[0] == 1


def test_under_a_users_limit_the_first_task_runs_alone():
    assert Pacing(8, MB, strict=True).window(4, Counters(), None)[0] == 1
    assert Pacing(8, MB, strict=False).window(4, Counters(), None)[0] == 8
