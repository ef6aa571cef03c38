"""Any chain of resumes of ``stoker.Loader`` equals one unbroken run."""

import numpy as np
import pytest

from stoker import Loader
from tests.loader import resuming
from tests.loader.resuming import Counting, Noisy, OwnGenerator, Stateful, StatefulIterator, Stateless


def jitter(sample):
    return sample + np.array([0, 0, resuming.noise()])


CASES = {
    "sequential": (Noisy, {}),
    "shuffle": (Noisy, {"shuffle": True, "seed": 4, "transform": jitter}),
    "unbatched": (Noisy, {"shuffle": True, "batch_size": None}),
    "sharded": (Noisy, {"shuffle": True, "shard": (1, 2), "drop_last": True, "batch_size": 2}),
    "worker_seeding": (Noisy, {"shuffle": True, "seeding": "worker"}),
    "stateful_map": (Counting, {"shuffle": True}),
    "own_generator": (OwnGenerator, {"shuffle": True}),
    "stateless_iterable": (Stateless, {"transform": jitter}),
    "sharded_iterable": (Stateless, {"transform": jitter, "shard": (1, 2)}),
    "stateful_iterable": (Stateful, {"transform": jitter}),
    "reports_its_end": (resuming.ReportsItsEnd, {}),
    "stateful_iterator": (StatefulIterator, {}),
    "worker_seeding_iterable": (Stateless, {"seeding": "worker", "transform": jitter}),
    "iterable_with_generator": (lambda log: Stateless(log, OwnGenerator), {}),
    "transform_with_generator": (Stateless, {"transform": OwnGenerator}),
}


def maker(case, log, **more):
    kind, options = CASES[case]

    def make(workers):
        arguments = {"batch_size": 3, **options, **more}
        if arguments.get("transform") is OwnGenerator:
            holder = OwnGenerator()
            arguments["transform"] = lambda sample: sample + np.array([0, 0, holder.own()])
        return Loader(kind(log), workers=workers, **arguments)

    return make


@pytest.fixture
def log(tmp_path):
    return tmp_path / "reads"


@pytest.mark.parametrize("case", CASES)
def test_a_chain_of_resumes_without_workers_equals_an_unbroken_run(case, log):
    resuming.check_chains(maker(case, log), [0], log, seed=case, chains=6)


@pytest.mark.parametrize("case", CASES)
def test_a_chain_of_resumes_at_other_worker_counts_equals_an_unbroken_run(case, log):
    resuming.check_chains(maker(case, log), [2, 1, 0], log, seed=case, chains=1, stops=2)


@pytest.mark.parametrize(
    "case", ["shuffle", "worker_seeding", "stateful_map", "stateful_iterable", "iterable_with_generator"]
)
def test_a_chain_of_resumes_with_persistent_workers_equals_an_unbroken_run(case, log):
    resuming.check_chains(maker(case, log, persistent_workers=True), [2, 1], log, seed=case, chains=1, stops=2)
