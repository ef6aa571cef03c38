"""The state that a user's source may have."""

from __future__ import annotations

import sys
from typing import Any


def has_state(value: Any) -> bool:
    """A module or a TensorDict has these methods too, but what they return is its contents, not a position."""
    if not (hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")):
        return False
    torch, tensordict = sys.modules.get("torch"), sys.modules.get("tensordict")
    if tensordict is not None and tensordict.is_tensor_collection(value):
        return False
    return torch is None or not isinstance(value, torch.nn.Module)


def indexed_state(source: Any) -> Any:
    return {"source": source.state_dict()} if has_state(source) else None


def load_indexed_state(source: Any, state: Any) -> None:
    if state is not None and "source" in state:
        source.load_state_dict(state["source"])
