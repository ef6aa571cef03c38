import json
import os
import pickle
import resource
import shutil
import signal
import subprocess
import sys

import datasets
import numpy as np
import psutil
import pytest
from datasets import Dataset

import stoker
from stoker.mapping import parts
from tests.support import wait_until

NUMBERS = Dataset.from_dict({"i": range(60)})


class Counted:
    """Notes each row that it maps in a file, and fails at row 40 while ``broken`` exists."""

    def __init__(self, folder):
        self.log, self.broken = str(folder / "log"), str(folder / "broken")

    def __call__(self, row):
        if row["i"] == 40 and os.path.exists(self.broken):
            raise KeyError("broken")
        with open(self.log, "a") as log:
            log.write(f"{row['i']}\n")
        return {"j": 2 * row["i"], "noise": np.random.random()}

    def taken(self):
        if not os.path.exists(self.log):
            return []
        with open(self.log) as log:
            rows = sorted(map(int, log))
        os.remove(self.log)
        return rows


@pytest.fixture
def counted(tmp_path, cut):
    cut(5)
    return Counted(tmp_path)


def interrupt(counted, dataset, **arguments):
    open(counted.broken, "w").close()
    with pytest.raises(KeyError, match="broken"):
        stoker.map(dataset, counted, num_proc=0, **arguments)
    os.remove(counted.broken)
    assert counted.taken() == list(range(40))


@pytest.mark.parametrize("place", ["output", "beside the input", "in memory"])
def test_the_same_call_goes_on_after_an_error_at_another_worker_count(place, counted, tmp_path):
    NUMBERS.save_to_disk(tmp_path / "input")
    dataset = Dataset.load_from_disk(tmp_path / "input") if place == "beside the input" else NUMBERS
    arguments = {"output": tmp_path / "out"} if place == "output" else {}
    np.random.seed(1)
    interrupt(counted, dataset, **arguments)
    result = stoker.map(dataset, counted, num_proc=2, **arguments)
    assert counted.taken() == list(range(40, 60))
    assert stoker.map(dataset, counted, num_proc=3, **arguments)["j"][59] == 118
    assert len(counted.taken()) == (60 if place == "in memory" else 0)
    np.random.seed(1)
    assert stoker.map(dataset, counted, load_from_cache_file=False, **arguments).to_list() == result.to_list()
    assert len(counted.taken()) == 60


def test_with_caching_off_nothing_is_reused_or_kept(counted, tmp_path, own_cache):
    NUMBERS.save_to_disk(tmp_path / "input")
    dataset = Dataset.load_from_disk(tmp_path / "input")
    datasets.disable_caching()
    try:
        interrupt(counted, dataset)
        stoker.map(dataset, counted)
    finally:
        datasets.enable_caching()
    assert len(counted.taken()) == 60
    assert list(own_cache.iterdir()) == list((tmp_path / "input").glob(".stoker")) == []


def test_damaged_files_and_a_torn_journal_are_redone(counted, tmp_path):
    out = tmp_path / "out"
    interrupt(counted, NUMBERS, output=out)
    chunks = sorted(out.glob(".stoker/*/chunk-*"))
    chunks[1].unlink()
    os.truncate(chunks[3], 100)
    with open(chunks[0].with_name("journal.jsonl"), "ab") as journal:
        journal.write(b'\0\0\n{"owner": 7, "rele')
    assert list(stoker.map(NUMBERS, counted, output=out)["j"]) == list(range(0, 120, 2))
    assert counted.taken() == [*range(5, 10), *range(15, 20), *range(40, 60)]
    os.truncate(next(out.glob(".stoker/*/part-*")), 100)
    assert list(stoker.map(NUMBERS, counted, output=out)["j"]) == list(range(0, 120, 2))
    assert len(Dataset.from_file(str(next(out.glob("part-*"))))) == 60


