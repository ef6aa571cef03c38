"""Let scripts written for several cards run on the one that is pretended."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from stoker.common.patches import Patches
from stoker.common.trees import map_leaves
from stoker.explain.memory.pretend.ops import CUDA

_Call = Callable[..., Any]


def install(patches: Patches) -> None:
    patches.set(
        torch.nn.DataParallel, "forward", lambda self, *args, **kwargs: self.module(*_moved(args), **_moved(kwargs))
    )
    patches.wrap(torch.distributed, "init_process_group", _over_gloo)
    patches.wrap(
        torch.distributed, "barrier", lambda barrier, *args, device_ids=None, **kwargs: barrier(*args, **kwargs)
    )
    patches.wrap(torch.nn.parallel.DistributedDataParallel, "__init__", _replicate)


def _moved(value: Any) -> Any:
    return map_leaves(lambda leaf: leaf.to(CUDA) if isinstance(leaf, torch.Tensor) else leaf, value)


def _over_gloo(start: _Call, backend: Any = None, *args: Any, device_id: Any = None, **kwargs: Any) -> Any:
    return start("gloo", *args, **kwargs)


def _replicate(init: _Call, self: Any, module: Any, device_ids: Any = None, *args: Any, **kwargs: Any) -> None:
    """With ``device_ids`` it would move its inputs on streams that only CUDA has."""
    init(self, module, None, *args, **kwargs)
    if device_ids:
        self.register_forward_pre_hook(_move_inputs, with_kwargs=True)


def _move_inputs(module: Any, args: Any, kwargs: Any) -> Any:
    return _moved((args, kwargs))
