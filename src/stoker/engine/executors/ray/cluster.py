"""Join or start a Ray cluster, and choose the node for each worker."""

from __future__ import annotations

import contextlib
import logging
import signal
import threading
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from stoker.engine.executors.ray import internals
from stoker.errors import StokerError, require
from stoker.system import limits

NO_TPU = {"TPU": 0}
"""On finding a TPU, Ray would ask Google's metadata service about it."""
_LOOPBACK = ("127.", "localhost:", "[::1]:")

_connecting = threading.Lock()


class Node(NamedTuple):
    cpus: float
    gpus: float


def connect() -> Any:
    """The ``ray`` module, connected: as the program did it, to the cluster that is given, or to a new local one."""
    ray = require("ray", "ray")
    with _connecting:
        if not ray.is_initialized():
            with _sigterm_kept():
                _initialize(ray, internals.given_address())
    return ray


def _initialize(ray: Any, address: str | None) -> None:
    if address is None:
        with internals.on_loopback():
            cpus = max(1, round(limits.usable_cores()))
            ray.init("local", num_cpus=cpus, resources=NO_TPU, include_dashboard=False, logging_level=logging.WARNING)
        return
    try:
        with internals.on_loopback() if address.startswith(_LOOPBACK) else contextlib.nullcontext():
            ray.init(address, logging_level=logging.WARNING)
    except (ConnectionError, ValueError) as error:
        raise StokerError(
            f"The Ray cluster at {address} cannot be joined ({error}). Set RAY_ADDRESS to the head node's host:port, "
            'or to "local" for a new cluster on this machine.'
        ) from error


@contextlib.contextmanager
def _sigterm_kept() -> Iterator[None]:
    """``ray.init`` would replace the handler with which a trainer saves its checkpoint."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if callable(handler) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def identity(ray: Any) -> str | None:
    """It changes with every ``ray.init``. Any other call after ``ray.shutdown`` would start a cluster by itself."""
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return f"{context.get_node_id()}/{context.get_job_id()}"


def nodes(ray: Any) -> dict[str, Node]:
    """The live ones, by id."""
    alive = {each["NodeID"]: each["Resources"] for each in ray.nodes() if each["Alive"]}
    return {name: Node(resources.get("CPU", 0.0), resources.get("GPU", 0.0)) for name, resources in alive.items()}


def capacity(cluster: Mapping[str, Node], threads: int, *, gpus: bool) -> int:
    """How many workers fit."""
    if gpus:
        return sum(int(node.gpus) for node in cluster.values())
    return sum(max(1, int(node.cpus // threads)) for node in cluster.values() if node.cpus)


def choose(cluster: Mapping[str, Node], free: Mapping[str, float], used: Mapping[str, float], threads: int) -> str:
    """Free CPUs first, spread by the nodes' sizes. A full cluster is shared, as a full machine is, not waited for."""

    def rank(name: str) -> tuple[bool, float]:
        wanted = used.get(name, 0) + threads
        return wanted > free.get(name, 0), wanted / cluster[name].cpus

    return min((name for name, node in cluster.items() if node.cpus), key=rank)
