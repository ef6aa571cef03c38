"""What all benchmarks share. It imports no framework, so the driver shares no pages with a contender."""

from benchmarks.harness.cache import cached, environment
from benchmarks.harness.command import parser_for, run_cases
from benchmarks.harness.memory import Memory, tree_memory
from benchmarks.harness.remote import ContenderFailed, Remote
from benchmarks.harness.report import Figure, Row, Target, cores, machine, markdown, write_json
from benchmarks.harness.settings import Setting, named, sweep
from benchmarks.harness.timing import interleave, rate, read

__all__ = [
    "ContenderFailed",
    "Figure",
    "Memory",
    "Remote",
    "Row",
    "Setting",
    "Target",
    "cached",
    "cores",
    "environment",
    "interleave",
    "machine",
    "markdown",
    "named",
    "parser_for",
    "rate",
    "read",
    "run_cases",
    "sweep",
    "tree_memory",
    "write_json",
]
