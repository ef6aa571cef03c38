"""Run each library's trainer into each fault, in a session of its own, and describe what happened."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.reliability.probe import BAD_SAMPLE, WORKERS

LIBRARIES = ("torch", "Grain", "stoker")
START_SECONDS = 90
QUIET_SECONDS = 15
"""A trainer that gets no batch for this long after the fault counts as hanging."""
LINGER_SECONDS = 8
"""torch's workers look for their parent every 5 s."""
CONCURRENT = 4

PRIVATE_SHM = ("unshare", "--map-root-user", "--mount")


@dataclass(frozen=True)
class Fault:
    title: str
    probe: str
    send: signal.Signals | None = None
    setup: str = "true"
    prefix: tuple[str, ...] = ()


FAULTS = (
    Fault("A worker gets SIGKILL, once", "kill"),
    Fault("A sample hangs in C code", "hang"),
    Fault("Another thread holds a lock that samples need", "lock"),
    Fault("A sample always segfaults", "segfault"),
    Fault("A sample always calls `os._exit`", "exit"),
    Fault("A sample raises `ValueError`", "raise"),
    Fault("The trainer gets SIGKILL", "signal", signal.SIGKILL),
    Fault("The trainer gets SIGTERM", "signal", signal.SIGTERM),
    Fault("Ctrl-C", "signal", signal.SIGINT),
    Fault("`ulimit -n 256`, 600 batches kept", "descriptors", setup="ulimit -n 256"),
    Fault("64 MB `/dev/shm`, 84 MB batches", "shm", None, "mount -t tmpfs -o size=64m tmpfs /dev/shm", PRIVATE_SHM),
)


def wait_for(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


class Trial:
    def __init__(self, library: str, fault: Fault, folder: Path) -> None:
        self.fault, self.folder = fault, folder
        shell = ["sh", "-c", f'ulimit -c 0 && {fault.setup} && exec "$@"', "sh"]
        probe = [sys.executable, "-m", "benchmarks.reliability.probe", library, fault.probe, str(folder)]
        with (folder / "out").open("w") as out, (folder / "err").open("w") as err:
            self.trainer = subprocess.Popen(
                [*fault.prefix, *shell, *probe],
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )

    def read(self, name: str) -> str:
        return (self.folder / name).read_text(errors="replace")

    def members(self) -> list[psutil.Process]:
        """The live processes of the trainer's session, orphans included."""
        found = []
        for pid in psutil.pids():
            with contextlib.suppress(OSError, psutil.Error):
                if os.getsid(pid) == self.trainer.pid and (each := psutil.Process(pid)).status() != "zombie":
                    found.append(each)
        return found

    def ended(self) -> bool:
        return self.trainer.poll() is not None

    def begun(self) -> bool:
        if self.fault.probe in ("signal", "descriptors"):
            return self.read("out").count("batch\n") >= 2 * WORKERS
        return (self.folder / "fault").exists() or bool(self.read("out") or "Traceback" in self.read("err"))

    def observe(self) -> str:
        if not wait_for(lambda: self.ended() or self.begun(), START_SECONDS):
            return f"no batch in {START_SECONDS} s"
        return self.after_signal(self.fault.send) if self.fault.send else self.after_fault()

    def after_signal(self, number: signal.Signals) -> str:
        if self.ended():
            return "failed before the signal"
        # A terminal signals its foreground process group.
        (os.killpg if number == signal.SIGINT else os.kill)(self.trainer.pid, number)
        if not wait_for(self.ended, QUIET_SECONDS):
            return f"still running after {QUIET_SECONDS} s"
        if wait_for(lambda: not self.members(), 2):
            left = "no process left"
        elif wait_for(lambda: not self.members(), LINGER_SECONDS - 2):
            left = f"processes linger for 2 to {LINGER_SECONDS} s"
        else:
            left = f"{len(self.members())} processes left after {LINGER_SECONDS} s"
        tracebacks = self.read("err").count("Traceback (most recent call last)")
        return left + (f"; {tracebacks} traceback{'s' * (tracebacks != 1)}" if number == signal.SIGINT else "")

    def after_fault(self) -> str:
        log = None
        while not self.ended() and log != (log := self.read("out")):
            wait_for(lambda log=log: self.ended() or self.read("out") != log, QUIET_SECONDS)
        last, errors = (self.read("out").splitlines() or [""])[-1], self.read("err")
        warned = "StokerWarning" in errors
        if last.startswith("end"):
            outcome = "finishes with every sample" if last == "end True" else "**ends early without an error**"
            outcome += ", and warns" * warned
        elif last.startswith("error"):
            outcome = f"raises `{last.split()[1]}`{self.clues(last)}"
        elif self.ended():
            return f"the trainer dies (status {self.trainer.returncode})"
        elif warned:
            return f"waits, and warns{self.clues(errors)}"
        else:
            return f"hangs ({QUIET_SECONDS} s without a batch){', after a traceback' * ('Traceback' in errors)}"
        return outcome if self.ended() else f"{outcome}; the trainer does not exit"

    def clues(self, text: str) -> str:
        named = bool(re.search(rf"(sample|index|key|record)\W+{BAD_SAMPLE}\b", text, re.IGNORECASE))
        given = ["the sample"] * named + ["the stack"] * ("in misbehave" in text)
        return f" with {' and '.join(given)}" if given else ""

    def close(self) -> None:
        """Resource trackers go last and by themselves, so that they can still unlink shared memory."""
        for process in self.members():
            with contextlib.suppress(psutil.Error):
                if "resource_tracker" not in " ".join(process.cmdline()):
                    process.kill()
        self.trainer.wait()
        wait_for(lambda: not self.members(), 3)
        for process in self.members():
            with contextlib.suppress(psutil.Error):
                process.kill()


def permitted(fault: Fault) -> bool:
    command = [*fault.prefix, "sh", "-c", fault.setup]
    return bool(shutil.which(command[0])) and not subprocess.run(command, capture_output=True).returncode


def measure(library: str, fault: Fault) -> str:
    if not permitted(fault):
        return "not measured: the setup is not permitted here"
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Trial(library, fault, Path(folder))) as trial:
        return trial.observe()


def table(small: bool) -> str:
    """A small run tries the peers on the first fault only."""
    with ThreadPoolExecutor(CONCURRENT) as threads:
        cells = {
            (fault, library): threads.submit(measure, library, fault)
            for fault in FAULTS
            for library in (LIBRARIES[-1:] if small and fault != FAULTS[0] else LIBRARIES)
        }
    lines = [f"| fault | {' | '.join(LIBRARIES)} |", "|---" * (1 + len(LIBRARIES)) + "|"]
    for fault in FAULTS:
        row = [cells[fault, library].result() if (fault, library) in cells else "-" for library in LIBRARIES]
        lines.append(f"| {fault.title} | {' | '.join(row)} |")
    return "\n".join(lines)
