"""Drop-ins for ``grain.DataLoader`` and ``IterDataset.mp_prefetch``."""

from stoker.errors import require

require("grain", "grain")

from stoker.grain.dataloader import DataLoader  # noqa: E402
from stoker.grain.hook import install, uninstall  # noqa: E402
from stoker.grain.prefetch import mp_prefetch  # noqa: E402

__all__ = ["DataLoader", "install", "mp_prefetch", "uninstall"]
