import math
import os
import re
import subprocess
import sys

import pytest

from stoker.cli.demo import data as demo_data
from stoker.cli.demo import stripes
from stoker.cli.demo.command import Result, compare
from stoker.cli.main import main
from stoker.errors import StokerError

ROW = re.compile(r"(\w+(?: \+ \w+| loop)?)\W+([\d,]+)\W+([\d.]+) s of ([\d.]+) s\W+([\d,]+) MB\W+([\d.]+)")


def test_every_loader_learns_the_same_and_no_data_is_left(tmp_path):
    small = ["--images", "60", "--epochs", "3", "--batch-size", "10", "--workers", "2"]
    done = subprocess.run(
        [sys.executable, "-m", "stoker", "demo", *small],
        env={**os.environ, "TMPDIR": str(tmp_path), "COLUMNS": "100", "TTY_COMPATIBLE": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    rows = {name: [float(n.replace(",", "")) for n in rest] for name, *rest in ROW.findall(done.stdout)}
    assert list(rows) == ["torch", "stoker", "stoker + Images"]
    for rate, waited, seconds, memory, loss in rows.values():
        assert rate > 0
        assert waited <= seconds
        assert memory > 50
        assert loss < 0.8 * math.log(len(demo_data.PHOTOGRAPHS))
    assert rows["stoker"][-1] == rows["torch"][-1]
    assert "equal at every step (18 compared)" in done.stdout
    assert rows["stoker + Images"][-1] == pytest.approx(rows["torch"][-1], abs=0.1)
    assert not list(tmp_path.glob("stoker-demo-*"))


def test_with_the_core_alone_a_plain_loop_and_stoker_learn_the_same(tmp_path):
    absent = ["torch", "torchvision", "lmdb", "PIL", "skimage", "sklearn", "simplejpeg", "llvmlite"]
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({absent}))")
    small = ["--images", "65", "--epochs", "4", "--batch-size", "10", "--workers", "2", "--seed", "-1"]
    done = subprocess.run(
        [sys.executable, "-m", "stoker", "demo", *small],
        env={
            **os.environ,
            "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path]),
            "TMPDIR": str(tmp_path),
            "COLUMNS": "100",
            "TTY_COMPATIBLE": "0",
        },
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    losses = {name: float(loss) for name, *_, loss in ROW.findall(done.stdout)}
    assert list(losses) == ["plain loop", "stoker"]
    assert 0 < losses["stoker"] == losses["plain loop"] < 0.8 * math.log(stripes.CLASSES)
    assert f"needs {', '.join(absent)}." in done.stdout
    assert not list(tmp_path.glob("stoker-demo-*"))


@pytest.mark.parametrize("losses", [[2.0, math.nextafter(1, 2), 0.5], [2.0]])
def test_a_loss_that_differs_or_is_missing_is_an_error_that_names_the_step(losses):
    with pytest.raises(StokerError, match="At step 2,"):
        compare(Result(1, 1, 0, 0, [2.0, 1.0, 0.5]), Result(2, 1, 0, 0, losses))


def test_one_missing_package_gives_the_short_demo_and_names_the_extra(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "skimage", None)
    assert main(["demo", "--images", "1", "--epochs", "1", "--workers", "1"]) == 0
    output = capsys.readouterr().out
    assert "plain loop" in output
    assert "needs skimage." in output
    assert "'demo' extra" in output


@pytest.mark.parametrize("flag", ["--images", "--epochs", "--batch-size", "--workers"])
def test_a_count_of_zero_is_refused_by_name(flag, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["demo", flag, "0"])
    assert f"argument {flag}: expected a whole number of at least 1" in capsys.readouterr().err
