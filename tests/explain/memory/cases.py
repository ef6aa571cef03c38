"""Run a module's ``case_`` functions in one new process, and hand each outcome to a test of its own.

A pretended GPU changes torch for whatever is imported meanwhile, and a JAX backend cannot be stopped.
"""

import ast
import json
import sys
import traceback
from pathlib import Path

from tests.support import ROOT, run_script


def names(module):
    tree = ast.parse(Path(__file__).with_name(f"{module}.py").read_text())
    return [node.name.removeprefix("case_") for node in tree.body if getattr(node, "name", "").startswith("case_")]


def outcomes(module, folder, env=None):
    source = f"""
        import sys
        sys.path.insert(0, {str(ROOT)!r})
        from tests.explain.memory import cases, {module}
        cases.run({module})
        """
    run_script(folder, source, env={"DGLBACKEND": "pytorch", "OMP_NUM_THREADS": "1", **(env or {})}, timeout=280)
    return json.loads(Path(folder, "outcomes.json").read_text())


def run(module):
    found = {}
    for name in sys.argv[1:] or names(module.__name__.rpartition(".")[2]):
        try:
            getattr(module, f"case_{name}")()
            found[name] = ""
        except Exception:
            found[name] = traceback.format_exc()
    Path("outcomes.json").write_text(json.dumps(found))


def same(actual, expected):
    assert actual == expected, f"{actual} != {expected}"


def close(actual, expected, share=0.01):
    assert abs(actual - expected) <= share * expected, f"{actual} is not within {share:.0%} of {expected}"


def steps(run):
    return {step.name: step for step in run.report().steps}
