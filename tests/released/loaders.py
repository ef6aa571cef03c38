"""The loaders whose batches, saved states and pickles are held."""

import itertools
import random
from functools import partial

import grain
import numpy as np
import torch
from torch_geometric.data import Data

import stoker
import stoker.dgl
from stoker.graph import Graph
from tests.graph import graphs
from tests.released import user_code as user
from tests.released.sources import SOURCES
from tests.released.stored import seed_globals, text_of

EPOCHS = 3
TAKEN = 2
"""A state in mid-epoch is saved after this many batches of epoch 1."""
NODES = 12


def epochs(loader, first=0, stop=EPOCHS):
    """Some loaders take each epoch's seed from the global generators, so each epoch begins with known ones."""
    found = []
    for epoch in range(first, stop):
        seed_globals(epoch)
        found.append(list(map(text_of, loader)))
    return found


def resumed(loader):
    """What follows a state of mid-epoch, whose remainder must not depend on the global generators."""
    seed_globals(99)
    return [list(map(text_of, loader)), *epochs(loader, 2)]


def own(source=user.Draws, **options):
    return stoker.Loader(source(), **{"batch_size": 3, "shuffle": True, "seed": 7, "workers": 2, **options})


def drop_in(dataset=user.Draws, workers=2, **options):
    return stoker.torch.DataLoader(dataset(), **{"batch_size": 3, "shuffle": True, "num_workers": workers, **options})


def with_grain(workers, source=user.Numbers, then=(), **options):
    sampler = grain.samplers.IndexSampler(user.LENGTH, shuffle=True, num_epochs=2, seed=7)
    operations = [user.Jitter(), *then, grain.transforms.Batch(3)]
    reading = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    return stoker.grain.DataLoader(
        data_source=source(),
        sampler=sampler,
        operations=operations,
        worker_count=workers,
        read_options=reading,
        **options,
    )


def edges():
    """Few, because every pickle holds them."""
    return [ends[:50] % NODES for ends in graphs.edge_list()]


def small_graph():
    node_data = {"x": np.arange(2 * NODES, dtype=np.float32).reshape(-1, 2)}
    return Graph.from_edges(*edges(), NODES, node_data, {"w": np.arange(50) % 4 / 2})


def neighbours(graph=graphs.make_graph, **options):
    return stoker.graph.NeighborLoader(graph(), range(NODES), [2, 3], 3, True, 7, edge_ids=True, **options)


def with_dgl(**options):
    import dgl  # Only now: some builds need stoker.dgl imported first.

    graph = dgl.graph(tuple(map(torch.tensor, edges())), num_nodes=NODES)
    sampler = stoker.dgl.NeighborSampler([2, 3])
    return stoker.dgl.DataLoader(graph, torch.arange(NODES), sampler, batch_size=3, shuffle=True, **options)


def with_pyg(**options):
    data = Data(torch.arange(2.0 * NODES).view(-1, 2), torch.tensor(np.stack(edges())))
    return stoker.pyg.NeighborLoader(data, [2, 3], batch_size=3, shuffle=True, **options)


class Mapped:
    """A map as a loader: each epoch is a call."""

    def __init__(self, call, function=user.draws, items=range(user.LENGTH), **options):
        self.run = partial(call, items, function, progress=False, **options)

    def __iter__(self):
        return iter(self.run())

    def close(self):
        pass


