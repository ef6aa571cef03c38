import itertools
import json
import os
import time
from html.parser import HTMLParser

import numpy as np
import pytest

import stoker
from benchmarks.counters import browser
from stoker.engine.counters import Counters
from stoker.explain import speed
from stoker.explain.history import History, Moment
from tests.support import ROOT, run_script
from tests.system import nvml_stand_in

MARKUP = "</title></svg><img src=x id=planted><script>document.title='ran'</script>\udc80"


class Rows:
    def __init__(self, length, read):
        self.length, self.read = length, read

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.read(index)


def sleep(index):
    time.sleep(0.03)
    return index


def compute(index):
    return sum(range(200_000))


def run(loader, step=0.0):
    for _ in loader:
        time.sleep(step)
    return loader.report()


@pytest.mark.parametrize("options", [{"workers": 0}, {"workers": 2}, {"workers": 2, "executor": "thread"}])
@pytest.mark.parametrize(("read", "verdict"), [(sleep, "io"), (compute, "cpu")])
def test_the_verdict_tells_waiting_from_computing(options, read, verdict):
    report = run(stoker.Loader(Rows(10 if read is sleep else 60, read), **options))
    assert report.verdict == verdict
    assert str(report).startswith(f"Verdict: {verdict}. ")


def test_a_map_has_a_verdict_its_stages_and_its_slowest_row():
    stoker.map(range(8), lambda row: time.sleep(0.3 if row == 5 else 0.02), num_proc=2, progress=False)
    report = stoker.map.report()
    assert (report.verdict, report.reason[:13]) == ("io", "The map takes")
    assert report.seconds["fetch"] >= 0.44
    assert report.slowest[0][1].split()[-1] == "5"


class SlowToSend:
    def __reduce__(self):
        time.sleep(0.1)
        return int, ()


@pytest.mark.parametrize(
    ("stage", "collate"), [("collate", lambda _: time.sleep(0.1)), ("transport", lambda _: SlowToSend())]
)
def test_time_is_charged_to_the_stage_that_spent_it(stage, collate):
    seconds = run(stoker.Loader(Rows(3, int), collate=collate, workers=1)).seconds
    assert seconds[stage] >= 0.3
    assert max(("sampler", "fetch", "collate", "transport", "device"), key=seconds.get) == stage


def test_the_copy_to_a_device_is_a_stage_of_its_own():
    devices = [run(stoker.Loader(np.ones((3, 4)), workers=0, device=each)).seconds["device"] for each in (None, "meta")]
    assert devices[0] == 0 < devices[1]


def test_a_trainer_that_is_fed_is_the_limit():
    assert run(stoker.Loader(Rows(3, int), workers=1, executor="thread"), step=0.4).verdict == "consumer"


@pytest.mark.filterwarnings("ignore::stoker.StokerWarning")
def test_a_limit_with_no_room_for_a_batch_a_worker_is_the_verdict():
    rows = Rows(8, lambda index: np.full(1 << 20, sleep(index)))
    assert run(stoker.Loader(rows, None, workers=4, memory_limit="20MB")).verdict == "memory"


def test_a_tuner_that_memory_holds_back_is_the_verdict():
    counters = Counters(batches=100, waited=9.0, stepped=1.0, batch_bytes=1 << 20)
    counters.note("tuning", "0 -> 2")
    work = speed.TaskTimes(wall=20.0, cpu=20.0, runqueue=0.0, elapsed=10.0)

    def verdict(room):
        return speed.verdict(counters, work, speed.Resources(2, 1, False, 16, room, 1 << 30, False))[0]

    assert (verdict(100 << 20), verdict(4 << 30)) == ("memory", "cpu")


def test_a_slow_sampler_is_named():
    from stoker.torch import DataLoader

    report = run(DataLoader(range(6), sampler=map(sleep, range(6)), num_workers=0))
    assert report.seconds["sampler"] >= 0.18
    assert "for the sampler" in report.reason


