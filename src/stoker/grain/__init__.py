"""A drop-in for ``grain.DataLoader``."""

from stoker.errors import require

require("grain", "grain")

from stoker.grain.dataloader import DataLoader  # noqa: E402

__all__ = ["DataLoader"]
