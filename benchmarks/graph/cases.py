"""Run the contenders and judge them against the targets."""

import dataclasses
import sys
from contextlib import ExitStack
from functools import partial

from benchmarks.graph.workloads import LINK_SHAPES, SHAPES, TYPED_SHAPES, Workload
from benchmarks.harness import Figure, Remote, Row, Target, cores, interleave, launched

CLASSES = {"DGL": "Dgl", "PyG": "Pyg", "stoker.graph": "Native", "stoker.dgl": "StokerDgl", "stoker.pyg": "StokerPyg"}
PEERS = {"stoker.dgl": "DGL", "stoker.pyg": "PyG"}
SPEEDS = [Workload(both, shape, features) for both in (False, True) for features in (False, True) for shape in SHAPES]
LINKS_AND_TYPES = [Workload(True, shape, True) for shape in LINK_SHAPES | TYPED_SHAPES]
SWEEP_SHARE = 0.6
LIMITS = {"directed-fanout": 8, "directed-full": 16, "bidirected-fanout": 32, "bidirected-full": 64}
"""In MB. A seed that is over its limit alone is skipped."""


class Bench:
    def __init__(self, cleanup: ExitStack, pythons: dict[str, str], seconds: float, repeats: int, scale: float) -> None:
        self.cleanup, self.pythons = cleanup, pythons
        self.seconds, self.repeats, self.scale = seconds, repeats, scale
        self.remotes: dict[str, Remote] = {}
        self.versions: dict[str, str] = {}

    def launch(self, names: list[str]) -> dict[str, Remote]:
        def start(name: str) -> Remote:
            python = self.pythons.get(PEERS.get(name, name), sys.executable)
            return Remote(f"benchmarks.graph.contenders:{CLASSES[name]}", python=python)

        missing = {name: partial(start, name) for name in names if name not in self.remotes}
        self.remotes |= self.cleanup.enter_context(launched(missing))
        for name in missing.keys() - {"stoker.graph"}:
            self.versions[PEERS.get(name, name)] = self.remotes[name].call("version")
        return {name: self.remotes[name] for name in names}

    def sized(self, workload: Workload, times: int = 1, **changes: object) -> Workload:
        sized = dataclasses.replace(workload, scale=self.scale * times, **changes)
        sized.folder()
        return sized

    def speed(self, workload: Workload) -> list[Row]:
        """The peers run at the best setting of a sweep, and stoker at its defaults."""
        workload = self.sized(workload)
        remotes = self.launch(
            [name for name in CLASSES if name == "stoker.graph" or PEERS.get(name, name) in self.pythons]
        )
        settings, sweeps = dict.fromkeys(remotes, ""), {}
        for name, remote in remotes.items():
            if name in self.pythons:
                settings[name], sweeps[name] = self.sweep(remote, workload)
            else:
                remote.call("start", workload)
            remote.call("measure", self.seconds * SWEEP_SHARE * 2)  # Warms it up.
        samples = interleave(
            {name: partial(each.call, "measure", self.seconds) for name, each in remotes.items()}, self.repeats
        )
        for remote in remotes.values():
            remote.call("close")
        figures = {name: Figure(name, settings[name], samples[name]) for name in remotes}
        peers = [figures[name] for name in self.pythons]
        fastest = max(peers, key=lambda peer: peer.median).name if peers else "the faster peer"
        targets = {"stoker.graph": Target(fastest, at_least=3 if workload.features else 4)}
        for ours, peer in PEERS.items():
            if peer in self.pythons:
                targets[ours] = Target(peer, at_least=2) if workload.shape in SHAPES else Target(fastest, at_least=3)
        return [
            Row(workload.name, "batches/s", target, peers, [figures[ours]], sweeps) for ours, target in targets.items()
        ]

    def sweep(self, remote: Remote, workload: Workload) -> tuple[str, dict[str, float]]:
        counts = sorted({cores(), *(2**power for power in range(cores().bit_length()))})
        settings = {f"{count} workers": (1, count) for count in counts} | {
            f"{count} threads": (count, 0) for count in counts
        }
        scores = {}
        for name, setting in settings.items():
            remote.call("start", workload, *setting)
            scores[name] = remote.call("measure", self.seconds * SWEEP_SHARE)
        best = max(scores, key=scores.get)
        if best != name:
            remote.call("start", workload, *settings[best])
        return best.replace("1 workers", "1 worker").replace("1 threads", "1 thread"), scores

    def equality(self) -> list[tuple[str, str, str, bool]]:
        remotes, found = self.launch([ours for ours, peer in PEERS.items() if peer in self.pythons]), []
        for name, remote in remotes.items():
            wrong = sum(remote.call("differing", self.sized(Workload(both, "full", True))) for both in (False, True))
            found.append((f"full batches that differ from {PEERS[name]}'s", str(wrong), "0", wrong == 0))
        return found

    def plan(self) -> list[tuple[str, str, str, bool]]:
        remote, found = self.launch(["stoker.graph"])["stoker.graph"], []
        for workload in (each for each in SPEEDS if each.features):
            planned, delivered = remote.call("planned_and_delivered", self.sized(workload))
            error = planned / delivered - 1
            text = f"{planned / 1e6:.3g} against {delivered / 1e6:.3g} MB, {error:+.1%}"
            found.append((f"`plan()`'s median bytes, {workload.name}", text, "within 10%", abs(error) <= 0.1))
        return found

    def limit(self) -> list[tuple[str, str, str, bool]]:
        remote, found = self.launch(["stoker.graph"])["stoker.graph"], []
        for workload in (each for each in SPEEDS if each.features):
            megabytes = LIMITS[workload.name.removesuffix("-features")]
            seen = remote.call(
                "under_a_limit", self.sized(workload), megabytes * 10**6, 20 if workload.bidirected else 1000
            )
            text = f"{seen['over']} of {seen['batches']:,}, from {seen['steps']:,} before splitting"
            found.append((f"batches over {megabytes} MB, {workload.name}", text, "0", seen["over"] == 0))
        return found

    def growth(self) -> list[tuple[str, str, str, bool]]:
        found = []
        with Remote("benchmarks.graph.contenders:Native") as large:
            remotes = {1: self.launch(["stoker.graph"])["stoker.graph"], 10: large}
            for both in (False, True):
                for times, remote in remotes.items():
                    remote.call("start", self.sized(Workload(both, "fanout"), times))
                turns = {
                    str(times): partial(each.call, "nanoseconds_an_edge", self.seconds)
                    for times, each in remotes.items()
                }
                small, big = (Figure(name, "", each).median for name, each in interleave(turns, self.repeats).items())
                name, text = Workload(both, "fanout").name, f"{big:.2f} against {small:.2f} ns, {big / small:.2f}x"
                found.append((f"time per edge on 10x the graph, {name}", text, "within 2x", big <= 2 * small))
        remotes[1].call("close")
        return found
