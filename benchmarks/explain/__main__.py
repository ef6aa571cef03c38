"""Time training loops alone, explained, and explained on a pretended GPU."""

import argparse
import ctypes
import functools
import sys
from pathlib import Path

import stoker
from benchmarks.explain.loops import CASES, LEAD_IN, train
from benchmarks.harness import Figure, Row, Target, interleave, markdown, write_json

TURN_MS = 200
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def explained(case, batches, card):
    with stoker.explain(pretend_gpu=card) as run:
        milliseconds = train(case, "cuda" if card else "cpu", batches)
    assert any(loop.passes == LEAD_IN + batches and bool(loop.to_device) == bool(card) for loop in run.report().loops)
    return milliseconds


def measure(case, repeats):
    batches = max(5, round(TURN_MS / train(case, "cpu", 3)))
    turns = {
        "alone": functools.partial(train, case, "cpu", batches),
        "explain": functools.partial(explained, case, batches, None),
        "--pretend-gpu": functools.partial(explained, case, batches, "16GB"),
    }
    samples = interleave(turns, repeats)
    alone = Figure("alone", "", samples.pop("alone"))
    print(f"{case}: done", file=sys.stderr)
    ours = [Figure(name, name, each) for name, each in samples.items()]
    return Row(case, "ms a batch", Target("alone", at_most=1.25), [alone], ours)


def keep_the_heap():
    """Or glibc returns pages at random, and a step of any contender spends up to thousands of faults on them."""
    libc = ctypes.CDLL(None)
    libc.mallopt(M_TRIM_THRESHOLD, 1 << 30)
    libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", choices=CASES, action="append")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    keep_the_heap()
    rows = [measure(case, args.repeats) for case in args.case or CASES]
    print(markdown(rows))
    if args.json:
        write_json(args.json, rows, {"repeats": args.repeats})


if __name__ == "__main__":
    main()
