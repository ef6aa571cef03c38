import json
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest

from stoker.cli.main import main


def tune(directory: Path, source: str, *flags: str, target: str = "job.py:make") -> subprocess.CompletedProcess[str]:
    (directory / "job.py").write_text(textwrap.dedent(source))
    command = [sys.executable, "-m", "stoker", "tune", target, "--batches", "8", *flags]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=100)


def test_a_torch_loader_is_swept_over_workers_and_threads(tmp_path: Path) -> None:
    source = """
        import torch
        print("noise at import")

        class Data:
            def __len__(self): return 1000
            def __getitem__(self, index):
                if info := torch.utils.data.get_worker_info():
                    open(f"seen-{info.num_workers}x{torch.get_num_threads()}", "w").close()
                return index

        def make():
            print("noise in a trial")
            return torch.utils.data.DataLoader(Data())
    """
    done = tune(tmp_path, source, "--workers", "0,2", "--threads", "1,2", "--json")
    report = json.loads(done.stdout)
    assert [(row["workers"], row["threads"]) for row in report["results"]] == [(0, None), (2, 1), (2, 2)]
    assert all(len(row["trials"]) == 2 and row["memory_bytes"] > 0 for row in report["results"])
    assert report["paste"].startswith(f"num_workers={report['best']['workers']}")
    assert sorted(path.name for path in tmp_path.glob("seen-*")) == ["seen-2x1", "seen-2x2"]


def test_a_grain_loader_is_timed_with_its_workers(tmp_path: Path) -> None:
    pytest.importorskip("grain")
    source = """
        import grain

        def make():
            sampler = grain.samplers.IndexSampler(50, grain.sharding.NoSharding())
            return grain.DataLoader(data_source=list(range(50)), sampler=sampler)
    """
    (tmp_path / "job.py").write_text(textwrap.dedent(source))
    # One trial rather than a sweep, since each of Grain's workers takes seconds to start.
    trial = "from stoker.cli.tune.trial import *; print(run_trial(TrialOptions('job:make', 4, 1), Setting(1)).kind)"
    assert subprocess.check_output([sys.executable, "-c", trial], cwd=tmp_path, text=True) == "grain\n"


@pytest.mark.parametrize("start", [[], ["--spawn"]])
def test_ranks_run_together_and_the_table_ends_in_the_line_to_paste(tmp_path: Path, start: list[str]) -> None:
    source = """
        import os
        def make(workers):
            open(f"rank-{os.getpid()}", "w").close()
            return [1, 2, 3]
    """
    done = tune(tmp_path, source, "--workers", "2", "--ranks", "2", "--step-ms", "1", *start)
    assert done.stdout.split()[:5] == ["workers", "threads", "batches/s", "waiting", "memory"]
    assert done.stdout.split()[-1] == "workers=2"
    assert len(list(tmp_path.glob("rank-*"))) == 3 * 2


@pytest.mark.parametrize(
    ("target", "source", "message"),
    [
        ("job.py", "", "job.py iterated over no loader"),
        ("gone.py", "", "there is no script 'gone.py'. Name a script, pkg.module:make_loader or file.py:make_loader"),
        ("gone.py:make", "", "there is no file gone.py"),
        ("gone.module:make", "", "cannot import gone.module"),
        ("job:make", "def other(): ...", "job has no function 'make'. It has: other"),
        ("job:make", "import gone", "No module named 'gone'"),
        ("job:make", "def make(a, b): ...", "it requires: a, b"),
        ("job:make", "def make(): ...", "return a loader, but got NoneType"),
        ("job:make", "def make(): return [1]", "Give the function a worker count"),
        ("job:make", "def make(n): return []", "the loader gave no batch"),
        ("job:make", "def make(): 1 / 0", 'job.py", line 1, in make'),
        ("job:make", "def make(n): yield 1 / 0", "the loader raised"),
        ("job:make", "import os\ndef make(): os._exit(3)", "died with exit code 3"),
    ],
)
def test_a_bad_target_gets_a_clear_message(tmp_path: Path, target: str, source: str, message: str) -> None:
    done = tune(tmp_path, source, target=target)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith("stoker tune: ")
    assert message in done.stderr


def test_a_setting_that_hangs_is_reported_and_its_processes_are_ended(tmp_path: Path) -> None:
    source = """
        import os, time
        def make(workers):
            if workers == 2:
                if child := os.fork():
                    open(f"child-{child}", "w").close()
                time.sleep(90)
            return [1]
    """
    report = json.loads(tune(tmp_path, source, "--workers", "1,2", "--timeout", "2", "--json").stdout)
    assert report["best"]["workers"] == 1
    assert any(warning.startswith("with 2 workers, no batch came for 2 s") for warning in report["warnings"])
    (child,) = (int(path.name.removeprefix("child-")) for path in tmp_path.glob("child-*"))
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize("flag", ["--workers=1,x", "--threads=0", "--ranks=0", "--step-ms=nan", "--batches=-1"])
def test_a_bad_flag_is_refused(flag: str, capsys: pytest.CaptureFixture[str]) -> None:
    with pytest.raises(SystemExit):
        main(["tune", "job:make", flag])
    assert f"{flag.partition('=')[0]}: expected" in capsys.readouterr().err


@pytest.mark.parametrize("words", [["--ran=0", "job:make"], ["job:make", "--ran=0"]])
def test_a_flag_may_be_abbreviated(words: list[str], capsys: pytest.CaptureFixture[str]) -> None:
    with pytest.raises(SystemExit):
        main(["tune", *words])
    assert "--ranks: expected" in capsys.readouterr().err


def test_a_function_takes_no_arguments_of_its_own(capsys: pytest.CaptureFixture[str]) -> None:
    with pytest.raises(SystemExit):
        main(["tune", "job:make", "extra"])
    assert "unrecognized arguments: extra" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("loader", "name"), [("stoker.Loader(Data())", "workers"), ("stoker.torch.DataLoader(Data())", "num_workers")]
)
def test_stokers_own_loaders_are_swept(tmp_path: Path, loader: str, name: str) -> None:
    source = f"""
        import multiprocessing, os, {loader.rpartition(".")[0]}

        class Data:
            def __len__(self): return 1000
            def __getitem__(self, index):
                if multiprocessing.current_process().name == "StokerWorker":
                    open("threads-" + os.environ["OMP_NUM_THREADS"], "w").close()
                return index

        def make():
            return {loader}
    """
    report = json.loads(tune(tmp_path, source, "--workers", "0,2", "--threads", "1,3", "--json").stdout)
    assert [(row["workers"], row["threads"]) for row in report["results"]] == [(0, None), (2, 1), (2, 3)]
    assert report["paste"].startswith(f"{name}={report['best']['workers']}")
    assert sorted(path.name for path in tmp_path.glob("threads-*")) == ["threads-1", "threads-3"]