def test_a_loader_that_has_not_run_has_every_form(tmp_path):
    report = stoker.Loader(range(4)).report()
    for name in ("r.html", "r.json", "r.trace.json", "r.txt"):
        report.save(tmp_path / name)
    assert (report.batches, report.findings) == (0, [])
    assert (tmp_path / "r.txt").read_text() == f"{report}\n"
    with pytest.raises(ValueError, match=r"must end in \.html"):
        report.save(tmp_path / "r.pdf")


def test_a_sample_that_is_slow_in_every_epoch_is_listed_once():
    loader = stoker.Loader(Rows(8, lambda index: sleep(index) if index == 5 else index), 4, workers=0)
    names = [name for _, name in [run(loader) for _ in range(3)][-1].slowest]
    assert names.count("sample 5") == 1


def test_private_memory_is_told_from_shared_and_outlives_the_workers():
    inherited, own = np.ones(10 << 20), []

    def read(index):
        own[:] = own or [np.ones(5 << 20)]
        return inherited[index]

    trainer, *workers = run(stoker.Loader(Rows(40, read), workers=2)).processes
    assert (trainer.pid, [each.name for each in workers]) == (os.getpid(), ["worker 0", "worker 1"])
    for worker in workers:
        assert 35 << 20 < worker.private_bytes < 75 << 20
        assert worker.shared_bytes > 80 << 20


def test_the_dict_is_json_and_the_flat_one_numbers():
    report = run(stoker.Loader(Rows(4, int), workers=1))
    whole, flat = json.loads(json.dumps(report.to_dict(), allow_nan=False)), report.to_dict(flat=True)
    assert (whole["version"], whole["verdict"], whole["processes"][0]["name"]) == (1, report.verdict, "trainer")
    assert {type(value) for value in flat.values()} == {int, float}
    assert (flat["batches"], flat["seconds/fetch"]) == (4, report.seconds["fetch"])


def test_the_trace_has_each_batch_on_its_workers_track_before_it_is_delivered(tmp_path):
    run(stoker.Loader(Rows(8, sleep), workers=2)).save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    spans = sorted((e["tid"], e["ts"], e["ts"] + e["dur"], e["name"]) for e in events if e["ph"] == "X")
    fetches = [span for span in spans if span[3] == "fetch"]
    assert [end - start >= 30_000 for _, start, end, _ in fetches] == [True] * 8
    assert {tracks[span[0]] for span in fetches} == {"worker 0", "worker 1"}
    assert all(one[0] != two[0] or one[2] <= two[1] for one, two in itertools.pairwise(spans))
    assert max(span[2] for span in fetches) <= max(span[2] for span in spans if span[3] == "wait")


def test_a_long_run_keeps_a_bounded_record_of_all_of_it(tmp_path):
    history = History()
    for tick in range(200_000):
        if not history.moments or tick >= history.moments[-1].time + history.interval:
            history.add(Moment(tick, tick, 1, 0, 0, 0, 0, 0))
    assert 100 < len(history.moments) <= 256
    assert max(new.time - old.time for old, new in itertools.pairwise(history.moments)) < 10_000
    loader, sizes = stoker.Loader(range(3000), None, workers=0), []
    for _ in range(3):
        list(loader)
        loader.report().save(tmp_path / "r.trace.json")
        sizes.append((tmp_path / "r.trace.json").stat().st_size)
    assert sizes[2] < 1.2 * sizes[0]


def test_a_report_loads_no_sample_here_and_looking_changes_no_batch():
    import torch

    from stoker.torch import DataLoader

    here = os.getpid()
    rows = Rows(64, lambda index: torch.arange(16) * (index + 1 if os.getpid() != here else 1 / 0))
    loader = DataLoader(rows, 4, num_workers=1)
    assert [batch[0, 1] for batch in loader if loader.report().to_html()] == list(range(1, 65, 4))
    inline = DataLoader([torch.arange(16)] * 16, 2, num_workers=0)
    assert all(batch.resize_(100).shape == (100,) for batch in inline)


def test_no_method_of_an_odd_batch_or_sampler_is_run():
    from stoker.torch import DataLoader

    ran = []

    class Lazy:
        __slots__ = ()

        def __getattr__(self, name):
            ran.append(name)
            raise AttributeError(name)

    class Parts(list):
        def __iter__(self):
            ran.append("iter")

    class BatchSampler(Lazy):
        __slots__ = ()

        def __iter__(self):
            return ([index] for index in range(8))

    loader = DataLoader(range(8), batch_sampler=BatchSampler(), collate_fn=lambda _: Parts([Lazy()]), num_workers=0)
    assert sum(1 for _ in loader) == loader.report().batches == 8
    assert not {"iter", "ndim"} & set(ran)


