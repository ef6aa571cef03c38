"""Find each contender's best setting, then time the contenders in turns."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from benchmarks.harness import Figure, Remote, interleave, launched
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
    with launched({entry.name: partial(entry.launch, workload) for entry in entries}) as remotes:
        turns, chosen, sweeps = {}, {}, {}
        for entry, remote in zip(entries, remotes.values(), strict=True):
            chosen[entry.name], sweeps[entry.name] = _sweep(remote, entry.settings, seconds, best)
            turns[entry.name] = partial(remote.call, "measure", seconds)
        samples = interleave(turns, repeats)
    return [Figure(entry.library, str(chosen[entry.name]), samples[entry.name]) for entry in entries], sweeps


def _sweep(
    remote: Remote, settings: Sequence[Setting], seconds: float, best: Callable
) -> tuple[Setting, dict[str, float]]:
    """The two leaders run again, later, since a slow spell of the machine must not cost a peer its best setting."""

    def score(setting: Setting) -> float:
        remote.call("start", setting)
        began, first = time.monotonic(), remote.call("measure", seconds * SWEEP_SHARE)
        is_short = time.monotonic() - began < LONG_TRY
        return best(first, remote.call("measure", seconds * SWEEP_SHARE)) if is_short else first

    if len(settings) == 1:
        remote.call("start", settings[0])
        return settings[0], {}
    scores = {setting: score(setting) for setting in settings}
    leaders = sorted(scores, key=scores.get, reverse=best is min)[-2:]
    for setting in leaders:
        scores[setting] = best(scores[setting], score(setting))
    winner = best(scores, key=scores.get)
    if winner != leaders[-1]:
        score(winner)  # Leaves it started and warmed up, as the last leader is.
    return winner, {str(setting): score for setting, score in scores.items()}
