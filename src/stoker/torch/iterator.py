"""The iterator of a torch ``DataLoader`` that runs on the engine."""

from __future__ import annotations

from typing import Any

from stoker.loader.batches import Batches


class TorchBatches(Batches):
    stop_iteration_ends_the_loop = True
    index_sampler: Any = None

    def __len__(self) -> int:
        return len(self.index_sampler)

    def __bool__(self) -> bool:
        return True

    def _shutdown_workers(self) -> None:
        """Programs written for torch call this to end persistent workers."""
        self.close()
