import json
import re

import numpy as np
import pytest

from examples.image_text_s3.make_shards import make_shards
from tests.streams.servers import KEY, OFFLINE, SECRET, s3_server
from tests.test_examples import python

STEPS, STOP = 20, 7
IN_TURN = """
import json, runpy, sys
for sys.argv[1:] in json.loads(sys.argv[1]):
    runpy.run_module("train", run_name="__main__")
    print("\\f")
"""


def losses_of(*runs):
    """In one process, since importing torch takes longer than a run."""
    commands = [list(map(str, ["--batch-size", 16, "--steps", STEPS, *run])) for run in runs]
    output = python("image_text_s3", "-c", IN_TURN, json.dumps(commands))
    assert SECRET not in output
    return [list(map(float, re.findall(r"16 pairs, loss ([\d.]+)", part))) for part in output.split("\f")[:-1]]


def test_the_program_learns_from_s3_and_resumes_to_the_losses_of_an_unbroken_run_from_disk(tmp_path, monkeypatch):
    keys = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_DEFAULT_REGION": "us-east-1"}
    for name, value in {**OFFLINE, **keys}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("AWS_PROFILE", raising=False)
    folder, checkpoint = tmp_path / "buckets/crawl/pairs", tmp_path / "clip.pt"
    make_shards(folder, shards=8, samples=24)
    with s3_server(tmp_path / "buckets") as s3:
        remote = ["s3://crawl/pairs/{00000..00007}.tar", "--endpoint", s3.url, "--checkpoint", checkpoint]
        first, rest, unbroken = losses_of(
            [*remote, "--cache", tmp_path / "one", "--steps", STOP], [*remote, "--cache", tmp_path / "other"], [folder]
        )
    assert (len(first), len(rest)) == (STOP, STEPS - STOP)
    assert first + rest == pytest.approx(unbroken, rel=1e-4)
    assert np.mean(rest[-3:]) < 0.6 * np.mean(first[:3])
    assert SECRET.encode() not in checkpoint.read_bytes()
