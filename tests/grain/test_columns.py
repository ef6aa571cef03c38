import pickle
import random

import numpy as np

from stoker.grain import columns
from stoker.transport import codec
from tests.grain.pipelines import plain


def maker(choose, depth=0):
    """A function that makes values of one structure, and now and then of another."""
    parts = [maker(choose, depth + 1) for _ in range(choose.randrange(3))] if depth < 2 else []
    dtype, tail = choose.choice(["i4", "f8", "?", "U2", "M8[s]"]), choose.choice([(), (2,), (0,)])
    usual = choose.choice(
        [
            lambda: {f"k{at}": part() for at, part in enumerate(parts)},
            lambda: tuple(part() for part in parts),
            lambda: [part() for part in parts],
            lambda: np.full((3, *tail), choose.randrange(9)).astype(dtype),
            lambda: np.full((choose.randrange(3), *tail), choose.randrange(9)).astype(dtype),
            lambda: np.array(choose.random()),
            lambda: np.float32(choose.random()),
            choose.random,
        ]
    )
    odd = [None, {"other": 1}, (1, 2, 3, 4), np.ones(3, "i2"), np.ones((3, 5), "i4"), np.float64(1)]
    return lambda: choose.choice(odd) if choose.random() < 0.02 else usual()


def test_packed_values_unpickle_as_they_were():
    packed = 0
    for seed in range(400):
        make = maker(random.Random(seed))
        values = [make() for _ in range(8)]
        packed += columns.pack(values) is not values
        arrived = pickle.loads(codec.dumps(columns.pack(values)))
        assert repr(plain(list(arrived))) == repr(plain(values)), seed
    assert packed > 150


def test_an_unpacked_array_keeps_none_of_its_neighbours_alive():
    for values in ([np.ones(3)] * 5, [np.ones(size) for size in range(5)]):
        assert all(each.flags.owndata for each in pickle.loads(codec.dumps(columns.pack(values))))
