"""One function for each group of targets."""

import argparse
import contextlib
import functools
import sys
import threading
import time
from collections.abc import Callable

import psutil

from benchmarks.harness import Figure, Remote, Row, Target, cores, interleave, launched, tree_memory

WORKLOADS = "benchmarks.mapping.workloads"
MILLION = 1_000_000
BEST = "datasets, best"
SORTED = "datasets, sorted by hand"


def _race(contenders: list[tuple[Remote, str, dict]], repeats: int, after: Callable = id) -> list[Figure]:
    def turn(remote: Remote, name: str, options: dict) -> float:
        seconds = remote.call("seconds", name, options, timeout=120)
        print(f"{name} {_setting(options)}: {seconds:.2f} s", file=sys.stderr)
        after(remote)
        return seconds

    turns = {str(number): functools.partial(turn, *each) for number, each in enumerate(contenders)}
    samples = interleave(turns, repeats).values()
    return [Figure(name, _setting(options), own) for (_, name, options), own in zip(contenders, samples, strict=True)]


def _setting(options: dict) -> str:
    return ", ".join(f"{name}={value}" for name, value in options.items())


def _rates(figures: list[Figure], rows: float) -> list[Figure]:
    return [Figure(each.name, each.setting, [rows / seconds for seconds in each.samples]) for each in figures]


def _fastest(contenders: list[tuple[Remote, str, dict]]) -> tuple[Remote, str, dict]:
    """By one run of each, which also warms it up."""
    seconds = [figure.median for figure in _race(contenders, 1)]
    return contenders[seconds.index(min(seconds))]


def _as_best(figure: Figure) -> Figure:
    return Figure(BEST, figure.setting, figure.samples)


def _peak(remote: Remote, name: str, options: dict, pause: float) -> float:
    """In MB. Sampling slows the run, so no run is both timed and weighed."""
    peaks, finished = [tree_memory(remote.pid).total], threading.Event()

    def watch() -> None:
        while not finished.wait(pause):
            with contextlib.suppress(psutil.Error, PermissionError):
                before = psutil.Process(remote.pid).children(recursive=True)
                total = tree_memory(remote.pid).total
                # A page would count more than once if one of its sharers came or went between two readings.
                if before == psutil.Process(remote.pid).children(recursive=True):
                    peaks.append(total)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        remote.call("run", name, options, timeout=120)
    finally:
        finished.set()
        watcher.join()
    return max(*peaks, tree_memory(remote.pid).total) / 1e6


def transformer(settings: argparse.Namespace) -> list[Row]:
    """The workers of datasets hang once their parent has run the model, so theirs is a process that never does."""
    embedding, results = functools.partial(Remote, f"{WORKLOADS}:Embedding", settings.sentences, "closure"), []
    with launched({warm: functools.partial(embedding, warm) for warm in (True, False)}) as remotes:
        warm, cold = remotes[True], remotes[False]
        contenders = [
            _fastest([(warm, "datasets", {"num_proc": None}), (cold, "datasets", {"num_proc": 2})]),
            (cold, "datasets", {"num_proc": 4}),
            (warm, SORTED, {"num_proc": None}),
            (warm, "stoker", {"num_proc": 4}),
            (warm, "stoker", {"num_proc": 4, "sort_by": "tokens"}),
            (warm, "stoker", {"num_proc": 4, "sort_by": "text"}),
        ]
        figures = _race(contenders, settings.repeats, lambda remote: results.append(remote.call("embeddings")))
    fewer, four, by_hand, plain, *by_length = _rates(figures, settings.sentences)
    peers = [four, fewer]
    best = _as_best(max(peers, key=lambda figure: figure.median))
    difference = max(float(abs(each - results[0]).max()) for each in results)
    if difference > 1e-4:
        raise SystemExit(f"The embeddings differ by {difference:.1e}.")
    case, unit = f"transformer in a closure, {settings.sentences} sentences", "rows/s"
    equal = f"the same with `sort_by`; embeddings within {difference:.0e}"
    return [
        Row(case, unit, Target("datasets", at_least=1.7), peers, [plain]),
        Row("the same", unit, Target(BEST, at_least=1), [best], [plain]),
        Row(equal, unit, Target(BEST, at_least=2), [best, by_hand], by_length),
    ]


