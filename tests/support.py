"""Helpers for tests that use real processes."""

import contextlib
import os
import shutil
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parent.parent


def _has_children():
    """One call, which reaps none of them, where psutil reads a file of every process on the machine."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def descendants(pid=None):
    """Live and zombie processes below ``pid``, without the helpers that multiprocessing keeps for good."""
    if pid is None and not _has_children():
        return []
    found = []
    for child in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            command = "" if child.status() == psutil.STATUS_ZOMBIE else " ".join(child.cmdline())
            if "resource_tracker" not in command and "forkserver" not in command:
                found.append(child)
    return found


def templates():
    own = psutil.Process().children()
    return [child for child in descendants() if child in own]


def workers():
    """The worker processes of this process's loaders: the children of their templates."""
    return [worker for template in templates() for worker in template.children()]


def descriptors():
    found = {}
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            found[int(name)] = os.readlink(f"/proc/self/fd/{name}")
    return found


def leftovers():
    """Descriptors count only if they are of a kind that stoker opens: peers keep pipes and files of their own."""
    sockets = {each.fd for each in psutil.Process().net_connections("unix") if not each.laddr}
    return {
        *(f"process {child.pid}" for child in descendants()),
        *(f"thread {each.name} {each.ident}" for each in threading.enumerate() if each.name.startswith("Stoker")),
        *(
            f"descriptor {fd} {target}"
            for fd, target in descriptors().items()
            if fd in sockets or any(word in target for word in ("memfd:stoker", "pidfd", "schedstat"))
        ),
    }


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return result


@contextlib.contextmanager
def profiled(hook):
    """Before Python 3.11.3, a collection can crash in a generator that runs under a profile hook and no trace hook."""
    tracer = sys.gettrace()
    sys.settrace(tracer or (lambda *_: None))
    sys.setprofile(hook)
    try:
        yield
    finally:
        sys.setprofile(None)
        sys.settrace(tracer)


def compile_library(path, source):
    """Make a shared library of C source. Once loaded, it answers to its file's name."""
    if shutil.which("cc") is None:
        pytest.skip("needs a C compiler")
    command = ["cc", "-w", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-x", "c", "-", "-o", str(path)]
    subprocess.run(command, input=source, text=True, check=True)
    return str(path)


def run_script(folder, source, *arguments, timeout=100, env=None, check=True):
    """Run ``source`` as a user's script, in a session of its own."""
    script = Path(folder) / "script.py"
    script.write_text(textwrap.dedent(source))
    done = subprocess.run(
        [sys.executable, str(script), *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=timeout,
        cwd=folder,
        env={**os.environ, **(env or {})},
        start_new_session=True,
    )
    assert not check or done.returncode == 0, done.stderr
    return done
