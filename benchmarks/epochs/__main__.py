"""Measure whole shuffled epochs, with their start, beside torch at its best worker count."""

import argparse
from functools import partial
from typing import Any

from benchmarks.harness import Figure, Remote, Row, Target, cores, interleave, launched, parser_for, run_cases

SETTINGS: dict[str, dict[str, Any]] = {
    "left out": {},
    "auto": {"num_workers": "auto"},
    'seeding="worker"': {"seeding": "worker"},
}
LOADS = {
    "pairs": ("`x[i], y[i]` of 30,000 x 1 x 28 x 28, batch 64", 64, (1.1, 1)),
    "few-pairs": ("`x[i], y[i]` of 500 rows, batch 64", 64, (1, 0.9)),
    "samples": ("30,000 rows through a transform that does nothing, batch 64", 64, (1.1, 1)),
    "few-samples": ("500 rows through a transform that does nothing, batch 64", 64, (1, 0.9)),
    "windows": ("windows of a NumPy series, batch 32", 32, (1.5, 1.4)),
    "fields": ("30 small tensors a sample, ready-made, batch 32", 32, (1.1, 1)),
    "columns": ("30 small tensors a sample, indexed from columns, batch 32", 32, (1.1, 1)),
    "ids": ("a `datasets.Dataset` of 256 ids a row, batch 32", 32, (3, 3)),
    "single": ("`x[i], y[i]` through a transform that does nothing, batch 1", 1, (0.5, 0.45, 1)),
    "tensors": ("`TensorDataset`, batch 64", 64, (4.1, 4.1)),
}
"""The title, the batch size, and a target for each of the first settings."""
WITH_OTHER_LOADERS = ("pairs", "samples", "ids")
BY_BATCH = ("pairs", "few-pairs", "columns", "ids", "tensors")
"""These datasets happen to take a list of indices, so a user could rewrite the loop to read them a batch at a time."""
EPOCHS = "benchmarks.epochs.contenders:Epochs"


def peers_of(dataset: str) -> dict[str, tuple[str, str, list[int]]]:
    """For each peer: its method of ``Epochs``, what its setting counts, and the counts to try."""
    counts = sorted({0, 1, 2, cores()})
    peers = {"torch": ("torch", "worker", counts)}
    if dataset in BY_BATCH:
        peers["torch by batch"] = ("torch_by_batch", "worker", [0, cores()])
    if dataset in WITH_OTHER_LOADERS:
        peers |= {"spdl": ("spdl", "thread", counts[1:]), "grain": ("grain", "thread", counts)}
    return peers


def sweep(remote: Remote, name: str, method: str, counts: list[int], seconds: float) -> int:
    """Leave it at its best count."""
    scores = {}
    for count in counts:
        remote.call("add", name, method, {"count": count})
        scores[count] = remote.call("measure", name, seconds)
    best = max(scores, key=scores.get)
    if best != count:
        remote.call("add", name, method, {"count": best})
    return best


def compare(dataset: str, args: argparse.Namespace) -> list[Row]:
    title, batch_size, ratios = LOADS[dataset]
    targets, peers, settings = dict(zip(SETTINGS, ratios, strict=False)), peers_of(dataset), {}
    homes = {name: "others" if name in ("spdl", "grain") else "shared" for name in [*peers, *targets]}
    make = partial(Remote, EPOCHS, dataset, batch_size, dataset in BY_BATCH)
    with launched(dict.fromkeys(homes.values(), make)) as remotes:
        for name, (method, noun, counts) in peers.items():
            best = sweep(remotes[homes[name]], name, method, counts, args.seconds)
            by_batch = ", by batch" * (noun == "thread" and dataset in BY_BATCH)
            settings[name] = f"{best} {noun}{'s' * (best != 1)}{by_batch}"
        for name in targets:
            remotes["shared"].call("add", name, "stoker", SETTINGS[name])
        turns = {name: partial(remotes[home].call, "measure", name, args.seconds) for name, home in homes.items()}
        rates = interleave(turns, args.repeats)
    theirs, rows = [Figure(name, settings[name], rates[name]) for name in peers], []
    for name, ratio in targets.items():
        rows.append(Row(title, "batches/s", Target("torch", ratio), theirs, [Figure("stoker", name, rates[name])]))
        title, theirs = "", theirs[:1]
    return rows


CASES = {name: partial(compare, name) for name in LOADS}

if __name__ == "__main__":
    run_cases(parser_for("epochs", __doc__, CASES, repeats=21, seconds=0.2), CASES)
