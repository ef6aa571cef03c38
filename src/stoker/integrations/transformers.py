"""Find the training loader of a ``transformers.Trainer``."""

from __future__ import annotations

import sys
from typing import Any

from stoker.integrations import accelerate


def is_trainer(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("transformers.trainer"), "Trainer", ()))


def training_loader(trainer: Any) -> Any:
    """That of the latest ``train()``, or None before the first."""
    return accelerate.unwrapped(trainer.callback_handler.train_dataloader)


def original_of(loader: Any) -> Any:
    """The training loader, if ``loader`` is the copy from which a resumed Trainer is reading the rest of an epoch."""
    frame: Any = sys._getframe() if "transformers.trainer" in sys.modules else None
    while frame is not None:
        if frame.f_code.co_name == "get_batch_samples" and is_trainer(trainer := frame.f_locals.get("self")):
            original = training_loader(trainer)
            return original if original is not loader and getattr(original, "dataset", None) is loader.dataset else None
        frame = frame.f_back
    return None