RESUMABLE = {
    "loader": own,
    "loader-inline": partial(own, workers=0),
    "loader-persistent": partial(own, persistent_workers=True),
    "loader-worker-seeds": partial(own, seeding="worker"),
    "loader-worker-seeds-persistent": partial(own, seeding="worker", workers=1, persistent_workers=True),
    "loader-held-generator": partial(own, user.Holds),
    "loader-stateful": partial(own, user.Counts, persistent_workers=True),
    "loader-iterable": partial(own, user.Stream, shuffle=False),
    "loader-stateful-iterable": partial(own, user.StatefulStream, shuffle=False),
    "loader-sharded": partial(own, batch_size=2, shard=(1, 2), workers=0),
    "loader-skipping": partial(own, user.Faulty, on_error="skip", workers=0),
    "loader-bundled-table": partial(own, SOURCES["table-npy"], batch_size=2, workers="auto"),
    "loader-block-shuffle": partial(own, SOURCES["table-blocks"]),
    "loader-mix": partial(own, SOURCES["mix-built-in"]),
    "loader-images": partial(own, SOURCES["images-folder"], batch_size=2),
    "torch": drop_in,
    "torch-inline": partial(drop_in, workers=0),
    "torch-persistent": partial(drop_in, persistent_workers=True),
    "torch-worker-seeds": partial(drop_in, seeding="worker", shuffle=False),
    "torch-init": partial(drop_in, worker_init_fn=user.reseed, shuffle=False),
    "torch-held-generators": partial(drop_in, partial(user.Holds, every_kind=True), 1, shuffle=False),
    "torch-stateful": partial(drop_in, user.Counts, shuffle=False),
    "torch-stateful-sampler": lambda: drop_in(workers=1, sampler=user.StatefulSampler(), shuffle=False),
    "torch-iterable": partial(drop_in, user.Stream, shuffle=False),
    "torch-stateful-iterable": partial(drop_in, user.StatefulStream, shuffle=False),
    "grain-0": partial(with_grain, 0),
    "grain-2": partial(with_grain, 2),
    "grain-auto": partial(with_grain, "auto"),
    "grain-callable": partial(with_grain, 0, then=[user.pair_up]),
    "graph": neighbours,
    "graph-split": partial(neighbours, max_batch_bytes=1400),
    "graph-weighted": partial(neighbours, small_graph, weights="w", edge_dir="out"),
    "dgl": with_dgl,
    "pyg": with_pyg,
}
"""A state of each is stored from mid-epoch, and one from the end of epoch 0."""

PICKLED = [
    "loader-persistent",
    "loader-iterable",
    "torch-inline",
    "torch-stateful",
    "grain-0",
    "graph-weighted",
    "dgl",
    "pyg",
]
"""Each is stored fresh, after epoch 0, and with the state from mid-epoch loaded."""

GRAIN_ITERATORS = ["grain-0", "grain-2", "grain-auto"]
"""The bytes of ``get_state`` are stored too."""

LOADERS = {
    **RESUMABLE,
    "loader-auto": partial(own, workers="auto"),
    "loader-unbatched": partial(own, batch_size=None, workers=0),
    "loader-worker-seeds-inline": partial(own, seeding="worker", workers=0),
    "loader-iterable-inline": partial(own, user.Stream, shuffle=False, workers=0),
    "loader-long": partial(own, lambda: range(100_003), batch_size=30_000, workers=0, collate=lambda rows: rows[::999]),
    "torch-auto": partial(drop_in, workers="auto"),
    "torch-generator": lambda: drop_in(workers=0, generator=torch.Generator().manual_seed(3)),
    "torch-worker-seeds-inline": partial(drop_in, seeding="worker", workers=0),
    "torch-worker-seeds-persistent": partial(drop_in, seeding="worker", persistent_workers=True),
    "torch-iterable-persistent": partial(drop_in, user.Stream, shuffle=False, persistent_workers=True),
    "torch-images": partial(drop_in, SOURCES["images-cropped"]),
    "grain-global-draws-0": partial(with_grain, 0, user.Draws),
    "grain-global-draws-2": partial(with_grain, 2, user.Draws),
    "grain-worker-seeds": partial(with_grain, 2, user.Draws, seeding="worker"),
    "graph-inline": partial(neighbours, workers=0),
    "graph-replace": partial(neighbours, replace=True),
    "graph-weighted-replace": partial(neighbours, weights="w", replace=True),
    "graph-sharded": partial(neighbours, shard=(1, 2), max_batch_bytes=1400),
    "dgl-seeded": partial(with_dgl, seed=7),
    "pyg-disjoint": partial(with_pyg, seed=7, disjoint=True),
    **{
        f"{call.__name__}-{seeding}-seeds-{count}": partial(Mapped, call, num_proc=count, seeding=seeding)
        for call, seeding, count in itertools.product((stoker.map, stoker.imap), ("batch", "worker"), (0, 2))
    },
    "map-batched": partial(Mapped, stoker.map, user.draws_for_each, batched=True, batch_size=3, num_proc=0),
    "map-sorted": partial(Mapped, stoker.map, user.draws_for_each, batched=True, batch_size=3, num_proc=0, sort_by=abs),
    "map-held-generators": lambda: Mapped(stoker.map, user.Holds(every_kind=True), num_proc=0),
    "map-long": lambda: Mapped(
        lambda *given, **options: stoker.map(*given, **options)[::1000],
        lambda _: random.randrange(1000),
        range(9000),  # From 8,192 on, single rows share a seed.
        num_proc=0,
    ),
}
