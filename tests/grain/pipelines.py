"""Operations and random pipelines that both Grain's workers and stoker's can import."""

import dataclasses
import itertools
import random
from pathlib import Path

import grain
import numpy as np

from stoker.grain import DataLoader

IMPORT_PATH = "{0}:{0}/src".format(Path(__file__).parents[2])
"""For scripts that import this module."""
SERIAL = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)


@dataclasses.dataclass
class Apply(grain.transforms.Map):
    function: object

    def map(self, element):
        return self.function(element)


@dataclasses.dataclass
class Keep(grain.transforms.Filter):
    function: object

    def filter(self, element):
        return self.function(element)


def total(element):
    return int(np.sum(element["id"]))


class Rows:
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, key):
        return {"id": key, "name": "r" * (key % 4), "pair": (np.full(2, key, np.float32), [key / 2, key % 2 == 0])}

    def __repr__(self):
        return f"Rows({self.length})"


class Scale(grain.transforms.Map):
    def map(self, element):
        return {**element, "id": element["id"] * 3 + 1}


class Jitter(grain.transforms.RandomMap):
    def random_map(self, element, rng):
        return {**element, "id": element["id"] + (int(rng.integers(1000)) if rng else 0)}


@dataclasses.dataclass
class Thin(grain.transforms.Filter):
    modulus: int

    def filter(self, element):
        return total(element) % self.modulus != 0


class Fan(grain.experimental.FlatMapTransform):
    max_fan_out = 3

    def flat_map(self, element):
        return [{**element, "id": element["id"] + at} for at in range(total(element) % 4)]


class Pack:
    """A stateful callable that holds records back, and reads their metadata."""

    def __call__(self, records):
        held = 0
        for record in records:
            metadata = record.metadata
            held += 1 + total(record.data) + metadata.index + (metadata.record_key or 0)
            held += int(metadata.rng.integers(5)) if metadata.rng else 0
            if held % 3 == 0:
                yield grain.Record(metadata, {**record.data, "id": record.data["id"] + held})


class Backwards:
    """A sampler with no length."""

    def __init__(self, length):
        self.length = length

    def __getitem__(self, index):
        if index >= self.length:
            raise IndexError(index)
        return grain.RecordMetadata(index, 2 * self.length - index, np.random.default_rng(index))

    def __repr__(self):
        return "Backwards"


def summary(values):
    return {"id": sum(map(total, values))}


def random_arguments(seed, *, callables=True):
    choose = random.Random(seed)
    length, shards = choose.choice([1, 5, 23, 60, 200]), choose.choice([1, 1, 2, 3])
    shard = grain.sharding.ShardOptions(choose.randrange(shards), shards, choose.random() < 0.5)
    in_sampler = choose.random() < 0.5 and length >= shards
    own = shard if in_sampler else grain.sharding.NoSharding()
    sampler = choose.choice(
        [
            grain.samplers.IndexSampler(length, own, length > 100, choose.choice([1, 2]), seed),
            grain.samplers.IndexSampler(length, own, False, 2, choose.choice([None, 7])),
            grain.samplers.SequentialSampler(length, own, choose.choice([None, 3])),
            Backwards(length),
        ]
    )
    operations, ragged = [], False
    for _ in range(choose.randrange(6)):
        drop = choose.random() < 0.5
        batch = grain.transforms.Batch(choose.randint(1, 4), drop, summary if ragged or choose.random() < 0.2 else None)
        choices = [Scale(), Jitter(), Thin(choose.randint(2, 5)), Fan(), batch, batch, *[Pack()] * callables]
        operations.append(choose.choice(choices))
        ragged = ragged or (operations[-1] is batch and not drop)
    given = None if in_sampler and not isinstance(sampler, Backwards) else shard
    return {"data_source": Rows(length), "sampler": sampler, "operations": operations, "shard_options": given}


def plain(value):
    """A form that == compares in full: containers, dtypes, shapes and values."""
    if isinstance(value, np.ndarray):
        return ("array", str(value.dtype), value.shape, value.tolist())
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    return type(value)(map(plain, value)) if isinstance(value, (list, tuple)) else value


def history(iterator, limit=None):
    """Each element with the state after it, and last the state at the end."""
    return [*((plain(each), iterator.get_state()) for each in itertools.islice(iterator, limit)), iterator.get_state()]


def loader_of(source, *operations, kind=DataLoader, **options):
    sampler = grain.samplers.SequentialSampler(len(source), seed=0)
    return kind(data_source=source, sampler=sampler, operations=operations, **options)
