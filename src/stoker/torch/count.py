"""A worker count that carries stoker's options through tools that copy only torch's own arguments."""

from __future__ import annotations

import dataclasses
from typing import Any

from stoker.common.checks import check_count
from stoker.engine.options import UNSET, Count, Options
from stoker.system.limits import usable_workers


class WorkerCount(int):
    """Equal to the count asked for, or to the usable cores for ``"auto"``."""

    options: Options
    left_out = False
    """True if it is 0 because no count was given."""
    device: Any = None

    def __new__(cls, options: Options, left_out: bool = False, device: Any = None) -> WorkerCount:
        from stoker.torch import hook

        hook.attach()
        count = super().__new__(cls, usable_workers() if options.workers == "auto" else options.workers)
        count.options, count.left_out, count.device = options, left_out, device
        return count

    def __reduce__(self) -> tuple[Any, ...]:
        fields = {name: value for name, value in dataclasses.asdict(self.options).items() if value is not UNSET}
        return _revive, (fields,), {"left_out": self.left_out, "device": self.device}

    def __reduce_ex__(self, _protocol: Any) -> tuple[Any, ...]:
        return self.__reduce__()


def _revive(fields: dict[str, Any]) -> WorkerCount:
    """Saved ``TrainingArguments`` refer to this by name."""
    return WorkerCount(Options(**fields))


def workers(count: Count = "auto", **options: Any) -> int:
    """Return a ``num_workers`` that makes any torch ``DataLoader`` run on stoker's engine.

    It is for tools that build their own loader, such as ``transformers.Trainer``. The result is an ``int`` that also
    carries the options, so they survive wherever a tool copies ``num_workers``. Other loaders are left as they are.

    Args:
        count: The number of workers, or ``"auto"`` for as many as help.
        **options: The other engine options, see :class:`~stoker.engine.options.Options`.
    """
    check_count("count", count, 0, auto=True)
    return WorkerCount(Options(workers=count if count == "auto" else int(count), **options))
