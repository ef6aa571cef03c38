import gzip
import re
import runpy
import sys

import numpy as np
import pytest

from examples.graphsage.citations import CLASSES, generate
from tests.support import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::stoker.StokerWarning")


def accuracy(monkeypatch, capsys, *arguments, script="graphsage/train.py"):
    monkeypatch.syspath_prepend((ROOT / "examples" / script).parent)
    monkeypatch.setattr(sys, "argv", ["train.py", "--batch-size", "256", "--hidden", "64", *map(str, arguments)])
    runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
    printed = capsys.readouterr().out
    assert "hop 2" in printed
    return float(re.search(r"test accuracy ([\d.]+)", printed)[1])


def test_graphsage_learns_the_planted_classes_from_neighbours(monkeypatch, capsys):
    small = ("--scale", 0.02, "--epochs", 4, "--max-batch-bytes", "1.5MB")
    assert accuracy(monkeypatch, capsys, *small, "--fanouts", 5, 5) > 0.55
    assert accuracy(monkeypatch, capsys, *small, "--fanouts", 0, 0) < 0.35


def test_link_prediction_ranks_unseen_links_above_random_ones(monkeypatch, capsys, request):
    request.addfinalizer(lambda: sys.modules.pop("train", None))
    assert accuracy(monkeypatch, capsys, "--scale", 0.01, "--epochs", 1, script="graphsage/links.py") > 0.7


def test_heterogeneous_graphsage_learns_the_planted_classes_from_neighbours(monkeypatch, capsys):
    small, script = ("--scale", 0.001, "--classes", 8, "--epochs", 4, "--hidden", 16), "hetero_graphsage/train.py"
    assert accuracy(monkeypatch, capsys, *small, "--fanouts", 5, 3, script=script) > 0.7
    assert accuracy(monkeypatch, capsys, *small, "--fanouts", 0, 0, script=script) < 0.5


def test_it_trains_on_a_folder_in_ogbs_layout(monkeypatch, capsys, tmp_path):
    graph = generate(0.005)
    data = graph["node_data"]
    tables = {
        "raw/edge": np.c_[graph["src"], graph["dst"]],
        "raw/num-node-list": [graph["num_nodes"]],
        "raw/node-feat": data["feat"],
        "raw/node-label": data["label"],
        "split/time/train": np.flatnonzero(data["train_mask"]),
        "split/time/test": np.flatnonzero(data["test_mask"]),
    }
    for name, table in tables.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        with gzip.open(tmp_path / f"{name}.csv.gz", "wb", 1) as file:
            np.savetxt(file, table, "%g", ",")
    assert accuracy(monkeypatch, capsys, "--ogb", tmp_path, "--epochs", 8, "--fanouts", 5, 5) > 5 / CLASSES
