import gzip
import re
import runpy
import sys

import numpy as np
import pytest

from examples.graphsage.citations import CLASSES, generate
from tests.support import ROOT

EXAMPLE = ROOT / "examples" / "graphsage"
pytestmark = pytest.mark.filterwarnings("ignore::stoker.StokerWarning")


def accuracy(monkeypatch, capsys, *arguments):
    monkeypatch.syspath_prepend(EXAMPLE)
    monkeypatch.setattr(sys, "argv", ["train.py", "--batch-size", "256", "--hidden", "64", *map(str, arguments)])
    runpy.run_path(str(EXAMPLE / "train.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "hop 2" in printed
    return float(re.search(r"test accuracy (\S+)", printed)[1])


def test_graphsage_learns_the_planted_classes_from_neighbours(monkeypatch, capsys):
    small = ("--scale", 0.02, "--epochs", 4, "--max-batch-bytes", "1.5MB")
    assert accuracy(monkeypatch, capsys, *small, "--fanouts", 5, 5) > 0.55
    assert accuracy(monkeypatch, capsys, *small, "--fanouts", 0, 0) < 0.35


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
