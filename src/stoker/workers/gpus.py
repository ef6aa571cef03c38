"""Which accelerators a worker sees, and whether the caller can be forked."""

from __future__ import annotations

import functools
import glob
import os
import re
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

from stoker.common import torch_internals
from stoker.system import files, nvml, proc
from stoker.system.imports import when_imported

HIDDEN = {
    "CUDA_VISIBLE_DEVICES": "",
    "HIP_VISIBLE_DEVICES": "-1",
    "JAX_PLATFORMS": "cpu",
    # Or JAX's CUDA plug-in calls the driver all the same, and logs a traceback on finding no device.
    "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
}
_SHARING = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
"""Or the first worker to use JAX would take three quarters of the card."""
_JAX_ON_CPU = {"jax_platforms": "cpu", "jax_platform_name": "", "jax_xla_backend": "", "jax_default_device": None}
_MISSED = re.compile(
    r"Cannot re-initialize \w+ in forked subprocess|No \w+ GPUs are available|deserialize object on a CUDA device"
    r"|(CUDA|HIP) (driver )?error: (initialization error|no \w+-capable device)|cudaError(InitializationError|NoDevice)"
    r"|Expected all tensors to be on the same device.*cuda|Input type .* and weight type \(torch\.cuda\."
    r"|CUDA_ERROR_(NO_DEVICE|NOT_INITIALIZED)|\bcuInit\b|no NVIDIA driver|not compiled with CUDA"
    r"|(Unknown|Unable to initialize) backend:? '?(gpu|cuda|rocm|tpu)\b"
)
_ARRAY_RECORD_THREADS = 64
_Environment: Any = type(os.environ)
_fixed: dict[str, str] = {}


class _FixedEnvironment(_Environment):  # type: ignore[misc]
    """Modules often choose a GPU and how to use it as they are imported, and a worker imports them too."""

    def __setitem__(self, name: str, value: str) -> None:
        super().__setitem__(name, _fixed.get(name, value))

    def __delitem__(self, name: str) -> None:
        super().__delitem__(name)
        if name in _fixed:
            os.putenv(name, _fixed[name])  # Drivers go on seeing it, and clear() still comes to an end.


def _fix(variables: Mapping[str, str]) -> None:
    _fixed.update(variables)
    os.environ.update(variables)
    os.environ.__class__ = _FixedEnvironment


def hide() -> None:
    """For good: nothing that this process or its forks set afterwards shows them again."""
    was_hidden = are_hidden()
    _fix(HIDDEN)
    if not was_hidden:
        when_imported("jax", _keep_on_cpu)
    if sys.modules.get("torch") is not None:
        torch_internals.forget_gpus()
    files.drop_gpu_devices()


def hide_if_asked(environment: Mapping[str, str]) -> None:
    """For a new interpreter, which was given ``HIDDEN`` unless its workers are to see GPUs."""
    if HIDDEN.items() <= environment.items():
        hide()


def are_hidden() -> bool:
    return HIDDEN.items() <= _fixed.items()


def _keep_on_cpu(jax: Any) -> None:
    """JAX reads its variables when it is imported, and has settings that override them."""
    update = jax.config.update
    for name in _JAX_ON_CPU.keys() & jax.config.values.keys():
        update(name, _JAX_ON_CPU[name])
    jax.config.update = lambda name, val: update(name, _JAX_ON_CPU.get(name, val))


def cuda_has_started() -> bool:
    cuda = sys.modules.get("torch.cuda")
    return cuda is not None and bool(cuda.is_initialized())


def exist() -> bool:
    """False if the machine plainly has no accelerator, of any make."""
    has_files = any(glob.glob(f"{prefix}*") for prefix in files.GPU_DEVICES)
    return bool(has_files or nvml.visible_count() or cuda_has_started())


def rank_device() -> int:
    """The N of the ``cuda:N`` on which this process works, or is going to. Asking starts neither CUDA nor JAX."""
    rank = os.environ.get("LOCAL_RANK", "")
    # A launcher may show each rank one card, or put several ranks on each.
    by_rank = int(rank) % max(1, nvml.visible_count()) if rank.isdecimal() and int(rank) else 0
    if cuda_has_started():
        cuda = sys.modules["torch.cuda"]
        current: int = cuda.current_device()
        # Many scripts move their model to cuda:LOCAL_RANK, and leave the current device at 0.
        moved = by_rank and not current and not cuda.memory_reserved(0) and cuda.memory_reserved(by_rank)
        return by_rank if moved else current
    chosen = _jax_device()
    return by_rank if chosen is None else chosen


def _jax_device() -> int | None:
    settings = jax.config.values if (jax := sys.modules.get("jax")) else {}
    if getattr(default := settings.get("jax_default_device"), "platform", None) == "gpu":
        return int(default.local_hardware_id)  # type: ignore[union-attr]
    first = str(settings.get("jax_cuda_visible_devices")).partition(",")[0]  # jax.distributed sets it.
    return int(first) if first.isdecimal() else None


def start_on(device: int) -> None:
    """Make it the device that torch and JAX take in this process, if and when they first use one."""
    _fix(_SHARING)
    shown = os.environ.get("CUDA_VISIBLE_DEVICES")

    def unless_renumbered(choose: Callable[[Any, int], None], framework: Any) -> None:
        if os.environ.get("CUDA_VISIBLE_DEVICES") == shown:  # Otherwise the user's code has chosen a card itself.
            choose(framework, device)

    def prepare(torch: Any) -> None:
        torch_internals.when_cuda_starts(lambda: unless_renumbered(_put_torch_on, torch))

    when_imported("jax", functools.partial(unless_renumbered, _keep_jax_on))
    if device:  # set_device makes a context, so it must wait. All cards stay visible, or cuda:N would change.
        when_imported("torch", prepare)


def _put_torch_on(torch: Any, device: int) -> None:
    torch.cuda.set_device(device)


def _keep_jax_on(jax: Any, device: int) -> None:
    """JAX makes a context on every card that it is shown."""
    for name in {"jax_cuda_visible_devices", "jax_rocm_visible_devices"} & jax.config.values.keys():
        jax.config.update(name, str(device))


def was_missed(error: BaseException) -> bool:
    """Whether this is how a framework says that code in a worker met a hidden GPU, or a model on one."""
    if not are_hidden():
        return False
    errors = (error, error.__cause__ or error.__context__)
    return any(type(part) is str and _MISSED.search(part) for each in errors if each is not None for part in each.args)


def jax_has_backend() -> bool:
    """JAX's public functions would start one to answer. This is the only use of its ``xla_bridge``."""
    bridge = sys.modules.get("jax._src.xla_bridge")
    return bridge is not None and bool(bridge.backends_are_initialized())


def live_runtime() -> str | None:
    """The name of a runtime that is running in this process and would not survive a fork."""
    distributed = getattr(sys.modules.get("jax"), "distributed", None)
    # A fork of a distributed process would wait for all the other hosts as it starts its own backend.
    if jax_has_backend() or (distributed is not None and distributed.is_initialized()):
        return "JAX"
    eager = sys.modules.get("tensorflow.python.eager.context")
    if eager is not None and getattr(eager.context_safe(), "_initialized", False):
        return "TensorFlow"
    # Its first reader or writer starts a pool that it offers no way to ask about. Grain imports it, used or not.
    if "array_record.python.array_record_module" in sys.modules:
        native = proc.thread_count() - threading.active_count()
        return "ArrayRecord" if native >= _ARRAY_RECORD_THREADS else None
    return None
