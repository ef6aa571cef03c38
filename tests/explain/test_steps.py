"""Which steps a job replaced reaches the report from wherever the job ran."""

import json

import pytest

import stoker
from stoker.engine.counters import Counters
from stoker.engine.job import TURNED_OFF
from stoker.engine.task import Kind, Outcome
from stoker.vision.job import ReplacingJob


@pytest.mark.parametrize("options", [{"workers": 0}, {"workers": 1}, {"workers": 1, "executor": "thread"}], ids=str)
def test_one_batch_is_enough_and_the_workers_may_be_gone(options, monkeypatch):
    steps = {"Resize": "", "<Mine>": "it is not torchvision's own"}
    monkeypatch.setattr(ReplacingJob, "steps", lambda self: steps)
    with stoker.Loader(range(2), 2, **options) as loader:
        list(loader)
    report = loader.report()
    assert report.steps == json.loads(json.dumps(report.to_dict()))["steps"] == steps
    assert "Replaced by faster steps: Resize\nNot replaced:\n  <Mine>: it is not torchvision's own" in str(report)
    assert "<td>&lt;Mine&gt;</td><td>no</td>" in report.to_html()


def test_a_step_counts_as_replaced_if_any_worker_replaced_it_and_none_turned_it_off():
    counters = Counters()
    for resize, opening in (("", "a PNG"), (TURNED_OFF, ""), ("", "a PNG")):
        counters.add([0], Outcome(Kind.BATCH, steps={"Resize": resize, "opening": opening}))
    assert counters.steps == {"Resize": TURNED_OFF, "opening": ""}
