"""``python -m benchmarks.gpu``, as far as it goes without a card."""

import os
import subprocess
import sys

import pytest

from benchmarks.gpu import __main__ as command
from benchmarks.gpu import tests as marked
from benchmarks.page import BLOCK
from tests.support import ROOT


def test_without_a_device_it_fails_and_writes_nothing(tmp_path):
    arguments = [sys.executable, "-m", "benchmarks.gpu", "--page", tmp_path / "gpu.md"]
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(arguments, cwd=ROOT, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout, list(tmp_path.iterdir())) == (1, "", [])
    assert "There is no usable GPU" in done.stderr


def test_a_part_that_hangs_or_fails_is_written_down_and_the_next_still_runs(tmp_path, monkeypatch):
    hang = "import subprocess; print('so far'); subprocess.run(['sleep', '60'], start_new_session=True)"
    programs, run = iter([hang, "raise SystemExit(3)", "print('figures')"]), command.run
    monkeypatch.setattr(command, "run", lambda _, *rest, **named: run(["-uSc", next(programs)], *rest, **named))
    monkeypatch.setattr(command, "find_card", lambda: "Some card")
    monkeypatch.setattr(command, "BUDGETS", {"tests": 1, "share": 30, "auto": 30})
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(sys, "argv", ["gpu", "--page", str(tmp_path / "gpu.md")])
    before = command.PAGE.read_text()
    assert command.main() == 1
    blocks = {each["command"].split()[-1]: each[0] for each in BLOCK.finditer((tmp_path / "gpu.md").read_text())}
    assert "so far\n\n**This part was ended" in blocks["tests"]
    assert "failed with status 3" in blocks["share"]
    assert "figures\n\nSome card" in blocks["auto"]
    assert blocks["resnet"] in before == command.PAGE.read_text()


@pytest.mark.parametrize(
    ("kind", "text", "is_excused"),
    [
        ("skipped", "needs a CUDA device", False),
        ("skipped", "needs two CUDA devices", True),
        ("skipped", "could not import 'grain': No module named 'grain'", True),
        ("error", "MissingExtra: This needs DGL, which is not installed.", True),
        ("failure", "ModuleNotFoundError: No module named 'jax.gone'", False),
        ("failure", "ModuleNotFoundError: No module named 'script'", False),
    ],
)
def test_only_a_missing_package_or_second_card_excuses_a_test(monkeypatch, kind, text, is_excused):
    monkeypatch.setattr(marked, "find_spec", lambda name: name == "jax")
    assert ("failed" not in marked.judge(kind, text, "cuda")) == is_excused
