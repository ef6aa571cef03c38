"""Every use of Ray's private names."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from stoker.common.patches import Patches

_MULTI_NODE = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
"""Despite its name it counts on Linux too. When off, Ray binds to loopback and does not look for its own address."""


def given_address() -> str | None:
    """From ``RAY_ADDRESS``, or that of a ``ray start`` on this machine."""
    from ray._private import services

    address: str | None = services.get_ray_address_from_environment(None, None)
    return None if address == "local" else address


def free_cpus() -> dict[str, float]:
    """By node. It lags behind by a fraction of a second."""
    from ray._private import state

    return {node: free.get("CPU", 0.0) for node, free in state.available_resources_per_node().items()}


@contextlib.contextmanager
def on_loopback() -> Iterator[None]:
    """Nodes that start meanwhile listen on loopback alone, and contact nobody.

    Ray starts its API server even without a dashboard, and that asks three clouds' metadata services which cloud it
    is on, with usage statistics off too. No setting stops that, and actors do not need the server.
    """
    from ray._private import node, ray_constants

    with Patches() as undo:
        undo.set(ray_constants, "ENABLE_RAY_CLUSTER", False)
        undo.set(node.Node, "start_api_server", lambda *_, **__: None)
        for name in (_MULTI_NODE, "RAY_USAGE_STATS_ENABLED"):
            undo.set_variable(name, "0")
        yield
