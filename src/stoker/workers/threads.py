"""The thread pools of numerical libraries: sizing them, keeping them off one core, and making them safe to fork."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

import threadpoolctl

from stoker.system import libc, limits

_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
)
BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
"""Under these, OpenMP puts the main thread of every process on the same first core."""
_OMP_PAUSE_HARD = 2

_scan: tuple[int | None, list[Any]] = (None, [])
_scanning = threading.RLock()
"""A scan holds a lock of the dynamic linker's, which a fork on another thread would inherit for good."""


def _renew_lock() -> None:
    global _scanning
    _scanning = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def _libraries() -> list[Any]:
    """The loaded OpenMP and BLAS libraries. Looking takes longer than a fork, so the answer is kept."""
    global _scan
    with _scanning:
        loaded = libc.libraries_loaded()
        if loaded is None or loaded != _scan[0]:
            found = threadpoolctl.ThreadpoolController().lib_controllers
            _scan = (libc.libraries_loaded(), found)
        return _scan[1]


def process_cpus() -> frozenset[int]:
    """Those of the calling thread, or all of OpenMP's places if that thread is bound to the first."""
    cpus = limits.allowed_cpus()
    for library in _libraries() if any(name in os.environ for name in BINDING_VARIABLES) else ():
        if (places := _places(library.dynlib)) and places[0] == cpus:
            return cpus.union(*places)
    return cpus


def _places(runtime: Any) -> list[frozenset[int]]:
    places = []
    for place in range(runtime.omp_get_num_places() if hasattr(runtime, "omp_get_num_places") else 0):
        cpus = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
        runtime.omp_get_place_proc_ids(place, cpus)
        places.append(frozenset(cpus))
    return places


def environment(count: int) -> dict[str, str]:
    return dict.fromkeys(_VARIABLES, str(count))


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """End pool threads around a fork. The child would otherwise wait for ever on threads that it lacks."""
    for library in _libraries():
        if library.prefix == "libgomp" and hasattr(library.dynlib, "omp_pause_resource_all"):
            library.dynlib.omp_pause_resource_all(_OMP_PAUSE_HARD)
    opencv = _opencv()
    count = opencv.getNumThreads() if opencv else 1
    if count > 1:
        opencv.setNumThreads(1)
    try:
        with _scanning:
            yield
    finally:
        if count > 1:
            opencv.setNumThreads(count)


def _opencv() -> Any:
    module = sys.modules.get("cv2")
    return module if hasattr(module, "setNumThreads") else None


def size_native_pools(count: int) -> None:
    """OpenBLAS starts its threads to be resized, so a template does this once for all its workers."""
    os.environ.update(environment(count))
    for library in _libraries():
        if library.num_threads != count:
            library.set_num_threads(count)


def size_pools(count: int) -> None:
    cpus = limits.allowed_cpus()
    if (torch := sys.modules.get("torch")) is not None:
        torch.set_num_threads(count)
    if opencv := _opencv():
        opencv.setNumThreads(count)
    size_native_pools(count)
    limits.allow_cpus(cpus)  # An OpenMP runtime that starts anew after a fork may bind its caller.


def pool_size() -> int | None:
    """torch's thread count, which a ``worker_init_fn`` may have changed."""
    torch = sys.modules.get("torch")
    return None if torch is None else int(torch.get_num_threads())
