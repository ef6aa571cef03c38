"""A fault that was found: a stable code, the evidence, and one cure."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from stoker.common.text import printable
from stoker.explain import page


@dataclass(frozen=True)
class Finding:
    """A fault that a report, ``stoker doctor`` or ``stoker explain`` found.

    Attributes:
        code: A stable name, from the lists below.
        title: The fault in a few words.
        evidence: What was seen, with the numbers.
        cure: What to do about it.
        numbers: The evidence as a dict, for programs to read.

    These four spoil training without any error. So each is also a ``stoker.StokerWarning``, once for each loader, whose
    text begins with the code in brackets.

    - ``repeated-generator``: workers draw the same numbers from a random generator that the dataset holds.
    - ``repeated-stream``: all workers of an iterable dataset delivered the same first three batches; or the same
      labels, and its code never asks which worker it is.
    - ``epoch-not-set``: a shuffling ``DistributedSampler`` or ``datasets.IterableDataset`` began a second pass with the
      same epoch. There is no warning while gradients are off, as in evaluation. The doctor also reports it if it ends
      a script that never mentions ``set_epoch``.
    - ``fork-unsafe-handle``: forked workers inherit a socket, a thread, a child process, a database or gRPC
      connection, an HDF5 file, a video, LMDB with its lock, or a file whose offset they share.

    These slow a loader down. The last four are reported only if the trainer waits.

    - ``too-many-workers``: the busy threads of all ranks' workers want over 1.5 times the cores, and spend 30% of their
      time waiting for one.
    - ``cpu-throttled``: the cgroup's CPU quota ran out in over 10% of its periods.
    - ``power-saving``: the CPU governor keeps the clocks low.
    - ``nested-batch-sampler``: a ``BatchSampler`` was passed as ``sampler=`` with a ``batch_size`` above 1.
    - ``padding``: 30% of the sampled batches is padding.
    - ``kernel-time``: over 30% of the CPU time of loading goes to the kernel.
    - ``io-contention``: reads get slower in step with the number of readers, or queue up at a disk.
    - ``pillow-decoding``: Pillow's decoding takes over 25% of the loading time.
    - ``slow-step``: one transform or function takes over half of the loading time. Here and for Pillow,
      ``numbers["best_gain"]`` is how many times as fast the loop would run if that took no time.

    These waste memory.

    - ``memory-copied``: an attribute holds 32 MiB of Python objects, which each worker copies; or a worker has grown by
      128 MiB. The doctor also names arrays that torch pickles for each spawned worker.
    - ``batches-kept``: the loop keeps arrays of 16 or more past batches alive, 32 MiB in all.
    - ``gpu-context``: a worker holds GPU memory without ``worker_gpus=True``, or a process holds some on another
      rank's GPU.
    - ``gpu-dataset``: the dataset holds an array on a GPU, which its workers do not see.

    Only ``stoker doctor`` reports these.

    - ``hang``: the script waited for a batch, or used no CPU, for ``--timeout`` seconds.
    - ``low-memory``: under 5% of the memory limit is free.
    - ``small-shm``: ``/dev/shm`` has under 1 GiB free. torch's workers need it, and stoker's do not.
    - ``few-descriptors``: the limit on open files is under 4,096.

    Only ``stoker explain`` reports these.

    - ``memory-leak``: in a loop, an autograd graph grows that no backward pass uses, arrays pile up by 1 KiB a pass or
      more, or other host memory rises steadily by 16 MiB or more.
    - ``outside-growth``: GPU memory outside the framework's allocator rises steadily.
    - ``gpu-overflow``: names the first line at which a pretended GPU *would* overflow, because its live tensors exceed
      it, or else *may*, once cache and context are added. The script runs on, so that you learn how much it needs.
    """

    code: str
    title: str
    evidence: str
    cure: str
    numbers: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return printable(f"[{self.code}] {self.title}\n  {self.evidence}\n  Cure: {self.cure}")


def as_html(findings: Iterable[Finding]) -> page.Html:
    cards = (
        page.card(
            each.title, each.code, page.paragraph(each.evidence), page.paragraph(f"Cure: {each.cure}", faint=True)
        )
        for each in findings
    )
    return page.section("Findings", *cards)
