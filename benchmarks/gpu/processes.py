"""Run an interpreter within a time limit."""

import subprocess
import sys
import tempfile
from contextlib import suppress
from typing import NamedTuple

import psutil

from benchmarks.harness import environment
from benchmarks.harness.remote import ROOT


class Done(NamedTuple):
    output: str
    errors: str
    failure: str
    """Empty after a success."""


def run(arguments: list[str], seconds: float, show_errors: bool = False) -> Done:
    # Files, since an orphan would hold a pipe open.
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=environment(),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=None if show_errors else errors,
            start_new_session=True,
        )
        try:
            failure = f"failed with status {process.returncode}" if process.wait(seconds) else ""
        except subprocess.TimeoutExpired:
            failure = f"was ended after {seconds:.0f} s"
        finally:
            if process.poll() is None:
                _kill_tree(psutil.Process(process.pid))
                with suppress(subprocess.TimeoutExpired):  # One that is stuck in a driver cannot be killed.
                    process.wait(2)
        output.seek(0), errors.seek(0)
        return Done(output.read().decode(errors="replace"), errors.read().decode(errors="replace"), failure)


def _kill_tree(root: psutil.Process) -> None:
    """Contenders and scripts have groups of their own, which a signal to the root's would miss."""
    for process in [root, *root.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
