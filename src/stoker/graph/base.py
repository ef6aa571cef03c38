"""What the graph loaders share: each is a ``Loader`` over its seeds, whose batches come from a sampler."""

from __future__ import annotations

import dataclasses
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from stoker.common.checks import check_count
from stoker.common.torch_internals import version_of
from stoker.common.units import parse_size
from stoker.device import copies
from stoker.device.transfer import Transfer
from stoker.engine.dispatcher import Delivery
from stoker.engine.job import Code, Description, Job
from stoker.engine.options import with_defaults
from stoker.engine.random import seeds
from stoker.engine.task import RunKey
from stoker.engine.worker.step import NothingLeft, Step
from stoker.errors import warn
from stoker.graph import adjacency, fanouts, order, plan
from stoker.graph.adjacency import Adjacency
from stoker.graph.arrays import Array
from stoker.graph.order import SeedWalk, Splitter
from stoker.graph.recipe import Recipe
from stoker.graph.sampler import Sample, Sampler, Workspace
from stoker.graph.seeds import SampleTask, Seeds
from stoker.loader import ranks
from stoker.loader.batches import Batches
from stoker.loader.loader import Loader
from stoker.loader.order import Steps
from stoker.transport.tensors import is_tensor

Build = Callable[[Any], Any]
T = TypeVar("T")


class SampleJob(Job):
    description = Description(Code.NATIVE)

    def __init__(self, sampler: Sampler, limit: int | None) -> None:
        self._sampler = sampler
        self._limit = limit

    def run(self, part: SampleTask, step: Step) -> Sample:
        if part.too_large:
            part = part._replace(rows=self._those_that_fit(part, step))
        step.samples += len(part.rows)
        return self._sampler.sample(part)

    def _those_that_fit(self, part: SampleTask, step: Step) -> Array:
        """All ranks raise, so that none is left waiting for another."""
        assert self._limit is not None
        for row, position in part.too_large:
            if row in part.rows or not step.skipping:
                error = ValueError(
                    plan.too_large(self._sampler, SampleTask(np.array([row]), part.key, position), self._limit)
                )
                step.fail_sample(self._sampler.seeds.name(row), error)
        rows: Array = part.rows[~np.isin(part.rows, [row for row, _ in part.too_large])]
        if not len(rows) and not part.may_be_empty:
            raise NothingLeft
        return rows


class _Epoch(Batches):
    prepared: tuple[Sampler, int | None]
    attributes: list[Any]
    """The loader's, from which that was made."""


