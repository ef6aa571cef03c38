import json
import os
import signal
import subprocess
import sys
import textwrap

import psutil
import pytest

from stoker.cli.main import main
from stoker.explain import machine
from stoker.system import limits
from tests.support import wait_until
from tests.system import nvml_stand_in

OF_THE_MACHINE = {"cpu-throttled", "power-saving", "low-memory", "small-shm", "few-descriptors", "gpu-context"}
OF_SPEED = {"too-many-workers", "kernel-time", "io-contention", "slow-step"}


def doctor(folder, source, *options, env=None, arguments=()):
    """The finished process and its JSON report."""
    command = [sys.executable, "-m", "stoker", "doctor", "--json", "r.json", "--html", "r.html", *options]
    if source is not None:
        (folder / "train.py").write_text(textwrap.dedent(source))
        command += ["train.py", *arguments]
    (folder / "tmp").mkdir()
    environment = {**os.environ, "TMPDIR": str(folder / "tmp"), **(env or {})}
    done = subprocess.run(
        command, cwd=folder, capture_output=True, text=True, timeout=100, env=environment, start_new_session=True
    )
    assert (folder / "r.json").exists(), done.stderr
    assert not list(folder.glob("tmp/stoker-doctor-*"))
    return done, json.loads((folder / "r.json").read_text())


def codes(report):
    return {each["code"] for each in report["findings"]} - OF_THE_MACHINE - OF_SPEED


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("cramped", [True, False])
def test_the_machine_is_described_and_its_faults_are_found(tmp_path, monkeypatch, capsys, cramped):
    kernel = {
        "proc/self/cgroup": "0::/",
        "proc/self/mountinfo": "30 20 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw",
        "proc/meminfo": f"MemTotal: {64 << 20} kB\nMemAvailable: {(1 if cramped else 32) << 20} kB",
        "sys/fs/cgroup/cpu.max": "50000 100000",
        "sys/fs/cgroup/cpu.stat": f"nr_periods 100\nnr_throttled {60 * cramped}",
        f"sys/devices/system/cpu/cpu{min(limits.allowed_cpus())}/cpufreq/scaling_governor": (
            "powersave" if cramped else "performance"
        ),
    }
    for name, text in kernel.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    blocks = 16384 if cramped else 1 << 21
    monkeypatch.setattr(machine, "ROOT", str(tmp_path))
    monkeypatch.setattr(os, "statvfs", lambda _: os.statvfs_result((4096, 4096, blocks, blocks, blocks, *[0] * 5)))
    monkeypatch.setattr("resource.getrlimit", lambda _: (1024 if cramped else 65536, 65536))
    assert main(["doctor", "--json", str(tmp_path / "r.json")]) == 0
    report, text = json.loads((tmp_path / "r.json").read_text()), capsys.readouterr().out
    found = {each["code"] for each in report["findings"]} - {"gpu-context"}
    assert found == (OF_THE_MACHINE - {"gpu-context"} if cramped else set())
    assert (report["machine"]["usable_cores"], report["machine"]["shm_bytes"]) == (0.5, blocks * 4096)
    assert all(word in text for word in ("a quota of 0.5", "free of 64.0 GiB", *found))


def test_each_gpus_holders_are_listed_and_a_stray_one_is_found(tmp_path):
    env = nvml_stand_in.build(tmp_path)
    nvml_stand_in.describe(tmp_path, {4000001: 9 << 30, 4000002: 550 << 20}, {4000002: 9 << 30})
    done, report = doctor(tmp_path, None, env=env)
    assert [len(gpu["holders"]) for gpu in report["machine"]["gpus"]] == [2, 1]
    assert "pid 4000002 works on GPU 1 and holds 550.0 MiB on GPU 0" in done.stdout


@pytest.mark.parametrize(
    "arguments", [["--batches", "-1"], ["--timeout", "nan"], ["--timeout", "soon"], ["no_such_script.py"]]
)
def test_bad_arguments_are_refused(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["doctor", *arguments])
    assert arguments[-1] in capsys.readouterr().err


