"""Find each contender's best setting, then time the contenders in turns."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from benchmarks.harness import Figure, Remote, interleave
from benchmarks.loaders.contenders import Setting
from benchmarks.loaders.workloads import Workload

SWEEP_SHARE = 0.3
LONG_TRY = 0.3


@dataclass(frozen=True)
class Entry:
    """``consumer`` names a class of the consumers module."""

    name: str
    library: str
    consumer: str
    settings: Sequence[Setting]

    def launch(self, workload: Workload) -> Remote:
        return Remote(f"benchmarks.loaders.consumers:{self.consumer}", self.library, workload)


def race(
    entries: Sequence[Entry], workload: Workload, seconds: float, repeats: int, best: Callable = max
) -> tuple[list[Figure], dict[str, dict[str, float]]]:
    """Return each entry's figure, and what its sweep saw. The sweep's own timings are not reused."""
    with ExitStack() as cleanup:
        turns, chosen, sweeps = {}, {}, {}
        with ThreadPoolExecutor() as pool:  # Launching is mostly imports, and is not timed.
            remotes = list(pool.map(lambda entry: cleanup.enter_context(entry.launch(workload)), entries))
        for entry, remote in zip(entries, remotes, strict=True):
            chosen[entry.name], sweeps[entry.name] = _sweep(remote, entry.settings, seconds, best)
            turns[entry.name] = partial(remote.call, "measure", seconds)
        samples = interleave(turns, repeats)
    return [Figure(entry.library, str(chosen[entry.name]), samples[entry.name]) for entry in entries], sweeps


def _sweep(
    remote: Remote, settings: Sequence[Setting], seconds: float, best: Callable
) -> tuple[Setting, dict[str, float]]:
    scores = {}
    for setting in settings:
        remote.call("start", setting)
        if len(settings) > 1:
            began = time.monotonic()
            scores[setting] = remote.call("measure", seconds * SWEEP_SHARE)
            if time.monotonic() - began < LONG_TRY:  # One hiccup must not cost a peer its best setting.
                scores[setting] = best(scores[setting], remote.call("measure", seconds * SWEEP_SHARE))
    winner = best(scores, key=scores.get, default=settings[0])
    if winner != settings[-1]:
        remote.call("start", winner)
    return winner, {str(setting): score for setting, score in scores.items()}
