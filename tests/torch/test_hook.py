import multiprocessing
import os
import threading

import pytest
import torch
from torch.utils import data

import stoker.torch
from tests.support import descendants, run_script, workers


class Names:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return multiprocessing.current_process().name


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(range(3))


@pytest.fixture(autouse=True)
def uninstalled():
    yield
    stoker.torch.uninstall()


def names(loader):
    return {name.split("-")[0] for batch in loader for name in batch}


@pytest.mark.parametrize("persistent", [False, True])
def test_an_existing_loader_moves_to_the_engine_and_back(persistent):
    loader = data.DataLoader(Names(), num_workers=1, persistent_workers=persistent)
    assert names(loader) == {"Process"}
    stoker.torch.install()
    assert names(loader) == names(loader) == {"StokerWorker"}
    assert stoker.torch.report(loader).workers == 1
    stoker.torch.uninstall()
    assert names(loader) == {"Process"}


def test_a_marked_loader_needs_no_install_and_leaves_the_others_alone():
    assert names(data.DataLoader(Names(), num_workers=stoker.torch.workers(1))) == {"StokerWorker"}
    assert names(data.DataLoader(Names(), num_workers=1)) == {"Process"}


def test_a_loader_keeps_its_count_unless_install_gives_one():
    stoker.torch.install()
    assert names(data.DataLoader(Names())) == {"MainProcess"}
    stoker.torch.install(workers=1)
    assert names(data.DataLoader(Names())) == {"StokerWorker"}


def test_a_loaders_own_options_beat_the_installed_ones():
    stoker.torch.install(workers=0)
    assert names(stoker.torch.DataLoader(Names(), num_workers=1)) == {"StokerWorker"}


def test_installing_no_workers_runs_a_loader_that_has_a_timeout_inline():
    stoker.torch.install(workers=0)
    assert names(data.DataLoader(Names(), num_workers=1, timeout=60)) == {"MainProcess"}


def test_an_installed_count_does_not_repeat_an_iterable():
    stoker.torch.install(workers=2)
    assert torch.cat(list(data.DataLoader(Stream(), num_workers=1))).tolist() == [0, 1, 2]


def test_bad_options_install_nothing():
    with pytest.raises(ValueError, match="on_error"):
        stoker.torch.install(on_error="ignore")
    assert names(data.DataLoader(Names(), num_workers=1)) == {"Process"}


def test_a_subclass_that_wraps_the_iterator_keeps_its_persistent_workers():
    class Wrapping(data.DataLoader):
        def _get_iterator(self):
            return ([name.upper() for name in batch] for batch in super()._get_iterator())

    stoker.torch.install()
    loader = Wrapping(Names(), num_workers=1, persistent_workers=True)
    assert names(loader) == {"STOKERWORKER"}
    before = workers()
    assert names(loader) == {"STOKERWORKER"}
    assert workers() == before != []


def test_install_covers_pygs_loaders_and_leaves_torchdatas_alone(tmp_path):
    source = """
        import multiprocessing, torch, stoker.torch
        from torch_geometric import data, loader, sampler
        from torchdata.stateful_dataloader import StatefulDataLoader

        def name():
            return multiprocessing.current_process().name.split("-")[0]

        class Graphs(list):
            def __getitem__(self, index):
                return data.Data(x=torch.ones(2, 1), made_by=name())

        class Seeds(sampler.BaseSampler):
            def sample_from_nodes(self, seeds):
                none = torch.zeros(0, dtype=torch.long)
                return sampler.SamplerOutput(seeds.node, none, none, none, metadata=(seeds.input_id, name()))

            sample_from_edges = None

        graph = data.Data(x=torch.ones(4, 1), edge_index=torch.tensor([[0], [1]]))
        stoker.torch.install()
        print([batch.made_by for batch in loader.DataLoader(Graphs([0, 0]), 2, num_workers=1)])
        for in_worker in (True, False):
            nodes = loader.NodeLoader(graph, Seeds(), batch_size=2, num_workers=1, filter_per_worker=in_worker)
            print([(batch.n_id.tolist(), batch.seed_time) for batch in nodes])
        print(list(StatefulDataLoader(range(1), num_workers=1, collate_fn=lambda _: name())))
    """
    assert run_script(tmp_path, source).stdout.splitlines() == [
        "[['StokerWorker', 'StokerWorker']]",
        *["[([0, 1], 'StokerWorker'), ([2, 3], 'StokerWorker')]"] * 2,
        "['Process']",
    ]


@pytest.mark.parametrize("options", [None, {}, {"start": "clean"}], ids=["torch", "fork", "clean"])
def test_a_program_that_shuts_down_an_iterator_that_has_workers_leaves_no_child(options):
    """As ultralytics does. With torch's own iterator, it shows that these are still its names."""
    if options is not None:
        stoker.torch.install(**options)
    assert not hasattr(data.DataLoader(range(100))._get_iterator(), "_workers")
    loader = data.DataLoader(range(100), num_workers=2)
    iterator = loader._get_iterator()
    next(iterator), next(iterator)
    handles = iterator._workers
    assert [each.is_alive() for each in handles] == [True, True]
    iterator._shutdown_workers()
    assert descendants() == []
    assert not any(each.is_alive() for each in handles)
    assert next(iter(loader)).item() == 0


def test_terminating_an_iterators_workers_ends_them_for_good_and_spares_another_iterators():
    stoker.torch.install()
    loader = data.DataLoader(range(9), batch_size=None, num_workers=1)
    first, second = iter(loader), iter(loader)
    assert next(first) == next(second) == 0
    for worker in first._workers:
        worker.terminate()
        worker.join()
    assert [each.pid for each in workers()] == [each.pid for each in second._workers]
    assert list(second) == list(range(1, 9))


def test_the_drop_in_takes_a_context_that_makes_threads_for_the_thread_executor():
    class Threads(multiprocessing.context.SpawnContext):
        Process = threading.Thread

    def where(_):
        return os.getpid(), threading.current_thread() is threading.main_thread()

    loader = stoker.torch.DataLoader([0], num_workers=1, collate_fn=where, multiprocessing_context=Threads())
    assert list(loader) == [(os.getpid(), False)]


def test_a_report_of_something_else_is_refused():
    with pytest.raises(TypeError, match="got a list"):
        stoker.torch.report([])
