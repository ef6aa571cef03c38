"""The contenders of one case, each in a process of its own and at its best setting."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from benchmarks.harness import Figure, Remote, Setting, launched, named
from benchmarks.streams.consumer import Epoch, Job

PEERS = {
    "datasets": "hugging_face:Datasets",
    "WebDataset": "web_dataset:WebDataset",
    "Zephon": "zephon_pipeline:Zephon",
    "LitData": "lit_data:LitData",
    "bare": "bare:Bare",
    "tokenizer": "bare:TokenizerAlone",
}
OURS = "ours:Stoker"


@dataclass
class Contender:
    name: str
    remote: Remote
    note: str = ""
    setting: Setting = ("", "")
    scores: dict[str, float] = field(default_factory=dict)

    def choose(self, job: Job) -> None:
        """Start it on the job at its first setting."""
        self.note = self.remote.call("choose", job)
        self.setting = self.remote.call("settings")[0]
        self.restart()

    def restart(self) -> None:
        """With no workers, and an empty cache."""
        self.remote.call("start", self.setting)

    def search(self, args: argparse.Namespace) -> None:
        """Try each setting for a turn, and leave it started at the best."""
        settings = self.remote.call("settings")
        settings = [each for each in settings if any(text in named(each) for text in args.setting)] or settings
        if len(settings) > 1:
            for self.setting in settings:
                self.restart()
                self.remote.call("measure", args.seconds / 4)  # Drains what was made with the first batch.
                self.scores[named(self.setting)] = self.remote.call("measure", args.seconds)
            print(self.name, {name: round(score) for name, score in self.scores.items()}, file=sys.stderr)
        self.setting = max(settings, key=lambda each: self.scores.get(named(each), 0))
        self.restart()

    def fresh_epoch(self) -> Epoch:
        self.restart()
        return self.remote.call("epoch")

    def figure(self, samples: list[float]) -> Figure:
        return Figure(self.name, "; ".join(filter(None, (named(self.setting), self.note))), samples)


@contextmanager
def entered(job: Job, peers: tuple[str, ...], args: argparse.Namespace) -> Iterator[list[Contender]]:
    """stoker, and then those of ``peers`` that were asked for."""
    factories = {"stoker": OURS} | {name: PEERS[name] for name in peers if name in args.peers}
    makers = {name: partial(Remote, f"benchmarks.streams.contenders.{factory}") for name, factory in factories.items()}
    with launched(makers) as remotes:
        contenders = [Contender(name, remote) for name, remote in remotes.items()]
        for contender in contenders:
            contender.choose(job)
        yield contenders
