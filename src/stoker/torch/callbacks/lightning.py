"""``stoker.torch.LightningCallback``. Importing this imports Lightning."""

from __future__ import annotations

import sys
from typing import Any

from stoker.integrations import lightning
from stoker.loader import state
from stoker.torch.callbacks.merging import merged_over_ranks


class LightningCallback(*lightning.callback_classes()):  # type: ignore[misc]
    """Save every rank's place in a :func:`stoker.stream` in Lightning's checkpoints. Pass one in ``callbacks``.

    Lightning saves only the state of rank 0. That resumes exactly, but the other ranks first read their rows again up
    to that place. This callback saves the result of :func:`stoker.merge_states` instead, and the checkpoint also loads
    without the callback. A checkpoint that is written after an exception keeps the state of rank 0.
    """

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        # After an error the other ranks may never come, and the file must still be written.
        if sys.exc_info()[0] is not None:
            return
        saved = lightning.loader_states(checkpoint)
        saved[:] = [merged_over_ranks(each) if _is_of_a_stream(each) else each for each in saved]


def _is_of_a_stream(saved: Any) -> bool:
    is_stokers = isinstance(saved, dict) and "stoker_state" in saved
    return is_stokers and state.identity_of(saved).get("loader type") == "stoker.stream"
