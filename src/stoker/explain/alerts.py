"""The findings that spoil training, said as warnings when they happen, and once for each loader."""

from __future__ import annotations

import itertools
import statistics
import sys
from collections.abc import Iterator

from stoker.errors import warn
from stoker.explain import diagnosis
from stoker.explain.finding import Finding
from stoker.explain.observer import Observer

_WAITED_SECONDS = 0.5
_WAITED_SHARE = 0.25
_WORTH_A_WORKER = 0.001
"""Batches that load in less time than this gain little from being sent."""
_TASKS_JUDGED = 15


class Alerts:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._said: set[str] = set()
        self._forks = 0
        self._generators_seen = 0

    def forked(self) -> None:
        """New workers have been forked, and are starting meanwhile. The trainer may open a handle at any time."""
        self._forks += 1
        if self._forks.bit_count() == 1:
            self._say(diagnosis.handle_findings(self._observer, 1))

    def check(self, *, forked: bool, ending: bool) -> None:
        observer, counters = self._observer, self._observer.counters
        self._say(observer.passes.findings(counters.batches))
        if "repeated-stream" not in self._said and (ending or not observer.repeats.wants_more):
            self._say(diagnosis.stream_findings(observer))
        seen = sum(map(len, counters.generator_states.values()))
        if "repeated-generator" not in self._said and seen != self._generators_seen:
            self._generators_seen = seen
            self._say(diagnosis.generator_findings(observer, forked=forked))
        if observer.subject.left_out and "waiting" not in self._said:
            self._check_waiting()

    def _check_waiting(self) -> None:
        counters = self._observer.counters
        if counters.waited < max(_WAITED_SECONDS, _WAITED_SHARE * counters.elapsed) or counters.tasks < 2:
            return
        latest = itertools.islice(reversed(counters.recent), _TASKS_JUDGED)
        if statistics.median_low(task.wall for task in latest) >= _WORTH_A_WORKER:
            self._said.add("waiting")
            warn(
                f"The trainer has spent {counters.waited / counters.elapsed:.0%} of its time waiting for this loader, "
                'which loads in the same process, as torch\'s does without num_workers. Pass num_workers="auto" to '
                "load while it trains, or num_workers=0 to go on like this without being told."
            )

    def _say(self, findings: Iterator[Finding]) -> None:
        for finding in findings:
            if finding.code not in self._said and not (finding.code == "epoch-not-set" and _is_evaluating()):
                self._said.add(finding.code)
                warn(str(finding))


def _is_evaluating() -> bool:
    """Then one order for every pass is what is wanted."""
    return (torch := sys.modules.get("torch")) is not None and not torch.is_grad_enabled()
