import dataclasses

import numpy as np
import torch

from stoker.engine.random import seeds

ROOTS = seeds.roots_of(0)


@dataclasses.dataclass
class Key:
    name: str


def test_every_input_changes_every_generators_seed():
    inputs = [(ROOTS, 0, 0, [1]), (seeds.roots_of(1), 0, 0, [1]), (ROOTS, 1, 0, [1]), (ROOTS, 0, 1, [1])]
    inputs += [(ROOTS, 0, 0, each) for each in ([2], [1, 2], [2, 1], ["a"], ["b"], [Key("a"), 1], [Key("b"), 1], None)]
    inputs += [(ROOTS, 0, 0, [each]) for each in (2**70, 0.5, slice(1), slice(2), {"k": 1}, {"k": 2}, [1, 2])]
    low_bits = [seed & 0xFFFFFFFF for each in inputs for seed in seeds.batch_seeds(*each)]
    assert len(set(low_bits)) == 3 * len(inputs)


def test_equal_indices_give_equal_seeds_in_any_container():
    forms = [[1, 2], (1, 2), range(1, 3), np.array([1, 2], "i2"), torch.tensor([1, 2]), [np.int64(1), torch.tensor(2)]]
    assert len({tuple(seeds.batch_seeds(ROOTS, 0, 0, each)) for each in forms}) == 1


def test_an_objects_address_is_no_input():
    first, second = object(), object()
    assert seeds.digest([first]) == seeds.digest([second])


def test_mixing_is_splitmix64_for_ints_and_arrays():
    assert seeds.mix(0x9E3779B97F4A7C15) == 0xE220A8397B1DCDAF
    assert seeds.mix(np.array([0x9E3779B97F4A7C15], np.uint64)).tolist() == [0xE220A8397B1DCDAF]
