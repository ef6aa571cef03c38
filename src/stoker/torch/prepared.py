"""A stream inside Accelerate's wrapper, which reads one step ahead and may read for all ranks."""

from __future__ import annotations

import dataclasses
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from stoker.errors import warn
from stoker.integrations import accelerate
from stoker.loader import ranks
from stoker.loader.batches import Batches, Cursor
from stoker.loader.session import Session
from stoker.loader.state import State, View
from stoker.loader.streaming.start import Request
from stoker.streams.inline import known_length

_CURE = (
    "Pass dispatch_batches=False to Accelerate's DataLoaderConfiguration, or in TrainingArguments' accelerator_config, "
    "and each rank reads only its own part."
)


def check_dispatching(wrapper: Any, request: Request, served: int) -> None:
    """The main process joins the batches of a step, cuts them into equal parts and drops the rows left over."""
    pipeline = request.pipeline
    if pipeline.makes_batches:
        raise ValueError(f"Accelerate cannot dispatch the batches of bucket, which differ in shape. {_CURE}")
    if wrapper.use_stateful_dataloader:
        raise ValueError(f"Accelerate would save the state of any rank, and only the main process has one. {_CURE}")
    if not (pipeline.is_counted or pipeline.is_endless or request.batching.drop_last):
        raise ValueError(
            "This stream's rows are not counted, so its last batches are short, and Accelerate would lose rows as it "
            "divides them. Add repeat(), or repeat().take(n) for an epoch of n rows over all ranks."
        )
    if ranks.current().rank == 0:
        warn(f"Accelerate has the main process read the stream for all {served} ranks. {_CURE}")


def warn_if_uneven(request: Request) -> None:
    """Accelerate evens out the last batches of other iterables, and its gathering relies on that."""
    size, (rank, world) = request.batching.size or 1, request.batching.shard
    if rank == 0 and world > 1 and size > 1 and not request.batching.drop_last:
        length = known_length(request.pipeline) or 0
        if length % world:
            warn(
                f"{world} ranks do not divide the stream's {length} rows, so their last batches differ in size, which "
                f"Accelerate's gather() cannot take. If you gather them, add take({length - length % world})."
            )


class _Progress:
    """The place of the last batch that the wrapper has given out. It has read one step more."""

    def __init__(self, wrapper: Any, cursor: Cursor) -> None:
        self._wrapper, self._cursor = weakref.ref(wrapper), cursor
        self._shares_a_file = wrapper.use_stateful_dataloader and ranks.current().world > 1
        self.note()

    def note(self) -> None:
        self._given = dataclasses.replace(self._cursor)

    def state(self, view: View | None = None) -> State:
        wrapper = self._wrapper()
        finished = self._cursor.finished and (wrapper is None or wrapper.end_of_dataloader)
        saved = (self._cursor if finished else self._given).state()
        if self._shares_a_file:  # All ranks write it at once, which damages it unless they write the same.
            saved.order["cursors"] = {}
        return saved


def batches(wrapper: Any, session: Session, start: Callable[[], Batches]) -> Iterator[Any]:
    """Nothing starts before the first batch, which a rank that is served by the main process never asks for."""
    source = start()
    progress = session.latest = _Progress(wrapper, source.cursor)
    per_step = accelerate.batches_per_step(wrapper)
    for count in itertools.count(1):
        try:
            batch = next(source)
        except StopIteration:
            return
        if wrapper.use_stateful_dataloader:  # It then takes the state itself, before it reads ahead.
            progress.note()
        yield batch
        if count % per_step == 0:
            progress.note()