def transformer_memory(settings: argparse.Namespace) -> list[Row]:
    """One run each, in a fresh process, with no other alive to share its libraries."""

    def peak(name: str, holder: str, **options: object) -> Figure:
        with Remote(f"{WORKLOADS}:Embedding", settings.sentences, holder, name != "datasets") as remote:
            began = time.monotonic()
            figure = Figure(name, _setting(options), [_peak(remote, name, options, 0.25)])
            print(f"{name}, {holder}: {figure} in {time.monotonic() - began:.0f} s", file=sys.stderr)
        return figure

    loop, target = peak("loop", "closure"), Target("loop", at_most=1.5)
    ours = [peak("stoker", "closure", num_proc=4), peak("stoker", "closure", num_proc=4, start="clean")]
    return [
        Row("transformer in a closure", "peak MB", target, [loop, peak("datasets", "closure", num_proc=4)], ours),
        Row("transformer in a global", "peak MB", target, [loop], [peak("stoker", "global", num_proc=4)]),
    ]


def skewed(settings: argparse.Namespace) -> list[Row]:
    rows, options, busy = 2000, {"num_proc": cores()}, {"datasets": [], "stoker": []}
    in_tasks = []
    with Remote(f"{WORKLOADS}:Skewed", rows) as remote:

        def turn(name: str) -> float:
            seconds = remote.call("seconds", name, options)
            busy[name].append(100 * remote.call("worked") / (seconds * cores()))
            if name == "stoker":
                in_tasks.append(100 * remote.call("in_tasks") / (seconds * cores()))
            return rows / seconds

        # With more processes than cores, the costly rows fall to more than one of them.
        _, _, many = _fastest([(remote, "datasets", {"num_proc": times * cores()}) for times in (2, 4, 8)])
        turns = {name: functools.partial(turn, name) for name in busy}
        turns[BEST] = lambda: rows / remote.call("seconds", "datasets", many)
        rates = interleave(turns, settings.repeats)
    theirs, ours = (Figure(name, _setting(options), rates[name]) for name in busy)
    peers = [theirs, Figure(BEST, _setting(many), rates[BEST])]
    shares = [Figure("whole call", "", [100]), Figure("datasets", "inside the function", busy["datasets"])]
    return [
        Row("costly rows in the first quarter", "rows/s", Target("datasets", at_least=1.7), peers, [ours]),
        Row(
            "the same: workers busy",
            "%",
            Target("whole call", at_least=0.95),
            shares,
            [Figure("stoker", "on a chunk", in_tasks), Figure("stoker", "inside the function", busy["stoker"])],
        ),
    ]


def cheap(settings: argparse.Namespace) -> list[Row]:
    with Remote(f"{WORKLOADS}:Cheap", 10 * MILLION) as remote:
        theirs = _fastest([(remote, "datasets", {"num_proc": count}) for count in (None, cores(), 2 * cores())])
        peer, ours = _rates(_race([theirs, _fastest([(remote, "stoker", {})])], settings.repeats), 10)
    return [Row("cheap batched function, 10M rows", "M rows/s", Target(BEST, at_least=1), [_as_best(peer)], [ours])]


def cheap_memory(settings: argparse.Namespace) -> list[Row]:
    def once(name: str, millions: int) -> float:
        with Remote(f"{WORKLOADS}:Cheap", millions * MILLION) as remote:
            remote.call("let_go_of_pages")
            return _peak(remote, name, {"num_proc": cores()}, 0.02)

    for millions in (1, 10):
        Remote(f"{WORKLOADS}:numbers", millions * MILLION).close()
    turns = {
        f"{name} at {millions}M": functools.partial(once, name, millions)
        for name in ("stoker", "datasets")
        for millions in (1, 10)
    }
    peaks = interleave(turns, settings.repeats)
    ours = [Figure("stoker", "", peaks.pop("stoker at 10M"))]
    peers = [Figure(name, "", each) for name, each in peaks.items()]
    return [Row("cheap batched function, 10M rows", "peak MB", Target("stoker at 1M", at_most=1.1), peers, ours)]


def killed(settings: argparse.Namespace) -> list[Row]:
    with Remote(f"{WORKLOADS}:Killed", 2000) as remote:
        turns = {name: functools.partial(remote.call, "share_left", name) for name in ("datasets", "stoker")}
        shares = interleave(turns, settings.repeats)
    peers = [Figure("all rows", "", [100]), Figure("datasets", "num_proc=2", shares["datasets"])]
    ours = [Figure("stoker", "num_proc=2", shares["stoker"])]
    return [Row("`kill -9` at 90%, cache on: left to do", "%", Target("all rows", at_most=0.15), peers, ours)]


CASES = {
    "transformer": transformer,
    "transformer-memory": transformer_memory,
    "skewed": skewed,
    "cheap": cheap,
    "cheap-memory": cheap_memory,
    "killed": killed,
}
