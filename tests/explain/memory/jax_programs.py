"""JAX programs, and programs beside a driver's and a framework's statistics."""

import os

import jax
import jax.numpy as jnp
import numpy as np

import stoker
from stoker.explain.memory import jax_arrays
from stoker.system import nvml
from tests.explain.memory.cases import same, steps
from tests.support import profiled
from tests.system.nvml_stand_in import describe

MIB = 1 << 20


def case_jax_copies_and_live_arrays_are_counted():
    older, host = jnp.ones(MIB), np.ones(MIB // 4, np.float32)
    with stoker.explain() as run:
        with run.step("put"):
            put = jax.device_put(host)
        with run.step("asarray"):
            converted = jnp.asarray(host)
        with run.step("compute"):
            total = put + converted
        with run.step("get"):
            jax.device_get(total)
        with run.step("delete"):
            put.delete()
            del converted
    found = steps(run)
    same([(step.to_device, step.live) for step in found.values()], [(MIB, MIB)] * 2 + [(0, MIB), (0, 0), (0, -2 * MIB)])
    same(found["get"].from_device, MIB)
    alive = [each for each in run.report().alive if each.place == "device"]
    same([(each.code, each.largest) for each in alive], [("total = put + converted", ["total float32[262144]"])])
    assert older.size


def case_numpy_arguments_of_a_compiled_function_are_counted_on_every_call():
    traces, host = [], np.ones(MIB // 4, np.float32)
    step, there = jax.jit(lambda x, y: traces.append(0) or x + y), jnp.asarray(host)
    step(there, host)
    with stoker.explain() as run:
        for name, batch in (("jax", there), ("numpy", host)):
            for _ in range(4):
                with run.step(name):
                    total = step(there, batch)
    same([each.to_device for each in run.report().steps], [0, 4 * MIB])
    step(there, host)
    entered = []
    with profiled(lambda frame, *_: entered.append(frame.f_code.co_name)):
        step(there, host)
    same((float(total[0]), len(traces), "cache_miss" in entered), (2, 1, False))


def case_a_jax_loop_that_keeps_its_results_leaks():
    step, x, kept = jax.jit(lambda x: x + 1), jnp.ones(MIB // 4), []
    with stoker.explain() as run:
        for _ in range(8):
            x = step(x)
        for _ in range(8):
            kept.append(step(x))
    same([(loop.growth, loop.growth_per_pass) for loop in run.report().loops], [("none", 0), ("leak", MIB)])


class Card:
    """Statistics under the names that JAX gives them on a GPU, and the driver's view of the same process."""

    def __init__(self, pid, others):
        self.pid, self.others = pid, others
        self.stats = {}
        describe(".", {}, others)
        nvml._library.cache_clear()

    def memory_stats(self):
        return self.stats

    def set(self, live, pool, held, peak=0):
        self.stats = {"bytes_in_use": live * MIB, "pool_bytes": pool * MIB, "peak_bytes_in_use": max(peak, live) * MIB}
        describe(".", {}, {**self.others, self.pid: held * MIB})


def split(card, on_start=lambda: None):
    real, jax.local_devices = jax.local_devices, lambda: [card]
    try:
        with stoker.explain() as run:
            with run.step("start"):
                on_start(), card.set(live=10, pool=20, held=520)
            with run.step("work"):
                card.set(live=30, pool=100, held=640, peak=90)
    finally:
        jax.local_devices = real
    figures = [(each.live, each.live_peak, each.cache, each.context, each.outside) for each in run.report().steps]
    same([[size // MIB for size in step] for step in figures], [[10, 10, 10, 500, 0], [20, 80, 60, 0, 40]])
    return run.report()


def case_device_memory_is_split_into_its_four_parts():
    nvml.PROC = os.path.abspath("no container")
    os.environ["CUDA_VISIBLE_DEVICES"] = "1"
    assert "GPU 1 (Stand-in, 16.0 GiB), which is cuda:0" in str(split(Card(os.getpid(), {1: 3000 * MIB})))
    same(jax_arrays.pools(), [])


def case_in_a_container_the_holder_that_appears_with_our_context_is_us():
    nvml.PROC = os.path.abspath("container")
    os.makedirs("container/self/ns")
    os.makedirs(f"container/{os.getpid()}")
    os.symlink("pid:[4026532999]", "container/self/ns/pid")

    def make_context():
        with open(f"container/{os.getpid()}/maps", "w") as maps:
            maps.write("206200000-206400000 rw-s 00000000 00:05 9 /dev/nvidia-uvm\n")

    split(Card(3_000_001, {3_000_002: 3000 * MIB}), make_context)
