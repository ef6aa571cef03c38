import argparse
import json
import os
import re
import signal
import subprocess
import sys

import pytest

from stoker.cli import run
from stoker.engine import options

STOKER = (sys.executable, "-m", "stoker", "run")
NOTHING = "stoker: no loader was iterated, and the program never imported torch.\n"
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
TRAINED = "DataLoader of Rows: taken, 39 batches, 1 worker, 1 sample skipped."

MANY = """
import gc, multiprocessing, os, queue, threading, weakref
import numpy as np, torch
from torch.utils import data

class Rows:
    def __len__(self):
        return 4
    def __getitem__(self, index):
        return index

class Noisy(Rows):
    def __init__(self):
        self.generator = np.random.default_rng(0)
    def __getitem__(self, index):
        return self.generator.random() + sum(data.DataLoader(range(2), batch_size=None))

class Streaming(data.DataLoader):
    "As LitData's: it reaches torch's __iter__ from a generator, and makes the iterator itself."
    def __iter__(self):
        yield from super().__iter__()
    def _get_iterator(self):
        return data.dataloader._MultiProcessingDataLoaderIter(self)

class Wrapper(data.DataLoader):
    def __init__(self):
        pass
    def __iter__(self):
        return iter([1])

class Threads(multiprocessing.context.SpawnContext):
    "As MONAI's: threads and their queues pose as multiprocessing's, and its init function needs the worker's info."
    class Process(threading.Thread):
        pid = property(id)
    class Queue(queue.Queue):
        close = cancel_join_thread = lambda self: None

def where(_):
    return type(threading.current_thread()).__name__, data.get_worker_info().id

class Looped(Rows):
    pass

noisy = Noisy()
loader = data.DataLoader(noisy, num_workers=2)
loader.cycle, dataset = loader, weakref.ref(noisy)
list(loader), list(loader)
del loader, noisy
gc.collect(), gc.collect()
assert dataset() is None
list(Streaming(Noisy(), num_workers=1))
next(iter(Wrapper()))
for name, _ in data.DataLoader([threading.Lock()], num_workers=1, collate_fn=where, multiprocessing_context=Threads()):
    assert name == "Process"
data._utils.worker._worker_info = None
for _ in range(200):
    list(data.DataLoader(Looped(), 2))
kept = [data.DataLoader(Rows(), 4) for _ in range(100)]
for loader in kept:
    list(loader)
os.chdir("/")
"""

LOAD = """
import os, signal, sys, stoker
def load(name="Rows", workers=0):
    list(stoker.Loader(type(name, (list,), {})(range(6)), batch_size=2, workers=workers))
"""


def outcomes(errors):
    """The summary's line for each loader, without the place in the script."""
    return [re.sub(r" at \S+:\d+", "", line) for line in re.findall(r"(?m)^stoker(?:, rank \d+)?: \S.*", errors)]


def run_loading(folder, source, *flags, env=None):
    (folder / "train.py").write_text(LOAD + source)
    return call(folder, *STOKER, *flags, "train.py", env=env)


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
    assert call(tmp_path, sys.executable, *flags, *STOKER[1:], "--quiet", "--retries", "1", *arguments) == plain


@pytest.mark.parametrize(("source", "code"), [("exit(7)", 7), ("import os; os.kill(os.getpid(), 15)", -signal.SIGTERM)])
def test_the_exit_status_is_the_scripts(tmp_path, source, code):
    (tmp_path / "train.py").write_text(source)
    assert call(tmp_path, *STOKER, "--quiet", "--", "train.py") == (code, "", "")


def test_an_existing_sitecustomize_still_runs_once(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("import sys; sys.runs = getattr(sys, 'runs', 0) + 1; OWN = 5")
    (tmp_path / "train.py").write_text("import sys; print(sys.runs); import sitecustomize; print(sitecustomize.OWN)")
    path = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))
    assert call(tmp_path, *STOKER, "train.py", env={"PYTHONPATH": path}) == (0, "1\n5\n", NOTHING)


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
        (("--report", "train.py"), "a file for the report before the script"),
        (("--report", "missing/report.json", "train.py"), "a writable folder that exists"),
        (("--report", "report.csv", "train.py"), "must end in .html"),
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
    assert outcomes(errors) == [f"stoker: {TRAINED}"] * len(ranks)


@pytest.mark.parametrize("outer", ["torchrun", "stoker"])
def test_every_rank_of_torchrun_gets_the_engine(tmp_path, outer):
    (tmp_path / "train.py").write_text(TRAIN.format(first=""))
    # A rendezvous through a file opens no server.
    launch = ("--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1")
    launch += (f"--rdzv-endpoint={tmp_path / 'store'}",)
    flags = ("--on-error", "skip", "--report", "report.json")
    if outer == "stoker":
        command = (*STOKER, *flags, "torchrun", *launch)
    else:
        command = (sys.executable, "-m", "torch.distributed.run", *launch, *STOKER[1:], *flags)
    code, output, errors = call(tmp_path, *command, "train.py", env={"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"})
    assert code == 0, errors
    assert sorted(output.splitlines()) == [f"{rank} {{'StokerWorker'}} 39 1" for rank in range(2)]
    assert sorted(line for line in outcomes(errors) if "saved" not in line) == [
        f"stoker, rank {rank}: {TRAINED}" for rank in range(2)
    ]
    saved = {path.name: json.loads(path.read_text())["rank"] for path in tmp_path.glob("report*")}
    assert saved == {"report.json": 0, "report.rank1.json": 1}


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    folder = tmp_path_factory.mktemp("many")
    (folder / "train.py").write_text(MANY)
    code, output, errors = call(folder, *STOKER, "--report", "report.json", "train.py")
    assert (code, output) == (0, ""), errors
    return errors, json.loads((folder / "report.json").read_text())


