"""What stoker needs to know when Accelerate, and so ``transformers.Trainer``, iterates a loader.

Accelerate has no hook for this, so its wrapper is found on the call stack.
"""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from stoker.torch.order import chain_of

_FRAMES_SEARCHED = 8


class Prepared(NamedTuple):
    epoch: int
    """As given to ``set_epoch``."""
    skipped: int
    """Batches that a resume has left out, and that count towards a batch's number."""


def prepared(loader: Any) -> Prepared | None:
    module = sys.modules.get("accelerate.data_loader")
    if module is None:
        return None
    frame: Any = sys._getframe()
    for _ in range(_FRAMES_SEARCHED):
        if (frame := frame.f_back) is None:
            break
        wrapper = frame.f_locals.get("self") if frame.f_globals is vars(module) else None
        if wrapper is not None and vars(wrapper).get("base_dataloader") is loader:
            samplers = [*chain_of(loader.batch_sampler), *chain_of(loader.sampler)]
            skips = {id(each): each.skip_batches for each in samplers if isinstance(each, module.SkipBatchSampler)}
            return Prepared(int(vars(wrapper).get("iteration", 0)), sum(skips.values()))
    return None
