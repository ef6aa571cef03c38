"""Which host each of a pool's workers gets, and the CPUs that Ray is told they take."""

from __future__ import annotations

import collections
import os
import sys
import time
from typing import Any, NamedTuple

from stoker.engine.executors.ray import cluster, internals
from stoker.engine.executors.ray.link import Fleet, Link
from stoker.engine.job import Job
from stoker.engine.options import Options
from stoker.errors import StokerError
from stoker.system import shm
from stoker.transport import parcel
from stoker.workers import launch
from stoker.workers.settings import Settings

_SURVEY_SECONDS = 2.0
_SHUNNED_SECONDS = 60.0
"""Ray lists a node that has died as alive until several health checks have failed."""


class Placement(NamedTuple):
    link: Link
    cpus: int
    reservation: Any


class Nodes:
    def __init__(self, fleet: Fleet, job: Job, options: Options) -> None:
        self.fleet = fleet
        self.token = next(fleet.tokens)
        self._options = options
        self._free = internals.free_cpus() if options.workers != "auto" else {}
        self._used: collections.Counter[str] = collections.Counter()
        self._shunned: dict[str, float] = {}
        self._survey()
        self._check_room()
        self._job = _store(fleet.ray, job, options)

    def _survey(self) -> None:
        self._surveyed, live = time.monotonic(), cluster.nodes(self.fleet.ray)
        trusted = {name: node for name, node in live.items() if self._shunned.get(name, 0) < self._surveyed}
        self._cluster = trusted if any(node.cpus for node in trusted.values()) else live

    def _check_room(self) -> None:
        wanted = 1 if self._options.workers == "auto" else self._options.workers
        gpus = cluster.capacity(self._cluster, 1, gpus=True)
        if self._options.worker_gpus and wanted > gpus:
            raise StokerError(
                f"worker_gpus=True gives each worker a GPU of its own, but the Ray cluster has {gpus} for {wanted} "
                "worker(s). Use fewer workers, add nodes with GPUs, or drop worker_gpus."
            )

    def capacity(self, threads: int) -> int:
        if time.monotonic() - self._surveyed > _SURVEY_SECONDS:
            self._survey()
        return max(1, cluster.capacity(self._cluster, threads, gpus=self._options.worker_gpus))

    def place(self, threads: int) -> Placement:
        if self._options.worker_gpus:
            return Placement(self._loaded(self.fleet.add(None), threads), 0, None)
        if not any(node.cpus for node in self._cluster.values()):
            raise StokerError("The Ray cluster has no live node with CPUs. Add one, then run this again.")
        node = cluster.choose(self._cluster, self._free, self._used, threads)
        link = next((each for each in self.fleet.links if each.node == node), None) or self.fleet.add(node)
        self._used[node] += threads
        reservation = None
        if self._used[node] <= self._free.get(node, 0):
            # Nobody waits for it: two ranks that both saw these CPUs free must not block each other.
            selector = [{"ray.io/node-id": node}]
            reservation = self.fleet.ray.util.placement_group([{"CPU": threads}], bundle_label_selector=selector)
        return Placement(self._loaded(link, threads), threads, reservation)

    def _loaded(self, link: Link, threads: int) -> Link:
        if link.load != self.token:
            link.load, link.job, link.loaded, link.born = self.token, self._job, False, time.monotonic()
            link.looked = link.born  # The answer to a look that the last run left open never comes to this one.
            link.calls.append(("load", self.token, _own_path(), threads, self._options.worker_gpus))
        return link

    def vacate(self, placement: Placement) -> None:
        if placement.link.node is not None:
            self._used[placement.link.node] -= placement.cpus
        elif placement.link in self.fleet.links:
            self.fleet.drop(placement.link)
        if placement.reservation is not None and self.fleet.connected:
            self.fleet.ray.util.remove_placement_group(placement.reservation)

    def lose(self, link: Link) -> None:
        self.fleet.drop(link)
        if link.node is not None and link.load == self.token:
            self._shunned[link.node] = time.monotonic() + _SHUNNED_SECONDS
        self._survey()

    def unload(self) -> None:
        self._job = None
        for link in self.fleet.links:
            if link.load == self.token and self.fleet.connected:
                link.load = None
                link.calls.append(("unload",))
                link.flush(0)


def _store(ray: Any, job: Job, options: Options) -> Any:
    """The job's one entry in the object store."""
    settings = Settings.capture({}, 0 if options.worker_gpus else None)
    fd = parcel.pack(settings, job, "they run on Ray", gpus=options.worker_gpus, portable=True)
    try:
        size = os.fstat(fd).st_size
        return ray.put(shm.Mapping(fd, 0, size).view(0, size))
    finally:
        os.close(fd)


def _own_path() -> list[str]:
    """Where the program's modules are. Each node has installed packages of its own."""
    installed = tuple({os.path.join(prefix, "") for prefix in (sys.prefix, sys.base_prefix)})
    return [entry for entry in launch.search_path() if not entry.startswith(installed)]
