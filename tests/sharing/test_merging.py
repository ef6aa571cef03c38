import collections
import dataclasses

import numpy as np
import pytest

import stoker
from stoker.sharing import merging
from stoker.sharing.request_queue import ModelRequest, RequestQueue

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Box:
    content: object


def random_tree(rng, rows, depth=3):
    """The same generator state gives the same structure for any rows."""
    kind = rng.integers(8 if depth else 3)
    if kind < 3:
        return (rows, np.stack([rows, -rows], 1).astype("f4"), None)[kind]
    left, right = random_tree(rng, rows, depth - 1), random_tree(rng, rows, depth - 1)
    both = {"a": left, "b": right}
    return ((left, right), Pair(left, right), both, collections.UserDict(both), Box((left, rows)))[kind - 3]


@pytest.mark.parametrize("seed", range(40))
def test_dividing_undoes_joining_for_any_structure(seed):
    parts = np.split(np.arange(12), [1 + seed % 11])
    calls = [((random_tree(np.random.default_rng(seed), rows), rows), {}) for rows in parts]
    signatures = [merging.signature_of(call) for call in calls]
    assert signatures[0].key == signatures[1].key
    joined = merging.join(calls, signatures[0])
    assert repr(joined) == repr(((random_tree(np.random.default_rng(seed), np.arange(12)), np.arange(12)), {}))
    assert repr(merging.divide(joined, [each.rows for each in signatures])) == repr(calls)


def serve(model, *arguments, max_rows=100):
    """The first call runs alone, and the others are all waiting when it ends. Returns the answers and the calls."""
    seen, answers, waiting = [], {}, []

    def watched(*positional, **named):
        seen.append(positional[0])
        return model(*positional, **named)

    requests = RequestQueue(watched, max_rows)
    for at, each in enumerate(arguments):
        requests.enqueue(
            ModelRequest((), each, lambda value, error, at=at: answers.update({at: error or value})), waiting
        )
    while waiting:
        requests.serve(waiting[0], waiting)
    return [answers[at] for at in range(len(arguments))], [len(each) for each in seen]


def rows(*values, **named):
    return (np.array(values),), named


def test_only_calls_that_differ_in_nothing_but_their_rows_are_merged():
    calls = [rows(0), rows(1, 2), rows(3.0), rows(4, scale=2), rows([5]), rows(6), rows(7, scale=2), rows(8, scale=3)]
    answers, sizes = serve(lambda x, scale=1: x * scale, *calls)
    assert [each.tolist() for each in answers] == [[0], [1, 2], [3.0], [8], [[5]], [6], [14], [24]]
    assert sizes == [1, 3, 1, 2, 1, 1]


def test_a_merged_call_stays_within_max_rows_and_a_larger_one_runs_whole():
    _, sizes = serve(lambda x: x, rows(0), rows(1, 2), rows(3, 4), rows(5), rows(*range(9)), max_rows=3)
    assert sizes == [1, 3, 2, 9]


def test_lists_of_sentences_are_rows_too():
    calls = [((words,), {}) for words in (["a"], ["b", "cc"], ["ddd"])]
    answers, sizes = serve(lambda words: {"upper": [w.upper() for w in words], "n": list(map(len, words))}, *calls)
    assert answers[1:] == [{"upper": ["B", "CC"], "n": [1, 2]}, {"upper": ["DDD"], "n": [3]}]
    assert sizes == [1, 3]


def test_the_error_of_a_merged_call_goes_to_the_caller_at_fault():
    answers, _ = serve(lambda x: np.array([6 // int(each) for each in x]), rows(1), rows(2), rows(0), rows(3))
    assert [type(each) for each in answers] == [np.ndarray, np.ndarray, ZeroDivisionError, np.ndarray]
    assert (answers[1].tolist(), answers[3].tolist()) == ([3], [2])


@pytest.mark.parametrize("extra", [lambda x: float(x.sum()), lambda x: x.sum(), lambda x: np.full(4, x.sum())])
def test_a_result_about_the_whole_batch_stops_merging_even_if_its_size_would_fit(extra):
    calls = [rows(0, 1), rows(2, 3), rows(4, 5)]
    with pytest.warns(stoker.StokerWarning, match=r"the result\['loss'\] does not have one row"):
        answers, sizes = serve(lambda x: {"x": x, "loss": extra(x)}, *calls)
    assert [np.max(each["loss"]) for each in answers] == [1, 5, 9]
    assert sizes == [2, 2, 2]


def test_a_list_of_outputs_as_long_as_the_batch_is_not_taken_for_its_rows():
    answers, _ = serve(lambda x: [x, -x], rows(0, 0, 0), rows(1), rows(2))
    assert [np.array(each).tolist() for each in answers[1:]] == [[[1], [-1]], [[2], [-2]]]


@pytest.mark.parametrize("wrap", [lambda each: ((each,), {}), lambda each: ((0,), {"sentences": each})])
def test_sentences_in_a_list_of_arrays_are_never_joined_to_another_callers(wrap):
    def centre(first, sentences=None):
        return [each - each.mean() for each in sentences or first]

    requests, answers, waiting = RequestQueue(centre, 100), [], []
    for n in range(3):
        requests.enqueue(ModelRequest((), wrap([np.full(4, n)] * 2), lambda value, _: answers.append(value)), waiting)
    while waiting:
        requests.serve(waiting[0], waiting)
    assert np.array(answers).tolist() == [[[0] * 4] * 2] * 3


@pytest.mark.parametrize(
    "arguments", [(np.zeros(2), np.zeros(3)), (np.zeros(2), object()), (np.zeros(0),), (5,), (["a"], np.zeros(1)), ()]
)
def test_a_call_whose_rows_are_not_evident_runs_alone(arguments):
    assert merging.signature_of((arguments, {})) is None
