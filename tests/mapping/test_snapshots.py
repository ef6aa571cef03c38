import collections
import itertools
import time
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


@pytest.mark.parametrize("make", [*BUFFERS, lambda: np.zeros(1, "i4,i4")[0]])
@pytest.mark.parametrize("wrap", [lambda x: (x, x), lambda x: {0: x, 1: x}])
def test_a_buffer_may_come_alone_or_twice_in_a_new_container(make, wrap):
    def items():
        buffer = make()
        for buffer[0] in range(9):
            yield buffer

    options = {"batched": True, "num_proc": 0}
    assert list(stoker.imap(items(), lambda batch: [each[0] for each in batch], **options)) == list(range(9))
    results = stoker.imap(map(wrap, items()), lambda batch: [each[0][0] + each[1][0] for each in batch], **options)
    assert list(results) == list(range(0, 18, 2))


def test_a_buffer_may_come_as_a_new_view():
    def items():
        buffer = np.zeros(9)
        for buffer[0] in range(9):
            yield buffer[:2]

    assert list(stoker.imap(items(), lambda batch: [each[0] for each in batch], batched=True)) == list(range(9))


def refills(buffer, values):
    for buffer[0] in values:
        yield buffer


@pytest.mark.parametrize(("size", "values"), [(1, [0, 0, 1]), (5 << 20, [0, 1])])
def test_a_refilled_array_that_was_not_copied_is_refused(size, values):
    with pytest.raises(ValueError, match="changed a ndarray that it had yielded"):
        list(stoker.imap(refills(np.zeros(size), values), len, num_proc=0))


def test_a_dict_that_begins_to_change_later_gets_one_warning(cut):
    cut(1)
    with pytest.warns(stoker.StokerWarning, match="changed a dict") as said:
        assert list(stoker.imap(refills({}, [0, 0, 1, 2]), len, num_proc=0)) == [1] * 4
    assert len(said) == 1


@pytest.mark.parametrize("options", [{"num_proc": 0}, {"executor": "thread"}])
def test_what_the_iterable_does_not_refill_reaches_the_function_itself(options):
    out, table, done, stats = np.zeros((50, 2)), np.ones(9), [], types.SimpleNamespace(count=0)
    document = {"sentences": []}
    document["sentences"] += [{"document": document} for _ in out]

    def items():
        for stats.count, buffer in enumerate(refills([0], range(len(out)))):
            yield buffer, out[stats.count], table, done, stats, document["sentences"][stats.count]

    def fill(item):
        (number,), row, its_table, its_done, its_stats, sentence = item
        row[:] = number
        its_done.append(number)
        return its_table is table and its_stats is stats and sentence is document["sentences"][number]

    assert all(list(stoker.imap(items(), fill, **options)))
    assert out[:, 0].tolist() == sorted(done) == list(range(50))


@pytest.mark.parametrize("kind", ["tensor", "memmap"])
def test_workers_may_write_to_memory_that_the_items_share(kind, tmp_path):
    out = torch.zeros(200).share_memory_() if kind == "tensor" else np.memmap(tmp_path / "out", mode="w+", shape=200)

    def items():
        for number in range(200):
            time.sleep(0.001)
            yield number, out

    def fill(item):
        out[item[0]] = 1

    list(stoker.imap(items(), fill, num_proc=2))
    assert out.all()


def test_the_first_result_comes_before_the_error_of_the_second_item():
    results = stoker.imap(([1 / each] for each in (1, 0)), sum, num_proc=0)
    assert next(results) == 1
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_an_object_that_only_the_function_changes_may_come_again(cut):
    cut(1, 3)

    def count(record):
        record.number += 1
        return record.number

    items = itertools.repeat(types.SimpleNamespace(number=0), 9)
    assert list(stoker.imap(items, count, num_proc=0)) == list(range(1, 10))
