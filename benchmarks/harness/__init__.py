"""What all benchmarks share. It imports no framework, so the driver shares no pages with a contender."""

from benchmarks.harness.cache import cached, environment
from benchmarks.harness.command import CANNOT_RUN, add_case_options, chosen_cases, parser_for, run_cases
from benchmarks.harness.memory import Memory, tree_memory
from benchmarks.harness.remote import ContenderFailed, Remote, launched
from benchmarks.harness.report import Figure, Row, Target, cores, machine, markdown, write_json
from benchmarks.harness.settings import Setting, named, sweep
from benchmarks.harness.spdl_pipeline import spdl_batches
from benchmarks.harness.timing import interleave, rate, read

__all__ = [
    "CANNOT_RUN",
    "ContenderFailed",
    "Figure",
    "Memory",
    "Remote",
    "Row",
    "Setting",
    "Target",
    "add_case_options",
    "cached",
    "chosen_cases",
    "cores",
    "environment",
    "interleave",
    "launched",
    "machine",
    "markdown",
    "named",
    "parser_for",
    "rate",
    "read",
    "run_cases",
    "spdl_batches",
    "sweep",
    "tree_memory",
    "write_json",
]
