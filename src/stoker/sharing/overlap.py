"""A call's arguments and its result while they travel to and from a CUDA device."""

from __future__ import annotations

from collections import UserDict
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from stoker.common import trees
from stoker.device.transfer import Transfer
from stoker.sharing import arrays
from stoker.sharing.merging import CONSTANTS, CallArguments
from stoker.transport.tensors import is_tensor

if TYPE_CHECKING:
    from stoker.device.host import Computation


class SentArguments:
    """Making one starts the copies of its tensors. Arrays stay, as the model would get them without stoker."""

    def __init__(self, arguments: CallArguments, device: Any, transfer: Transfer) -> None:
        self.device = device
        self._arguments = arguments
        self._transfer = transfer
        self._sent = transfer.send(list(filter(is_tensor, _leaves(arguments, arrays.opens_as_argument))))

    def receive(self) -> Any:
        """On the thread that runs the model."""
        moved = iter(self._transfer.receive(self._sent))
        return arrays.map_arguments(lambda leaf: next(moved) if is_tensor(leaf) else leaf, self._arguments)


class PendingResult(NamedTuple):
    """A result that shares nothing with the model, and whose tensors may not be computed yet."""

    tree: Any
    computation: Computation

    def fetch(self) -> Any:
        """Wait for it. Its tensors are then in pinned memory."""
        tensors = list(filter(is_tensor, _leaves(self.tree)))
        return _with_tensors(self.tree, iter(self.computation.fetch(tensors)))


def pending(result: Any) -> PendingResult | None:
    """None unless it consists of CUDA tensors and constants. Anything else must be read before the model runs again."""
    tensors = [leaf for leaf in _leaves(result) if type(leaf) not in CONSTANTS]
    if not tensors or not all(map(is_tensor, tensors)):
        return None
    from stoker.device import host

    if not host.can_come_back(tensors):
        return None
    try:
        snapshot, computation = host.snapshot(tensors)
        tree = _with_tensors(result, iter(snapshot))
    except Exception:  # The device may have no room for a second copy. A kernel's error is raised again by any read.
        return None
    return None if _has_other_attributes(tree) else PendingResult(tree, computation)


def _has_other_attributes(node: Any) -> bool:
    """What a container holds beside its children is still the model's."""
    if not arrays.is_container(node):
        return False
    children = [child for _, child in trees.items(node)]
    own = {id(each) for each in (*children, node.data if isinstance(node, UserDict) else None)}
    others = [each for each in getattr(node, "__dict__", {}).values() if id(each) not in own]
    return any(type(each) not in CONSTANTS for each in others) or any(map(_has_other_attributes, children))


def _leaves(node: Any, opens: Callable[[Any], bool] = arrays.is_container) -> list[Any]:
    return [leaf for _, child in trees.items(node) for leaf in _leaves(child, opens)] if opens(node) else [node]


def _with_tensors(node: Any, tensors: Iterator[Any]) -> Any:
    """Unlike ``trees.map_leaves``, it makes every container anew, since a model may refill a list too."""
    if arrays.is_container(node):
        return trees.rebuild(node, [_with_tensors(child, tensors) for _, child in trees.items(node)])
    return next(tensors) if is_tensor(node) else node
