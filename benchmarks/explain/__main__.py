"""Time training loops alone, explained, and explained on a pretended GPU."""

import argparse
import functools
import sys
from pathlib import Path

import stoker
from benchmarks.explain.loops import CASES, train
from benchmarks.harness import Figure, Row, Target, interleave, markdown, write_json

EPOCH_MS = 300


def explained(case, batches, card):
    with stoker.explain(pretend_gpu=card) as run:
        milliseconds = train(case, "cuda" if card else "cpu", batches)
    assert any(loop.passes == 2 * batches and bool(loop.to_device) == bool(card) for loop in run.report().loops)
    return milliseconds


def measure(case, repeats):
    batches = max(5, round(EPOCH_MS / train(case, "cpu", 3)))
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", choices=CASES, action="append")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    rows = [measure(case, args.repeats) for case in args.case or CASES]
    print(markdown(rows))
    if args.json:
        write_json(args.json, rows, {"repeats": args.repeats})


if __name__ == "__main__":
    main()
