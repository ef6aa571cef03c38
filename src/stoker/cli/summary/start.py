"""Prepare the summary as an interpreter starts. All else is imported only once the program needs it."""

from __future__ import annotations

import atexit
import json
import os
from typing import Any

from stoker.cli.summary.request import VARIABLE, Request
from stoker.system.imports import when_imported


def arrange() -> None:
    if not (text := os.environ.get(VARIABLE)):
        return
    request = Request(*json.loads(text))

    def watch_engines(module: Any) -> None:
        from stoker.cli.summary import watch

        watch.engines(request, module.ReportingEngine)

    def watch_torch(_module: object) -> None:
        from stoker.cli.summary import watch_torch

        watch_torch.loaders(request)

    def watch_grain(_module: object) -> None:
        from stoker.cli.summary import watch_grain

        watch_grain.loaders(request)

    def finish() -> None:
        if request.is_first_process:  # A fork inherits this handler.
            from stoker.cli.summary import watch

            watch.finish_the_run(request)

    when_imported("stoker.explain.reporting", watch_engines)
    when_imported("stoker.torch", watch_torch)
    when_imported("stoker.grain", watch_grain)
    if request.is_first_process:
        os.environ[VARIABLE] = json.dumps(request._replace(awaited=True))
        atexit.register(finish)  # Registered first, so it runs after multiprocessing has waited for its children.
