"""The one call into CUDA's driver that torch does not offer."""

from __future__ import annotations

import contextlib
import ctypes
import os

LIBRARY = "libcuda.so.1"
_CU_STREAM_CAPTURE_MODE_RELAXED = 2


def ignore_captures() -> None:
    """Let this thread allocate and query events while another captures a graph. By default that ruins the capture."""
    with contextlib.suppress(OSError):  # No driver is loaded if the accelerator is of another make.
        driver = ctypes.CDLL(LIBRARY, os.RTLD_NOLOAD)
        driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_CU_STREAM_CAPTURE_MODE_RELAXED)))
