"""Seeded random loaders, run under torch and under stoker: batches and the parent's generators must agree."""

import collections
import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data.datapipes.iter import IterableWrapper
from torch.utils.data.datapipes.map import SequenceWrapper

import stoker.torch

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

Pair = collections.namedtuple("Pair", "left right")


class Tagged(torch.Tensor):
    pass


def plain(value):
    """Everything that a consumer can see of a batch, as comparable data."""
    if isinstance(value, torch.Tensor):
        dense = value.to_dense() if value.layout is not torch.strided else value
        return type(value), value.layout, value.dtype, tuple(value.shape), dense.is_contiguous(), dense.tolist()
    if isinstance(value, np.ndarray):
        return type(value), value.dtype, value.shape, value.tolist()
    if isinstance(value, dict):
        return type(value), [(key, plain(part)) for key, part in value.items()]
    if isinstance(value, (list, tuple)):
        return type(value), [plain(part) for part in value]
    return type(value), value


def noise():
    return [random.random(), float(np.random.normal()), torch.rand(()).item()]


def whereabouts():
    info = data.get_worker_info()
    return [-1, 0, 0] if info is None else [info.id, info.num_workers, info.seed]


class Indexed(data.Dataset):
    def __init__(self, length, noisy):
        self.length, self.noisy, self.mark = length, noisy, 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        sample = {"index": torch.tensor(index), "mark": self.mark}
        return {**sample, "noise": noise(), "where": whereabouts()} if self.noisy else sample


class Bulk(Indexed):
    def __getitems__(self, indices):
        return [{**self[index], "together": len(indices)} for index in indices]


