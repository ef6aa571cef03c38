"""Measure what a task costs, locally and on Ray, and what a call of a shared model costs."""

import os

from benchmarks.harness import parser_for, run_cases
from benchmarks.scaling import calls, tasks

# Those that fork come before those that start Ray.
CASES = {
    "call": calls.round_trips,
    "device": calls.device,
    "task": tasks.local,
    "ray": tasks.on_ray,
    "map": tasks.chunks,
}


def main() -> None:
    os.environ["RAY_ADDRESS"] = "local"
    cases = {name: lambda args, case=case: case(args.repeats) for name, case in CASES.items()}
    run_cases(parser_for("scaling", __doc__, cases), cases)


if __name__ == "__main__":
    main()
