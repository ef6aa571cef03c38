"""Every use of Grain's private names."""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import grain
import numpy as np
from grain._src.core import sharding, tree_lib
from grain._src.python.dataset import base, dataset
from grain._src.python.dataset.transformations import batch, filter, interleave, prefetch
from grain._src.python.experimental.index_shuffle.python import index_shuffle_module

from stoker.grain.shuffle import Shuffler

map_structure: Callable[..., Any] = tree_lib.map_structure
shared_memory_array = sys.modules[grain.multiprocessing.SharedMemoryArray.__module__]
"""It makes and opens every segment through its global ``shared_memory``."""
SharedMemoryArrayMetadata: Any = shared_memory_array.SharedMemoryArrayMetadata
"""Not yet public in 0.2.13, the last release for Python 3.10."""
ReadingDataset: Any = prefetch.PrefetchIterDataset
"""What ``to_iter_dataset`` makes."""
INTERLEAVES_WORKERS = hasattr(dataset, "set_slice") and hasattr(prefetch, "_MpContextIterDataset")
"""False for the older releases, whose ``mp_prefetch`` has other states and lacks names that are used below."""
TAKES_SHORTCUTS = grain.__version__ == "0.2.19"
"""They copy the logic of the release that they were compared with. Under any other, Grain's own code runs."""


class CheckedArguments(grain.DataLoader):  # type: ignore[misc]
    """Grain's constructor, without the datasets that it would build."""

    def _create_dataset(self) -> None:
        return None


def arguments_of(loader: Any) -> dict[str, Any]:
    """What Grain's constructor has kept, with its defaults filled in."""
    return {
        "data_source": loader._data_source,
        "sampler": loader._sampler,
        "operations": loader._operations,
        "shard_options": loader._shard_options,
        "read_options": loader._read_options,
    }


def builds_stock_pipeline(loader: Any) -> bool:
    return getattr(type(loader), "_create_dataset", None) is getattr(grain.DataLoader, "_create_dataset", None)


def is_stock(sampler: Any) -> bool:
    return type(sampler) in (grain.samplers.IndexSampler, grain.samplers.SequentialSampler)


def seed_of(sampler: Any) -> int | None:
    return int(sampler._seed) if is_stock(sampler) and sampler._seed is not None else None


