"""The consumer's end of its hosts. No thread is needed: Ray fetches their answers and queues them."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import os
import queue
import sys
import time
from concurrent.futures import Future
from typing import Any

from stoker.engine.executors.ray import cluster, host

_STACK_SECONDS = 3.0


class Link:
    """To one host: a node's, or with ``node`` of None a GPU's, wherever Ray finds a free one."""

    def __init__(self, fleet: Fleet, node: str | None) -> None:
        self.node = node
        self.load: int | None = None
        """The token of the job that it was given."""
        self.loaded = False
        self.job: Any = None
        """The job's reference, until it goes out with the calls."""
        self.calls: list[tuple[Any, ...]] = []
        self.born = time.monotonic()
        self.skew = math.inf
        """What to add to the node's clock to get ours, judged by the quickest answer."""
        self.looked: float | None = self.born
        """When it last told what its workers are doing. None while it is being asked."""
        self._fleet = fleet
        self._sent = self._read = 0
        self._early: dict[int, list[tuple[int, host.News]]] = {}
        ray = fleet.ray
        if node is None:
            place = {"num_gpus": 1, "scheduling_strategy": "DEFAULT"}
        else:
            affinity = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, soft=False)
            place = {"scheduling_strategy": affinity}
        self._actor = fleet.host.options(num_cpus=0, **place).remote(host.version())

    def __str__(self) -> str:
        return "a Ray node with a GPU" if self.node is None else f"Ray node {self.node[:8]}"

    def flush(self, expected: int) -> None:
        """Send the calls, and leave exchanges waiting for that many answers."""
        while self.calls or self._sent - self._read < min(expected, host.MOST_WAITING):
            calls, self.calls = self.calls, []
            job, self.job = self.job, None
            future = self._actor.exchange.remote(self._sent, calls, job).future()
            self._sent += 1
            future.add_done_callback(functools.partial(_arrive, self._fleet.answers, self))

    def read(self, answer: host.Answer) -> list[tuple[int, host.News]]:
        """The news that is due once this answer is in."""
        self._early[answer.number] = answer.news
        self.skew = min(self.skew, time.perf_counter() - answer.clock)
        due = []
        while self._read in self._early:
            due += self._early.pop(self._read)
            self._read += 1
        return due

    def stack(self, worker: int) -> str:
        with contextlib.suppress(self._fleet.ray.exceptions.RayError):
            return str(self._fleet.ray.get(self._actor.stack.remote(worker), timeout=_STACK_SECONDS))
        return ""

    def close(self) -> None:
        """The template ends its workers when it sees the host go."""
        if self._fleet.connected:
            self._fleet.ray.kill(self._actor)


def _arrive(answers: queue.SimpleQueue[Any], link: Link, future: Future[Any]) -> None:
    answers.put((link, future))


class Fleet:
    """One engine's hosts. They stay up between runs, so that imports are paid once."""

    def __init__(self) -> None:
        self.ray = cluster.connect()
        self.host = self.ray.remote(host.Host)
        self.links: list[Link] = []
        self.answers: queue.SimpleQueue[tuple[Link, Future[Any]] | None] = queue.SimpleQueue()
        self.tokens = itertools.count()
        self._identity = cluster.identity(self.ray)
        self._pid = os.getpid()

    @property
    def connected(self) -> bool:
        if sys.is_finalizing() or self._pid != os.getpid():
            return False
        return cluster.identity(self.ray) == self._identity

    def add(self, node: str | None) -> Link:
        self.links.append(Link(self, node))
        return self.links[-1]

    def drop(self, link: Link) -> None:
        self.links.remove(link)
        link.close()

    def close(self) -> None:
        for link in list(self.links):
            self.drop(link)