def test_a_folder_of_a_later_format_is_refused_by_name(counted, tmp_path):
    interrupt(counted, NUMBERS, output=tmp_path / "out")
    manifest = next(tmp_path.glob("out/.stoker/*/map.json"))
    manifest.write_text(json.dumps({"format": 2}))
    with pytest.raises(stoker.StateError, match="format 2"):
        stoker.map(NUMBERS, counted, output=tmp_path / "out")


def test_a_map_goes_on_after_writes_fail_for_lack_of_room(tmp_path, cut, monkeypatch):
    """A limit on the size of files stands in for a full disk: first for a chunk, then for the finished file."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # Python would leave cut files for every later import.
    cut(1)
    log = tmp_path / "log"

    def grow(batch):
        with open(log, "a") as file:
            file.write(f"{batch['i'][0]}\n")
        return {"v": [b"x" * (20_000 if i >= 40 else 100) for i in batch["i"]]}

    def run():
        return stoker.map(NUMBERS, grow, batched=True, batch_size=10, output=tmp_path / "out", num_proc=0)

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    for room in (100_000, 300_000):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
        try:
            with pytest.raises(OSError, match="File too large") as caught:
                run()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
        assert "no room" in str(getattr(caught.value, "__notes__", ""))
    assert [len(value) for value in run()["v"]] == [100] * 40 + [20_000] * 20
    assert log.read_text().split() == ["0", "10", "20", "30", "40", "40", "50"]


def test_a_function_that_returns_none_runs_at_every_call(tmp_path):
    log = tmp_path / "log"

    def note(row):
        with open(log, "a") as file:
            file.write("x")

    for _ in range(2):
        assert stoker.map(NUMBERS, note, output=tmp_path / "out") is NUMBERS
    assert len(log.read_text()) == 120


def test_skipped_rows_are_never_passed_off_as_a_whole_result(counted, tmp_path):
    out = tmp_path / "out"
    interrupt(counted, NUMBERS, output=out)
    open(counted.broken, "w").close()
    for words in ("Skipped sample 40", "1 row.* skipped"):
        with pytest.warns(stoker.StokerWarning, match=words):
            assert len(stoker.map(NUMBERS, counted, output=out, on_error="skip")) == 59
    assert counted.taken() == list(range(41, 60))
    os.remove(counted.broken)
    assert len(stoker.map(NUMBERS, counted, output=out)) == 60


def test_the_last_row_that_is_left_may_be_skipped(counted, tmp_path):
    dataset = NUMBERS.select(range(41))
    interrupt(counted, dataset, output=tmp_path / "out")
    open(counted.broken, "w").close()
    with pytest.warns(stoker.StokerWarning, match="Skipped sample 40"):
        assert len(stoker.map(dataset, counted, output=tmp_path / "out", on_error="skip")) == 40


def test_reusing_a_result_spares_what_datasets_has_made_from_it(tmp_path):
    shuffled = stoker.map(NUMBERS, output=tmp_path / "out", num_proc=0).shuffle(0)
    stoker.map(NUMBERS, output=tmp_path / "out", num_proc=0)
    assert pickle.loads(pickle.dumps(shuffled)).to_list() == NUMBERS.shuffle(0).to_list()


def test_many_chunks_are_merged_into_few_files(tmp_path, cut, monkeypatch):
    cut(1)
    monkeypatch.setattr(parts, "_TRIVIAL_BYTES", 0)
    assert len(stoker.map(NUMBERS, output=tmp_path / "kept", num_proc="auto").cache_files) == 60
    monkeypatch.setattr(parts, "_MOST_PIECES", 8)
    monkeypatch.setattr(parts, "_PART_BYTES", 10_000)
    merged = stoker.map(NUMBERS, output=tmp_path / "merged")
    assert 1 < len(merged.cache_files) < 8
    assert merged.to_list() == NUMBERS.to_list()
    assert len(list(tmp_path.glob("merged/.stoker/*/*.arrow"))) == len(merged.cache_files)


RANK = """
import os, sys, time
import stoker

def double(i):
    with open("log", "a") as log:
        log.write(f"{i} {os.environ['NAME']}\\n")
    time.sleep(0.005)
    while os.path.exists(f"hold-{os.environ['NAME']}") and i >= int(os.environ["HOLD"]):
        time.sleep(0.01)
    return 2 * i

