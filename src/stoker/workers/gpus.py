"""Keep accelerators out of a worker's sight, and tell when the caller cannot be forked."""

from __future__ import annotations

import os
import sys

from stoker.system import files

HIDDEN = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "-1", "JAX_PLATFORMS": "cpu"}


def hide() -> None:
    os.environ.update(HIDDEN)
    if (jax := sys.modules.get("jax")) is not None:
        jax.config.update("jax_platforms", "cpu")  # It read the variable when it was imported.
    files.drop_gpu_devices()


def live_runtime() -> str | None:
    """The name of a runtime that is running in this process and would not survive a fork."""
    bridge = sys.modules.get("jax._src.xla_bridge")
    if bridge is not None and bridge.backends_are_initialized():
        return "JAX"
    eager = sys.modules.get("tensorflow.python.eager.context")
    if eager is not None and getattr(eager.context_safe(), "_initialized", False):
        return "TensorFlow"
    return None
