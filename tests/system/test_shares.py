from dataclasses import replace

import pytest

from stoker.system.limits import MemoryBudget
from stoker.system.shares import Claim, share_of_cores, share_of_memory

GB = 2**30
OWN = Claim("own", frozenset(range(16)))
OTHER = replace(OWN, process="other")


def test_ranks_that_want_everything_share_equally() -> None:
    assert share_of_cores(OWN, [replace(OWN, process=str(rank)) for rank in range(3)]) == 4


def test_a_member_that_needs_less_leaves_the_rest_but_may_take_it_back() -> None:
    modest = replace(OTHER, wanted_cores=3)
    assert share_of_cores(OWN, [modest]) == 13
    assert share_of_cores(modest, [OWN]) == 8


def test_each_trainer_keeps_its_cores() -> None:
    busy = replace(OTHER, trainer_cores=6)
    assert (share_of_cores(OWN, [busy]), share_of_cores(busy, [OWN])) == (5, 11)


def test_two_loaders_of_one_process_count_its_trainer_once() -> None:
    own = replace(OWN, trainer_cores=4)
    assert share_of_cores(own, [own]) == 4 + 6


def test_trainers_that_fill_the_machine_still_get_some_loading() -> None:
    assert share_of_cores(replace(OWN, trainer_cores=8), [replace(OTHER, trainer_cores=8)]) > 8


def test_members_share_only_where_their_cpus_overlap() -> None:
    assert share_of_cores(OWN, [replace(OTHER, cpus=frozenset(range(16, 32)), trainer_cores=8)]) == 16
    assert share_of_cores(OWN, [replace(OTHER, cpus=frozenset({0, 1}))]) == 14


def test_a_quota_is_shared_only_inside_its_cgroup() -> None:
    own = replace(OWN, quota=4, quota_group="a")
    assert share_of_cores(own, [replace(own, process="other", cpus=frozenset(range(16, 32)))]) == 2
    assert share_of_cores(own, [replace(own, process="other", quota_group="b")]) == 4


def test_a_lone_member_gets_what_it_holds_and_what_is_free_less_a_reserve() -> None:
    assert share_of_memory(replace(OWN, held_bytes=3 * GB), [], MemoryBudget(20 * GB, 5 * GB)) == 7 * GB
    assert share_of_memory(replace(OWN, held_bytes=3 * GB), [], MemoryBudget(20 * GB, 0)) == 2 * GB


def test_a_latecomer_wins_half_of_the_memory_and_the_sum_always_fits() -> None:
    first, late = replace(OWN, held_bytes=19 * GB), OTHER
    for _ in range(20):
        budget = MemoryBudget(20 * GB, 20 * GB - first.held_bytes - late.held_bytes)
        shares = share_of_memory(first, [late], budget), share_of_memory(late, [first], budget)
        assert sum(shares) <= 19 * GB
        first, late = replace(first, held_bytes=shares[0]), replace(late, held_bytes=shares[1])
    assert late.held_bytes == pytest.approx(9.5 * GB, rel=0.01)
