"""A trainer that is stopped and resumed at given points, and the sources that it is tried on."""

import io
import json
import random
import warnings
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

EPOCHS = 3
SIZE = 11


def noise():
    return random.randrange(1000) + 1000 * int(np.random.randint(1000)) + 10**6 * int(torch.randint(1000, ()))


class Noisy:
    """Each sample is its index, then whatever else shows that it was loaded in the same circumstances."""

    def __init__(self, log=None, size=SIZE):
        self.log, self.size = log, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if self.log is not None:
            with open(self.log, "a") as log:
                print(int(index), file=log)
        return np.array([int(index), noise(), self.own()])

    def own(self):
        return 0


class OwnGenerator(Noisy):
    def __init__(self, log=None):
        super().__init__(log)
        self.generator = np.random.default_rng(5)

    def own(self):
        return self.generator.integers(1000)


class Counting(Noisy):
    reads = 0

    def own(self):
        self.reads += 1
        return self.reads

    def state_dict(self):
        return {"reads": self.reads}

    def load_state_dict(self, state):
        self.reads = state["reads"]


def share_of(size):
    """Uneven, so that streams end at different times."""
    info = get_worker_info()
    return range(size) if info is None else range(100 * info.id, 100 * info.id + size - 4 * info.id)


class Stateless(IterableDataset):
    def __init__(self, log=None, kind=Noisy):
        self.samples = kind()

    def __iter__(self):
        return (self.samples[index] for index in share_of(SIZE))


class Stateful(IterableDataset):
    def __init__(self, log=None):
        self.samples, self.at = Noisy(log), 0

    def __iter__(self):
        for index in share_of(SIZE)[self.at :]:
            self.at += 1
            yield self.samples[index]
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class ReportsItsEnd(Stateful):
    """Like a streaming dataset of Hugging Face: it starts over by itself, unless it was just given a state."""

    start = 0

    def __iter__(self):
        self.at, self.start = self.start, 0
        for index in share_of(SIZE)[self.at :]:
            self.at += 1
            yield self.samples[index]

    def load_state_dict(self, state):
        self.start = self.at = state["at"]


class Cursor:
    def __init__(self, keys, read=int):
        self.keys, self.read, self.at = list(keys), read, 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.at == len(self.keys):
            raise StopIteration
        self.at += 1
        return self.read(self.keys[self.at - 1])

    def state_dict(self):
        return {"at": self.at, "keys": self.keys}

    def load_state_dict(self, state):
        self.at, self.keys = state["at"], state["keys"]


class StatefulIterator(IterableDataset):
    def __init__(self, log=None):
        self.samples = Noisy(log)

    def __iter__(self):
        return Cursor(share_of(SIZE), self.samples.__getitem__)


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def stored(state):
    """As a checkpoint gives it back. The user's own part may hold tensors, which JSON cannot."""
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    state = torch.load(file, weights_only=True)
    return {**json.loads(json.dumps({**state, "user": None})), "user": state["user"]}


class Trainer:
    """``stops`` holds (epoch, point): "before" iter(), a number of batches, or "after" the epoch's end."""

    def __init__(self, make, counts, stops=(), log=None):
        self.make, self.counts, self.stops, self.log = make, counts, list(stops), log
        self.epochs = [[] for _ in range(EPOCHS)]
        self.reads = []
        """For each stretch after a resume: its epoch, the batches before it, and the samples that it loaded."""
        self.resumed_at = None

    def run(self):
        seed_all(1)
        self.loader = self.make(next(self.counts))
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*(their number decides|reads its stream again)")
                warnings.filterwarnings("error", "The sampler did not repeat")
                for epoch in range(EPOCHS):
                    self.run_epoch(epoch)
        finally:
            self.loader.close()
        return self.epochs

    def run_epoch(self, epoch):
        seen = self.epochs[epoch]
        self.stop_at(epoch, "before")
        batches = self.begin(epoch)
        while True:
            while self.stop_at(epoch, len(seen)):
                self.resumed_at = (epoch, len(seen))
                batches = self.begin(epoch)
            if (batch := next(batches, None)) is None:
                break
            seen.append(batch.tolist())
        self.note_reads()
        self.stop_at(epoch, "after")

    def begin(self, epoch):
        if hasattr(getattr(self.loader, "sampler", None), "set_epoch"):
            self.loader.sampler.set_epoch(epoch)
        return iter(self.loader)

    def stop_at(self, epoch, point):
        if (epoch, point) not in self.stops:
            return False
        self.stops.remove((epoch, point))
        state = stored(self.loader.state_dict())
        generators = random.getstate(), np.random.get_state(), torch.get_rng_state()
        self.loader.close()
        self.note_reads()
        seed_all(1000 + len(self.stops))
        self.loader = self.make(next(self.counts))
        self.loader.load_state_dict(state)
        random.setstate(generators[0])
        np.random.set_state(generators[1])
        torch.set_rng_state(generators[2])
        return True

    def note_reads(self):
        if self.log is not None:
            if self.resumed_at is not None:
                self.reads.append((*self.resumed_at, {int(line) for line in Path(self.log).read_text().split()}))
            Path(self.log).write_text("")
        self.resumed_at = None


def random_stops(chooser, epochs, count):
    points = [(epoch, at) for epoch, seen in enumerate(epochs) for at in ("before", *range(len(seen) + 1), "after")]
    edges = [(epoch, at) for epoch, seen in enumerate(epochs) for at in ("before", 0, len(seen), "after")]
    return [*chooser.choices(points, k=count), *chooser.choices(edges, k=count)]


def check_chains(make, counts, log, *, seed, chains, stops=3):
    """Compare ``chains`` random chains of resumes, at random ones of ``counts``, with one unbroken run."""
    chooser = random.Random(seed)
    expected = Trainer(make, iter(counts)).run()
    assert all(expected)
    for _ in range(chains):
        chosen = random_stops(chooser, expected, stops)
        # A loader that was never iterated has no worker count to keep.
        later = [counts[0]] * chosen.count((0, "before"))
        later += chooser.choices(counts, k=len(chosen) - len(later))
        trainer = Trainer(make, iter([counts[0], *later]), chosen, log)
        assert trainer.run() == expected, f"stops {chosen}, workers {later}"
        for epoch, done, loaded in trainer.reads:
            rest = np.concatenate([np.reshape(batch, (-1, 3))[:, 0] for batch in expected[epoch][done:]] or [[]])
            never_delivered = loaded - set(
                np.concatenate([np.reshape(each, (-1, 3))[:, 0] for each in expected[epoch]])
            )
            assert loaded - never_delivered <= set(rest), f"a skipped sample was loaded: stops {chosen}"