LOADERS = """
    import os, random, sys, time, weakref
    assert "numpy" not in sys.modules and sys.argv[1:] == ["--json", "its own"]
    import numpy as np
    import torch
    from torch.utils.data import *

    class Rows(Dataset):
        def __len__(self):
            return 24
        def __getitem__(self, index):
            time.sleep(0.3 * (index == 7 and type(self) is Healthy))
            return torch.tensor([index, self.draw()])
        def draw(self):
            return random.random()

    class Healthy(Rows): pass
    class Inline(Rows): pass
    class Nested(Rows):
        def __getitem__(self, indices):
            return torch.tensor(indices)
    class Ordered(Rows): pass
    class Holding(Rows):
        def __init__(self):
            self.rng, self.file = np.random.default_rng(0), open(__file__)
            self.names = [f"{index:0150d}" for index in range(200_000)]
        def draw(self):
            return self.rng.random() + len(self.names) + self.file.tell()
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(range(24))

    def epochs(loader, count=1):
        return [batch.tolist() for _ in range(count) for batch in loader]

    torch.manual_seed(0)
    loader = DataLoader(Healthy(), 4, True, num_workers=2, persistent_workers=True)
    print(epochs(loader, 2), type(iter(loader)).__name__, loader.worker_init_fn, torch.rand(1).item(), flush=True)
    if "PLAIN" in os.environ:
        sys.exit()
    epochs(DataLoader(Inline(), 4))
    epochs(DataLoader(Nested(), 2, sampler=BatchSampler(range(24), 4, False)))
    epochs(DataLoader(Ordered(), 4, sampler=DistributedSampler(Ordered(), 2, 0)), 2)
    epochs(DataLoader(Holding(), 4, num_workers=2))
    epochs(DataLoader(Stream(), 4, num_workers=2))
    import stoker.torch
    epochs(stoker.torch.DataLoader(Stream(), 4, num_workers=2))
    for kind, count in [(DataLoader, 0), (DataLoader, 1), (stoker.torch.DataLoader, 1)]:
        rows = Rows()
        alive = weakref.ref(rows)
        epochs(kind(rows, 4, num_workers=count))
        del rows
        assert alive() is None, (kind, count)
    raise ValueError("its own <b>error</b>")
    """


def test_torchs_own_loaders_are_examined_unchanged_and_a_failure_keeps_its_traceback(tmp_path):
    done, report = doctor(tmp_path, LOADERS, arguments=["--json", "its own"])
    assert done.returncode == 1
    assert done.stderr.rstrip().endswith("ValueError: its own <b>error</b>")
    assert {each["name"]: codes(each) for each in report["loaders"]} == {
        "torch's loader of Healthy": set(),
        "torch's loader of Inline": set(),
        "torch's loader of Nested": {"nested-batch-sampler"},
        "torch's loader of Ordered": {"epoch-not-set"},
        "torch's loader of Holding": {"repeated-generator", "fork-unsafe-handle", "memory-copied"},
        "torch's loader of Stream": {"repeated-stream"},
        "stoker's loader of Stream": {"repeated-stream"},
        "torch's loader of Rows": set(),
        "torch's loader of Rows (2)": set(),
        "stoker's loader of Rows": set(),
    }
    healthy, inline = report["loaders"][:2]
    assert (healthy["batches"], healthy["workers"], healthy["verdict"]) == (12, 2, "io")
    assert healthy["threads_per_worker"] == 1
    assert (healthy["slowest"][0][1], len(healthy["processes"])) == ("sample 7", 3)
    assert healthy["seconds"]["fetch"] >= 0.6 and inline["seconds"]["collate"] > 0
    page = (tmp_path / "r.html").read_text()
    assert page.count("Worker timeline") == 10
    assert page.index("Each step loads many batches") < page.index("Machine")
    command = [sys.executable, "train.py", "--json", "its own"]
    plain = subprocess.run(command, cwd=tmp_path, env={**os.environ, "PLAIN": "1"}, capture_output=True, text=True)
    assert plain.stdout.splitlines() == done.stdout.splitlines()[:1]


def test_a_script_is_ended_after_its_first_batches_with_spawned_workers_too(tmp_path):
    source = """
        import numpy as np
        from torch.utils.data import DataLoader, DistributedSampler

        class Rows:
            def __init__(self):
                self.table = np.zeros((5000, 1000))
            def __len__(self):
                return len(self.table)
            def __getitem__(self, index):
                return self.table[index]

        if __name__ == "__main__":
            rows = Rows()
            sampler = DistributedSampler(rows, 2, 0)
            try:
                for batch in DataLoader(rows, sampler=sampler, num_workers=1, multiprocessing_context="spawn"):
                    print("step")
            finally:
                print("saving a half-trained model")
        """
    done, report = doctor(tmp_path, source, "--batches", "10")
    (loader,) = report["loaders"]
    assert (done.returncode, done.stdout.count("step\n"), "half-trained" in done.stdout) == (0, 10, False)
    assert (loader["start"], codes(report)) == ("spawn", {"epoch-not-set", "memory-copied"})
    assert loader["seconds"]["fetch"] > 0
    wait_until(lambda: gone(loader["processes"][1]["pid"]))


HANGING = """
    import os, threading
    {imports}

    class Rows:
        def __len__(self):
            return 8
        def __getitem__(self, index):
            if index == 3:
                print(os.getpid(), flush=True)
                threading.Event().wait()  # <b>stuck</b>
            return index

    for batch in {loader}:
        pass
    """


