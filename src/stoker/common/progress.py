"""A progress bar on stderr. It has no thread of its own, which a fork would lose."""

from __future__ import annotations

import sys
import time

from rich import progress
from rich.console import Console

_REDRAW_SECONDS = 0.1
_LOG_SECONDS = 30.0


class ProgressBar:
    def __init__(self, label: str, total: int | None, done: int = 0, *, shown: bool) -> None:
        datasets = sys.modules.get("datasets")
        self._shown = shown and not (datasets is not None and datasets.utils.are_progress_bars_disabled())
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TextColumn("rows"),
            progress.TimeElapsedColumn(),
            progress.TimeRemainingColumn(),
            console=Console(stderr=True),
            auto_refresh=False,
            speed_estimate_period=300,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._bar.add_task(label, total=total, completed=done)
        console = self._bar.console
        self._live = console.is_interactive or console.is_jupyter
        self._pause = _REDRAW_SECONDS if self._live else _LOG_SECONDS
        self._due = time.monotonic() + self._pause
        self._done = done

    def __enter__(self) -> ProgressBar:
        if self._shown and self._live:
            self._bar.start()
            self._bar.console.show_cursor()  # A process that is killed could not bring it back.
        return self

    def show(self, done: int) -> None:
        self._done = done
        if self._shown and time.monotonic() >= self._due:
            self._draw()

    def _draw(self) -> None:
        self._due = time.monotonic() + self._pause
        self._bar.update(self._task, completed=self._done, refresh=self._live)
        if not self._live:
            self._bar.console.print(self._bar.get_renderable())

    def __exit__(self, *exception: object) -> None:
        if self._shown:
            self._draw()
            if self._live:
                self._bar.stop()
