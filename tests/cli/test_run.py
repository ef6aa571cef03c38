import argparse
import os
import signal
import subprocess
import sys

import pytest

from stoker.cli import run
from stoker.engine import options

STOKER = (sys.executable, "-m", "stoker", "run")
pytestmark = pytest.mark.timeout(300)

INTROSPECT = """
import sys
print(__name__, __file__, __spec__ and __spec__.name, sys.argv, sys.path, sys.flags, sys.stdout.write_through)
print(sorted({"numpy", "torch"} & set(sys.modules)), sys.stdin.read())
raise KeyError("the script's own")
"""

TRAIN = """
import os
os.environ["OMP_NUM_THREADS"] = "1"
import multiprocessing, sys
{first}
import torch

class Rows:
    def __len__(self):
        return 40
    def __getitem__(self, index):
        if index == 3:
            raise OSError("unreadable")
        return multiprocessing.current_process().name

def train(rank):
    names = list(torch.utils.data.DataLoader(Rows(), batch_size=None, num_workers=1))
    os.write(1, f"{{rank}} {{set(names)}} {{len(names)}} {{torch.get_num_threads()}}\\n".encode())

if __name__ == "__main__":
    train(os.environ.get("RANK", "main"))
    if "spawn" in sys.argv:
        torch.multiprocessing.spawn(train)
"""


def call(folder, *command, env=None):
    done = subprocess.run(
        command,
        cwd=folder,
        input="typed",
        capture_output=True,
        text=True,
        timeout=280,
        env={**os.environ, **(env or {})},
        start_new_session=True,
    )
    return done.returncode, done.stdout, done.stderr


@pytest.mark.parametrize("flags", [(), ("-u", "-O")])
@pytest.mark.parametrize("program", [("app/train.py",), ("-m", "app.train"), ("app",)])
def test_a_program_sees_and_fails_as_under_plain_python(tmp_path, flags, program):
    (tmp_path / "app").mkdir()
    for name in ("train.py", "__main__.py"):
        (tmp_path / "app" / name).write_text(INTROSPECT)
    arguments = (*program, "--workers", "x", "--t", "-m", "-h", "--", "a b")
    plain = call(tmp_path, sys.executable, *flags, *arguments)
    assert "the script's own" in plain[2]
    assert call(tmp_path, sys.executable, *flags, *STOKER[1:], "--retries", "1", *arguments) == plain


@pytest.mark.parametrize(("source", "code"), [("exit(7)", 7), ("import os; os.kill(os.getpid(), 15)", -signal.SIGTERM)])
def test_the_exit_status_is_the_scripts(tmp_path, source, code):
    (tmp_path / "train.py").write_text(source)
    assert call(tmp_path, *STOKER, "--", "train.py") == (code, "", "")


def test_an_existing_sitecustomize_still_runs_once(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("import sys; sys.runs = getattr(sys, 'runs', 0) + 1; OWN = 5")
    (tmp_path / "train.py").write_text("import sys; print(sys.runs); import sitecustomize; print(sitecustomize.OWN)")
    assert call(tmp_path, *STOKER, "train.py", env={"PYTHONPATH": str(tmp_path / "site")}) == (0, "1\n5\n", "")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "name the script"),
        (("missing.py",), "no script 'missing.py'"),
        (("no-such-launcher",), "nor a command"),
        (("--workers", "many", "train.py"), "a whole number or auto"),
        (("--memory-limit", "plenty", "train.py"), 'a size like "8GB"'),
        (("--worker-gpus", "--start", "fork", "train.py"), "needs a clean start"),
        (("--wrokers=2", "train.py"), "--wrokers"),
    ],
)
def test_a_bad_command_line_is_refused_before_the_script_runs(tmp_path, arguments, message):
    (tmp_path / "train.py").write_text("print('ran')")
    code, output, errors = call(tmp_path, *STOKER, *arguments)
    assert (code, output) == (2, "")
    assert message in errors
    assert "Traceback" not in errors


def test_every_engine_option_has_a_flag():
    parser = argparse.ArgumentParser()
    run.add_arguments(parser)
    assert all(f"--{name.replace('_', '-')}" in parser.format_help() for name in options.NAMES)


@pytest.mark.parametrize(
    ("first", "arguments", "ranks"),
    [("", ("train.py", "spawn"), ("main", "0")), ("import stoker.torch", ("--start", "clean", "train.py"), ("main",))],
)
def test_the_script_and_its_children_get_the_engine_and_its_options(tmp_path, first, arguments, ranks):
    (tmp_path / "train.py").write_text(TRAIN.format(first=first))
    code, output, errors = call(tmp_path, *STOKER, "--on-error", "skip", *arguments)
    assert code == 0, errors
    assert output.splitlines() == [f"{rank} {{'StokerWorker'}} 39 1" for rank in ranks]


@pytest.mark.parametrize("outer", ["torchrun", "stoker"])
def test_every_rank_of_torchrun_gets_the_engine(tmp_path, outer):
    (tmp_path / "train.py").write_text(TRAIN.format(first=""))
    # A rendezvous through a file opens no server.
    launch = ("--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1")
    launch += (f"--rdzv-endpoint={tmp_path / 'store'}",)
    if outer == "stoker":
        command = (*STOKER, "--on-error", "skip", "torchrun", *launch)
    else:
        command = (sys.executable, "-m", "torch.distributed.run", *launch, *STOKER[1:], "--on-error", "skip")
    code, output, errors = call(tmp_path, *command, "train.py", env={"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"})
    assert code == 0, errors
    assert sorted(output.splitlines()) == [f"{rank} {{'StokerWorker'}} 39 1" for rank in range(2)]
