"""Open a local page in headless Chromium."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--hide-scrollbars",
)


def find() -> str | None:
    return shutil.which("chromium") or shutil.which("chromium-browser")


def render(page: Path, picture: Path, width: int, height: int) -> str:
    """Write a screenshot, and return the document as the browser parsed it."""
    if (chromium := find()) is None:
        raise SystemExit("This needs chromium on PATH.")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = [chromium, *_FLAGS, *["--no-sandbox"] * (os.geteuid() == 0), f"--user-data-dir={profile}"]
        command += [f"--window-size={width},{height}", f"--screenshot={picture}", "--dump-dom", page.resolve().as_uri()]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=100).stdout
