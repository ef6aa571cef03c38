"""The drop-in for ``torch.utils.data.DataLoader``."""

from stoker.errors import require

require("torch", "torch")

from stoker.torch.count import workers  # noqa: E402
from stoker.torch.dataloader import DataLoader  # noqa: E402
from stoker.torch.hook import install, report, uninstall  # noqa: E402

__all__ = ["DataLoader", "install", "report", "uninstall", "workers"]
