import pytest


@pytest.fixture(autouse=True)
def _probes_for_every_shape(monkeypatch):
    monkeypatch.setattr("stoker.vision.blur._MOST_PROBES", 10**6)
