import collections
import functools
import random
import types

import numpy as np
import pytest
import torch

from stoker.engine.random import generators

RNG = np.random.default_rng(0)
Parts = collections.namedtuple("Parts", "rng")


def draw(generator):
    if isinstance(generator, torch.Generator):
        return torch.randn((), generator=generator).item()
    return generator.gauss(0, 1) if isinstance(generator, random.Random) else generator.normal()


@pytest.mark.parametrize(
    "generator",
    [
        random.Random(0),
        torch.Generator(),
        np.random.RandomState(0),
        np.random.RandomState(np.random.PCG64(0)),
        *(np.random.Generator(getattr(np.random, name)(0)) for name in ("PCG64", "MT19937", "Philox", "SFC64")),
    ],
)
def test_saving_changes_nothing_and_restoring_repeats_the_draws_with_or_without_a_left_over_normal(generator):
    for _ in range(4):
        saved = generators.save({"one": generator})
        assert generators.save({"one": generator}) == saved
        expected = [draw(generator) for _ in range(3)]
        generators.restore({"one": generator}, saved)
        assert [draw(generator) for _ in range(3)] == expected


def test_the_global_generators_come_back_after_a_block_that_fails():
    def next_draws(disturb):
        generators.seed_globals([1, 2, 3])
        list(map(draw, generators.global_generators().values()))
        if disturb:
            with pytest.raises(KeyError), generators.globals_preserved():
                generators.seed_globals([4, 5, 6])
                raise KeyError
        return list(map(draw, generators.global_generators().values()))

    assert next_draws(True) == next_draws(False)


class Slotted:
    __slots__ = ("rng", "unset")

    def __init__(self):
        self.rng = RNG


class InClass:
    rng = RNG


class Inherits(InClass):
    pass


def jitter():
    return [RNG.random() for _ in range(2)]


class ReadsAGlobal:
    def __getitem__(self, index):
        return jitter()


class DrewOnce:
    def __init__(self):
        self.RNG = RNG.random()

    def __getitem__(self, index):
        return self.RNG + np.random.rand() + random.random()

    @property
    def trap(self):
        raise AssertionError

    def __getattr__(self, name):
        raise AssertionError


def closing_over(rng):
    return lambda: rng.random()


@pytest.mark.parametrize(
    "holder",
    [
        types.SimpleNamespace(transform=types.SimpleNamespace(steps=[{"rng": RNG}])),
        functools.partial(print, rng=RNG),
        closing_over(RNG),
        lambda rng=RNG: None,
        RNG.random,
        Parts(RNG),
        collections.deque([RNG]),
        Slotted(),
        Inherits(),
        ReadsAGlobal(),
    ],
    ids=lambda holder: type(holder).__name__,
)
def test_a_generator_is_found_wherever_it_is_visibly_held(holder):
    assert list(generators.held_by({"dataset": holder}).values()) == [RNG]


def test_global_and_system_generators_and_those_used_only_to_build_a_dataset_are_not_held():
    loop = [random.random, np.random.rand, torch.default_generator, random.SystemRandom(), DrewOnce(), np.random]
    loop += [loop, torch.nn.Dropout(), torch.ones(1), torch.utils.data.default_collate]
    assert generators.held_by({"dataset": loop}) == {}
