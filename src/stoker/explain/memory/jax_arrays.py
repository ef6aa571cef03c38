"""JAX's arrays, copies and statistics. Every private name of JAX that explaining needs is here."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any

from stoker.common.patches import Patches
from stoker.explain.memory.ledger import DEVICE, HOST, ArrayLedger, MemoryBlock

ARRAY_CLASS = "jax._src.array", "ArrayImpl"


def running() -> Any:
    """JAX, if the program has started a backend. Asking JAX anything earlier would start one."""
    jax = sys.modules.get("jax")
    if not hasattr(jax, "live_arrays"):
        return None
    from stoker.workers import gpus  # It imports NumPy, which must wait for the script.

    return jax if gpus.jax_has_backend() else None


def pools() -> list[tuple[int, int, int]]:
    """Live, reserved and peak bytes of each device that keeps statistics, which the CPU does not."""
    jax = running()
    found = [device.memory_stats() for device in jax.local_devices()] if jax else []
    return [
        (live, max(live, stats.get("pool_bytes", 0)), stats.get("peak_bytes_in_use", live))
        for stats in found
        if stats and (live := stats.get("bytes_in_use")) is not None
    ]


class JaxArrays:
    """JAX tells of no new array, so the list of live ones is compared after each line."""

    def __init__(self, ledger: ArrayLedger) -> None:
        self._ledger = ledger
        self._known: dict[int, tuple[weakref.ref[Any], set[int]]] = {}
        self._addresses: set[int] = set()
        self.on_cpu = False
        if jax := running():
            for array in jax.live_arrays():
                self._enter(array, older=True)

    def poll(self) -> None:
        if not (jax := running()):
            return
        self.on_cpu = jax.default_backend() == "cpu"
        live = {id(array): array for array in jax.live_arrays()}
        # A donated array is gone while its object lives.
        for key in [key for key, (ref, _) in self._known.items() if key not in live or ref() is not live[key]]:
            self._forget(key)
        for key in [key for key in live if key not in self._known]:
            self._enter(live[key])

    def _enter(self, array: Any, *, older: bool = False) -> MemoryBlock | None:
        """A shard is an array too, over its parent's memory."""
        whole = array.sharding.num_devices == 1
        parts = [array] if whole else [shard.data for shard in array.addressable_shards]
        sizes = {_address(part): part.nbytes for part in parts}
        if not sizes.keys() - self._addresses:
            return None
        if id(array) in self._known:
            self._forget(id(array))
        self._addresses |= sizes.keys()
        block = None if older else self._ledger.add(array, sum(sizes.values()), DEVICE, array.dtype, array.shape)
        self._known[id(array)] = block or weakref.ref(array), set(sizes)
        return block

    def _forget(self, key: int) -> None:
        ref, addresses = self._known.pop(key)
        self._addresses -= addresses
        if isinstance(ref, MemoryBlock):
            self._ledger.remove(ref)

    def count_copies(self, patches: Patches) -> None:
        from jax._src import array, pjit
        from jax._src.interpreters import pxla

        patches.wrap(pxla, "batched_device_put", self._put)
        patches.wrap(pjit, "_get_fastpath_data", _unless_numpy)
        _forget_fast_paths()
        patches.callback(_forget_fast_paths)
        read = array.ArrayImpl._value.fget
        patches.set(array.ArrayImpl, "_value", property(lambda each: self._get(read, each)))

    def _put(self, put: Callable[..., Any], aval: Any, sharding: Any, shards: Any, *args: Any, **kwargs: Any) -> Any:
        result = put(aval, sharding, shards, *args, **kwargs)
        numpy = sys.modules["numpy"]
        items = sum(shard.size for shard in shards if isinstance(shard, (numpy.ndarray, numpy.generic)))
        if items:
            with self._ledger.lock:
                block = self._enter(result)
            self._ledger.copy(DEVICE, items * result.dtype.itemsize, result.dtype, result.shape, block)
        return result

    def _get(self, read: Callable[[Any], Any], array: Any) -> Any:
        cached = array._npy_value is not None
        value = read(array)
        if not cached:
            self._ledger.copy(HOST, value.nbytes, value.dtype, value.shape, self._ledger.find(array))
        return value


def _unless_numpy(
    fast_path: Callable[..., Any], executable: Any, tree: Any, inputs: Any, *args: Any, **kwargs: Any
) -> Any:
    """A compiled function's C++ path copies NumPy arguments unseen, so calls that have any stay in Python."""
    ndarray = sys.modules["numpy"].ndarray
    if any(isinstance(each, ndarray) and each.ndim for each in inputs):
        return None
    return fast_path(executable, tree, inputs, *args, **kwargs)


def _forget_fast_paths() -> None:
    """Nothing is traced or compiled again: those caches are others."""
    for kind in ("fun_only", "explicit_attributes"):
        if (cache := getattr(sys.modules["jax._src.pjit"], f"_cpp_pjit_cache_{kind}", None)) is not None:
            cache.clear()


def _address(array: Any) -> int:
    try:
        return int(array.unsafe_buffer_pointer())
    except (RuntimeError, ValueError):
        return id(array)
