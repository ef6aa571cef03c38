"""Measure Table beside torch's best worker count, a bare threaded np.take, and a sequential read of its files."""

import argparse
from dataclasses import replace
from functools import partial

from benchmarks.harness import Figure, Remote, Row, Target, cores, interleave, parser_for, run_cases
from benchmarks.loaders.contenders import Setting, settings
from benchmarks.loaders.race import Entry, race
from benchmarks.loaders.workloads import Workload, on_disk

BATCH = 8000


class OwnEntry(Entry):
    def launch(self, workload: Workload) -> Remote:
        return Remote(f"benchmarks.table.contenders:{self.consumer}", self.library, workload)


def warm(args: argparse.Namespace, rows: int | None = None, least: float = 0.9) -> list[Row]:
    rows = rows or args.rows
    entries = [
        Entry("torch", "torch", "Stream", settings("torch", None, [None])),
        OwnEntry("np.take", "np.take", "Take", [Setting(count, threads=True) for count in (cores(), 2 * cores())]),
        OwnEntry("Loader", "stoker", "Native", [Setting("auto")]),
        OwnEntry("drop-in", "stoker", "DropIn", [Setting("auto")]),
    ]
    workload = Workload("table", BATCH, on_disk("table", rows), self_batching=True)
    figures, sweeps = race(entries, workload, args.seconds, args.repeats)
    ours = [replace(figure, setting=entry.name) for entry, figure in zip(entries[2:], figures[2:], strict=True)]
    return [
        Row(f"{rows:,} rows, random batches of 8,000", "batches/s", Target("torch", 6), figures[:1], ours, sweeps),
        Row("the same", "batches/s", Target("np.take", least), figures[1:2], ours),
    ]


def cold(args: argparse.Namespace) -> list[Row]:
    with Remote("benchmarks.table.contenders:Cold", on_disk("table", args.rows)) as remote:
        turns = {
            "sequential": partial(remote.call, "sequential"),
            "stoker": partial(remote.call, "epoch", BATCH, {"shuffle_block": "auto"}),
        }
        sequential, ours = (Figure(name, "", each) for name, each in interleave(turns, args.repeats).items())
    return [Row("cold page cache, block shuffle", "GB/s", Target("sequential", 0.7), [sequential], [ours])]


CASES = {"warm": warm, "short": partial(warm, rows=16 * BATCH, least=0.85), "cold": cold}


def main() -> None:
    parser = parser_for("table", __doc__, CASES, repeats=9, seconds=1.0)
    parser.add_argument("--rows", type=int, default=512_000, help="of 11 kB each (default: %(default)s)")
    run_cases(parser, CASES)


if __name__ == "__main__":
    main()
