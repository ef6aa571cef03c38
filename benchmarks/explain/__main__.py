"""Time training loops alone, explained, and explained on a pretended GPU. With --stacks, time the report's profile."""

import ctypes
import functools
import sys

import stoker
from benchmarks.explain import stacks
from benchmarks.explain.loops import CASES, LEAD_IN, train
from benchmarks.harness import Figure, Row, Target, interleave, parser_for, run_cases

TURN_MS = 200
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def explained(case, batches, card):
    with stoker.explain(pretend_gpu=card) as run:
        milliseconds = train(case, "cuda" if card else "cpu", batches)
    assert any(loop.passes == LEAD_IN + batches and bool(loop.to_device) == bool(card) for loop in run.report().loops)
    return milliseconds


def measure(case, args):
    train(case, "cpu", 3)  # Or the first call's set-up would decide the length of a turn.
    batches = max(5, round(TURN_MS / train(case, "cpu", 3)))
    turns = {
        "alone": functools.partial(train, case, "cpu", batches),
        "explain": functools.partial(explained, case, batches, None),
        "--pretend-gpu": functools.partial(explained, case, batches, "16GB"),
    }
    samples = interleave(turns, args.repeats)
    alone = Figure("alone", "", samples.pop("alone"))
    ours = [Figure(name, name, each) for name, each in samples.items()]
    return [Row(case, "ms a batch", Target("alone", at_most=1.25), [alone], ours)]


def keep_the_heap():
    """Or glibc returns pages at random, and a step of any contender spends up to thousands of faults on them."""
    libc = ctypes.CDLL(None)
    libc.mallopt(M_TRIM_THRESHOLD, 1 << 30)
    libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)


def main() -> None:
    keep_the_heap()
    cases = {case: functools.partial(measure, case) for case in CASES}
    cases = stacks.CASES if "--stacks" in sys.argv else cases
    parser = parser_for("explain", __doc__, cases, repeats=25)
    parser.add_argument("--stacks", action="store_true", help="time loaders with and without sampled stacks instead")
    run_cases(parser, cases)


if __name__ == "__main__":
    main()