@pytest.mark.parametrize(
    ("imports", "loader"),
    [
        ("from torch.utils.data import DataLoader", "DataLoader(Rows(), num_workers=1)"),
        ("import stoker", "stoker.Loader(Rows(), workers=1)"),
    ],
    ids=["torch", "stoker"],
)
def test_a_hang_shows_the_workers_stacks_and_ends_them(tmp_path, imports, loader):
    done, report = doctor(tmp_path, HANGING.format(imports=imports, loader=loader), "--timeout", "2")
    script, worker = report["stacks"].values()
    assert (done.returncode, codes(report)) == (124, {"hang"})
    assert loader in script
    assert "in __getitem__\n    threading.Event().wait()" in worker
    assert "<b>stuck</b>" in done.stdout and "&lt;b&gt;stuck" in (tmp_path / "r.html").read_text()
    wait_until(lambda: gone(int(done.stdout.split()[0])))


def test_a_script_that_crashes_keeps_its_signal_and_leaves_no_folder(tmp_path):
    (tmp_path / "train.py").write_text("import os; os.kill(os.getpid(), 9)")
    command = [sys.executable, "-m", "stoker", "doctor", "train.py"]
    done = subprocess.run(command, cwd=tmp_path, env={**os.environ, "TMPDIR": str(tmp_path)}, capture_output=True)
    assert (done.returncode, list(tmp_path.glob("stoker-doctor-*"))) == (-signal.SIGKILL, [])


def test_outside_a_loader_computing_is_no_hang_and_doing_nothing_is(tmp_path):
    source = """
        import threading, time
        until = time.monotonic() + 1.5
        while time.monotonic() < until:
            pass
        threading.Event().wait()
        """
    done, report = doctor(tmp_path, source, "--timeout", "1")
    assert (done.returncode, report["loaders"]) == (124, [])
    assert "threading.Event().wait()" in report["stacks"]["the script"]
    assert "It used no loader" in done.stdout


def test_a_script_that_hangs_with_the_gil_is_reported_from_outside(tmp_path):
    source = """
        import ctypes, subprocess
        print(subprocess.Popen(["sleep", "100"]).pid, flush=True)
        ctypes.PyDLL(None).sleep(100)
        """
    done, report = doctor(tmp_path, source, "--timeout", "0.5")
    assert (done.returncode, codes(report)) == (-signal.SIGKILL, {"hang"})
    assert report["stacks"]["the script"].splitlines()[1:] == ["    ctypes.PyDLL(None).sleep(100)"]
    wait_until(lambda: gone(int(done.stdout.split()[0])))


def test_grains_own_loader_is_watched_from_outside_and_its_workers_tell_their_stacks(tmp_path):
    source = """
        import gc, threading, time
        import grain
        from absl import flags
        from stoker.cli.doctor.hangs import HangDetector

        class Rows:
            def __len__(self):
                return 30
            def __getitem__(self, index):
                return time.sleep(0.03) or index

        class Stuck(Rows):
            def __getitem__(self, index):
                return threading.Event().wait() if index == 12 else time.sleep(0.05) or index

        if __name__ == "__main__":
            flags.FLAGS(["train"])
            options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=1)
            sampler = grain.samplers.SequentialSampler(30)
            list(grain.DataLoader(data_source=Rows(), sampler=sampler, worker_count=0, read_options=options))
            batches = iter(grain.DataLoader(data_source=Stuck(), sampler=sampler, worker_count=1))
            print([next(batches) for _ in range(12)])
            # A timeout long enough for a worker to start on a loaded machine would be too long to wait for.
            next(each for each in gc.get_objects() if type(each) is HangDetector)._inside(True)
        """
    done, report = doctor(tmp_path, source)
    loader = report["loaders"][0]
    assert (done.returncode, loader["batches"], loader["verdict"]) == (124, 30, "io")
    assert "in __getitem__" in report["stacks"]["worker 0 of Grain's loader (2)"]


@pytest.mark.parametrize("options", ["", "num_workers=1", "num_workers=1, multiprocessing_context='spawn'"])
def test_the_slow_function_of_torchs_own_loader_is_named(tmp_path, options):
    done, report = doctor(
        tmp_path,
        f"""
        import time
        from torch.utils.data import DataLoader

        def download():
            time.sleep(0.03)

        class Rows:
            def __len__(self):
                return 24

            def __getitem__(self, index):
                download()
                return index

        if __name__ == "__main__":
            list(DataLoader(Rows(), 4, {options}))
        """,
    )
    assert report["loaders"][0]["functions"][0]["name"] == "download"
    assert "download (train.py:5)" in done.stdout + done.stderr
    assert "Flame graph" in (tmp_path / "r.html").read_text()
