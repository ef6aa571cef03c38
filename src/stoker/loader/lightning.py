"""Save the state that Lightning means, which is not quite the one that a plain loop means.

Lightning reads a loader that has a length exactly that many times, never meets ``StopIteration``, and
resumes in the next epoch. From a loader without a length it takes one batch more than it has trained on.
"""

from __future__ import annotations

import sys
from typing import Any

_PACKAGES = ("lightning.pytorch.", "pytorch_lightning.")
_FRAMES_SEARCHED = 6


def view_of(loader: Any) -> dict[str, Any]:
    """Arguments for ``Session.state``, if it is Lightning's checkpointing that asks for the state."""
    frame: Any = sys._getframe()
    for _ in range(_FRAMES_SEARCHED):
        if (frame := frame.f_back) is None:
            break
        if frame.f_code.co_name == "_state_dicts" and frame.f_globals["__name__"].startswith(_PACKAGES):
            try:
                return {"last_batch": len(loader)}
            except (TypeError, NotImplementedError):
                return {"one_back": True}
    return {}
