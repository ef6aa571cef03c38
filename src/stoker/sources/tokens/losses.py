"""Warn of a default that drops much of a corpus, and of a BOS id that looks wrong."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.errors import warn

_MUCH = 0.2
_SAMPLED_TOKENS = 1 << 20
_LONGEST_LIKELY_DOCUMENT = {False: 20_000, True: 5_000}
"""On average, in tokens. An id that was left out gets less trust."""


def check_bos(path: str, tokens: NDArray[Any], bos_id: int, dropped: float, *, left_out: bool) -> bool:
    """Whether it has warned. A corpus that begins with the id is taken to be right, however long its documents are."""
    sample = tokens[:_SAMPLED_TOKENS]
    if not len(sample) or int(sample[0]) == bos_id:
        return False
    found, largest = int(np.count_nonzero(sample == bos_id)), int(sample.max())
    if found * _LONGEST_LIKELY_DOCUMENT[left_out] < len(sample):
        evidence = f"it comes {found:,} time(s) in the first {len(sample):,} tokens of {path}"
    elif left_out and largest > bos_id:
        evidence = f"it is the last id of GPT-2's tokenizer, and {path} has ids up to {largest}"
    else:
        return False
    warn(
        f"bos_id={bos_id} looks wrong: {evidence}. With it, {dropped:.1%} of the tokens are dropped. Pass the "
        f"bos_id= of your tokenizer (that shard begins with {sample[0]}), or for Megatron's files the .idx."
    )
    return True


def check_default_packing(dropped: float) -> None:
    if dropped >= _MUCH:
        warn(
            f'TokenShards drops {dropped:.1%} of the tokens: its default, packing="bos", leaves out the rest of each '
            'document that overflows a row. packing="stream" keeps all tokens, and "best_fit" those of the documents '
            'that fit a row. Pass packing="bos" to go on like this without being told.'
        )
