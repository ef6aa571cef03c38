import pytest

from stoker.tuning import Controller, Limits, Window, replacement_reason

MB = 2**20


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
