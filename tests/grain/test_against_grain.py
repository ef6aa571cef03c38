"""Random pipelines give Grain's elements and Grain's states."""

import random

import grain
import numpy as np
import pytest

from stoker.grain import DataLoader, sampling
from stoker.grain.batching import make_batch
from tests.grain.pipelines import IMPORT_PATH, SERIAL, history, plain, random_arguments
from tests.support import run_script


def resumed(loader, state):
    iterator = iter(loader)
    iterator.set_state(state)
    assert iterator.get_state() == state
    return iterator


@pytest.mark.parametrize(
    ("options", "seeds"),
    [
        ({"worker_count": 0}, range(100)),
        ({"worker_count": "auto", "executor": "thread"}, range(100, 200)),
        ({"worker_count": "auto"}, range(200, 225)),
    ],
)
def test_one_stream_has_the_elements_and_states_of_grains_and_resumes_as_it_does(options, seeds):
    lengths = []
    for seed in seeds:
        arguments = random_arguments(seed)
        theirs, ours = grain.DataLoader(**arguments, read_options=SERIAL), DataLoader(**arguments, **options)
        expected = history(iter(theirs))
        assert history(iter(ours)) == expected, seed
        state = random.Random(seed).choice([iter(theirs).get_state(), *(each[1] for each in expected[:-1])])
        assert history(resumed(ours, state))[:-1] == history(resumed(theirs, state))[:-1], seed
        lengths.append(len(expected))
    assert sum(length > 5 for length in lengths) > len(seeds) / 3


def test_several_streams_have_the_elements_and_states_of_grains_workers_and_resume_as_they_do(tmp_path):
    script = """
        import copy
        import random
        import grain
        import stoker
        import tests.grain.quick_workers
        from stoker.grain import DataLoader, mp_prefetch
        from tests.grain.datasets import random_prefetch
        from tests.grain.pipelines import SERIAL, history, random_arguments

        def check_inside_a_loader():
            from tests.support import descendants  # Each of Grain's workers runs the top level again.

            options = grain.MultiprocessingOptions(2)
            dataset = grain.MapDataset.range(60).to_iter_dataset().batch(2).mp_prefetch(options)
            first, second = (stoker.Loader(dataset, None, workers=1) for _ in range(2))
            batches = iter(first)
            head = [next(batches) for _ in range(3)]
            second.load_state_dict(first.state_dict())
            first.close()
            assert not descendants()
            expected = [[at, at + 2] for first in range(0, 60, 4) for at in (first, first + 1)]
            assert [each.tolist() for each in (*head, *second)] == expected
            assert not descendants()

        def compare(theirs, ours, seed):
            expected = history(iter(theirs))
            assert history(iter(ours)) == expected, seed
            assert iter(ours).get_state() == iter(theirs).get_state(), seed
            state = random.Random(seed).choice([iter(ours).get_state(), *(each[1] for each in expected[:-1])])
            iterators = iter(theirs), iter(ours)
            for iterator in iterators:
                iterator.set_state(copy.deepcopy(state))
            assert history(iterators[1])[:-1] == history(iterators[0])[:-1], seed
            return len(expected) - 1

        def check_dataset(seed):
            dataset, options, sequential = random_prefetch(seed)
            ours = mp_prefetch(dataset, options, sequential_slice=sequential, start="fork")
            return compare(dataset.mp_prefetch(options, sequential_slice=sequential), ours, seed)

        def check(seed):
            arguments = {**random_arguments(seed), "worker_count": 1 + seed % 3}
            theirs, ours = grain.DataLoader(**arguments, read_options=SERIAL), DataLoader(**arguments, start="fork")
            return compare(theirs, ours, seed)

        if __name__ == "__main__":
            import sys
            check_inside_a_loader()
            seeds = range(int(sys.argv[1]), int(sys.argv[2]))
            print(sum(map(check, seeds)), sum(map(check_dataset, seeds[:9])))
        """
    done = run_script(tmp_path, script, 0, 12, env={"PYTHONPATH": IMPORT_PATH})
    assert min(map(int, done.stdout.split())) > 50


@pytest.mark.parametrize("drop_remainder", [False, True])
@pytest.mark.parametrize("shuffle", [False, True])
def test_the_short_cut_through_a_stock_sampler_is_taken_and_is_equal(shuffle, drop_remainder):
    shard = grain.sharding.ShardOptions(1, 3, drop_remainder)
    sampler = grain.samplers.IndexSampler(50, shard, shuffle, None, 2**32 - 2)
    lookup = sampling.lookup(sampler, with_rng=True)
    assert lookup != sampler.__getitem__
    for index in (*range(160), 2**62):
        ours, theirs = lookup(index), sampler[index]
        assert (ours.index, ours.record_key) == (theirs.index, theirs.record_key)
        assert plain(ours.rng.bit_generator.state) == plain(theirs.rng.bit_generator.state)


def test_a_sampler_that_the_short_cut_would_get_wrong_is_asked_itself(monkeypatch):
    monkeypatch.setattr("stoker.grain.shuffle.ROUNDS", 6)
    sampler = grain.samplers.IndexSampler(5000, shuffle=True, num_epochs=1, seed=1)
    assert sampling.lookup(sampler, with_rng=True) == sampler.__getitem__


@pytest.mark.parametrize(
    "values",
    [
        [1, 2.5],
        [2**63, 1],
        [2**70, 1],
        [True, False],
        ["", "abc"],
        [b"a", b"bcd"],
        [np.float32(1), np.float32(2)],
        [np.float32(1), np.float64(2)],
        [np.array(1), np.array(2)],
        [np.zeros(2, "f4"), np.ones(2, "f8")],
        [np.ones(2, ">i4")] * 2,
        [np.array(["a"]), np.array(["bc"])],
        [np.ones((3, 2)).T] * 2,
        [np.ones((0, 2))] * 2,
        [np.ones(2, "M8[s]")] * 2,
        [{"b": None, "a": (1, [2])}] * 2,
        [{1}, {2}],
        [7],
    ],
    ids=repr,
)
def test_a_batch_is_what_grain_makes_of_the_same_values(values):
    expected = next(iter(grain.MapDataset.source(values).batch(2)))
    assert plain(make_batch(values)) == plain(expected)
