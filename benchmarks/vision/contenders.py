"""Each library's way to run a program. These run in a contender's process."""

import gc
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

import stoker
from benchmarks.harness import Setting, cores
from benchmarks.images.contenders import ENDLESS, Loop, ffmpeg_decodes
from benchmarks.vision import recipes

CHECKED_BATCHES = 4


def loader_of(kind: type[DataLoader], program: dict[str, Any], workers: int, images: int, **options: Any) -> Any:
    sampler = RandomSampler(program["dataset"], num_samples=images)
    return kind(**program, sampler=sampler, num_workers=workers, persistent_workers=workers > 0, **options)


class Consumer(Loop):
    """It runs one program after another, since importing takes as long as measuring."""

    def __init__(self, library: str) -> None:
        super().__init__(library, 0)
        gc.freeze()  # Or each close() would walk all that the imports made.

    def choose(self, name: str, batch_size: int | None) -> None:
        self.close()
        self.name, self.program = name, recipes.on_images() if name == "images" else recipes.program(name)
        self.batch_size = self.program["batch_size"] = batch_size or self.program["batch_size"]

    def settings(self) -> list[Setting]:
        counts = [cores(), 2 * cores()]
        if self.library == "torch":
            return [(count, "workers") for count in sorted({0, cores() // 2, *counts})]
        if self.library == "opencv":
            return [(count, "workers") for count in counts]
        decoders = ("FFmpeg", "OpenCV") if ffmpeg_decodes(self._rewritten("FFmpeg").read(0)[0]) else ("OpenCV",)
        return [(count, f"threads, {decoder}") for decoder in decoders for count in counts]

    def _torch(self, workers: int, _: str) -> Any:
        return loader_of(DataLoader, self.program, workers, ENDLESS)

    def _stoker(self, workers: int, _: str, **options: Any) -> Any:
        self.loader = loader_of(stoker.torch.DataLoader, self.program, workers, ENDLESS, **options)
        return self.cleanup.enter_context(self.loader)

    def _unreplaced(self, workers: int, _: str) -> Any:
        return self._stoker(workers, _, replace_transforms=False)

    def _opencv(self, workers: int, _: str) -> Any:
        dataset = self._rewritten("OpenCV")
        sampler = BatchSampler(RandomSampler(dataset, num_samples=ENDLESS), self.batch_size, drop_last=True)
        return DataLoader(dataset, None, sampler=sampler, num_workers=workers, persistent_workers=True)

    def _spdl(self, threads: int, decoder: str) -> Any:
        dataset = self._rewritten(decoder.removeprefix("threads, "))
        return self.pipeline(dataset.__getitem__, len(dataset), threads)

    def _rewritten(self, decoder: str) -> Any:
        from benchmarks.vision.rewritten import Rewritten

        return Rewritten(self.name, self.program["dataset"], decoder)

    def steps(self) -> dict[str, str]:
        """For each step, the reason why it is not replaced, or nothing."""
        return dict(self.loader.report().steps)

    def check(self, workers: int) -> dict[str, str]:
        """Raise unless stoker gives torch's batches from torch's seeds. Returns the ``steps`` that were checked."""
        self.close()
        images = max(CHECKED_BATCHES, 2 * workers) * self.batch_size
        torch.manual_seed(0)
        theirs = list(loader_of(DataLoader, self.program, workers, images))
        torch.manual_seed(0)
        with loader_of(stoker.torch.DataLoader, self.program, workers, images, seeding="worker") as self.loader:
            torch.testing.assert_close(list(self.loader), theirs, rtol=0, atol=0)
            return self.steps()
