"""Measure whole shuffled epochs, with their start, beside torch with no workers."""

import argparse
from functools import partial
from typing import Any

from benchmarks.harness import Figure, Remote, Row, Target, interleave, parser_for, run_cases

SETTINGS: dict[str, dict[str, Any]] = {
    "left out": {},
    "auto": {"num_workers": "auto"},
    'seeding="worker"': {"seeding": "worker"},
}
LOADS = {
    "pairs": ("`x[i], y[i]` of 30,000 x 1 x 28 x 28, batch 64", 64, (1.1, 1)),
    "few-pairs": ("the same with 500 rows", 64, (1, 0.9)),
    "samples": ("the 30,000 rows through a transform that does nothing", 64, (1.1, 1)),
    "few-samples": ("the 500 rows through a transform that does nothing", 64, (1, 0.9)),
    "windows": ("windows of a NumPy series, batch 32", 32, (1.5, 1.4)),
    "fields": ("30 small tensors a sample, ready-made, batch 32", 32, (1.1, 1)),
    "columns": ("30 small tensors a sample, indexed from columns, batch 32", 32, (1.1, 1)),
    "ids": ("a `datasets.Dataset` of 256 ids a row, batch 32", 32, (3, 3)),
    "single": ("`x[i], y[i]` through a transform that does nothing, batch 1", 1, (0.5, 0.45, 1)),
    "tensors": ("`TensorDataset`, batch 64", 64, (4.1, 4.1)),
}
"""The title, the batch size, and a target for each of the first settings."""


def compare(dataset: str, args: argparse.Namespace) -> list[Row]:
    title, batch_size, ratios = LOADS[dataset]
    targets = dict(zip(SETTINGS, ratios, strict=False))
    with Remote("benchmarks.epochs.contenders:Epochs", dataset, batch_size) as remote:
        remote.call("add", "torch", "torch", {})
        for name in targets:
            remote.call("add", name, "stoker", SETTINGS[name])
        turns = {name: partial(remote.call, "measure", name, args.seconds) for name in ("torch", *targets)}
        rates = interleave(turns, args.repeats)
    peers = [Figure("torch", "", rates["torch"])]
    return [
        Row("" if at else title, "batches/s", Target("torch", ratio), peers, [Figure("stoker", name, rates[name])])
        for at, (name, ratio) in enumerate(targets.items())
    ]


CASES = {name: partial(compare, name) for name in LOADS}

if __name__ == "__main__":
    run_cases(parser_for("epochs", __doc__, CASES, repeats=21, seconds=0.2), CASES)
