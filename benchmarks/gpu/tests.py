"""Run the tests marked ``gpu``, each file in an interpreter of its own, and print a row for each file as it ends."""

import os
import re
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

from benchmarks.gpu.processes import ROOT, run
from benchmarks.harness import cores

FILE_SECONDS = 120
MARK = re.compile(r"mark\.gpu\b")
WATCHES_THE_CARD = re.compile(r"nvml|mem_get_info", re.IGNORECASE)
OPTIONAL = re.compile(
    r"(?:No module named|could not import|This needs) '?(grain|dgl|datasets|ray|torchvision|transformers|accelerate"
    r"|timm|tensordict|torchdata|pyarrow|PIL|lmdb|simplejpeg|skimage|sklearn|jax|torch_geometric|lightning|numba)\b",
    re.IGNORECASE,
)
"""By name, since a worker that cannot import a module of the test's own is a failure."""
BEYOND_ONE_CARD = re.compile(r"(two|2|a second) (CUDA|GPU)|DGL")
"""The DGL on PyPI is built without CUDA."""
NO_TESTS = "failed with status 5"


def files() -> list[Path]:
    """Those that have the mark, or may get it from a helper. Collecting all would import every peer."""
    sources = {path.relative_to(ROOT): path.read_text() for path in sorted((ROOT / "tests").rglob("*.py"))}
    tests = [path for path in sources if path.name.startswith("test_")]
    helped = {path.parent for path, text in sources.items() if path not in tests and MARK.search(text)}
    return [
        ROOT / path
        for path in tests
        if MARK.search(sources[path])
        or any(folder in path.parents or ".".join(folder.parts) in sources[path] for folder in helped)
    ]


def judge(kind: str, text: str, device: str) -> str:
    """A test that did not pass is excused only by a package that is not there, or by needing a second card."""
    for name in OPTIONAL.findall(text):
        if not find_spec(name) and not find_spec(name.lower()):
            return f"skipped, needs {name}"
    if kind == "skipped" and (device == "cpu" or BEYOND_ONE_CARD.search(text)):
        return f"skipped, {text.splitlines()[0]}"
    return f"**failed**, by skipping: {text.splitlines()[0]}" if kind == "skipped" else "**failed**"


def check(device: str, path: Path) -> tuple[int, list[str]]:
    """How many of a file's tests passed, and what became of the others."""
    passed, others = 0, []
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.xml")
        # Without --strict-markers, pytest-timeout may be missing.
        options = ["-o", "addopts=--import-mode=importlib", "-p", "no:cacheprovider", "--tb=short", "-v", "-m", "gpu"]
        options += [f"--junitxml={results}", f"--basetemp={folder}/tmp"]
        options += ["-p", "pytest_timeout", f"--timeout={FILE_SECONDS // 2}"] if find_spec("pytest_timeout") else []
        done = run(["-u", "-m", "pytest", *options, str(path)], FILE_SECONDS)
        for case in ElementTree.parse(results).iter("testcase") if results.exists() else ():
            problems = [each for each in case if each.tag in ("failure", "error", "skipped")]
            passed += not problems
            for each in problems:
                text = f"{each.get('message')}\n{each.text}"
                others.append(f"`{case.get('name')}` {judge(each.tag, text, device)}")
    if done.failure not in ("", NO_TESTS) and (not others or "status" not in done.failure):
        others.append(f"the file {judge('error', done.errors, device)}: pytest {done.failure}")
    if any("**" in each for each in others):
        print(f"{done.output}{done.errors}pytest {done.failure or 'ended'}", file=sys.stderr)
    if passed or others:
        sys.stdout.write(f"| `{path.relative_to(ROOT)}` | {passed} | {'<br>'.join(others)} |\n")
    return passed, others


def main(device: str) -> None:
    os.environ.update(STOKER_TEST_DEVICE=device, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    print("| file | passed | the others |\n|---|---|---|")
    paths = files()
    alone = [path for path in paths if WATCHES_THE_CARD.search(path.read_text())]
    with ThreadPoolExecutor(max(1, cores() // 3)) as pool:
        results = list(pool.map(partial(check, device), [path for path in paths if path not in alone]))
    results += [check(device, path) for path in alone]
    if not any(passed for passed, _ in results) or any("**" in each for _, others in results for each in others):
        sys.exit(1)
