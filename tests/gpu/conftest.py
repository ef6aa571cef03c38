import os

import pytest


@pytest.fixture
def rehearsable_device():
    """``python -m benchmarks.gpu --rehearse`` makes it the CPU."""
    return os.environ.get("STOKER_TEST_DEVICE", "cuda")
