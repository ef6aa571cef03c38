import json
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

DATA = """
import os, sys, time

class Data:
    def __len__(self): return 10**6  # No trial reaches a second epoch, with new workers.
    def __getitem__(self, index):
        open(f"pid-{os.getpid()}", "w").close()
        time.sleep(0.005)
        return index

with open("starts", "a") as starts:
    print(*sys.argv, __name__, file=starts)
print("noise")
"""


def tune(folder: Path, source: str, *words: str) -> subprocess.CompletedProcess[str]:
    (folder / "train.py").write_text(DATA + textwrap.dedent(source))
    command = [sys.executable, "-m", "stoker", "tune", "--batches", "8", "--threads", "1", "--json", *words]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=100)


@pytest.mark.parametrize(
    ("module", "loader", "kind"),
    [
        ("torch", "torch.utils.data.DataLoader(Data(), 4, num_workers=1, pin_memory=True)", "torch"),
        ("stoker.torch", "stoker.torch.DataLoader(Data(), 4, device='meta')", "stoker.torch"),
        ("stoker", "stoker.Loader(Data(), 4)", "stoker"),
    ],
)
def test_an_unchanged_script_runs_once_up_to_its_loader(tmp_path: Path, module: str, loader: str, kind: str) -> None:
    source = f"""
        import {module}
        if "torch" in sys.modules:  # A fork hangs in its first parallel region unless OpenMP's threads were ended.
            sys.modules["torch"].ones(1 << 20).sum()
        try:
            for batch in {loader}:
                open("trained", "w")
        finally:
            open("saved", "w")
    """
    done = tune(tmp_path, source, "--workers", "0,2", "train.py", "--workers", "7", "--s", "x")
    report = json.loads(done.stdout)
    assert (done.returncode, report["loader"], [row["workers"] for row in report["results"]]) == (0, kind, [0, 2])
    assert (tmp_path / "starts").read_text() == "train.py --workers 7 --s x __main__\n"
    assert len(list(tmp_path.glob("pid-*"))) == 3 * 1 + 2 * 2  # Three trials without workers, and two with two.
    assert not (tmp_path / "trained").exists() and not (tmp_path / "saved").exists()
    assert "noise" in done.stderr and "first iterated at train.py:" in done.stderr
    assert ("--spawn includes them" in done.stderr) == ("torch" in module)


@pytest.mark.parametrize("name", ["grain", "stoker.grain"])
def test_a_scripts_grain_loader_is_found(tmp_path: Path, name: str) -> None:
    pytest.importorskip("grain")
    source = f"""
        import grain, {name}
        sampler = grain.samplers.IndexSampler(50, grain.sharding.NoSharding())
        next(iter({name}.DataLoader(data_source=list(range(50)), sampler=sampler)))
    """
    assert json.loads(tune(tmp_path, source, "--workers", "0", "train.py").stdout)["loader"] == "grain"


@pytest.mark.parametrize(("flags", "starts"), [([], 1), (["--spawn"], 3)])
def test_a_later_loader_can_be_chosen(tmp_path: Path, flags: list[str], starts: int) -> None:
    source = """
        import stoker
        validation = stoker.Loader(range(4), workers=0)
        assert len(list(validation)) + len(list(validation)) == 8
        list(stoker.Loader(Data(), 4))
    """
    done = tune(tmp_path, source, "--loader", "2", "--workers", "0", *flags, "train.py")
    assert json.loads(done.stdout)["paste"] == "workers=0"
    assert len(list(tmp_path.glob("pid-*"))) == 3
    assert len((tmp_path / "starts").read_text().splitlines()) == starts


@pytest.mark.parametrize(("number", "size"), [(1, 8), (2, 4)])
def test_the_loader_of_lightnings_sanity_check_is_pointed_out(tmp_path: Path, number: int, size: int) -> None:
    pytest.importorskip("lightning")
    source = """
        import lightning, torch
        from torch.utils.data import DataLoader

        class Model(lightning.LightningModule):
            def training_step(self, batch): pass
            def validation_step(self, batch): pass
            def configure_optimizers(self): pass

        lightning.Trainer(accelerator="cpu", logger=False).fit(Model(), DataLoader(Data(), 4), DataLoader(Data(), 8))
    """
    done = tune(tmp_path, source, "--loader", str(number), "--workers", "0", "train.py")
    assert json.loads(done.stdout)["paste"] == "num_workers=0"
    assert f"a DataLoader with batch_size={size}," in done.stderr
    assert ("pass --loader 2." in done.stderr) == (number == 1)


@pytest.mark.parametrize(
    ("source", "flags", "code", "message"),
    [
        ("1 / 0", [], 1, "ZeroDivisionError"),
        ("1 / 0", ["--spawn"], 1, "train.py raised:"),
        ("sys.exit(3)", [], 3, "noise"),
        ("sys.exit(0)", ["--spawn"], 1, "iterated over no loader"),
        ("import stoker; list(stoker.Loader([1], workers=0))", ["--loader", "2"], 1, "iterated over 1 loader."),
        ("import stoker; list(stoker.Loader([1], transform=lambda x: 1 / 0))", [], 1, "tune: the loader raised"),
    ],
)
def test_a_script_that_cannot_be_tuned_says_why(
    tmp_path: Path, source: str, flags: list[str], code: int, message: str
) -> None:
    done = tune(tmp_path, source, *flags, "train.py")
    assert (done.returncode, done.stdout) == (code, "")
    assert message in done.stderr