class GraphLoader(Loader):
    """``source`` has an entry for each seed. A subclass says what to sample, and what to make of each sample."""

    _draws_seed = False
    """True if each epoch's seed comes from ``_draw_seed``."""
    _epoch: weakref.ref[_Epoch] | None = None

    def __init__(
        self, batch_size: int, max_batch_bytes: int | str | None, options: Mapping[str, Any], **order: Any
    ) -> None:
        self.max_batch_bytes = max_batch_bytes
        super().__init__(np.empty(0, np.int64), batch_size, **order, **with_defaults(type(self).__name__, options))
        self._prepare()

    def _read_seeds(self, recipe: Recipe) -> Seeds:
        raise NotImplementedError

    def _user_code(self, sampler: Sampler) -> Callable[[SampleTask], Any] | None:
        """What runs the user's code for each task, if there is any."""
        return None

    def _read_recipe(self) -> Recipe:
        raise NotImplementedError

    def _draw_seed(self) -> int:
        """From the generator that decides the peer's order."""
        raise NotImplementedError

    def _stages(self, sampler: Sampler) -> tuple[Transfer | None, Build]:
        """What a sample goes through ahead of the consumer, on a thread, and what then makes the batch in ``next``."""
        raise NotImplementedError

    def _also_sent(self) -> str:
        """For the plan: what goes to the device that the recipe does not tell."""
        return ""

    def _rows(self, key: int) -> Array:
        return order.shuffled(len(self.source), key) if self.shuffle else np.arange(len(self.source))

    def _cached(self, name: str, make: Callable[[], T], *inputs: Any, version: Any = 0) -> T:
        """What ``make`` returned last time, if ``inputs`` are still the same objects and ``version`` is equal."""
        cache = vars(self).setdefault("_cache", {})
        if name not in cache or cache[name][1] != version or not all(map(operator.is_, cache[name][2], inputs)):
            cache[name] = (make(), version, inputs)
        result: T = cache[name][0]
        return result

    def _weighted(self, edges: Adjacency, weights: Sequence[Any], what: str) -> Adjacency:
        """By each edge type's weights, or None."""
        changes = [version_of(each) if is_tensor(each) else 0 for each in weights]
        return self._cached(
            "weights", lambda: adjacency.weighted(edges, weights, what), edges, *weights, version=changes
        )

    def _edge_lists(self, edges: Adjacency) -> list[tuple[Array, Array]]:
        return self._cached("edge lists", lambda: adjacency.edge_lists(edges), edges)

    def _prepare(self) -> tuple[Sampler, int | None]:
        """Read the attributes afresh. The limit is None if no batch can reach it."""
        check_count("batch_size", self.batch_size, 1)
        recipe, limit = self._read_recipe(), parse_size(self.max_batch_bytes, "max_batch_bytes")
        found = self._read_seeds(recipe)
        self.source = found.source
        sampler = Sampler(recipe, found, self._cached("workspace", lambda: Workspace(recipe.edges), recipe.edges))
        return sampler, None if limit is None or sampler.ceiling(self.batch_size or 1) <= limit else limit

    def _current(self) -> tuple[Sampler, int | None]:
        """The running epoch's, if no attribute was set since: a script may ask for a length at every step."""
        epoch = None if self._epoch is None else self._epoch()
        if epoch is None or epoch.cursor.finished or not all(map(operator.is_, epoch.attributes, self._attributes())):
            return self._prepare()
        return epoch.prepared

    def _attributes(self) -> list[Any]:
        return [value for name, value in vars(self).items() if not name.startswith("_") and name != "source"]

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_epoch": None}

    def _walk(self, sampler: Sampler) -> SeedWalk:
        key = seeds.digest("graph", int(self.seed), self._next_epoch)
        rows = self._rows(key)
        return SeedWalk(rows, self._steps_over(len(rows)), key, self._user_code(sampler))

    def _steps_over(self, length: int) -> Steps:
        return Steps(length, int(self.batch_size or 1), ranks.resolve(self.shard), self.drop_last, self.pad)

    def _start(self) -> Batches:
        session, options, (sampler, limit) = self._stoker_session, self._checked_options(), self._prepare()
        saved, number = session.pending, self._next_epoch
        if self._draws_seed and (saved is None or saved.finished):
            self.seed = self._draw_seed()
        # Kernels are compiled here: once for all workers, and where that cannot pass for a stall.
        sampler.sample(SampleTask(np.empty(0, np.int64), 0))
        walk = self._walk(sampler)
        splitter = None if limit is None else Splitter(walk, sampler, limit)
        steps = order.GraphOrder(walk, int(self.seed), saved, splitter, inline=options.workers == 0)
        job, batches = SampleJob(sampler, limit), _Epoch()
        transfer, batches.build = self._stages(sampler)
        session.engine.announce(job, options)
        session.open(batches, job, steps, options, RunKey(number, walk.key), Delivery(transfer=transfer))
        batches.prepared, batches.attributes = (sampler, limit), self._attributes()
        self._next_epoch, self._epoch = number + 1, weakref.ref(batches)
        return batches

    def __len__(self) -> int:
        """This rank's batches in an epoch. A count that is too low would make a trainer drop seeds, so none is
        given if batches may be split."""
        if self._current()[1] is not None:
            raise TypeError(
                "The loader has no length, because max_batch_bytes may split batches, differently in each epoch. "
                "Count them in the loop, or take the estimate in loader.plan().batches."
            )
        return self._steps().count()

    def _identity(self) -> dict[str, Any]:
        sampler = self._current()[0]
        recipe, schema = sampler.recipe, sampler.recipe.schema
        shown = fanouts.shown(recipe.fanouts, schema, merged=recipe.merged)
        return {
            **super()._identity(),
            "loader type": "a graph loader with " + ("subgraphs" if recipe.merged else "blocks"),
            "seeds' checksum": sampler.seeds.checksum(),
            "graph's node count": recipe.edges.num_nodes,
            "fanouts": shown if schema.is_homogeneous else str(shown),
            **({} if schema.is_homogeneous else {"graph's types": f"{schema.nodes} and {list(schema.edges)}"}),
            **sampler.seeds.identity(),
        }

    def plan(self) -> plan.Plan:
        """Print how much memory the next epoch's batches will take, and return it as a :class:`stoker.graph.Plan`.

        It measures batches without making them, until their median is known to 5% or for a few seconds at most. So the
        epoch's largest batch may exceed the plan's. It warns if a few seeds reach half of the graph. The model's
        activations are not counted.
        """
        self._checked_options()
        sampler, limit = self._prepare()
        made = plan.make(sampler, self._walk(sampler), limit, self.device)
        given = parse_size(self.max_batch_bytes, "max_batch_bytes")
        made = dataclasses.replace(made, max_batch_bytes=given, device=made.device + self._also_sent())
        print(made)
        for text in made.warnings:
            warn(text)
        return made

    def close(self) -> None:
        super().close()
        vars(self).get("_cache", {}).pop("workspace", None)


def is_host(device: Any) -> bool:
    return device is None or (str(device).partition(":")[0] == "cpu" and not copies.is_jax(device))
