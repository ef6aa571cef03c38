import typing

import numpy as np
import pytest

import stoker
from stoker.engine.options import AllOptions, LoaderOptions, Options


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("workers", [-1, 1.0, True, "2", None]),
        ("threads_per_worker", [0, "all"]),
        ("executor", ["threads", None]),
        ("start", ["spawn"]),
        ("worker_gpus", ["no", 2, None]),
        ("memory_limit", [0, -1, "", "GB", "8 apples", True, float("inf"), float("nan"), [1]]),
        ("seeding", ["sample"]),
        ("on_error", ["ignore"]),
        ("retries", [-1, "auto", 0.5]),
        ("timeout", [-1, "1", True, float("nan")]),
    ],
)
def test_a_wrong_value_is_refused_with_the_options_name_and_the_value(name, values):
    for value in values:
        with pytest.raises((TypeError, ValueError), match=f"^{name} must") as caught:
            Options(**{name: value})
        assert repr(value) in str(caught.value)


@pytest.mark.parametrize(
    ("limit", "size"),
    [(None, None), (1000, 1000), (2e9, 2 * 10**9), ("8GB", 8 * 10**9), ("1.5 GiB", 3 << 29), ("512m", 512 * 10**6)],
)
def test_a_memory_limit_is_bytes_or_a_size(limit, size):
    assert Options(memory_limit=limit).memory_bytes == size


@pytest.mark.parametrize(
    "options", [{"worker_gpus": True, "start": "fork"}, {"executor": "thread", "seeding": "worker"}]
)
def test_options_that_contradict_each_other_are_both_named(options):
    with pytest.raises(ValueError) as caught:
        Options(**options)
    assert all(name in str(caught.value) for name in options)


def test_numpy_numbers_are_accepted():
    assert Options(workers=np.int64(2), timeout=np.float32(1), retries=np.uint8(0)).workers == 2


def test_the_types_for_signatures_name_exactly_the_options():
    assert typing.get_type_hints(LoaderOptions) == typing.get_type_hints(Options)


@pytest.mark.parametrize("function", [stoker.Loader.__init__, stoker.map, stoker.imap])
def test_type_hints_can_be_read_at_run_time_and_include_the_options(function):
    taken = Options if function is stoker.Loader.__init__ else AllOptions
    assert typing.get_type_hints(function).items() >= typing.get_type_hints(taken).items()
