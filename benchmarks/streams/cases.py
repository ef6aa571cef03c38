"""The cases. A turn of stoker's is a whole epoch, checked and timed with its start. A peer's is ``--seconds`` long."""

import argparse
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import Figure, Row, Target, interleave, tree_memory
from benchmarks.streams.consumer import LENGTH, Epoch, Job
from benchmarks.streams.data import Shards
from benchmarks.streams.field import Contender, entered
from benchmarks.streams.store import LATENCY, Server, store

PARQUET = Shards("parquet", 32, 10_000, distinct=8)
JSONL = Shards("jsonl.zst", 32, 10_000, distinct=8)
TAR = Shards("tar", 32, 1500, distinct=8)
IMAGES = Shards("tar", 12, 1000)
DOCUMENTS = Shards("parquet", 16, 2500)
SORTED = Shards("tar", 64, 1500, blank=True)

LONG = 96
"""Shards in a timed epoch. With few, all would be opened before the first batch, as no large corpus is."""
NAMES = {"parquet": "Parquet", "jsonl.zst": "JSONL.zst", "tar": "tar"}
ANCHORS = ("Zephon", "LitData")
MANY, FIRST_BATCH_SECONDS = 10_000, 3
LARGE_BUFFER = 10_000
MEMORY_READINGS = 20


