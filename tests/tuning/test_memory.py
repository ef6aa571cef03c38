import pytest

from stoker.errors import MemoryLimitExceeded
from stoker.tuning import check_batch_fits, replacement_reason

MB = 2**20


def test_a_batch_over_the_limit_is_an_error_that_gives_both_sizes() -> None:
    check_batch_fits(8 * MB, 8 * MB)
    check_batch_fits(8 * MB, None)
    with pytest.raises(MemoryLimitExceeded, match=r"One batch takes 38\.0 MiB, but memory_limit is 8\.0 MiB"):
        check_batch_fits(38 * MB, 8 * MB)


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
