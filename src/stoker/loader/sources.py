"""Read a user's source: whether it has a state, and an iterable one as a resumable stream."""

from __future__ import annotations

import sys
import types
from typing import Any

from stoker.engine.skips import WINDOW
from stoker.engine.worker.step import Step
from stoker.errors import StateError, add_note


def has_state(value: Any) -> bool:
    """A module or a TensorDict has these methods too, but what they return is its contents, not a position."""
    if not (hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")):
        return False
    torch, tensordict = sys.modules.get("torch"), sys.modules.get("tensordict")
    if tensordict is not None and tensordict.is_tensor_collection(value):
        return False
    return torch is None or not isinstance(value, torch.nn.Module)


def indexed_state(source: Any) -> Any:
    return {"source": source.state_dict()} if has_state(source) else None


def load_indexed_state(source: Any, state: Any) -> None:
    if state is not None and "source" in state:
        source.load_state_dict(state["source"])


class Reader:
    """One epoch of an iterable."""

    def __init__(self, source: Any, state: Any, *, resuming: bool) -> None:
        self._source = source
        load_indexed_state(source, state)
        self._iterator = iter(source)
        self.count = 0
        self.ended = False
        # Some sources take a state from an epoch's end to mean that their next pass is empty.
        self._may_be_spent = not resuming and (state is not None or has_state(source))
        if state is not None and resuming:
            if "iterator" in state:
                self._iterator.load_state_dict(state["iterator"])
            self.count, self.ended = state["count"], state["ended"]

    def read(self, wanted: int, step: Step) -> list[Any]:
        """Fewer than ``wanted`` samples at the end, or when sample after sample has to be skipped."""
        samples: list[Any] = []
        names: list[int] = []
        failures = 0
        while len(samples) < wanted and not self.ended and failures < WINDOW + wanted:
            step.now_reading(self.count)
            try:
                samples.append(next(self._iterator))
                names.append(self.count)
            except StopIteration:
                self._at_end()
                continue
            except Exception as error:
                failures += 1
                self.count += 1
                self._fail(error, step)
                continue
            self.count += 1
        step.names = names
        step.samples += len(samples)
        return samples

    def _at_end(self) -> None:
        if self._may_be_spent and not self.count:
            self._may_be_spent, self._iterator = False, iter(self._source)
        else:
            self.ended = True

    def _fail(self, error: Exception, step: Step) -> None:
        if step.skipping and isinstance(self._iterator, types.GeneratorType):
            add_note(
                error,
                f"It was loading sample {self.count - 1}, which cannot be skipped: an exception ends a generator. "
                "Catch it inside __iter__.",
            )
            raise error
        step.fail_sample(self.count - 1, error)

    def save(self) -> Any:
        state = indexed_state(self._source) or {}
        if self._iterator is not self._source and has_state(self._iterator):
            state["iterator"] = self._iterator.state_dict()
        return {**state, "count": self.count, "ended": self.ended} if state else None


def too_short(count: int) -> StateError:
    return StateError(
        f"The stream ended after {count} samples, before the point at which it was to go on. "
        "Its dataset has changed, or does not give the same samples twice; give it a state_dict()."
    )
