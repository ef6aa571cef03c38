"""This process's place among the ranks, and each rank's part of a step."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from stoker.common.checks import check_count
from stoker.workers import gpus


class Shard(NamedTuple):
    rank: int = 0
    world: int = 1

    def part(self, size: int) -> range:
        """This rank's positions among a step's ``size`` samples. Parts differ in length by at most one."""
        base, longer = divmod(size, self.world)
        start = self.rank * base + min(self.rank, longer)
        return range(start, start + base + (self.rank < longer))


def current() -> Shard:
    """As torch.distributed or JAX has it. It starts neither."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return Shard(distributed.get_rank(), distributed.get_world_size())
    jax = sys.modules.get("jax")
    if jax is not None and (jax.distributed.is_initialized() or gpus.live_runtime() == "JAX"):
        return Shard(jax.process_index(), jax.process_count())
    return Shard()


def resolve(shard: Any) -> Shard:
    if isinstance(shard, str) and shard == "auto":
        return current()
    if shard is None or shard is False:
        return Shard()
    if not isinstance(shard, (tuple, list)) or len(shard) != 2:
        raise ValueError(f'shard must be "auto", None or (rank, world_size), not {shard!r}.')
    check_count("shard's rank", shard[0], 0)
    check_count("shard's world size", shard[1], shard[0] + 1)
    return Shard(int(shard[0]), int(shard[1]))