def key_function(sampler: Any) -> Callable[[int], int]:
    """A stock sampler's record key for an index, without the layers of datasets that it goes through itself."""
    if type(sampler) is grain.samplers.SequentialSampler:
        return int
    options, seed = sampler._shard_options, sampler._seed
    shards, size = int(options.shard_count), len(sampler._record_keys)
    # With drop_remainder, even_split would log a warning in every worker.
    first = (
        options.shard_index * size if options.drop_remainder else sharding.even_split(sampler._num_records, options)[0]
    )
    first = int(first)
    if not sampler._shuffle:
        return lambda index: first + index // shards % size

    shuffled = _shuffle_of(size, seed)
    return lambda index: first + shuffled(index // shards) % size


def _shuffle_of(length: int, seed: int) -> Callable[[int], int]:
    """Each epoch's indices are shuffled among themselves."""
    shuffler = Shuffler(index_shuffle_module.index_shuffle, length, looks_ahead=TAKES_SHORTCUTS)

    def shuffled(index: int) -> int:
        epoch, place = divmod(int(index), length)
        return epoch * length + shuffler(place, (seed + epoch) & 0xFFFFFFFF)

    return shuffled


class SameSpecDataset(grain.IterDataset):  # type: ignore[misc]
    """It has the elements of ``dataset``. As with Grain's ``mp_prefetch``, no seed or slice passes through it."""

    dataset: Any

    @property
    def _element_spec(self) -> Any:
        return dataset.get_element_spec(self.dataset)


class Iterator(grain.DatasetIterator):  # type: ignore[misc]
    """What Grain asks of an iterator besides its public methods."""

    next_index: int

    @property
    def dataset_options(self) -> Any:
        """Those of the whole pipeline, later steps included."""
        return self._ctx.dataset_options

    def take_options_of(self, pipeline: Any) -> None:
        self._ctx.dataset_options = prefetch.get_dataset_options(pipeline)

    def check_open(self) -> None:
        self._assert_not_closed()

    def filter_check(self) -> Callable[[bool], None]:
        """Told whether each element passed, it warns or raises if too few do."""
        options = self.dataset_options
        thresholds = options.filter_warn_threshold_ratio, options.filter_raise_threshold_ratio
        check: Callable[[bool], None] = filter.FilterThresholdChecker(str(self), *thresholds).check
        return check

    def _get_next_index(self) -> int:
        return self.next_index

    def _set_next_index(self, index: int) -> None:
        self.next_index = index


def cut_to_slice(pipeline: Any, worker: int, workers: int, *, sequential: bool) -> None:
    if workers > 1:
        dataset.set_slice(pipeline, slice(worker, None, workers), sequential)


def worker_iterator(pipeline: Any, worker: int, workers: int, options: Any) -> Any:
    context = base.MultiprocessingContext(process_index=worker, process_count=workers)
    return iter(dataset.WithOptionsIterDataset(prefetch._MpContextIterDataset(pipeline, context), options))


def patch_worker() -> None:
    """For a process that runs nothing but pipelines."""
    _mend_interleave()
    if TAKES_SHORTCUTS:
        _describe_quickly()


def _describe_quickly() -> None:
    """``ConcatThenSplitIterDataset`` formats each dtype and shape of each element, and then looks only at the keys."""

    def spec_like(element: Any) -> Any:
        if type(element) is dict and set(map(type, element.values())) == {np.ndarray}:
            return {name: (array.dtype, array.shape) for name, array in element.items()}
        return tree_lib.spec_like(element)

    module = sys.modules[grain.experimental.ConcatThenSplitIterDataset.__module__]
    vars(module)["tree_lib"] = SimpleNamespace(**{**vars(tree_lib), "spec_like": spec_like})


def _mend_interleave() -> None:
    """Once it is repeated, an interleave's state would say that its open datasets have ended. And it would change
    the state that it is given, so that later epochs lack some datasets."""
    kind = interleave.InterleaveDatasetIterator
    stock = kind.set_state

    def set_state(iterator: Any, state: Any) -> None:
        iterator._exhausted_iterator_state = [None] * len(iterator._exhausted_iterator_state)
        stock(iterator, copy.deepcopy(state))

    kind.set_state = set_state


def reading_of(node: Any) -> tuple[Any, bool] | None:
    """The ``read_options`` and ``allow_nones`` of a node that ``to_iter_dataset`` has made."""
    return (node._read_options, node._allow_nones) if type(node) is ReadingDataset else None


def _stock_name(node: Any) -> str:
    """Empty unless its class is Grain's own. Grain imports some of them only as they are used."""
    return type(node).__name__ if type(node).__module__.startswith("grain._src.") else ""


def _shortcut_for(node: Any) -> str:
    return _stock_name(node) if TAKES_SHORTCUTS else ""


def is_mix(node: Any) -> bool:
    return _stock_name(node) == "MixedIterDataset"


def lookup_of(node: Any) -> Callable[[int], Any]:
    """``node[index]`` by the nodes' own steps, without their timers and byte counts, which no worker reports."""
    kind = _shortcut_for(node)
    if kind == "SourceMapDataset":
        records, wrapped = node._source, node._index_mod_len
        return lambda index: records[wrapped(index)]
    if kind in ("MixedMapDataset", "ConcatenateMapDataset"):
        parts, selection = list(map(lookup_of, node.parents)), node._selection_map
        return lambda index: parts[(place := selection[index])[0]](place[1])
    if kind in ("SliceMapDataset", "ShuffleMapDataset"):
        parent = lookup_of(node._parent)
        moved = node._sliced_index if kind == "SliceMapDataset" else _shuffle_of(len(node), node._seed)
        return lambda index: parent(moved(index))
    if kind in ("MapMapDataset", "FilterMapDataset"):
        parent = lookup_of(node._parent)
        function = node._map_element if kind == "MapMapDataset" else node._filter_element
        return lambda index: function(parent(index))
    if kind == "RandomMapMapDataset":
        parent, function = lookup_of(node._parent), node._random_map_element
        return lambda index: function(parent(index), index)
    if kind == "_WithSeedMapDataset" or (kind == "RepeatMapDataset" and node._reseed_each_epoch):
        return lookup_of(node._parent)
    lookup: Callable[[int], Any] = node.__getitem__
    return lookup


def stock_batch(values: Any) -> Any:
    return batch.make_batch(values)


def replace_stock_batch(node: Any, function: Callable[[Any], Any]) -> bool:
    """False unless the node batches with Grain's default. Grain's own ``mp_prefetch`` leaves that as a partial."""
    if _shortcut_for(node) not in ("BatchIterDataset", "BatchMapDataset"):
        return False
    own = node._batch_fn
    if (own.func if type(own) is functools.partial else own) is not batch.make_batch:
        return False
    node._batch_fn = function
    return True


def wrap_packer(node: Any, wrapper: Callable[..., Any]) -> None:
    """Have a first-fit or best-fit node make a ``wrapper`` of each packer, if its features are a flat dict."""
    if (kind := _shortcut_for(node)) not in ("FirstFitPackIterDataset", "BestFitPackIterDataset"):
        return
    lengths, stock, best_fit = node._length_struct, node._packer_cls, kind == "BestFitPackIterDataset"
    if (
        type(lengths) is not dict
        or set(map(type, lengths.values())) != {int}
        or set(node._meta_features) - set(lengths)
    ):
        return
    names = tree_lib.flatten({name: name for name in lengths})
    if set(names) != set(lengths):  # A key that is itself a tuple.
        return

    def make(*arguments: Any, **keywords: Any) -> Any:
        packer = stock(*arguments, **keywords)
        arrays = packer._flat_values, packer._flat_segment_ids, packer._flat_positions
        places = packer._flat_first_free_cell_per_row, tree_lib.flatten(packer._pack_alignments)
        features = list(map(Feature, names, packer._capacities.tolist(), *arrays, *places))
        if len(places[1]) != len(names):
            return packer
        return wrapper(packer, features, packer._num_examples_per_row, packer._max_sequences_per_bin, best_fit=best_fit)

    node._packer_cls = make


class Feature(NamedTuple):
    """A packer's own arrays for one feature, with a row for each bin."""

    name: str
    length: int
    values: Any
    segment_ids: Any
    positions: Any
    filled: Any
    alignment: int
