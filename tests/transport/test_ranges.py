import random

import pytest

from stoker.transport.ranges import Ranges


def runs_of(members):
    starts = sorted(each for each in members if each - 1 not in members)
    ends = sorted(each + 1 for each in members if each + 1 not in members)
    return list(zip(starts, ends, strict=True))


@pytest.mark.parametrize("seed", range(5))
def test_ranges_agree_with_a_set_of_integers(seed):
    rng, ranges, members = random.Random(seed), Ranges(), set()
    for _ in range(1000):
        start = rng.randrange(200)
        end = start + rng.randrange(rng.choice((4, 40)))
        if rng.random() < 0.5:
            ranges.add(start, end)
            members |= set(range(start, end))
        else:
            ranges.remove(start, end)
            members -= set(range(start, end))
        runs, size = runs_of(members), rng.randrange(1, 30)
        assert list(ranges) == list(Ranges(ranges)) == runs
        assert ranges.lowest_fit(size) == next((low for low, high in runs if high - low >= size), None)
