"""Find a contender's best setting."""

from typing import Any

from benchmarks.harness.remote import Remote

Setting = tuple[Any, str]
"""A count, and what it counts."""


def named(setting: Setting) -> str:
    return " ".join(map(str, setting)).strip()


def sweep(remote: Remote, seconds: float) -> tuple[Setting, dict[str, float]]:
    """Measure each of its ``settings()``, and leave it warmed up at the best. Returns that one, and all scores."""
    scores = {}
    for setting in remote.call("settings"):
        remote.call("start", setting)
        scores[setting] = remote.call("measure", seconds)
    best = max(scores, key=scores.get)
    if best != setting:
        remote.call("start", best)
        remote.call("measure", seconds)
    return best, {named(each): score for each, score in scores.items()}
