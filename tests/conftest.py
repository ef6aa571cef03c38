"""Every test runs with a ledger of its own, and fails if it leaves a process, thread or descriptor behind."""

import gc
import os
import tempfile
import time

import pytest

from tests.support import leftovers

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


@pytest.fixture(autouse=True)
def nothing_left_behind(monkeypatch):
    with tempfile.TemporaryDirectory() as ledger:
        monkeypatch.setenv("STOKER_LEDGER_DIR", ledger)
        before = leftovers()
        yield
        deadline = time.monotonic() + 5
        while (left := leftovers() - before) and time.monotonic() < deadline:
            gc.collect()
            time.sleep(0.02)
        assert not left


def pytest_collection_finish():
    gc.freeze()  # Tests collect often, and the peers' modules hold millions of objects.


def pytest_runtest_setup(item):
    is_rehearsed = os.environ.get("STOKER_TEST_DEVICE") == "cpu" and "rehearsable_device" in item.fixturenames
    if item.get_closest_marker("gpu") and not is_rehearsed:
        import torch

        from stoker.system import nvml

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
        nvml.gpus()  # What NVML opens for good is not the test's leftover.
