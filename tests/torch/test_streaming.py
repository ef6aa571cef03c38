import itertools
import json
import os

import pytest
import torch
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

import stoker
import stoker.torch
from stoker.loader import ranks
from stoker.torch import DataLoader
from tests.streams.corpus import ids, write_corpus
from tests.support import run_script, workers

STARTED_AS = None


@pytest.fixture(scope="module")
def counted(tmp_path_factory):
    return stoker.stream(write_corpus(tmp_path_factory.mktemp("parquet"), "parquet")).shuffle(5)


@pytest.fixture(scope="module")
def uncounted(tmp_path_factory):
    return stoker.stream(write_corpus(tmp_path_factory.mktemp("jsonl"), "jsonl")).shuffle(5)


def epochs(loader, count=2):
    return [[batch["id"].tolist() for batch in loader] for _ in range(count)]


def expected(stream, batch_size, count=2, **options):
    with stoker.Loader(stream, batch_size, workers=0, **options) as loader:
        return epochs(loader, count)


def is_kept(row):
    return row["id"] % 5


def with_worker(row):
    return {"id": row["id"], "pid": os.getpid(), "started": STARTED_AS, "worker": data.get_worker_info().id}


def note_start(worker):
    global STARTED_AS
    STARTED_AS = worker


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}])
def test_each_epoch_has_the_batches_of_the_native_loader(counted, uncounted, options):
    for stream in (counted, uncounted.filter(is_kept).map(dict)):
        with DataLoader(stream, 16, **options) as loader:
            first, second = found = epochs(loader)
        assert found == expected(stream, 16)
        assert first != second


def test_the_trainers_seed_does_not_change_the_order(counted):
    torch.manual_seed(77)
    with DataLoader(counted, 16, generator=torch.Generator().manual_seed(3)) as loader:
        batch = next(iter(loader))
    assert isinstance(batch["id"], torch.Tensor)
    assert batch["id"].tolist() == expected(counted, 16)[0][0]


@pytest.mark.parametrize(("drop_last", "count"), [(False, 13), (True, 12)])
def test_the_loader_and_its_iterator_have_the_length_of_a_counted_stream(counted, drop_last, count):
    with DataLoader(counted, 16, drop_last=drop_last) as loader:
        assert len(loader) == len(iter(loader)) == len(list(iter(loader))) == count


def test_an_uncounted_stream_has_no_length_and_the_error_gives_the_cure(uncounted):
    with DataLoader(uncounted, 16) as loader:
        for each in (loader, iter(loader)):
            with pytest.raises(TypeError, match=r"repeat\(\).take\(n\)"):
                len(each)
        assert sorted(ids(list(iter(loader)))) == list(range(200))
    assert len(DataLoader(uncounted.repeat().take(33), 16)) == 3


@pytest.mark.parametrize("batch_size", [None, 16])
def test_collate_fn_gets_what_it_would_under_torch(counted, batch_size):
    with DataLoader(counted, batch_size, collate_fn=json.dumps, num_workers=1) as loader:
        batches = list(map(json.loads, loader))
    rows = batches if batch_size is None else itertools.chain.from_iterable(batches)
    assert [[row["id"]] for row in rows] == expected(counted, 1)[0]


def test_stages_run_in_workers_that_had_their_init_function_and_persist(counted):
    stream = counted.map(with_worker)
    with DataLoader(stream, 16, num_workers=2, worker_init_fn=note_start, persistent_workers=True) as loader:
        batches = list(loader)
        pids = {each.pid for each in workers()}
        batches += list(loader)
        assert {each.pid for each in workers()} == pids >= {int(batch["pid"][0]) for batch in batches}
    assert all(torch.equal(batch["started"], batch["worker"]) for batch in batches)
    assert STARTED_AS is None


@pytest.mark.parametrize("taken", [0, 5, 13, 14])
def test_a_state_resumes_in_a_later_epoch_and_in_the_native_loader(counted, taken):
    whole = expected(counted, 16, 4)
    with DataLoader(counted, 16) as loader:
        list(loader)
        list(itertools.islice(loader, taken))
        saved = json.loads(json.dumps(loader.state_dict()))
    for resumed in (DataLoader(counted, 16), stoker.Loader(counted, 16, workers=0)):
        with resumed:
            resumed.load_state_dict(saved)
            assert epochs(resumed) == (whole[2:] if taken > 13 else [whole[1][taken:], whole[2]])


