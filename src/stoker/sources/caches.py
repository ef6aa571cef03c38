"""Where sources keep what they derive from their files."""

from __future__ import annotations

import os


def default_folder(kind: str) -> str:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(home, "stoker", kind)
