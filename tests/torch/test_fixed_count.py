import pytest

from stoker.engine.assignment import assign
from stoker.engine.job import Description
from stoker.system import limits, nvml
from stoker.torch import DataLoader, epochs


@pytest.mark.parametrize(
    ("given", "count"), [({}, 6), ({"multiprocessing_context": "spawn"}, 6), ({"worker_gpus": True}, 1)]
)
def test_a_count_that_cannot_change_is_one_only_if_gpus_were_asked_for(monkeypatch, given, count):
    monkeypatch.setattr(nvml, "visible_count", lambda: 1)
    monkeypatch.setattr(limits, "usable_workers", lambda: 6)
    loader = DataLoader(range(4), num_workers="auto", seeding="worker", **given)
    options = epochs.fitted(loader, loader.num_workers.options).settled(releases_gil=False)
    assert assign(Description(), options, holds_generators=False, workers=None).fixed == count
