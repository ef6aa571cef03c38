"""Measure TokenShards and Mix beside a Python loop that packs documents from a shard in memory."""

import argparse
from functools import partial
from typing import Any

from benchmarks.harness import Figure, Remote, Row, Target, interleave, launched, parser_for, run_cases
from benchmarks.tokens import contenders

PACKINGS = ("bos", "stream", "best_fit")


def throughput(title: str, target: Target, settings: dict[str, dict[str, Any]], args: argparse.Namespace) -> Row:
    path = contenders.shard(args.tokens)
    entries = {"loop": ("loop", {}), "bare gather": ("gather", {})}
    entries |= {name: ("stoker", options) for name, options in settings.items()}
    reader = partial(Remote, "benchmarks.tokens.contenders:Reader")
    with launched({name: partial(reader, kind, path, options) for name, (kind, options) in entries.items()}) as remotes:
        turns = {name: partial(remote.call, "measure", args.seconds) for name, remote in remotes.items()}
        interleave(turns, 1)  # Maps the shard's pages.
        samples = interleave(turns, args.repeats)
    peers = [Figure(name, "", samples[name]) for name in entries if name not in settings]
    return Row(title, "batches/s", target, peers, [Figure("stoker", name, samples[name]) for name in settings])


def bos(args: argparse.Namespace) -> list[Row]:
    settings = {"auto": {}, "0 workers": {"workers": 0}}
    return [throughput("shuffled BOS-packed batches of 32 x 1025", Target("loop", 2), settings, args)]


def others(args: argparse.Namespace) -> list[Row]:
    settings: dict[str, dict[str, Any]] = {packing: {"packing": packing} for packing in PACKINGS[1:]}
    settings["segment ids and positions"] = {"segment_ids": True, "positions": True}
    settings["Mix of two"] = {"mixed": True}
    return [throughput("the same with other settings", Target("loop"), settings, args)]


def opening(args: argparse.Namespace) -> list[Row]:
    path, folder = contenders.shard(args.tokens), contenders.many_shards(args.tokens, args.shards)
    contenders.open_shards(folder)
    turns = {packing: partial(contenders.seconds_to_index, path, packing) for packing in ("bos", "best_fit")}
    samples = interleave({**turns, "again": partial(contenders.seconds_to_open, folder)}, args.repeats)
    indexed = [Figure("stoker", packing, samples[packing]) for packing in turns]
    dropped = [
        Figure("stoker", packing, [100 * contenders.open_shards(path, packing=packing).dropped_fraction])
        for packing in ("bos", "best_fit")
    ]
    size, none = f"{args.tokens / 1e6:g}M tokens", Target("")
    return [
        Row(f"indexing a shard of {size}", "s", none, [], indexed),
        Row(f"opening {args.shards:,} such shards again", "s", none, [], [Figure("stoker", "bos", samples["again"])]),
        Row("tokens dropped, long documents' included", "%", none, [], dropped),
    ]


CASES = {"bos": bos, "others": others, "open": opening}


def main() -> None:
    parser = parser_for("tokens", __doc__, CASES, seconds=0.4)
    parser.add_argument("--tokens", type=int, default=100_000_000, help="in a shard (default: %(default)s)")
    parser.add_argument("--shards", type=int, default=1000, help="how many to open (default: %(default)s)")
    run_cases(parser, CASES)


if __name__ == "__main__":
    main()
