import multiprocessing

import pytest

from stoker.transport.arena import Arena


@pytest.fixture
def copied(monkeypatch):
    """Tells how many bytes forked workers have copied into their arenas."""
    total, store = multiprocessing.RawValue("q"), Arena.store

    def counting(self, data):
        total.value += data.size
        return store(self, data)

    monkeypatch.setattr(Arena, "store", counting)
    return lambda: total.value