def test_a_collected_loader_still_gives_its_verdict_and_findings_and_its_workers_say_nothing(many):
    errors, saved = many
    line = MANY.splitlines().index("list(loader), list(loader)") + 1
    assert (
        f"stoker: DataLoader of Noisy at train.py:{line}: taken, 8 batches, 2 workers.\nstoker:   Verdict: " in errors
    )
    report = saved["loaders"][0]["report"]
    assert (saved["version"], report["version"], report["batches"]) == (1, 1, 8)
    assert "repeated-generator" in [each["code"] for each in report["findings"]]
    assert all(f"stoker:   [{each['code']}] {each['title']}" in errors for each in report["findings"])
    assert "of range" not in errors


def test_a_loader_that_is_left_to_torch_is_said_to_be(many):
    errors, saved = many
    for name in ("Streaming of Noisy", "Wrapper"):
        assert f"stoker: {name}: not taken, because its class has an iterator of its own." in outcomes(errors)
    assert [each["taken"] for each in saved["loaders"][:5]] == [True, False, False, False, True]


def test_a_loader_whose_context_makes_threads_keeps_them(many):
    line = "stoker: DataLoader of list: not taken, because its multiprocessing_context makes threads of its own."
    assert line in outcomes(many[0])


def test_workers_are_advised_for_a_loader_that_has_none_and_is_waited_for(many):
    errors, saved = many
    advised = re.findall(r"stoker: (.*): taken.*\n.*Try --workers auto\.", errors)
    noisy, looped = saved["loaders"][0], saved["loaders"][4]
    assert noisy["name"] not in advised
    assert (looped["name"] in advised) == (looped["report"]["verdict"] in ("cpu", "io"))


def test_hundreds_of_loaders_take_a_few_lines_and_are_all_counted(many):
    errors, saved = many
    lines = outcomes(errors)
    assert "stoker: DataLoader of Looped: taken, 400 batches from 200 loaders, no workers." in lines
    assert len(lines) == 8
    assert "more loaders" in lines[-2]
    assert len(saved["loaders"]) == 21
    assert sum(each["count"] for each in saved["loaders"]) == 304
    assert sum(each["batches"] for each in saved["loaders"]) == 508


@pytest.mark.parametrize(
    ("ending", "code"), [("sys.exit(7)", 7), ("1 / 0", 1), ("signal.raise_signal(signal.SIGINT)", -signal.SIGINT)]
)
def test_a_script_that_fails_or_is_interrupted_ends_with_the_summary_and_its_own_status(tmp_path, ending, code):
    source = f"""
signal.signal(signal.SIGINT, signal.default_int_handler)
for batch in stoker.Loader(range(6), batch_size=2, workers=1):
    {ending}
"""
    status, _, errors = run_loading(tmp_path, source)
    assert (status, outcomes(errors)) == (code, ["stoker: Loader of range: taken, 1 batch, 1 worker."])
    assert errors.splitlines()[-1].startswith("stoker: ")


def test_a_child_speaks_only_of_loaders_of_its_own_and_overwrites_no_report(tmp_path):
    source = """
import multiprocessing, subprocess
load("Parent", workers=1)
if not os.fork():
    sys.exit()
os.wait()
subprocess.run([sys.executable, "-c", "pass"])
child = multiprocessing.get_context("fork").Process(target=load, args=["Child"])
child.start()
print(child.pid)
"""
    (tmp_path / "temporary").mkdir()
    _, pid, errors = run_loading(tmp_path, source, "--report", "a.txt", env={"TMPDIR": str(tmp_path / "temporary")})
    assert outcomes(errors) == [
        "stoker: Loader of Child: taken, 3 batches, no workers.",
        f"stoker: saved {tmp_path}/a.pid{int(pid)}.txt",
        "stoker: Loader of Parent: taken, 3 batches, 1 worker.",
        f"stoker: saved {tmp_path}/a.txt",
    ]
    assert (tmp_path / "a.txt").read_text().startswith("Loader of Parent")
    assert list((tmp_path / "temporary").iterdir()) == []


def test_a_name_stays_text_on_the_terminal_and_in_the_page(tmp_path):
    _, _, errors = run_loading(tmp_path, r"load('<b>\n\x1b[2J')", "--report", "report.html")
    assert outcomes(errors)[0] == r"stoker: Loader of <b>\n\x1b[2J: taken, 3 batches, no workers."
    page = (tmp_path / "report.html").read_text()
    assert "Loader of &lt;b&gt;" in page
    assert "Verdict: " in page


def test_a_quiet_run_still_saves_and_its_trace_has_every_loader_on_one_clock(tmp_path):
    assert run_loading(tmp_path, "load('A')\nload('B')", "--quiet", "--report", "a.trace.json") == (0, "", "")
    events = json.loads((tmp_path / "a.trace.json").read_text())["traceEvents"]
    names = {each["pid"]: each["args"]["name"].split()[2] for each in events if each["name"] == "process_name"}
    waits = sorted((each["ts"], names[each["pid"]]) for each in events if each["name"] == "wait")
    assert re.fullmatch("A+B+", "".join(name for _, name in waits))


def test_a_report_that_can_no_longer_be_written_is_said_and_leaves_the_status(tmp_path):
    (tmp_path / "out").mkdir()
    result = run_loading(tmp_path, "os.rmdir('out')", "--quiet", "--report", "out/a.json")
    assert result == (0, "", f"stoker: cannot write {tmp_path}/out/a.json: No such file or directory\n")
