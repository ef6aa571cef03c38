"""38 MB batches arriving on the GPU, which reads every byte."""

from collections import deque
from contextlib import closing
from dataclasses import dataclass

from benchmarks.gpu.events import mark
from benchmarks.gpu.loaders import batches
from benchmarks.harness import Remote, Row, Target, cores, markdown
from benchmarks.loaders.consumers import Stream
from benchmarks.loaders.contenders import Setting
from benchmarks.loaders.race import Entry, race
from benchmarks.loaders.workloads import Workload

QUEUED = 4
"""The most batches that the host may be ahead of the GPU, so that what is counted has arrived."""


class Reader(Stream):
    def __init__(self, library: str, workload: Workload, device: str) -> None:
        super().__init__(library, workload)
        self.device, self.marks = device, deque([mark(device)], QUEUED)

    def start(self, setting: Setting) -> None:
        self.close()
        self.stride = setting.count
        source = batches(self.library, self.device, self.dataset, self.workload.batch_size, num_workers=setting.workers)
        self.batches = self.cleanup.enter_context(closing(source))
        self.advance(2 * self.stride)
        assert [each.device.type for each in self.batch] == [self.device] * 2

    def step(self) -> None:
        self.batch = next(self.batches)
        self.batch[0].sum()
        self.marks.append(mark(self.device))
        self.marks[0].synchronize()


@dataclass(frozen=True)
class OnDevice(Entry):
    device: str

    def launch(self, workload: Workload) -> Remote:
        return Remote(f"{__name__}:{self.consumer}", self.library, workload, self.device)


def main(device: str) -> None:
    batch_size, seconds = (64, 1.0) if device == "cuda" else (2, 0.05)
    counts = [Setting(count) for count in sorted({min(count, cores()) for count in (2, 4, 8, 16)})]
    entries = [OnDevice(library, library, "Reader", counts, device) for library in ("torch", "stoker")]
    entries.append(OnDevice("auto", "stoker", "Reader", [Setting("auto")], device))
    (peer, *ours), sweeps = race(entries, Workload("large", batch_size), seconds, 5)
    print(markdown([Row("38 MB batches on the GPU", "batches/s", Target("torch", 3), [peer], ours)]))
    for library in ("torch", "stoker"):
        print(f"\n{library}'s sweep:", ", ".join(f"{rate:.0f} ({name})" for name, rate in sweeps[library].items()))