def test_a_state_from_before_the_first_epoch_starts_it(counted):
    with DataLoader(counted, 16) as loader:
        saved = loader.state_dict()
        list(loader)
        loader.load_state_dict(saved)
        assert epochs(loader) == expected(counted, 16)


def test_the_merged_states_of_two_ranks_resume_on_one(uncounted, monkeypatch):
    stream, states, first = uncounted.filter(is_kept).repeat().take(320), [], []
    for rank in range(2):
        with monkeypatch.context() as patch, DataLoader(stream, 8) as loader:
            patch.setattr(ranks, "current", lambda rank=rank: ranks.Shard(rank, 2))
            first.append([batch["id"].tolist() for batch in itertools.islice(loader, 7)])
            states.append(loader.state_dict())
    with DataLoader(stream, 16) as loader:
        loader.load_state_dict(stoker.merge_states(states))
        (rest,) = epochs(loader, 1)
    (whole,) = expected(stream, 16, 1)
    assert first == [[batch[rank::2] for batch in whole[:7]] for rank in range(2)]
    assert rest == whole[7:]


def test_a_state_of_other_shards_is_refused(counted, uncounted):
    with pytest.raises(stoker.StateError, match="shards"):
        DataLoader(counted, 16).load_state_dict(DataLoader(uncounted, 16).state_dict())


def test_bucket_gives_its_own_batches_as_tensors(counted):
    stream = counted.map(lambda row: {"id": row["id"], "ids": [1] * len(row["text"])})
    stream = stream.bucket(lambda row: len(row["ids"]), 64)
    with DataLoader(stream, None) as loader:
        batches = list(loader)
    assert all(isinstance(batch["ids"], torch.Tensor) and batch["ids"].numel() <= 64 for batch in batches)
    assert [batch["id"].tolist() for batch in batches] == expected(stream, None, 1)[0]
    with pytest.raises(ValueError, match="batch_size=None"):
        iter(DataLoader(stream, 4))


@pytest.mark.parametrize("arguments", [{"shuffle": True}, {"sampler": [0]}, {"batch_sampler": [[0]]}])
def test_an_order_besides_the_streams_own_is_refused(counted, arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        DataLoader(counted, **arguments)


@pytest.mark.parametrize("kind", [data.DataLoader, StatefulDataLoader])
def test_the_workers_of_other_loader_classes_do_not_repeat_rows(counted, kind):
    stoker.torch.workers()
    assert epochs(kind(counted.map(dict), 16, num_workers=2)) == expected(counted, 16)


def test_torchdatas_loader_saves_a_streams_state_and_still_its_own(counted):
    stoker.torch.workers()
    for dataset, whole in ((counted, expected(counted, 16)[0]), ([{"id": at} for at in range(40)], None)):
        loader, resumed = StatefulDataLoader(dataset, 16), StatefulDataLoader(dataset, 16)
        batches = iter(loader)
        next(batches)
        assert ("stoker_state" in loader.state_dict()) == (whole is not None)
        resumed.load_state_dict(loader.state_dict())
        assert ids(resumed) == ids(batches) != []


def test_streams_are_imported_only_when_one_is_made_and_then_count_as_iterable_datasets(tmp_path):
    run_script(
        tmp_path,
        """
        import sys
        import stoker.torch
        from torch.utils.data import DataLoader, IterableDataset

        loader = stoker.torch.DataLoader(range(4), batch_size=2)
        assert len(loader) == len(list(loader)) == 2 and loader.state_dict() and loader.report()
        assert "stoker.streams.pipeline" not in sys.modules
        rows = stoker.stream(range(4))
        assert isinstance(rows, IterableDataset)
        assert sorted(row for batch in DataLoader(rows, batch_size=2) for row in batch.tolist()) == [0, 1, 2, 3]
        """,
    )
