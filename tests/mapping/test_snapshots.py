import collections
import itertools
import types

import numpy as np
import pytest
import torch

import stoker

Pair = collections.namedtuple("Pair", "first second")
BUFFERS = [
    lambda: np.zeros(3, int),
    lambda: torch.zeros(3, dtype=int),
    lambda: [0],
    lambda: {0: 0},
    lambda: bytearray(1),
    lambda: collections.deque([0], 1),
    lambda: collections.OrderedDict({0: 0}),
]


@pytest.mark.parametrize("options", [{}, {"num_proc": 0}, {"num_proc": 2}, {"executor": "thread"}])
def test_an_iterable_may_refill_one_buffer(options):
    def items():
        buffers = [make() for make in BUFFERS]
        nested = {"pair": Pair(buffers, None)}
        for number in range(100):
            for buffer in buffers:
                buffer[0] = number
            yield nested

    results = stoker.imap(items(), lambda item: [int(each[0]) for each in item["pair"].first], **options)
    assert list(results) == [[number] * len(BUFFERS) for number in range(100)]


@pytest.mark.parametrize("size", [1, 50])
def test_a_refilled_object_that_is_not_copied_is_refused(size, cut):
    cut(size)
    record = types.SimpleNamespace(number=0)

    def items():
        for record.number in range(6):
            yield 0, record

    with pytest.raises(ValueError, match="refills one SimpleNamespace"):
        list(stoker.imap(items(), lambda item: item[1].number, num_proc=0))


def test_an_object_that_only_the_function_changes_may_come_again(cut):
    cut(1, 3)

    def count(record):
        record.number += 1
        return record.number

    items = itertools.repeat(types.SimpleNamespace(number=0), 9)
    assert list(stoker.imap(items, count, num_proc=0)) == list(range(1, 10))
