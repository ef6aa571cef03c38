"""Run the tests, each group in an interpreter of its own and several at once. Arguments go to pytest.

One interpreter for all would import every peer, and each of the thousands of forks would then copy its page tables.
"""

import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TESTS = Path(__file__).parent
APART = [
    "engine/test_ray.py",
    "engine/test_endings.py",
    "torch/test_lightning.py",
    "torch/test_trainer.py",
    "torch/test_stream_trainers.py",
]
"""Files that are slow, or import much that their neighbours do not need."""
DIVIDED = ["engine", "loader", "mapping", "streams"]
"""Folders that fork much. A loader costs three times as much to start in a process that has imported torch."""
TORCH = r"(import|from) (torch|stoker\.torch|tests\.loader\.resuming)"
SLOW_FOR_THEIR_SIZE = ("test_", "released", "vision")
NO_TESTS = 5


def group_of(path):
    name = path.relative_to(TESTS)
    folder = name.parent.as_posix() if name.parts[0] == "streams" else name.parts[0]
    if folder in DIVIDED and not re.search(f"^{TORCH}", path.read_text(), re.MULTILINE):
        return f"{folder}, light"
    return folder


def mentions_of_torch(path):
    """A test that imports it makes the forks of all later ones dear."""
    return path.read_text().count("torch")


def groups():
    """The slow ones come first, and then those with the most code, so that the last to start is short."""
    by_folder = {}
    for path in sorted(TESTS.rglob("test_*.py")):
        if path.relative_to(TESTS).as_posix() not in APART:
            by_folder.setdefault(group_of(path), []).append(path)
    for folder in DIVIDED:
        by_folder[f"{folder}, light"].sort(key=mentions_of_torch)

    def turn(name):
        return not name.startswith(SLOW_FOR_THEIR_SIZE), -sum(path.stat().st_size for path in by_folder[name])

    return {
        **{name: [TESTS / name] for name in APART},
        **{name: by_folder[name] for name in sorted(by_folder, key=turn)},
    }


def run(name, paths):
    """Return why the group failed, if it did, to be repeated at the end of the long output."""
    command = [sys.executable, "-m", "pytest", "-q", *sys.argv[1:], *paths]
    done = subprocess.run(command, cwd=TESTS.parent, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    print(f"===== {name} =====\n{done.stdout}", flush=True)
    if done.returncode == 0 or (done.returncode == NO_TESTS and sys.argv[1:]):
        return None
    causes = re.findall(r"^(?:FAILED|ERROR) .*|Fatal Python error.*(?:\n.*){0,12}", done.stdout, re.MULTILINE)
    return "\n".join([f"{name} ended with status {done.returncode}", *causes])


def main():
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # A thread that spins takes its core from another group.
    began, chosen = time.monotonic(), groups()
    with ThreadPoolExecutor(min(8, os.cpu_count() + 1)) as pool:  # Many tests mostly wait.
        failed = list(filter(None, pool.map(run, chosen, chosen.values())))
    print("\n".join(failed) or "Every group passed", f"({time.monotonic() - began:.0f} s)")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
