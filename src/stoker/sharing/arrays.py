"""Copy the arrays in a call's arguments or result, or move them between the host and a device."""

from __future__ import annotations

import functools
import sys
from collections import UserDict
from collections.abc import Mapping
from typing import Any

import numpy as np

from stoker.common import trees
from stoker.device import leaves
from stoker.transport.tensors import is_tensor


def is_container(node: Any) -> bool:
    """A caller must get the very types that the model returns, so a container of a type that ``trees.rebuild``
    might not be able to make again is a leaf here."""
    if isinstance(node, (list, tuple, Mapping)):
        return type(node) in (list, tuple) or isinstance(node, (dict, UserDict)) or hasattr(node, "_make")
    return trees.is_container(node)


def opens_as_argument(node: Any) -> bool:
    return is_container(node) and not leaves.is_packed(node)


_map_leaves = functools.partial(trees.map_leaves, opens=is_container)
map_arguments = functools.partial(trees.map_leaves, opens=opens_as_argument)


def to_device(tree: Any, device: Any) -> Any:
    return map_arguments(lambda leaf: leaf.to(device) if leaves.moves_itself(leaf) else leaf, tree)


def copied(tree: Any) -> Any:
    return _map_leaves(_copied_leaf, tree)


def _copied_leaf(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        return leaf.copy(order="K")
    return leaf.clone() if is_tensor(leaf) else leaf


def to_host(tree: Any) -> Any:
    return _map_leaves(leaf_to_host, tree)


def leaf_to_host(leaf: Any) -> Any:
    if is_tensor(leaf):
        return leaf if leaf.is_cpu and not leaf.requires_grad else leaf.detach().cpu()
    if isinstance(leaf, getattr(sys.modules.get("jax"), "Array", ())):
        return np.array(leaf)  # Unpickling it would start a backend in the worker.
    return leaf
