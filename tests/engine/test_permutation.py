"""The keyed permutation."""

import numpy as np
import pytest

from stoker import Loader
from stoker.engine.random.permutation import Permutation


@pytest.mark.parametrize(
    ("size", "first"),
    [
        (10, [7, 6, 4, 2, 0, 1]),
        (4_096, [823, 3771, 1933, 2833, 2835, 679]),
        (4_097, [1905, 1379, 3193, 2009, 543, 1879]),
        (1_000_000_000, [206897663, 912695781, 88669631, 29890701, 531794673, 728370642]),
    ],
)
def test_the_order_that_saved_states_rely_on_never_changes(size, first):
    assert next(iter(Loader(range(size), 6, shuffle=True, seed=1))).tolist() == first


@pytest.mark.parametrize("size", [0, 1, 2, 3, 4096, 4097, 2**14, 2**14 + 1, 50_000])
def test_every_index_comes_exactly_once(size):
    assert np.array_equal(np.sort(Permutation(size, 7)(np.arange(size))), np.arange(size))


@pytest.mark.parametrize("size", [1000, 20_000])
def test_an_index_tells_nothing_of_its_position_its_neighbour_or_another_key(size):
    positions = np.arange(size)
    order, other = Permutation(size, 0)(positions), Permutation(size, 1)(positions)
    for related in (positions, np.roll(order, 1), other):
        assert abs(np.corrcoef(order, related)[0, 1]) < 4 / size**0.5


@pytest.mark.parametrize("size", [4097, 51_316, 1 << 28])
def test_listed_rounds_give_the_order_that_computed_ones_do(size, monkeypatch):
    positions = np.arange(0, size, size // 4000)
    listed = Permutation(size, 3)(positions)
    monkeypatch.setattr("stoker.engine.random.permutation._LISTED_BITS", 0)
    assert np.array_equal(listed, Permutation(size, 3)(positions))
