"""What ``stoker.Loader``'s arguments mean for a stream."""

from __future__ import annotations

from typing import Any

from stoker.engine.dispatcher import Delivery
from stoker.engine.options import Options
from stoker.loader import ranks
from stoker.loader.batches import Batches
from stoker.loader.collate import collate as default_collate
from stoker.loader.session import Session
from stoker.loader.state import State
from stoker.loader.streaming import start, states
from stoker.loader.streaming.batches import StreamBatches
from stoker.loader.streaming.order import Batching
from stoker.streams.batching import collate_rows
from stoker.streams.description import Stream
from stoker.streams.jobs import Assembly


class StreamSetup:
    def __init__(self, loader: Any, session: Session) -> None:
        self._loader, self._session = loader, session
        stream: Stream = loader.source if loader.transform is None else loader.source.map(loader.transform)
        is_shuffled = all(each.shuffle is not None for each in stream.pipeline.inputs)
        self._pipeline = (stream.shuffle() if loader.shuffle and not is_shuffled else stream).pipeline
        size = loader.batch_size and int(loader.batch_size)
        self._batching = Batching(size, ranks.resolve(loader.shard), loader.drop_last, loader.pad)

    def batch_count(self) -> int:
        return start.batch_count(self._pipeline, self._batching)

    def identity(self) -> dict[str, Any]:
        return states.identity(self._pipeline)

    def unstarted(self) -> State:
        lanes = start.lane_count(self._session, self._loader.lanes, self._batching.shard.world)
        return states.unstarted(int(self._loader.seed), lanes)

    def start(self, kept: Batches | None, options: Options, delivery: Delivery, epoch: int) -> Batches:
        request = start.Request(self._pipeline, self._batching, self._assembly(), options, delivery)
        batches = kept if isinstance(kept, StreamBatches) else StreamBatches()
        return start.start(self._session, batches, request, int(self._loader.seed), epoch)

    def _assembly(self) -> Assembly:
        batched = self._batching.size is not None
        if self._loader.collate is not None:
            return Assembly(self._loader.collate, batched, by_user=True)
        return Assembly(_collate, True) if batched and not self._pipeline.makes_batches else Assembly(None, False)


def _collate(rows: list[Any]) -> Any:
    return collate_rows(rows, default_collate)