def _job(shards: Shards, work: Any, args: argparse.Namespace) -> Job:
    job = Job(replace(shards, rows=max(1, shards.rows // args.shrink)), work)
    if work != "pack":
        return job
    if Path(args.tokenizer).is_file():
        return replace(job, tokenizer=str(Path(args.tokenizer).resolve()))
    from huggingface_hub import hf_hub_download

    return replace(job, tokenizer=hf_hub_download(args.tokenizer, "tokenizer.json"))


def _peers(job: Job) -> tuple[str, ...]:
    """The usual reader of the format comes first. LitData packs only tokens that were made in advance."""
    if job.work == "pack":
        return ("tokenizer", "Zephon")
    return ("WebDataset" if job.shards.suffix == "tar" else "datasets", *ANCHORS)


def _unit(job: Job) -> str:
    return {"rows": "rows/s", "images": "images/s", "pack": "tokens/s"}[job.work]


def _row(case: str, unit: str, target: Target, field: list[Contender], samples: dict[str, Any], *bases: Figure) -> Row:
    ours, *peers = (each.figure(samples[each.name]) for each in field)
    searches = {each.name: each.scores for each in field if each.scores}
    return Row(case, unit, target, [*bases, *peers], [ours], searches)


def _beside_anchors(row: Row) -> list[Row]:
    """The row, and one that compares stoker with the faster of Zephon and LitData."""
    anchors = [peer for peer in row.peers if peer.name in ANCHORS]
    if not anchors:
        return [row]
    best = max(anchors, key=lambda peer: peer.median)
    return [
        row,
        Row(
            "the same, beside Zephon or LitData, whichever is faster",
            row.unit,
            Target(best.name, 1),
            [best],
            row.stoker,
        ),
    ]


def throughput(case: str, shards: Shards, work: str, at_least: float, args: argparse.Namespace) -> list[Row]:
    job = _job(shards, work, args)
    if work == "pack":  # Packed rows come in bursts.
        args = argparse.Namespace(**{**vars(args), "seconds": 2 * args.seconds})
    with entered(job, _peers(job) + ("bare",) * (work == "rows"), args) as field:
        ours, *peers = field
        turns = {"stoker": lambda: ours.remote.call("epoch").rate}
        for peer in peers:
            peer.search(args)
            turns[peer.name] = partial(peer.remote.call, "measure", args.seconds)
        interleave(turns, 1)
        samples = interleave(turns, args.repeats)
        rows = _beside_anchors(_row(case, _unit(job), Target(_peers(job)[0], at_least), field, samples))
        if work == "pack":
            packers = [each for each in field if each.name != "tokenizer"]
            padding = {each.name: [each.remote.call("padding")] for each in packers}
            target, limit = Target("limit", at_most=1), Figure("limit", "", [1])
            rows.append(_row(f"padding at {LENGTH:,}", "%", target, packers, padding, limit))
        return rows


def cold(case: str, shards: Shards, work: str, args: argparse.Namespace) -> list[Row]:
    """Every turn starts from nothing, on disk too. A peer's epoch is projected from its first seconds."""
    job = _job(shards, work, args)
    anchors = tuple(name for name in _peers(job) if name in ANCHORS)
    with (
        entered(job, (), args) as (disk,),
        store(job.shards.folder().parent) as server,
        entered(replace(job, endpoint=server.url), anchors, args) as field,
    ):
        turns = {"disk": disk.fresh_epoch, "stoker": field[0].fresh_epoch}
        interleave(turns, 1)
        for peer in field[1:]:
            peer.search(args)
            turns[peer.name] = partial(_start_of_epoch, peer, server, args.seconds)
        epochs: dict[str, list[Epoch]] = interleave(turns, args.repeats)

    total = epochs["stoker"][0].count
    samples = {name: [epoch.rate_over(total) for epoch in each] for name, each in epochs.items()}
    base, case = Figure("from disk", "", samples["disk"]), f"{case}, a cold cache, {LATENCY * 1000:g} ms a request"
    return _beside_anchors(_row(case, _unit(job), Target(base.name, 0.9), field, samples, base))


def _start_of_epoch(contender: Contender, server: Server, seconds: float) -> Epoch:
    _stop(contender, server)
    return contender.remote.call("epoch", seconds)


def _first_batch(contender: Contender, server: Server, state: Any) -> tuple[float, float]:
    """Seconds, and megabytes that the server has sent by then."""
    contender.restart()
    server.reset()
    cost = contender.remote.call("first_batch", state), server.bytes_sent / 1e6
    _stop(contender, server)
    return cost


def _stop(contender: Contender, server: Server) -> None:
    """Let its downloads end, or they would count in a later turn."""
    contender.restart()
    sent = None
    while sent != server.bytes_sent:
        sent = server.bytes_sent
        contender.remote.call("rest", 2 * LATENCY)


def resume(shards: Shards, args: argparse.Namespace) -> list[Row]:
    """From the slow store with an empty cache. `datasets` and WebDataset cannot resume a shuffled epoch exactly."""
    job = _job(shards, "rows", args)
    with (
        store(job.shards.folder().parent) as server,
        entered(replace(job, endpoint=server.url), ANCHORS, args) as field,
    ):
        turns = {}
        for each in field:
            state = each.remote.call("checked_state", int(0.9 * job.shards.total / job.batch_size))
            turns[each.name] = partial(_first_batch, each, server, state)
            turns[f"{each.name}, fresh"] = partial(_first_batch, each, server, None)
            _stop(each, server)
        costs = interleave(turns, args.repeats)
    rows = []
    for at, unit in enumerate(("s", "MB fetched")):
        samples = {name: [cost[at] for cost in each] for name, each in costs.items()}
        fresh = [Figure(name, "", each) for name, each in samples.items() if name.endswith("fresh")]
        case = f"{NAMES[shards.suffix]}, the first batch after resuming at 90%"
        rows.append(_row(case, unit, Target("stoker, fresh", at_most=2), field, samples, *fresh))
    return rows


def labels(args: argparse.Namespace) -> list[Row]:
    """Orders are seeded, so one epoch tells. Workers would each have a part of the shards, and mix fewer."""
    job = replace(_job(SORTED, "rows", args), buffer=LARGE_BUFFER // args.shrink)
    with entered(job, _peers(job), args) as field:
        for each in field:
            each.remote.call("epoch")
        samples = {each.name: [each.remote.call("labels")] for each in field}
    case = f"{SORTED.count} shards of one label each, buffers of {job.buffer:,}"
    return [_row(case, f"labels in a batch of {job.batch_size}", Target("WebDataset", 1), field, samples)]


def _peak_memory(contender: Contender, batches: int, seconds: float) -> float:
    """The most anonymous and shared megabytes, of readings that are so many batches apart."""
    contender.remote.call("first_batch")
    peak, deadline = 0, time.monotonic() + seconds
    while True:
        memory = tree_memory(contender.remote.pid)
        peak = max(peak, memory.anonymous + memory.shared)
        if time.monotonic() > deadline or contender.remote.call("advance", batches) < batches:
            return peak / 1e6


def memory(args: argparse.Namespace) -> list[Row]:
    """Over a whole epoch of stoker's, and the start of a peer's."""
    small = _job(PARQUET, "rows", args)
    peaks = []
    for job in (small, replace(small, shards=small.shards.linked(10 * small.shards.count))):
        step = max(1, small.shards.total // job.batch_size // MEMORY_READINGS)
        with entered(job, _peers(job), args) as field:
            limits = [float("inf"), *[2 * args.seconds] * len(field)]
            peaks.append(
                {each.name: [_peak_memory(each, step, limit)] for each, limit in zip(field, limits, strict=False)}
            )
    tenths = [Figure(f"{name} on a tenth", "", samples) for name, samples in peaks[0].items()]
    case = f"Parquet, memory on {job.shards.count} shards"
    return [_row(case, "MB", Target("stoker on a tenth", at_most=1.1), field, peaks[1], *tenths)]


def _seconds_to_start(contender: Contender) -> float:
    contender.restart()
    return contender.remote.call("first_batch")


def many(shards: Shards, args: argparse.Namespace) -> list[Row]:
    job = _job(shards.linked(MANY), "rows", args)
    with entered(job, _peers(job), args) as field:
        turns = {each.name: partial(_seconds_to_start, each) for each in field}
        interleave(turns, 1)
        samples = interleave(turns, args.repeats)
    case, limit = (
        f"{NAMES[shards.suffix]}, the first batch of {MANY:,} shards",
        Figure("limit", "", [FIRST_BATCH_SECONDS]),
    )
    return [_row(case, "s", Target("limit", at_most=1), field, samples, limit)]


FORMATS = {"parquet": PARQUET, "jsonl": JSONL, "tar": TAR}
CASES = {
    "parquet": partial(throughput, "shuffled Parquet text rows", PARQUET.linked(LONG), "rows", 3),
    "jsonl": partial(throughput, "shuffled JSONL.zst rows", JSONL.linked(LONG), "rows", 2),
    "tar": partial(throughput, "shuffled tar samples, undecoded", TAR.linked(2 * LONG), "rows", 4),
    "images": partial(throughput, "tar, JPEG, crop, normalise", IMAGES, "images", 2.5),
    "pack": partial(throughput, "filter, tokenise, pack", DOCUMENTS, "pack", 0.9),
    "cold-images": partial(cold, "tar, JPEG, crop, normalise", IMAGES, "images"),
    "cold-pack": partial(cold, "filter, tokenise, pack", DOCUMENTS, "pack"),
    "cold-parquet": partial(cold, "Parquet text rows", PARQUET, "rows"),
    **{f"resume-{name}": partial(resume, shards) for name, shards in FORMATS.items()},
    "labels": labels,
    "memory": memory,
    **{f"many-{name}": partial(many, shards) for name, shards in FORMATS.items()},
}
