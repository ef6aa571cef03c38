"""What a user would write. Stored pickles name these classes, and saved states their attributes, so none may move."""

import random

import grain
import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

LENGTH = 11


def draws(index):
    return np.array([index, random.randrange(1000), np.random.randint(1000), int(torch.randint(1000, ()))])


def draws_for_each(indices):
    return list(map(draws, indices))


def reseed(worker):
    np.random.seed(torch.initial_seed() % 2**32)
    random.seed(worker + 5)


def invert(image):
    return 255 - image


class Numbers:
    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        return int(index)

    def __repr__(self):
        return type(self).__name__


class Draws(Numbers):
    def __getitem__(self, index):
        return draws(index)


class Faulty(Numbers):
    def __getitem__(self, index):
        if index == 4:
            raise ValueError("a bad sample")
        return draws(index)


class Holds(Numbers):
    """Generators of its own. Only the quick kind by default, since each of the others adds kilobytes to a state."""

    def __init__(self, *, every_kind=False):
        self.numpy = np.random.default_rng(1)
        self.others = (random.Random(2), np.random.RandomState(3), torch.Generator()) if every_kind else None

    def __getitem__(self, index):
        row = [*draws(index), self.numpy.bit_generator.random_raw() % 1000]
        if self.others:
            plain, legacy, generator = self.others
            row += [plain.randrange(1000), legacy.randint(1000), int(torch.randint(1000, (), generator=generator))]
        return np.array(row)

    def __call__(self, index):
        return self[index]


class _Count:
    count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Counts(_Count, Numbers):
    def __getitem__(self, index):
        self.count += 1
        return np.array([*draws(index), self.count])


def _own_rows():
    info = get_worker_info()
    return range(LENGTH) if info is None else range(info.id, LENGTH, info.num_workers)


class Stream(IterableDataset):
    def __iter__(self):
        return map(draws, _own_rows())


class StatefulStream(_Count, IterableDataset):
    def __iter__(self):
        for index in _own_rows()[self.count :]:
            self.count += 1
            yield draws(index)
        self.count = 0


class StatefulSampler(_Count):
    def __len__(self):
        return LENGTH

    def __iter__(self):
        while self.count < LENGTH:
            self.count += 1
            yield self.count * 4 % LENGTH
        self.count = 0


class Jitter(grain.transforms.RandomMap):
    def random_map(self, element, rng):
        return np.append(element, rng.bit_generator.random_raw() % 1000)


def pair_up(records):
    """A plain callable that holds a record back."""
    for first, second in zip(records, records, strict=False):
        yield grain.Record(second.metadata.remove_record_key(), np.append(first.data, second.data))
