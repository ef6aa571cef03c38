"""mp_prefetch. test_against_grain.py compares it with Grain's own workers."""

import copy
import itertools
import json
import os
import pickle
import random
import threading
import time

import grain
import numpy as np
import pytest
from grain import experimental

import stoker
from stoker.grain import internals, mp_prefetch
from stoker.grain.packing import QuickPacker
from tests.grain.datasets import Logged, Mortal, document, random_prefetch
from tests.grain.pipelines import SERIAL, plain
from tests.support import descendants

TWO = grain.MultiprocessingOptions(2)


def forked(dataset, options=TWO, **more):
    """Once another test has started JAX, each clean start would take seconds."""
    return mp_prefetch(dataset, options, start="fork", **more)


def numbers(count, function=int):
    return grain.MapDataset.range(count).map(function).to_iter_dataset(SERIAL)


def files(count, cycle_length):
    parts = [grain.MapDataset.range(10 * at, 10 * at + 3).to_iter_dataset(SERIAL) for at in range(count)]
    return experimental.InterleaveIterDataset(parts, cycle_length=cycle_length)


def resumed(dataset, state):
    iterator = iter(dataset)
    iterator.set_state(state)
    return iterator


def in_grains_threads(dataset, options, sequential=False):
    """Grain's mp_prefetch for a Python without the GIL, which starts no process."""
    return list(map(plain, experimental.multithread_prefetch(dataset, options.num_workers, 1, sequential)))


def test_random_pipelines_give_grains_elements_and_resume_anywhere():
    total = 0
    for seed in range(100, 128):
        dataset, options, sequential = random_prefetch(seed)
        expected = in_grains_threads(dataset, options, sequential)
        ours = mp_prefetch(dataset, options, sequential_slice=sequential, executor="thread")
        iterator, cut = iter(ours), random.Random(seed).randint(0, len(expected))
        head = list(itertools.islice(iterator, cut))
        assert plain(head + list(resumed(ours, iterator.get_state()))) == expected, seed
        assert plain(list(iterator)) == expected[cut:], seed
        total += len(expected)
    assert total > 250


@pytest.mark.filterwarnings("ignore:Worker . .* died")
def test_workers_that_die_lose_and_double_nothing(tmp_path_factory):
    deaths = 0
    for seed in range(200, 206):
        dataset, options, sequential = random_prefetch(seed)
        mortal = Mortal(tmp_path_factory.mktemp("deaths"), 2 + seed % 4, deaths=2)
        ours = forked(dataset.map(mortal), options, sequential_slice=sequential)
        assert plain(list(ours)) == in_grains_threads(dataset, options, sequential), seed
        deaths += ours.session.engine.counters.deaths
    assert deaths > 6


class Forgetful(grain.IterDataset):
    def __iter__(self):
        return ForgetfulIterator()


class ForgetfulIterator(grain.DatasetIterator):
    count = 0

    def __next__(self):
        self.count = (self.count + 1) % 31  # After its end it would begin again.
        if not self.count:
            raise StopIteration
        return self.count

    def get_state(self):
        return {}

    def set_state(self, state):
        pass


@pytest.mark.filterwarnings("ignore:Worker . .* died")
@pytest.mark.parametrize(
    "dataset",
    [Forgetful(), Forgetful().map_with_index(max), experimental.RepeatIterDataset(files(2, 2), 4)],
    ids=["no state", "part of a state", "repeated interleave"],
)
def test_a_death_loses_nothing_where_the_pipelines_own_state_would(dataset, tmp_path):
    def slowly(element):
        time.sleep(0.003)  # So that each task has one element.
        return element

    ours = forked(dataset.map(slowly).map(Mortal(tmp_path, 9, deaths=2)), grain.MultiprocessingOptions(1))
    assert list(ours) == list(dataset)
    assert not list(tmp_path.iterdir())


def test_a_resume_reads_again_what_an_iterator_without_a_state_has_given():
    dataset = forked(Forgetful().map_with_index(lambda at, x: [at, x]), grain.MultiprocessingOptions(1))
    first = iter(dataset)
    head = list(itertools.islice(first, 7))
    assert head + list(resumed(dataset, json.loads(json.dumps(first.get_state())))) == [
        [at, at + 1] for at in range(30)
    ]


