"""Measure unchanged torchvision programs against their targets."""

import argparse
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial

from benchmarks.harness import Figure, Remote, Row, Target, interleave, launched, named, parser_for, run_cases, sweep

REWRITES = ("spdl", "opencv")


@dataclass(frozen=True)
class Case:
    title: str
    target: Target
    rewrites: tuple[str, ...] = REWRITES
    moved_from: str | None = None
    """The program that torch runs, if stoker's is not the same."""


CASES = {
    "basic": Case("random resized crop, flip, normalise", Target("torch", 2.5)),
    "v2": Case("the first, in v2 form", Target("torch", 2.5), ()),
    "evaluation": Case("evaluation: resize 256, centre crop 224", Target("torch", 2)),
    "augment": Case("the first with RandAugment, random erasing and mixup", Target("torch", 2)),
    "images": Case("the same, moved onto `Images`", Target("torch", 2.5), (), "augment"),
    "two-views": Case("two views with colour jitter, greyscale and blur", Target("torch", 3)),
    "lmdb": Case("LMDB, opened with Pillow, then the first", Target("torch", 1.6)),
    "unknown": Case("no known step", Target("unreplaced", 1), ()),
}


def race(contender: Callable[[str], Remote], name: str, args: argparse.Namespace) -> list[Row]:
    case = CASES[name]
    swept = ["torch", *(() if args.no_rewrites else case.rewrites)]
    ours = ["unreplaced", "stoker"] if case.target.baseline == "unreplaced" else ["stoker"]
    chosen, sweeps = {}, {}
    for library in swept:
        contender(library).call("choose", case.moved_from or name, args.batch_size)
        chosen[library], sweeps[library] = sweep(contender(library), args.seconds / 2)
    for library in ours:
        chosen[library] = chosen["torch"]  # The program is unchanged, so its worker count is too.
        contender(library).call("choose", name, args.batch_size)
        contender(library).call("start", chosen[library])
        contender(library).call("measure", args.warm_up)
    turns = {library: partial(contender(library).call, "measure", args.seconds) for library in chosen}
    samples = interleave(turns, args.repeats)
    steps = {}
    if not case.moved_from:
        steps["timed"] = contender("stoker").call("steps")
        steps["checked"] = contender("stoker").call("check", chosen["torch"][0])
    for when, reasons in steps.items():
        for step in filter(reasons.get, reasons):
            print(f"{name}, as {when}: {step} was not replaced: {reasons[step]}", file=sys.stderr)
    for library in chosen:
        contender(library).call("close")
    *peers, stoker = (Figure(library, named(chosen[library]), samples[library]) for library in chosen)
    return [Row(case.title, "images/s", case.target, peers, [stoker], {"sweeps": sweeps, "steps": steps})]


def main() -> None:
    with ExitStack() as cleanup:

        @cache
        def remotes(*libraries: str) -> dict[str, Remote]:
            consumer = partial(Remote, "benchmarks.vision.contenders:Consumer")
            return cleanup.enter_context(launched({library: partial(consumer, library) for library in libraries}))

        def contender(library: str) -> Remote:
            """Those that most cases need start together."""
            together = next((each for each in (("torch", "stoker"), REWRITES) if library in each), (library,))
            return remotes(*together)[library]

        cases = {name: partial(race, contender, name) for name in CASES}
        parser = parser_for("vision", __doc__, cases, seconds=1.2)
        parser.add_argument("--no-rewrites", action="store_true", help="run only torch and stoker")
        parser.add_argument("--batch-size", type=int, help="default: 64, and 16 for two views")
        parser.add_argument(
            "--warm-up", type=float, default=1.5, help="seconds for stoker to compile in (default: %(default)s)"
        )
        run_cases(parser, cases)


if __name__ == "__main__":
    main()
