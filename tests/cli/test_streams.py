"""The commands see a stream's two engines as one loader."""

import json
import subprocess
import sys

import pytest

import stoker.torch
from stoker.cli.tune import loaders
from tests.streams.corpus import write_corpus

SCRIPT = """
import json, stoker

def make(workers=1):
    stream = stoker.stream("shards").filter(lambda row: 1 / (row["id"] - 7)).map(dict)
    return {loader}

if __name__ == "__main__":
    loader = make()
    list(loader)
    json.dump(loader.report().to_dict(), open("own.json", "w"))
    {ending}
"""
NATIVE = 'stoker.Loader(stream, 20, workers=workers, on_error="skip")'
DROP_IN = '__import__("stoker.torch").torch.DataLoader(stream, 20, num_workers=workers, on_error="skip")'


def command(folder, loader, *words, ending=""):
    (folder / "shards").mkdir()
    write_corpus(folder / "shards", "jsonl")
    (folder / "train.py").write_text(SCRIPT.format(loader=loader, ending=ending))
    done = subprocess.run([sys.executable, "-m", "stoker", *words], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize(("loader", "ending"), [(NATIVE, "del loader"), (DROP_IN, "")], ids=["native", "drop-in"])
@pytest.mark.parametrize("words", [("doctor", "--json"), ("run", "--report")], ids=["doctor", "run"])
def test_a_stream_is_one_entry_with_the_loaders_own_report(tmp_path, words, loader, ending):
    text = command(tmp_path, loader, *words, "out.json", "train.py", ending=ending)
    (entry,) = json.loads((tmp_path / "out.json").read_text())["loaders"]
    own, shown = json.loads((tmp_path / "own.json").read_text()), entry.get("report", entry)
    assert "oader of Stream" in entry["name"] and text.count("oader of ") == 1
    assert (shown["batches"], shown["skips"]) == (own["batches"], 1)
    assert (shown["verdict"], shown["seconds"]) == (own["verdict"], own["seconds"])
    assert words[0] == "doctor" or "1 sample skipped" in text


def test_tune_does_not_warn_that_workers_repeat_a_stream():
    assert not loaders.streams_per_worker(stoker.torch.DataLoader(stoker.stream(range(8)), num_workers=2))
