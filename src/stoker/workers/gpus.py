"""Keep accelerators out of a worker's sight, and tell when the caller cannot be forked."""

from __future__ import annotations

import os
import re
import sys

from stoker.system import files

HIDDEN = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "-1", "JAX_PLATFORMS": "cpu"}
_MISSED = re.compile(
    r"Cannot re-initialize \w+ in forked subprocess|No \w+ GPUs are available|deserialize object on a CUDA device"
    r"|(CUDA|HIP) (driver )?error: (initialization error|no \w+-capable device)|cudaError(InitializationError|NoDevice)"
    r"|Expected all tensors to be on the same device.*cuda|Input type .* and weight type \(torch\.cuda\."
)


def hide() -> None:
    os.environ.update(HIDDEN)
    if (jax := sys.modules.get("jax")) is not None:
        jax.config.update("jax_platforms", "cpu")  # It read the variable when it was imported.
    files.drop_gpu_devices()


def was_missed(error: BaseException) -> bool:
    """Whether this is how a framework says that code in a worker met a GPU, or a model on one."""
    return isinstance(error, RuntimeError) and any(type(part) is str and _MISSED.search(part) for part in error.args)


def live_runtime() -> str | None:
    """The name of a runtime that is running in this process and would not survive a fork."""
    bridge = sys.modules.get("jax._src.xla_bridge")
    if bridge is not None and bridge.backends_are_initialized():
        return "JAX"
    eager = sys.modules.get("tensorflow.python.eager.context")
    if eager is not None and getattr(eager.context_safe(), "_initialized", False):
        return "TensorFlow"
    return None
