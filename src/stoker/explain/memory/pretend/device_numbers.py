"""Let ``torch.device(0)`` name the pretended GPU.

The class cannot be replaced, since torch compares it by identity. A function mode can answer for it, but slows every
call, so this one is on only during those of the user's lines that may need it.
"""

from __future__ import annotations

import functools
import re
from typing import Any

import torch

from stoker.common import torch_internals

_CALL = re.compile(r"""\bdevice\(\s*(?!f?["'])""")


class NumberedDevices(torch.overrides.TorchFunctionMode):
    _on = False

    def follow(self, code: str) -> None:
        if (wanted := _may_number(code)) or self._on:
            self._on = wanted
            torch_internals.switch_function_mode(self, wanted)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.device and len(args) == 1 and type(args[0]) is int:
            args = ("cuda", *args)
        return function(*args, **(kwargs or {}))


@functools.lru_cache(4096)
def _may_number(code: str) -> bool:
    return _CALL.search(code) is not None
