"""The drop-in for ``torch.utils.data.DataLoader``."""

import importlib
from typing import TYPE_CHECKING, Any

from stoker.errors import require

require("torch", "torch")

from stoker.torch.count import workers  # noqa: E402
from stoker.torch.dataloader import DataLoader  # noqa: E402
from stoker.torch.hook import install, report, uninstall  # noqa: E402

if TYPE_CHECKING:
    from stoker.torch.callbacks.lightning import LightningCallback as LightningCallback
    from stoker.torch.callbacks.transformers import TransformersCallback as TransformersCallback

__all__ = ["DataLoader", "install", "report", "uninstall", "workers"]

_CALLBACKS = {"LightningCallback": "lightning", "TransformersCallback": "transformers"}
"""Each imports its library, so they load on first use and are not in ``__all__``."""


def __getattr__(name: str) -> Any:
    if name in _CALLBACKS:
        return getattr(importlib.import_module(f"stoker.torch.callbacks.{_CALLBACKS[name]}"), name)
    raise AttributeError(f"module 'stoker.torch' has no attribute {name!r}")
