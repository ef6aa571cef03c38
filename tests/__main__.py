"""Run the tests, each group in an interpreter of its own and several at once. Arguments go to pytest.

One interpreter for all would import every peer, and each of the thousands of forks would then copy its page tables.
"""

import os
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
NO_TESTS = 5


def groups():
    """Those with the most code come first, so that the last to start is short."""
    by_folder = {}
    for path in sorted(TESTS.rglob("test_*.py")):
        name = path.relative_to(TESTS)
        if name.as_posix() not in APART:
            folder = name.parent.as_posix() if name.parts[0] == "streams" else name.parts[0]
            by_folder.setdefault(folder, []).append(path)
    ordered = sorted(by_folder.items(), key=lambda group: -sum(path.stat().st_size for path in group[1]))
    return {**{name: [TESTS / name] for name in APART}, **dict(ordered)}


def run(name, paths):
    command = [sys.executable, "-m", "pytest", "-q", *sys.argv[1:], *paths]
    done = subprocess.run(command, cwd=TESTS.parent, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    print(f"===== {name} =====\n{done.stdout}", flush=True)
    return done.returncode == 0 or (done.returncode == NO_TESTS and bool(sys.argv[1:]))


def main():
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # A thread that spins takes its core from another group.
    began, chosen = time.monotonic(), groups()
    with ThreadPoolExecutor(min(8, os.cpu_count() + 1)) as pool:  # Many tests mostly wait.
        passed = list(pool.map(run, chosen, chosen.values()))
    failed = [name for name, fine in zip(chosen, passed, strict=True) if not fine]
    print(f"Failed: {', '.join(failed)}" if failed else "Every group passed", f"({time.monotonic() - began:.0f} s)")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
