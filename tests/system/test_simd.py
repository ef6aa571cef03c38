import operator
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import numpy as np
import pytest

from stoker.system import simd

INTEGERS, FLOATS = [np.uint8, np.int32, np.uint32, np.int64], [np.float32, np.float64]
COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge]


def mapped(function, *arrays, dtype=None, lanes=8):
    """``function`` over the arrays, a vector at a time. What lies around the result must stay as it was."""

    @simd.kernel
    def run(out, count, *sources):
        for at in simd.chunks(count, lanes):
            out[at] = function(*[source.load(at, lanes) for source in sources])

    out = np.full(len(arrays[0]) + 2, 77, dtype or arrays[0].dtype)
    run(out[1:-1], len(arrays[0]), *arrays)
    assert out[0] == out[-1] == 77
    return out[1:-1]


def drawn(dtype, count=2):
    random = np.random.default_rng(0)
    if dtype in FLOATS:
        return random.normal(0, 50, (count, 37)).astype(dtype)
    return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (count, 37), dtype)


@pytest.mark.parametrize("lanes", [1, 8])
@pytest.mark.parametrize("dtype", INTEGERS + FLOATS)
def test_arithmetic_is_numpys(dtype, lanes):
    def formula(a, b):
        return (a * b + 3 - a) / b + (7 - b) if dtype in FLOATS else ((a * b + 3 - a) >> 2 | (7 - b) << 1) & a

    np.testing.assert_array_equal(mapped(formula, *drawn(dtype), lanes=lanes), formula(*drawn(dtype)))


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.float32])
@pytest.mark.parametrize("compare", COMPARISONS)
def test_comparisons_heed_the_sign(dtype, compare):
    a, b = drawn(dtype)
    b[::3] = a[::3]
    np.testing.assert_array_equal(
        mapped(lambda a, b: simd.where(compare(a, b), a, 5), a, b), np.where(compare(a, b), a, 5)
    )


@pytest.mark.parametrize("old", [np.uint8, np.int32, np.uint32, np.float32])
@pytest.mark.parametrize("new", [np.int32, np.int64, np.float64])
def test_casts_are_numpys(old, new):
    (values,) = drawn(old, 1)
    np.testing.assert_array_equal(mapped(lambda each: each.to(new), values, dtype=new), values.astype(new))


@pytest.mark.parametrize("name", ["absolute", "floor", "rint"])
def test_roundings_are_numpys(name):
    values = np.arange(-9, 9, 0.25, np.float32)
    np.testing.assert_array_equal(mapped(getattr(simd, name), values), getattr(np, name)(values))


@pytest.mark.parametrize("plain", [False, True], ids=["this processor", "one without extensions"])
def test_only_fma_fuses(plain, monkeypatch):
    if plain:
        monkeypatch.setattr(llvm, "get_host_cpu_name", lambda: "")
        monkeypatch.setattr(llvm, "get_host_cpu_features", llvm.FeatureMap)
    values = np.full(8, 0.99, np.float32)
    assert (mapped(lambda each: each * -100 + 100, values) == 1).all()
    assert (mapped(lambda each: simd.floor(simd.fma(each, -100, 100)), values) == 0).all()


def test_levels_are_clipped_to_bytes():
    values = np.arange(-300, 300, dtype=np.int32)
    np.testing.assert_array_equal(mapped(simd.to_byte, values, dtype=np.uint8), values.clip(0, 255))


def test_a_vector_of_indices_gathers():
    @simd.kernel
    def gather(table, indices, out):
        out[0] = table[indices.load(0, 4).take([3, 2, 1, 0])]

    out = np.empty(4)
    gather(np.arange(256) / 2, np.uint8([200, 0, 7, 7]), out)
    assert out.tolist() == [3.5, 3.5, 0, 100]


@pytest.mark.parametrize("count", [0, 4, 36])
def test_loops_variables_and_conditions_run_at_run_time(count):
    @simd.kernel
    def count_vectors_above(source, count, limit, out):
        total = simd.Variable(simd.constant(0))
        for at in simd.loop(count, 4):
            with simd.when((source.load(at, 4) > limit).any()):
                total.value += 1
        out[0] = total.value

    (values,), out = drawn(np.float64, 1), np.empty(1, np.int64)
    count_vectors_above(values, count, 30.0, out)
    assert out[0] == (values[:count].reshape(-1, 4) > 30).any(1).sum()


def test_a_kernel_is_compiled_once_for_each_dtype():
    traced = []

    @simd.kernel
    def double(values):
        traced.append(values.dtype)
        values[0] *= 2

    for dtype in (np.int32, np.float32, np.int32):
        double(values := np.ones(1, dtype))
        assert values[0] == 2
    assert traced == [np.int32, np.float32]


def test_threads_compile_side_by_side():
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda step: mapped(lambda each: each + step, np.arange(9))[0], range(8))
    assert list(results) == list(range(8))


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda each: each or each, "Use where"), (lambda each: each + each.to(float), "one dtype")],
)
def test_a_mistake_is_named_while_compiling(function, message):
    with pytest.raises(TypeError, match=message):
        mapped(function, np.arange(8))