result = stoker.map(range(400), double, output="out", num_proc=2, progress=False)
assert result == list(range(0, 800, 2))
"""


def start(folder, name, hold=0):
    if not (folder / "rank.py").exists():  # A rank that is starting would read it empty while it is rewritten.
        (folder / "rank.py").write_text(RANK)
    environment = {**os.environ, "NAME": name, "HOLD": str(hold)}
    return subprocess.Popen([sys.executable, "rank.py"], cwd=folder, env=environment, start_new_session=True)


def mapped_by(folder, name):
    lines = (folder / "log").read_text().splitlines() if (folder / "log").exists() else []
    return [int(line.split()[0]) for line in lines if line.endswith(name)]


def kill(process):
    tree = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal.SIGKILL)
    process.wait()
    wait_until(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in tree))


def test_after_a_kill_near_the_end_little_is_left_to_do(tmp_path):
    (tmp_path / "hold-first").touch()
    first = start(tmp_path, "first", hold=360)
    try:
        wait_until(lambda: sum(row >= 360 for row in mapped_by(tmp_path, "first")) == 2, 60)
    finally:
        kill(first)
    assert start(tmp_path, "second").wait(60) == 0
    assert 40 <= len(mapped_by(tmp_path, "second")) < 80


def test_ranks_share_one_folder_and_take_over_from_one_that_dies(tmp_path):
    names = ("a", "b", "c")
    for name in names:
        (tmp_path / f"hold-{name}").touch()
    ranks = [start(tmp_path, name) for name in names]
    try:
        wait_until(lambda: all(mapped_by(tmp_path, name) for name in names), 60)
        for name in "ab":
            (tmp_path / f"hold-{name}").unlink()
        wait_until(lambda: len(mapped_by(tmp_path, "a") + mapped_by(tmp_path, "b")) > 390, 60)
        kill(ranks[2])
        assert [rank.wait(60) for rank in ranks[:2]] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    assert sorted(mapped_by(tmp_path, "a") + mapped_by(tmp_path, "b")) == list(range(400))


def test_the_only_copy_of_a_file_is_never_replaced(tmp_path):
    out = tmp_path / "out"
    stoker.map(NUMBERS, output=out, format="parquet", num_proc=0)
    shutil.rmtree(out / ".stoker")
    before = list(out.iterdir())
    for other in (NUMBERS.select([1]), NUMBERS.select([]), [1]):
        with pytest.raises(FileExistsError, match="no copy"):
            stoker.map(other, output=out, num_proc=0)
    assert list(out.iterdir()) == before

    NUMBERS.save_to_disk(tmp_path / "input")
    dataset = Dataset.load_from_disk(tmp_path / "input")
    with pytest.raises(ValueError, match="holds the input"):
        stoker.map(dataset, cache_file_name=dataset.cache_files[0]["filename"])


def test_a_map_that_writes_nothing_does_not_show_the_files_of_the_one_before(tmp_path):
    for dataset, function in ((NUMBERS.select([]), None), (NUMBERS, lambda _: None)):
        stoker.map(NUMBERS, output=tmp_path, num_proc=0)
        assert list(tmp_path.glob("part-*"))
        stoker.map(dataset, function, output=tmp_path, num_proc=0)
        assert not list(tmp_path.glob("part-*"))


def test_rows_whose_result_is_empty_are_kept_wherever_the_chunks_end(tmp_path, cut):
    cut(1, 5)
    expected = [{"j": i if i % 20 == 19 else None} for i in range(60)]
    sparse = stoker.map(NUMBERS, lambda row: {"j": row["i"]} if row["i"] % 20 == 19 else {}, remove_columns="i")
    assert sparse.to_list() == expected
    assert stoker.map(range(60), lambda i: {"j": i} if i % 20 == 19 else {}, output=tmp_path) == expected
    assert stoker.map(range(9), lambda _: {}, output=tmp_path, num_proc=0) == [{}] * 9