def test_a_repeated_interleave_has_all_its_files_in_every_epoch():
    dataset = forked(experimental.RepeatIterDataset(files(4, 2), 4), grain.MultiprocessingOptions(1))
    assert list(dataset) == list(files(4, 2)) * 4


def test_the_workers_of_a_repeat_go_on_with_their_random_numbers():
    dataset = forked(numbers(4, lambda _: np.random.rand()), worker_init_fn=lambda index, _: np.random.seed(index))
    expected = np.stack([np.random.RandomState(index).rand(6) for index in range(2)], 1).flatten()
    assert list(experimental.RepeatIterDataset(dataset, 3)) == expected.tolist()
    ended = [iter(dataset) for _ in range(3)]
    assert len({len(list(each)) + len(descendants()) for each in ended}) == 1


def test_a_resume_reads_no_skipped_record(tmp_path):
    source = Logged(1000, tmp_path / "reads")
    dataset = forked(grain.MapDataset.source(source).to_iter_dataset().batch(10))
    first = iter(dataset)
    delivered = np.concatenate([next(first) for _ in range(91)])
    first.close()
    source.forget()
    rest = np.concatenate(list(resumed(dataset, json.loads(json.dumps(first.get_state())))))
    assert sorted(rest) == sorted(source.reads()) == sorted(set(range(1000)) - set(delivered))


def test_the_first_state_fits_workers_that_have_fewer_files_than_the_whole():
    dataset = forked(files(4, 4))
    assert list(resumed(dataset, iter(dataset).get_state())) == in_grains_threads(files(4, 4), TWO)


def test_a_state_of_grains_that_wrongly_says_a_worker_has_ended_loses_nothing():
    theirs = iter(experimental.RepeatIterDataset(experimental.multithread_prefetch(numbers(6), 2, 1), 2))
    assert [next(theirs) for _ in range(7)] == [0, 1, 2, 3, 4, 5, 0]
    state = copy.deepcopy(theirs.get_state())
    theirs.close()
    assert state["parent"]["exhausted"] == [1, 1]
    assert list(resumed(experimental.RepeatIterDataset(forked(numbers(6)), 2), state)) == [1, 2, 3, 4, 5]


def test_it_can_be_chained_further_and_the_chain_resumes():
    chain = experimental.RepeatIterDataset(forked(numbers(6)), 2).map(lambda x: -x).batch(4)
    chain = experimental.ThreadPrefetchIterDataset(chain, prefetch_buffer_size=2)
    first = iter(chain)
    assert next(first).tolist() == [0, -1, -2, -3]
    assert [each.tolist() for each in resumed(chain, first.get_state())] == [[-4, -5, 0, -1], [-2, -3, -4, -5]]
    first.close()
    assert not descendants()


def test_specs_options_and_next_indices_pass_through_as_in_grain():
    batches = forked(
        grain.MapDataset.range(9).to_iter_dataset().batch(2, drop_remainder=True), grain.MultiprocessingOptions(1)
    )
    assert experimental.get_element_spec(batches).shape == (2,)
    iterator = iter(batches)
    experimental.set_next_index(iterator, 2)
    assert (next(iterator).tolist(), experimental.get_next_index(iterator)) == ([4, 5], 3)
    sparse = forked(grain.MapDataset.range(5000).filter(lambda x: x > 4990).to_iter_dataset())
    with pytest.raises(ValueError, match="skipped 100"):
        list(experimental.WithOptionsIterDataset(sparse, experimental.DatasetOptions(filter_raise_threshold_ratio=0.9)))


def test_each_worker_is_initialised_with_its_own_index_and_sees_no_gpu():
    def init(index, count):
        os.environ["SLICE"] = f"{index} of {count}"
        np.random.seed(index)

    dataset = numbers(4, lambda x: (x, os.environ["SLICE"], os.environ["CUDA_VISIBLE_DEVICES"], np.random.rand()))
    iterator = iter(forked(dataset, worker_init_fn=init))
    assert next(iterator) == (0, "0 of 2", "", np.random.RandomState(0).rand())
    iterator.set_state(iterator.get_state())
    assert next(iterator) == (1, "1 of 2", "", np.random.RandomState(1).rand())


def test_unseeded_draws_differ_between_workers_and_passes():
    dataset = forked(numbers(2, lambda _: random.random()))
    assert len({*dataset, *dataset}) == 4


