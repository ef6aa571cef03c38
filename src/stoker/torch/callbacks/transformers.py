"""``stoker.torch.TransformersCallback``. Importing this imports transformers."""

from __future__ import annotations

from typing import Any

from transformers import TrainerCallback

from stoker.integrations import accelerate
from stoker.loader.holder import session_of
from stoker.torch import hook, streaming
from stoker.torch.callbacks.merging import merged_over_ranks
from stoker.torch.kinds import stream_of
from stoker.torch.session import TorchSession

_KEY = "TransformersCallback"
"""In ``trainer_state.json``. Trainer warns of an entry that is not named after a callback."""

hook.attach()


class TransformersCallback(TrainerCallback):  # type: ignore[misc]
    """Save every rank's place in a :func:`stoker.stream` in ``Trainer``'s checkpoints. Pass one in ``callbacks``.

    Without it, a resumed ``Trainer`` reads and processes all rows up to its place again. The state goes into
    ``trainer_state.json``, and you need the callback again to resume from it. It goes unused with
    ``ignore_data_skip=True``, and is missing from a checkpoint that a later callback asks for. Training raises
    ``TypeError`` if ``train_dataset`` is not a :func:`stoker.stream`.
    """

    def on_train_begin(self, args: Any, state: Any, control: Any, *, train_dataloader: Any, **_: Any) -> None:
        loader = accelerate.unwrapped(train_dataloader)
        if loader is train_dataloader or stream_of(loader) is None:
            raise TypeError(
                "TransformersCallback needs a training loader that reads a stoker.stream and that Accelerate has "
                "prepared. Pass the stream as train_dataset, or leave the callback out."
            )
        saved = state.stateful_callbacks.get(_KEY)
        # It is an earlier step's if a later callback asked for the checkpoint, or if the run went on without this one.
        if saved and saved["step"] == state.global_step and saved["loader"] and not args.ignore_data_skip:
            streaming.load_state_dict(loader, saved["loader"])

    def on_step_end(self, args: Any, state: Any, control: Any, *, train_dataloader: Any, **_: Any) -> None:
        if control.should_save or control.should_evaluate:  # An evaluation may ask for a checkpoint.
            loader = accelerate.unwrapped(train_dataloader)
            has_read = session_of(loader, TorchSession).latest is not None
            merged = merged_over_ranks(streaming.state_dict(loader) if has_read else None)
            state.stateful_callbacks[_KEY] = {"step": state.global_step, "loader": merged}

    on_epoch_end = on_step_end
