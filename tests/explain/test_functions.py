"""The report's table of functions, its flame graph, and the findings that rest on them."""

import ctypes
import io
import json
import time
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2

import stoker
from stoker.engine.counters import Counters
from stoker.engine.task import Timing
from stoker.explain import functions, plots
from stoker.workers.frames import ASLEEP, PILLOW, Frame
from stoker.workers.sampler import Profile

EXECUTORS = [{"workers": 0}, {"workers": 1}, {"workers": 1, "executor": "thread"}]
GETITEM = Frame("Rows.__getitem__", "train.py:3", "own")
DECODING = (GETITEM, Frame(PILLOW, "PIL", "decoding"))
ELASTIC = (GETITEM, Frame("Compose", "torchvision", "step"), Frame("ElasticTransform", "torchvision", "step"))


class Calls:
    def __init__(self, length, *steps):
        self.length, self.steps = length, steps

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        for step in self.steps:
            step()
        return index


def report_of(dataset, **options):
    with stoker.Loader(dataset, 2, **options) as loader:
        list(loader)
    return loader.report()


def keeps_the_gil():
    ctypes.PyDLL(None).usleep(60_000)


def sleeps():
    time.sleep(0.06)


def computes():
    until = time.thread_time() + 0.06
    while time.thread_time() < until:
        pass


def dozes():
    time.sleep(0.001)


# Where threads compete for the GIL, the time of a call that keeps it may count for the next call: a stated limit.
@pytest.mark.parametrize(
    ("slow", "options"),
    [(slow, each) for slow in (sleeps, computes) for each in EXECUTORS]
    + [(keeps_the_gil, each) for each in EXECUTORS[:2]],
)
def test_the_slow_function_comes_first_however_it_spends_its_time(slow, options):
    report = report_of(Calls(6, dozes, slow, dozes), **options)
    first = report.functions[0]
    assert (first.name, first.where) == (slow.__name__, f"test_functions.py:{slow.__code__.co_firstlineno}")
    assert sum(each.share for each in report.functions) == pytest.approx(1)
    assert f" s  {slow.__name__} (test_functions.py:" in str(report)
    data = json.loads(json.dumps(report.to_dict()))
    assert data["functions"][0]["name"] == max(data["stacks"], key=lambda each: each["seconds"])["frames"][1]


def jpeg(size):
    file = io.BytesIO()
    Image.effect_noise(size, 40).convert("RGB").save(file, "JPEG")
    return file.getvalue()


@pytest.mark.parametrize("module", [v1, v2], ids=["v1", "v2"])
def test_a_transform_goes_by_its_class_and_decoding_is_not_blamed_for_it(module):
    data, steps = jpeg((96, 96)), module.Compose([module.RandomApply([module.ElasticTransform()], p=1)])
    report = report_of(Calls(16, lambda: steps(Image.open(io.BytesIO(data)).convert("RGB"))), workers=1)
    assert (report.functions[0].name, report.functions[0].where) == ("ElasticTransform", "torchvision")
    assert max(report.stacks, key=lambda each: each.seconds).frames[2:5] == [
        "Compose",
        "RandomApply",
        "ElasticTransform",
    ]
    found = {each.code: each for each in report.findings}
    assert "pillow-decoding" not in found
    assert found["slow-step"].numbers["function"] == "ElasticTransform"


def test_a_transform_of_albumentations_goes_by_its_class():
    import albumentations

    image = np.array(Image.open(io.BytesIO(jpeg((400, 400)))))
    steps = albumentations.Compose([albumentations.HorizontalFlip(p=1), albumentations.MedianBlur((9, 9), p=1)])
    first = report_of(Calls(16, lambda: steps(image=image)), workers=0).functions[0]
    assert (first.name, first.where) == ("MedianBlur", "albumentations")


def test_decoding_has_a_row_of_its_own_beneath_the_step_that_sets_it_off():
    data, crop = jpeg((1500, 1500)), v2.CenterCrop(8)
    assert report_of(Calls(8, lambda: crop(Image.open(io.BytesIO(data)))), workers=0).functions[0].name == PILLOW


