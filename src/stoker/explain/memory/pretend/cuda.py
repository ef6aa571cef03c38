"""Answer for ``torch.cuda`` and ``torch.accelerator``, and run CUDA's autocast on the CPU's."""

from __future__ import annotations

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, cast

import torch

from stoker.common.patches import Patches
from stoker.common.units import format_bytes
from stoker.explain.memory.ledger import ArrayLedger
from stoker.explain.memory.pretend.card import Card
from stoker.explain.memory.pretend.ops import CUDA
from stoker.explain.memory.pretend.tensors import as_device

_Call = Callable[..., Any]
_NO_EFFECT = """init synchronize set_stream ipc_collect set_rng_state set_rng_state_all reset_accumulated_memory_stats
set_per_process_memory_fraction set_sync_debug_mode empty_host_cache""".split()  # noqa: SIM905
_SETTERS = "set_device", "set_device_index", "set_device_idx"
_CAPABILITY = 8, 0


def _answer(value: Any) -> _Call:
    return lambda *args, **kwargs: value


class Event(torch.Event):
    _time = 0.0

    def __new__(cls, *args: Any, **kwargs: Any) -> Event:
        return super().__new__(cls, "cpu")

    def record(self, stream: Any = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end_event: Any) -> float:
        return 1000 * float(end_event._time - self._time)

    wait = synchronize = _answer(None)
    query = _answer(True)


class Stream(torch.Stream):
    """All work is done by the time that a call returns."""

    device, cuda_stream, priority = CUDA, 0, 0

    def __new__(cls, *args: Any, **kwargs: Any) -> Stream:
        return super().__new__(cls, "cpu")

    def record_event(self, event: Any = None) -> Any:
        event = event or Event()
        event.record()
        return event

    def __enter__(self) -> Stream:
        return self

    wait_stream = wait_event = synchronize = __exit__ = _answer(None)
    query, is_capturing = _answer(True), _answer(False)


def install(ledger: ArrayLedger, card: Card, patches: Patches) -> None:
    cuda = torch.cuda
    for name, function in {**_queries(card), **_memory(ledger, card)}.items():
        for module in (cuda, cuda.memory, cuda.random, torch.accelerator):
            if hasattr(module, name):
                patches.set(module, name, function)
    for name in ("range_push", "range_pop", "range_start", "range_end", "mark"):
        patches.set(cuda.nvtx, name, _answer(0))
    patches.set(cuda, "Stream", Stream)
    patches.set(cuda, "Event", Event)
    patches.set(torch.backends.cudnn, "is_acceptable", _answer(False))
    patches.set(torch, "Generator", _generator_type(torch.Generator))
    patches.set(cuda, "default_generators", (torch.default_generator,))
    patches.wrap(torch.autograd.profiler.profile, "__init__", _profile_the_cpu)
    patches.wrap(torch.autocast, "__init__", _autocast)
    patches.wrap(torch, "is_autocast_enabled", lambda ask, device_type="cuda": ask(_on_cpu(device_type)))
    patches.wrap(torch, "get_autocast_dtype", _autocast_dtype)
    patches.wrap(torch, "get_autocast_gpu_dtype", lambda ask: torch.get_autocast_dtype("cuda"))


def _queries(card: Card) -> dict[str, _Call]:
    name, (major, minor) = "Pretended GPU", _CAPABILITY
    properties = SimpleNamespace(
        name=name, major=major, minor=minor, total_memory=card.capacity, multi_processor_count=1, uuid=""
    )
    state = torch.zeros(16, dtype=torch.uint8)
    values = {
        **dict.fromkeys(_NO_EFFECT),
        **dict.fromkeys(("is_available", "is_bf16_supported", "is_tf32_supported"), True),
        **dict.fromkeys(("current_device", "current_device_index", "current_device_idx", "utilization"), 0),
        **dict.fromkeys(("current_stream", "default_stream"), Stream()),
        **dict.fromkeys(("stream", "device_index"), contextlib.nullcontext()),
        "device_count": 1,
        "is_current_stream_capturing": False,
        "current_accelerator": torch.device("cuda"),
        "get_device_name": name,
        "get_device_capability": _CAPABILITY,
        "get_device_properties": properties,
        "get_rng_state": state,
        "get_rng_state_all": [state],
    }
    return {
        **{key: _answer(value) for key, value in values.items()},
        **dict.fromkeys(_SETTERS, cast(_Call, _set_device)),
        "initial_seed": torch.initial_seed,
        "is_initialized": lambda: bool(card.most_reserved),
    }


def _set_device(device: Any) -> None:
    if device != -1:
        as_device(device)


def _memory(ledger: ArrayLedger, card: Card) -> dict[str, _Call]:
    allocator = card.allocator

    def stats(device: Any = None) -> dict[str, int]:
        ledger.settle()
        live = {"current": allocator.allocated, "peak": card.most_allocated}
        kinds = {
            "allocated": live,
            "active": live,
            "reserved": {"current": allocator.reserved, "peak": card.most_reserved},
        }
        return {f"{kind}_bytes.all.{when}": value for kind, each in kinds.items() for when, value in each.items()}

    def reset(device: Any = None) -> None:
        ledger.settle()
        card.most_allocated, card.most_reserved = allocator.allocated, allocator.reserved

    def empty_cache() -> None:
        with ledger.lock:
            ledger.settle()
            allocator.empty_cache()
            ledger.changed = True

    def free_and_total(device: Any = None) -> tuple[int, int]:
        return max(0, card.capacity - card.context - allocator.reserved), card.capacity

    def figure(key: str) -> _Call:
        return lambda device=None: stats()[key]

    return {
        **dict.fromkeys(("reset_peak_memory_stats", "reset_max_memory_allocated", "reset_max_memory_cached"), reset),
        **dict.fromkeys(("mem_get_info", "get_memory_info"), free_and_total),
        **{f"memory_{kind}": figure(f"{kind}_bytes.all.current") for kind in ("allocated", "reserved")},
        **{f"max_memory_{kind}": figure(f"{kind}_bytes.all.peak") for kind in ("allocated", "reserved")},
        "memory_stats": lambda device=None: defaultdict(int, stats()),  # What is not modelled, such as retries, is 0.
        "memory_summary": lambda *args, **kwargs: "\n".join(
            f"{key}: {format_bytes(value)}" for key, value in stats().items()
        ),
        "empty_cache": empty_cache,
    }


def _profile_the_cpu(init: _Call, *args: Any, use_cuda: bool = False, use_device: Any = None, **kwargs: Any) -> None:
    init(*args, **{**kwargs, "use_cpu": True})


def _on_cpu(device_type: str) -> str:
    return "cpu" if device_type == "cuda" else device_type


def _autocast(init: _Call, self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
    if device_type == "cuda" and dtype is None:
        dtype = torch.get_autocast_dtype("cuda")
    init(self, _on_cpu(device_type), dtype, *args, **kwargs)


def _autocast_dtype(ask: _Call, device_type: str) -> Any:
    return ask(_on_cpu(device_type) if torch.is_autocast_enabled("cpu") else device_type)


def _generator_type(real: Any) -> Any:
    on_card = type("Generator", (real,), {"device": CUDA})

    class Kind(type):
        def __call__(cls, device: Any = "cpu") -> Any:
            return on_card("cpu") if as_device(device).type == "cuda" else real(device)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, real)

    return Kind("Generator", (), {"__module__": "torch"})
