import json
import os
import re
import subprocess
import sys

import pytest

from tests.support import ROOT

EXAMPLE = ROOT / "examples/dgl_memory"
NODES, BATCHES = 2000, 6

pytestmark = pytest.mark.timeout(300)


def python(folder, *arguments):
    environment = {**os.environ, "DGLBACKEND": "pytorch", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    folder = tmp_path_factory.mktemp("graph")
    printed = python(folder, EXAMPLE / "make_graph.py", "graph.bin", "--nodes", NODES)
    return folder, int(re.search(r"([\d,]+) edges", printed)[1].replace(",", ""))


def explain(folder, *flags):
    options = ["--pretend-gpu", "16GB", "--json", "report.json"]
    python(folder, "-m", "stoker", "explain", *options, EXAMPLE / "train.py", "graph.bin", "--batches", BATCHES, *flags)
    report = json.loads((folder / "report.json").read_text())
    return report, {int(step["code"][-1]): step for step in report["steps"] if re.search(r"# \d$", step["code"])}


def test_each_of_the_five_steps_moves_what_dgl_moves_and_batches_are_freed(graph):
    report, steps = explain(graph[0])
    moved = [0, 16 * graph[1], NODES * 128 * 4, 8 * 32 * BATCHES]
    assert [steps[number]["to_device"] for number in (1, 2, 3, 4)] == moved
    assert [steps[number]["live"] for number in (1, 2, 3, 4)] == moved
    (loop,) = report["loops"]
    assert (loop["passes"], report["findings"]) == (BATCHES, [])
    assert loop["to_device"] < 2048 < NODES * 128 * 4 / 2 < loop["live_peak"]
    assert any("graph structure (csc)" in name for each in report["alive"] for name in each["largest"])


def test_unread_features_cross_with_every_batch_and_a_kept_loss_keeps_the_blocks(graph):
    report, steps = explain(graph[0], "--lazy", "--leak")
    (loop,), (finding,) = report["loops"], report["findings"]
    assert 3 not in steps
    assert loop["to_device"] > NODES * 128 * 4 / 2
    assert loop["growth_per_pass"] > 8 * graph[1] / 2
    assert "`total` keeps the autograd graph" in finding["evidence"]
