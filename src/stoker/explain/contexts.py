"""GPU contexts that serve nothing: a process works on one card and has touched another."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from stoker.common.units import format_bytes
from stoker.explain.finding import Finding
from stoker.system.nvml import Gpu

_BARE_CONTEXT = 1 << 30


def stray_contexts(gpus: Sequence[Gpu], pid: int | None = None) -> Iterator[Finding]:
    """A small holding on a card that another process works on, by one that holds far more on a card of its own."""
    held = [(gpu.number, holder, holder.used) for gpu in gpus for holder in gpu.holders if holder.used]
    strays = []
    for number, holder, used in held:
        most, home = max((size, at) for at, each, size in held if each.driver_pid == holder.driver_pid)
        owned = any(at == number and size > 2 * used for at, _, size in held)
        if used < _BARE_CONTEXT and most > 2 * used and owned and pid in (None, holder.pid):
            strays.append((holder.pid or holder.driver_pid, used, number, home))
    if strays:
        shown = "; ".join(
            f"pid {who} works on GPU {home} and holds {format_bytes(used)} on GPU {number}"
            for who, used, number, home in strays[:4]
        )
        yield Finding(
            "gpu-context",
            "A process holds a context on a GPU that it does not work on",
            f"{len(strays)} such context(s): {shown}.",
            "Call torch.cuda.set_device(local_rank) before any other CUDA call, and pass map_location to torch.load.",
            {"pids": [each[0] for each in strays], "bytes": sum(each[1] for each in strays)},
        )