class Streamed(data.IterableDataset):
    def __init__(self, length, noisy):
        self.length, self.noisy, self.mark = length, noisy, 0

    def __iter__(self):
        worker, workers, seed = whereabouts()
        for index in range(self.length // (worker + 2) if workers else self.length):
            yield index, worker, seed, self.mark, noise() if self.noisy else 0


class Drawing(data.Sampler):
    """Draws from the global generator when it is opened and at every index, so that read-ahead shows."""

    def __init__(self, length):
        self.length = length

    def __iter__(self):
        offset = int(torch.randint(100, ()))
        return ((offset + int(torch.randint(100, ()))) % self.length for _ in range(self.length))


def mark_dataset(_worker):
    data.get_worker_info().dataset.mark = 7


def reseed(worker):
    np.random.seed((torch.initial_seed() + worker) % 2**32)


def wrapping_collate(samples):
    return Pair(data.default_convert(samples), "wrapped")


def random_case(seed):
    """The same arguments, in new objects, at each call."""
    pick = random.Random(seed)
    length, workers = pick.randint(1, 14), pick.choice([0, 0, 1, 2, 2, 3])
    exact = pick.random() < 0.6
    kind = pick.choice(["indexed", "indexed", "bulk", "stream", "stream", "pipe", "map pipe", "tensors", "subset"])
    generator = torch.Generator().manual_seed(seed) if pick.random() < 0.4 else None
    dataset = {
        "indexed": lambda: Indexed(length, exact),
        "bulk": lambda: Bulk(length, exact),
        "stream": lambda: Streamed(length, exact),
        "pipe": lambda: IterableWrapper(range(length)).shuffle().sharding_filter(),
        "map pipe": lambda: SequenceWrapper(range(length)),
        "tensors": lambda: data.TensorDataset(torch.arange(length), torch.arange(length * 2.0).view(-1, 2)),
        "subset": lambda: data.Subset(Indexed(length + 3, exact), range(3, length + 3)),
    }[kind]()
    arguments = {"num_workers": workers, "generator": generator, "batch_size": pick.choice([None, 1, 2, 3, 5])}
    if arguments["batch_size"]:
        arguments["drop_last"] = pick.random() < 0.3
    if kind == "pipe":
        arguments["shuffle"] = pick.choice([None, True, False])
    elif kind != "stream":
        whole = {"batch_size": 1, "drop_last": False}
        arguments |= pick.choice(
            [
                {},
                {"shuffle": True},
                {"shuffle": True},
                {"sampler": list(range(length))[::-1]},
                {"sampler": Drawing(length)},
                {"sampler": data.RandomSampler(range(length), replacement=True, num_samples=9, generator=generator)},
                {"sampler": data.WeightedRandomSampler(range(1, length + 1), 7)},
                {"sampler": data.SubsetRandomSampler(range(length), generator)},
                {"sampler": data.DistributedSampler(range(length), 2, 1)},
                {"batch_sampler": data.BatchSampler(data.RandomSampler(range(length)), 3, False), **whole},
                {"batch_sampler": data.BatchSampler(Drawing(length), 2, True), **whole},
                {"batch_sampler": [[0], [length - 1, 0], [0, 0, 0]], **whole},
            ]
        )
    arguments["collate_fn"] = pick.choice([None, None, wrapping_collate])
    arguments["worker_init_fn"] = pick.choice([None, mark_dataset, reseed])
    if workers:
        arguments |= {"persistent_workers": pick.random() < 0.5, "prefetch_factor": pick.choice([None, 1, 3])}
    stops = [pick.choice([None, None, 0, 1, 2]) for _ in range(pick.randint(2, 3))]
    return dataset, arguments, stops, "worker" if exact else "batch"


def history(kind, seed):
    dataset, arguments, stops, seeding = random_case(seed)
    for seed_one in (random.seed, np.random.seed, torch.manual_seed):
        seed_one(seed)
    loader = kind(dataset, **arguments, **({} if kind is data.DataLoader else {"seeding": seeding}))
    seen = []
    for epoch, stop in enumerate(stops):
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        # The trainer draws between batches, as dropout does.
        seen.append([(plain(batch), noise()) for batch in itertools.islice(loader, stop)])
        seen.append([noise(), torch.rand((), generator=loader.generator).item()])
        dataset.mark = epoch + 1
    return seen


@pytest.mark.parametrize("seed", range(45))
def test_any_arguments_give_torchs_batches_and_leave_torchs_generator_states(seed):
    assert history(stoker.torch.DataLoader, seed) == history(data.DataLoader, seed)


@pytest.mark.parametrize("dataset", [Indexed(13, False), Streamed(13, False)], ids=["indexed", "streamed"])
def test_unordered_delivery_gives_torchs_batches_in_some_order(dataset):
    def batches(kind):
        torch.manual_seed(0)
        return sorted(repr(plain(batch)) for batch in kind(dataset, 2, num_workers=2, in_order=False))

    assert batches(stoker.torch.DataLoader) == batches(data.DataLoader)


TORCH_DTYPES = [torch.bfloat16, torch.bool, torch.complex64, torch.float16, torch.float64, torch.uint8, torch.int64]
NUMPY_DTYPES = ["?", "u1", "u2", "i4", "i8", "q", "f2", "f4", "c16", ">f4"]
SHAPES = [(), (0,), (2, 0), (1,), (3,), (2, 3), (3, 2, 2), (3, 2, 2), (90, 100)]


def random_structure(pick, depth=2):
    """A function from an index to a sample."""
    if depth and pick.random() < 0.6:
        parts = [random_structure(pick, depth - 1) for _ in range(pick.randint(0, 3))]
        kind = pick.choice([list, tuple, dict, collections.OrderedDict, Pair])
        if kind is Pair:
            return lambda at: Pair(at, [part(at) for part in parts])
        if kind in (list, tuple):
            return lambda at: kind(part(at) for part in parts)
        return lambda at: kind((f"field {-key}", part(at)) for key, part in enumerate(parts))
    shape, dtype, array_dtype = pick.choice(SHAPES), pick.choice(TORCH_DTYPES), pick.choice(NUMPY_DTYPES)

    def array(at):
        return np.asarray(np.arange(int(np.prod(shape))).reshape(shape) % 5 * at, array_dtype)

    def tensor(at):
        return (torch.arange(int(np.prod(shape))).view(shape) % 5 * at).to(dtype)

    sound = [
        array,
        tensor,
        lambda at: array(at).T,
        lambda at: tensor(at).permute(tuple(reversed(range(len(shape))))),
        lambda at: tensor(at).expand(2, *shape),
        lambda at: torch.stack([tensor(at), tensor(1)], -1)[..., 1],
        lambda at: tensor(at).as_subclass(Tagged),
        lambda at: torch.nn.Parameter(tensor(at), requires_grad=False),
        lambda at: np.dtype(array_dtype).type(at),
        lambda at: at,
        lambda at: at / 2,
        lambda at: at % 2 == 0,
        lambda at: [1, 2.5, True][at % 3],
        lambda at: "é" * at,
        lambda at: b"b" * at,
    ]
    awkward = [
        lambda at: None,
        lambda at: 2**63 + at,
        lambda at: [0] * at,
        lambda at: torch.zeros(at),
        lambda at: np.zeros(at),
        lambda at: torch.eye(2).to_sparse() * at,
        lambda at: torch.eye(2).to_sparse_csr(),
        lambda at: np.array(["a", "b"]),
        lambda at: np.arange(3)[::-1],
        lambda at: array(at) if at % 2 else tensor(at),
        lambda at: torch.ones(2, dtype=dtype if at % 2 else torch.float32),
        lambda at: np.ones(2, array_dtype if at % 2 else "f4"),
    ]
    return pick.choice(sound if pick.random() < 0.85 else awkward)


class Structures(data.Dataset):
    def __init__(self, count):
        self.makers = [random_structure(random.Random(seed)) for seed in range(count)]

    def __getitem__(self, index):
        return self.makers[index[0]](index[1])


def outcomes(loader):
    batches = iter(loader)
    for _ in range(len(loader)):
        try:
            yield plain(next(batches))
        except Exception as error:
            yield type(error)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("batched", [True, False], ids=["collated", "converted"])
def test_any_structure_gives_torchs_batch_or_torchs_type_of_error(workers, batched):
    dataset = Structures(200)
    cases = range(len(dataset.makers))
    if batched:
        arguments = {"batch_sampler": [[(case, at) for at in range(1, 2 + case % 4)] for case in cases]}
    else:
        arguments = {"batch_size": None, "sampler": [(case, 2) for case in cases]}
    # Converting is the same without workers, and torch's workers cannot send every tensor that it gives.
    theirs = list(outcomes(data.DataLoader(dataset, num_workers=workers if batched else 0, **arguments)))
    ours = list(outcomes(stoker.torch.DataLoader(dataset, num_workers=workers, **arguments)))
    if workers and not batched:  # Gaps between elements do not travel.
        ours, theirs = (list(map(without_contiguity, each)) for each in (ours, theirs))
    assert [case for case in cases if ours[case] != theirs[case]] == []
    assert sum(isinstance(each, tuple) for each in ours) > len(cases) / 2


def without_contiguity(value):
    if type(value) is tuple and len(value) == 6:
        return (*value[:4], value[5])
    return type(value)(map(without_contiguity, value)) if type(value) in (tuple, list) else value
