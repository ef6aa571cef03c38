"""The iterator over a stream's batches."""

from __future__ import annotations

import sys
from collections.abc import Callable
from time import perf_counter
from typing import Any

from stoker.loader.batches import Batches
from stoker.loader.streaming.order import StreamOrder

_TOP_UP_SECONDS = 0.001


class StreamBatches(Batches):
    stop_iteration_ends_the_loop = False
    order: StreamOrder | None = None
    reopen: Callable[[StreamBatches], None]
    """Starts the epoch again from the cursor."""
    _next_top_up = 0.0

    def __next__(self) -> Any:
        deaths = 0
        while True:
            try:
                if (now := perf_counter()) > self._next_top_up and self.order is not None:
                    self._next_top_up = now + _TOP_UP_SECONDS
                    self.order.epoch.top_up()
                return super().__next__()
            except StopIteration:
                if self.closed or self.order is None:
                    self.close()
                else:
                    self.order.epoch.end()
                raise
            except BaseException as error:
                deaths += 1
                if not (isinstance(error, Exception) and self._recovers(deaths)):
                    # Only a batch that failed by itself may be passed over. Anything else would end the epoch early.
                    if self.closed or not isinstance(error, Exception) or not self._is_past_a_batch():
                        self.close()
                    self = None  # type: ignore[assignment]  # A traceback that is kept must not keep the workers.
                    raise

    def _is_past_a_batch(self) -> bool:
        """A draw that failed has no mark. After a bundle, its number is not the next, so it counts as ahead."""
        position = self.run.position
        return position.mark is not None and not position.ahead

    def _recovers(self, deaths: int) -> bool:
        if self.order is None or not self.order.epoch.has_lost_its_reader():
            return False
        counters, retries = self.run.pool.counters, self.order.epoch.setting.options.retries
        counters.deaths += 1
        counters.note("death", "The process that opens the shards died.")
        self.close()
        if deaths <= retries:
            self.reopen(self)
        return deaths <= retries

    def close(self) -> None:
        order, self.order = self.order, None
        try:
            if order is not None:
                order.epoch.close()
                order.forget_rows()
        finally:
            if hasattr(self, "run"):
                self.run.close()

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not finalizing():
            self.close()