def test_a_fork_runs_the_pickling_hooks_that_drop_a_connection():
    class Connected(grain.transforms.Map):
        pid = None

        def __getstate__(self):
            return {}

        def __len__(self):
            return 2

        def __getitem__(self, key):
            return [self.pid]

        def map(self, element):
            return [*element, self.pid]

    source, transform = Connected(), Connected()
    source.pid = transform.pid = os.getpid()
    assert list(forked(grain.MapDataset.source(source).map(transform).to_iter_dataset())) == [[None, None]] * 2


def test_a_buffer_that_the_pipeline_reuses_is_copied():
    buffer = np.zeros(3, int)
    dataset = forked(numbers(300, lambda x: buffer.fill(x) or buffer))
    assert [each[0] for each in list(dataset)] == list(range(300))


def test_threads_read_only_a_slow_source():
    def thread_after(seconds):
        return lambda _: (seconds and time.sleep(seconds)) or threading.current_thread().name

    for seconds, threaded in ((0, False), (0.002, True)):
        names = list(forked(grain.MapDataset.source(range(20)).map(thread_after(seconds)).to_iter_dataset()))
        assert names[-1].startswith("StokerReader") == threaded


def test_an_error_comes_in_its_place_and_the_next_call_tries_again(tmp_path):
    iterator = iter(forked(numbers(9, lambda x: x if x != 5 or (tmp_path / "mended").exists() else 1 // 0)))
    assert [next(iterator) for _ in range(5)] == [0, 1, 2, 3, 4]
    with pytest.raises(ZeroDivisionError, match="loading sample 5"):
        next(iterator)
    assert not descendants()
    (tmp_path / "mended").touch()
    assert list(iterator) == [5, 6, 7, 8]


def test_a_script_that_goes_on_after_a_lasting_error_gets_grains_elements_and_a_warning():
    iterator = iter(forked(numbers(8, lambda x: x // (x != 2))))
    assert [next(iterator), next(iterator)] == [0, 1]
    with pytest.raises(ZeroDivisionError):
        next(iterator)
    with pytest.warns(stoker.StokerWarning, match="rest of its slice is left out"):
        assert list(iterator) == [3, 5, 7]


@pytest.mark.filterwarnings("ignore::stoker.StokerWarning")
def test_a_skipped_record_acts_as_if_filtered_but_not_where_it_would_shift_a_zip():
    def risky(number):
        return os._exit(1) if number == 8 else number // (number != 5)

    def mixed(first):
        return grain.IterDataset.mix([first, numbers(40)]).batch(4)

    filtered = grain.MapDataset.range(40).filter(lambda x: x not in (5, 8)).to_iter_dataset(SERIAL)
    skipping = forked(mixed(numbers(40, risky)), on_error="skip", retries=0)
    assert plain(list(skipping)) == in_grains_threads(mixed(filtered), TWO)
    with pytest.raises(ZeroDivisionError):
        list(forked(experimental.ZipIterDataset([numbers(8, risky), numbers(8)]), on_error="skip"))
    twice = numbers(8, risky)
    both = grain.IterDataset.mix([twice, experimental.ZipIterDataset([twice, numbers(8)])])
    with pytest.raises(ZeroDivisionError):
        list(forked(both, grain.MultiprocessingOptions(1), on_error="skip"))


@pytest.mark.filterwarnings("ignore:Worker . .* died")
def test_a_record_that_always_kills_its_worker_is_named():
    with pytest.raises(stoker.WorkerCrashed, match="sample 7 killed its worker"):
        list(forked(numbers(20, lambda x: os._exit(1) if x == 7 else x), retries=1))


def test_a_closed_iterator_keeps_its_state_and_a_used_dataset_can_be_pickled():
    dataset = forked(numbers(6))
    iterator = iter(dataset)
    assert next(iterator) == 0
    dataset.close()
    assert not descendants()
    assert dataset.report().batches == 1
    with pytest.raises(ValueError, match="closed iterator"):
        next(iterator)
    assert list(resumed(pickle.loads(pickle.dumps(dataset)), iterator.get_state())) == [1, 2, 3, 4, 5]


def test_bad_arguments_and_states_are_refused_with_the_cure():
    dataset = numbers(4)
    assert mp_prefetch(dataset, grain.MultiprocessingOptions(0)) is dataset
    assert len(iter(mp_prefetch(dataset)).get_state()["exhausted"]) == 10
    iterator = iter(forked(dataset))
    for attempt, kind, text in [
        (lambda: mp_prefetch(grain.MapDataset.range(3)), TypeError, "to_iter_dataset"),
        (lambda: mp_prefetch(dataset, 4), TypeError, "MultiprocessingOptions"),
        (lambda: mp_prefetch(dataset, workers=4), TypeError, "num_workers"),
        (lambda: mp_prefetch(dataset, TWO, 3), TypeError, "worker_init_fn"),
        (lambda: mp_prefetch(dataset, on_error="ignore"), ValueError, "on_error"),
        (lambda: mp_prefetch(dataset, grain.MultiprocessingOptions(-1)), ValueError, "num_workers"),
        (lambda: mp_prefetch(dataset, grain.MultiprocessingOptions(1, 0)), ValueError, "per_worker_buffer_size"),
        (lambda: mp_prefetch(dataset.mp_prefetch(TWO).batch(2)), ValueError, "Keep only one"),
        (lambda: iterator.set_state(b"{}"), TypeError, "takes the dict"),
        (lambda: iterator.set_state({"next_index": 1}), stoker.StateError, "not from mp_prefetch"),
        (lambda: iterator.set_state(iter(mp_prefetch(dataset)).get_state()), stoker.StateError, "num_workers=10"),
        (
            lambda: iterator.set_state(iter(files(3, 2)).get_state() | {"next_index_in_datasets": 3}),
            stoker.StateError,
            "Interleave",
        ),
        (lambda: list(forked(Forgetful())), ValueError, "Cannot slice"),
        (lambda: list(forked(numbers(4, np.zeros).batch(2))), ValueError, "same structure"),
    ]:
        with pytest.raises(kind, match=text):
            attempt()
    assert list(iterator) == [0, 1, 2, 3]


@pytest.mark.parametrize("kind", [experimental.FirstFitPackIterDataset, experimental.BestFitPackIterDataset])
def test_the_quick_packer_takes_plain_sequences_and_leaves_the_rest_to_grains(kind, monkeypatch):
    monkeypatch.setattr(internals, "TAKES_SHORTCUTS", True)

    def packed(function):
        return kind(numbers(60, function), length_struct={"tokens": 9, "labels": 5}, num_packing_bins=3)

    def unusual(key):
        return (
            {**document(key), "labels": [1.5, np.ones(0), [2.5], np.float64(3)][key % 4]}
            if key % 5 == 1
            else document(key)
        )

    rows = []

    class Watched(QuickPacker):
        def _row_for(self, element):
            rows.append(super()._row_for(element))
            return rows[-1]

    ours = packed(lambda key: document(key) if key % 4 == 2 else unusual(key))
    expected = plain(list(ours))
    internals.wrap_packer(ours, Watched)
    assert plain(list(ours)) == expected
    assert 40 < sum(row is not None for row in rows) < 60
    with pytest.raises(ValueError, match="must be truncated"):
        list(forked(packed(lambda key: {**document(key), "labels": np.ones(6)})))


def test_the_nodes_that_are_sped_up_are_still_known(monkeypatch):
    assert internals.INTERLEAVES_WORKERS
    source = grain.MapDataset.source(range(4))
    monkeypatch.setattr(internals, "TAKES_SHORTCUTS", False)
    assert internals.lookup_of(source) == source.__getitem__ and not internals.replace_stock_batch(
        source.batch(2), list
    )
    monkeypatch.setattr(internals, "TAKES_SHORTCUTS", True)
    for batches in (source.batch(2), source.to_iter_dataset().batch(2)):
        batches.enable_shared_memory_output()
        assert internals.replace_stock_batch(batches, tuple)
        assert list(batches) == [(0, 1), (2, 3)]
    assert not internals.replace_stock_batch(source.batch(2, batch_fn=list), tuple)
    long = grain.MapDataset.source(range(50_000)).seed(1).shuffle().repeat(2)[3::9000].map(str).filter(bool)
    long = long.random_map(lambda text, rng: text * rng.integers(3))
    mixed = grain.MapDataset.mix([long, source.filter(bool).repeat(3, reseed_each_epoch=False)])
    assert list(map(internals.lookup_of(mixed), range(40))) == [mixed[index] for index in range(40)]
    expected = long[1]
    monkeypatch.setattr(internals.tree_lib, "estimate_byte_size", None)
    assert internals.lookup_of(long)(1) == expected