@pytest.mark.parametrize(
    ("function", "row"),
    [
        ("decode", "stoker's decoding"),
        ("resize", "stoker's resizing"),
        ("to_tensor", "stoker's conversion to tensors"),
        ("forward", "Lambda"),
    ],
)
def test_of_stokers_frames_only_the_deferred_pixel_work_shows(function, row):
    module = {"__name__": "stoker.vision.pixels", "time": time}
    exec(f"def {function}(_): time.sleep(0.03)", module)
    step = v1.Lambda(module[function])
    assert report_of(Calls(4, lambda: step(torch.zeros(1))), workers=0).functions[0].name == row


def counters_of(stacks, *, looks=1000, waited=9.0, steps=None):
    counters = Counters(wall=10.0, samples=100, waited=waited, stepped=10 - waited, steps=steps or {})
    counters.recent.append(Timing(worker=0))
    counters.add_profile(Profile(stacks, looks, 0.0))
    return counters


def findings_of(*arguments, **keywords):
    return {each.code: each for each in functions.findings(counters_of(*arguments, **keywords), computing=True)}


def test_a_finding_promises_only_what_its_share_and_the_waiting_allow():
    assert list(findings_of({DECODING: 8, ELASTIC: 84, (GETITEM,): 8})) == ["slow-step"]
    halves = {DECODING: 50, ELASTIC: 30, (GETITEM,): 20}
    assert list(findings_of(halves)) == ["pillow-decoding"]
    assert findings_of(halves)["pillow-decoding"].numbers["best_gain"] == pytest.approx(2)
    assert "at most 1.2 times as fast" in findings_of(halves, waited=1.6)["pillow-decoding"].evidence
    assert not findings_of(halves, waited=0.5)
    assert not findings_of(halves, looks=12)
    assert not findings_of({(GETITEM,): 1})
    assert not findings_of({(GETITEM, Frame("stoker's decoding", "stoker", "decoding")): 9, DECODING: 1})


@pytest.mark.parametrize(
    ("steps", "cure"),
    [
        ({}, "stoker.sources.Images"),
        ({"open and decode": "it needs stoker[images]"}, "pip install '.[images]' in a clone"),
        ({"open and decode": ""}, "leaves these files to Pillow"),
    ],
)
def test_the_cure_for_decoding_depends_on_what_was_replaced(steps, cure):
    assert cure in findings_of({DECODING: 1}, steps=steps)["pillow-decoding"].cure


def test_sleep_counts_for_no_more_than_the_kernels_clocks_allow():
    counters = counters_of({(GETITEM, ASLEEP): 6.0, ELASTIC: 4.0})
    counters.blocked = 2.0
    assert [each.share for each in functions.table(counters)] == pytest.approx([0.8, 0.2])


def test_the_record_of_stacks_is_bounded_and_keeps_its_totals():
    counters = counters_of({(Frame(str(each), "numpy", "library"), *ELASTIC): 1.0 for each in range(5000)})
    assert len(counters.stacks) <= 1001
    assert sum(counters.stacks.values()) == 5000


def test_a_flame_lies_within_its_caller_and_its_name_stays_text():
    name = '<script>"&'
    graph = ElementTree.fromstring(plots.flames([(["a", name], 1.0), (["b"], 2.0), (["a"], 1.0)]))
    boxes = {each[0].text: (float(each.get("x")), float(each.get("width"))) for each in graph.iter("rect")}
    assert boxes == {
        "a: 50.0%, 2 s": (0, 539.5),
        "b: 50.0%, 2 s": (540, 539.5),
        f"{name}: 25.0%, 1 s": (270, 269.5),
    }
    assert not plots.flames([])


def test_no_more_time_can_be_saved_than_the_function_took():
    counters = counters_of({DECODING: 1})
    counters.wall = 1.0  # The rest of the waiting was for something else, such as the sampler.
    (finding,) = functions.findings(counters, computing=True)
    assert finding.numbers["best_gain"] == pytest.approx(10 / 9)


def test_a_slow_function_outside_the_dataset_is_named_and_cured_by_how_it_spends_its_time():
    collate, folder = Frame("collate", "train.py:9", "own"), Frame("DatasetFolder.__getitem__", "torchvision", "step")
    assert "less to do" in findings_of({(collate,): 1})["slow-step"].cure
    counters = counters_of({(collate, ASLEEP): 1})
    counters.blocked = 1
    assert "wait less" in next(functions.findings(counters, computing=True)).cure
    assert not findings_of({(folder,): 1})
    assert "stoker run" in findings_of({(folder, DECODING[1]): 1})["pillow-decoding"].cure
    assert "Images" not in findings_of({DECODING[1:]: 1})["pillow-decoding"].cure