def test_gpu_memory_is_listed_and_a_context_that_serves_nothing_is_a_finding(tmp_path):
    script = """
        import os, sys
        import stoker
        from stoker.system import load, nvml
        from tests.system.nvml_stand_in import describe

        nvml.PROC, load.NVIDIA_DEVICES, me, MB = "empty", "/dev/zero", os.getpid(), 1 << 20
        os.mkdir("empty")

        def report(*cards, touch=False, **options):
            def read(index):
                if touch and not index:
                    sys.device = open("/dev/zero")
                    describe(".", {me: 9000 * MB, os.getpid(): 550 * MB})
                return index

            describe(".", *cards)
            loader = stoker.Loader(range(4), transform=read, workers=1, **options)
            list(loader)
            describe(".", *cards)
            return loader.report()

        def contexts(report):
            return [each.evidence for each in report.findings if each.code == "gpu-context"]

        faulty = report({me: 9000 * MB}, touch=True)
        assert [each.gpu_bytes for each in faulty.processes] == [9000 * MB, 550 * MB]
        assert "550.0 MiB of GPU memory is held by 1 worker," in contexts(faulty)[0]
        assert "550.0 MiB on the GPU" in str(faulty)
        assert not contexts(report({me: 9000 * MB}))
        assert not contexts(report({me: 9000 * MB}, touch=True, worker_gpus=True))
        assert "holds 500.0 MiB on GPU 0" in contexts(report({1: 9000 * MB, me: 500 * MB}, {me: 9000 * MB}))[0]
        assert not contexts(report({me: 500 * MB}, {me: 9000 * MB}))
        """
    run_script(tmp_path, script, env={**nvml_stand_in.build(tmp_path), "PYTHONPATH": str(ROOT)})


class Page(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def marked_up():
    def read(index):
        if index == 3:
            raise OSError(MARKUP)
        return {MARKUP: np.pad(np.ones(1 + index % 9, int), (0, 15 - index % 9))}

    with pytest.warns(stoker.StokerWarning):
        return run(stoker.Loader(Rows(64, read), 4, workers=2, on_error="skip"))


def test_a_notebook_gets_the_page_in_a_frame_that_runs_nothing(marked_up):
    _, (tag, attributes) = Page(marked_up._repr_html_()).tags
    assert (tag, "sandbox" in attributes, attributes["srcdoc"]) == ("iframe", True, marked_up.to_html())
    assert repr(marked_up) == str(marked_up)


@pytest.mark.skipif(browser.find() is None, reason="needs Chromium")
def test_chromium_draws_the_plots_and_shows_markup_as_text(marked_up, tmp_path):
    from PIL import Image

    marked_up.save(tmp_path / "report.html")
    page = Page(browser.render(tmp_path / "report.html", tmp_path / "report.png", 1160, 1300))
    tags = [tag for tag, _ in page.tags]
    assert tags.count("svg") == 5 + bool(marked_up.stacks)
    assert not {"script", "img", "link"} & set(tags)
    assert page.text.count(MARKUP[:-1]) == 2  # In the padding finding and in the skipped sample's error.
    with Image.open(tmp_path / "report.png") as picture:
        pixels = np.array(picture.convert("RGB"))
    for colour in ("2f6fde", "d1435b"):  # The workers' fetches and the trainer's waits.
        assert (pixels == list(bytes.fromhex(colour))).all(axis=2).sum() > 1000


def test_a_report_prints_the_name_of_a_file_that_is_not_utf_8():
    def read(row):
        if row == 1:
            raise ValueError(b"caf\xe9.jpg".decode(errors="surrogateescape"))
        return row

    with pytest.warns(stoker.StokerWarning), stoker.Loader(range(4), 2, transform=read, on_error="skip") as loader:
        list(loader)
    assert rb"caf\udce9.jpg" in str(loader.report()).encode()
