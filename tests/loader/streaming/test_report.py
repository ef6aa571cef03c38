"""What a stream's report blames, and how its messages name a row."""

import json
import os
import time

import pytest

import stoker
from tests.streams.corpus import write_corpus
from tests.streams.servers import Server


def report_of(stream, step=0.0, workers=0, **options):
    with stoker.Loader(stream, 20, workers=workers, **options) as loader:
        for _ in loader:
            time.sleep(step)
        return loader.report()


def computes(row):
    until = time.thread_time() + 0.002
    while time.thread_time() < until:
        pass
    return row


@pytest.mark.parametrize("stage", ["map", "filter"])
def test_a_slow_trainer_is_not_blamed_on_the_start_of_the_reader(tmp_path, stage):
    report = report_of(getattr(stoker.stream(write_corpus(tmp_path, "jsonl", (200,))), stage)(dict), step=0.1)
    assert report.verdict == "consumer"
    assert report.seconds["start reader"] > 0
    assert report.seconds["waiting"] == pytest.approx(report.wait_share * report.batches / report.batches_per_second)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("stage", ["map", "filter"])
def test_a_slow_stage_is_short_of_cpu(tmp_path, stage, workers):
    report = report_of(getattr(stoker.stream(write_corpus(tmp_path, "jsonl")), stage)(computes), 0.005, workers)
    assert report.verdict == "cpu"
    assert report.batches / report.batches_per_second >= report.seconds["waiting"] + 0.9 * 0.005 * report.batches


@pytest.mark.parametrize(("stage", "workers"), [("map", 0), ("filter", 1)])
def test_a_slow_store_is_io(tmp_path, stage, workers):
    with Server(write_corpus(tmp_path, "jsonl", (20,) * 6)) as server:
        stream = stoker.stream([f"{server.url}/{number:03}.jsonl" for number in range(6)])
        with stoker.Loader(getattr(stream, stage)(dict), 20, workers=workers, lanes=1) as loader:
            server.latency = 0.6
            list(loader)
            report = loader.report()
    assert report.verdict == "io"
    assert "shards" in report.reason


def test_the_trace_has_the_trainers_calls_and_the_workers_of_both_parts(tmp_path):
    report = report_of(stoker.stream(range(5000)).filter(lambda at: at % 25 == 0), workers=1, collate=list)
    report.save(tmp_path / "run.trace.json")
    events = json.loads((tmp_path / "run.trace.json").read_text())["traceEvents"]
    assert sum(event["name"] == "wait" for event in events) == report.batches + 1
    assert {event["args"]["name"] for event in events if event["name"] == "thread_name"} >= {"worker 0", "worker 1"}


@pytest.mark.parametrize("stage", ["map", "filter"])
@pytest.mark.parametrize(("kind", "name"), [("tar", "0"), ("jsonl", "at line 1"), ("parquet", "at row 0")])
def test_a_failing_row_is_named_in_plain_words(tmp_path, kind, name, stage):
    stream = getattr(stoker.stream(write_corpus(tmp_path, kind, (3,))), stage)(lambda row: 1 / 0)
    with pytest.raises(ZeroDivisionError, match=rf"It was loading sample {name} of \S*000\.{kind}\."):
        report_of(stream)


@pytest.mark.filterwarnings("ignore::stoker.StokerWarning")
@pytest.mark.parametrize("stage", ["map", "filter"])
def test_a_crash_does_not_advise_indexing_the_stream(stage):
    stream = getattr(stoker.stream(range(8)), stage)(lambda at: os._exit(3) if at == 5 else at)
    with pytest.raises(stoker.WorkerCrashed, match=r"(?s)^sample 5 killed.*Check that row, or pass"):
        list(stoker.Loader(stream, 8, workers=1, retries=0))


@pytest.mark.filterwarnings("ignore::stoker.StokerWarning")
def test_nor_does_a_crash_in_a_map_over_a_stream():
    parent = os.getpid()

    def crashes(at):
        return os._exit(3) if at == 1200 and os.getpid() != parent else at

    with pytest.raises(stoker.WorkerCrashed, match=r"(?s)^sample 1200 killed.*Check that row, or pass"):
        stoker.map(stoker.stream(range(2000)), crashes, workers=1, retries=0)
