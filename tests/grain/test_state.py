import itertools
import json
import os
import pickle
import random
import signal

import grain
import pytest

import stoker
from stoker.grain import DataLoader
from tests.grain.pipelines import IMPORT_PATH, Apply, Fan, Pack, Rows, history, loader_of, plain, random_arguments
from tests.support import profiled, run_script, wait_until


@pytest.mark.filterwarnings("ignore:A callable in operations")
def test_a_state_dict_resumes_any_pipeline_exactly_twice_over():
    for seed in range(60):
        choose = random.Random(seed)
        arguments = {**random_arguments(seed), "worker_count": choose.choice([0, "auto", 2, 3]), "executor": "thread"}
        expected, got, state = list(map(plain, DataLoader(**arguments))), [], {}
        for stop in (*sorted(choose.choices(range(len(expected) + 1), k=2)), len(expected) + 1):
            with DataLoader(**arguments) as loader:
                loader.load_state_dict(json.loads(json.dumps(state)))
                assert not state or loader.state_dict() == state
                got += map(plain, itertools.islice(loader, stop - len(got)))
                state = loader.state_dict()
        assert got == expected, seed
        loader.load_state_dict(state)
        assert list(map(plain, loader)) == expected, "after a finished pass comes a whole one"


def test_resuming_a_pipeline_with_a_callable_warns_of_the_replay():
    loader = loader_of(Rows(50), Pack())
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    with pytest.warns(stoker.StokerWarning, match="again and discards"):
        next(iter(loader))


def test_a_loaded_state_goes_with_a_pickled_loader():
    loader = loader_of(range(5))
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    assert list(pickle.loads(pickle.dumps(loader))) == [1, 2, 3, 4]


def test_a_resume_reads_no_record_that_was_delivered():
    class Logged(list):
        def __getitem__(self, key):
            read.append(key)
            return key

    read = []
    loader = loader_of(Logged(range(10)), worker_count="auto", executor="thread")
    first, second = iter(loader), iter(loader)
    assert list(itertools.islice(first, 7)) == list(range(7))
    second.set_state(first.get_state())
    first.close()
    del read[:]
    assert list(second) == [7, 8, 9]
    assert set(read) == {7, 8, 9}


def test_set_state_rewinds_an_iterator_in_use_or_at_its_end():
    elements = iter(loader_of(range(9), worker_count=2))
    next(elements)
    state = elements.get_state()
    for count in (3, None, None):
        assert list(itertools.islice(elements, count)) == list(range(1, 9))[:count]
        elements.set_state(state)


@pytest.mark.parametrize("count", [0, 2, "auto"])
def test_a_state_that_a_signal_handler_takes_leaves_out_the_batch_that_next_is_waiting_for(count, tmp_path):
    trainer, states = os.getpid(), []

    def signal_and_wait(at):
        if at == 0:
            os.kill(trainer, signal.SIGUSR1)
            wait_until((tmp_path / "handled").exists)
        return at

    def handler(*_):
        states.append((elements.get_state(), loader.state_dict()))
        (tmp_path / "handled").touch()

    loader = loader_of(range(12), Apply(signal_and_wait), grain.transforms.Batch(2), worker_count=count)
    elements = iter(loader)
    before, usual = (elements.get_state(), loader.state_dict()), signal.signal(signal.SIGUSR1, handler)
    try:
        assert next(elements)[0] == 0
    finally:
        loader.close()
        signal.signal(signal.SIGUSR1, usual)
    assert states == [before]
    assert elements.get_state() != before[0]


@pytest.mark.parametrize("count", [0, 2, "auto"])
def test_the_state_stands_still_at_every_call_that_next_makes(count):
    """A signal handler can run at any of them."""
    elements, states, inside = iter(loader_of(Rows(9), Fan(), worker_count=count)), set(), False

    def look(frame, event, _):
        nonlocal inside
        if frame.f_code is type(elements).__next__.__code__ and frame.f_back.f_code.co_filename == __file__:
            inside = event != "return"
        if inside:
            states.add(elements.get_state())

    for _ in range(6):
        before = elements.get_state()
        with profiled(look):
            next(elements)
        assert states == {before} != {elements.get_state()}
        states.clear()


@pytest.mark.parametrize("count", [0, 2, "auto"])
def test_a_forked_child_has_the_state_at_the_fork(count, tmp_path):
    with loader_of(range(20), grain.transforms.Batch(2), worker_count=count) as loader:
        elements = iter(loader)
        next(elements), next(elements)
        at_fork = (elements.get_state(), loader.state_dict())
        if (child := os.fork()) == 0:
            try:
                wait_until((tmp_path / "finished").exists)
                (tmp_path / "states").write_bytes(pickle.dumps((elements.get_state(), loader.state_dict())))
            finally:
                os._exit(0)
        rest = plain(list(elements))
        (tmp_path / "finished").touch()
        os.waitpid(child, 0)
        assert pickle.loads((tmp_path / "states").read_bytes()) == at_fork
        elements.set_state(at_fork[0])
        assert plain(list(elements)) == rest and len(rest) == 8


def edited(**changes):
    return lambda state: json.dumps({**json.loads(state), **changes}).encode()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (edited(worker_count=3), "worker_count=3"),
        (edited(sampler="Other"), "sampler in the checkpoint"),
        (edited(data_source="Rows(11)"), "data_source in the checkpoint"),
        (edited(version=3), "version 3"),
        (edited(last_seen_indices={"0": 0, "1": 99}), "no place"),
        (edited(last_seen_indices={"0": 0.5, "1": 1}), "no place"),
        (edited(last_seen_indices={"0": 0}), "damaged"),
        (lambda state: state[:-5], "damaged"),
        (lambda state: b"7", "damaged"),
        (lambda state: iter(loader_of(Rows(10), Fan(), worker_count=2)).get_state(), "FlatMaps"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(change, message):
    loader = loader_of(Rows(10), worker_count=2, executor="thread")
    elements = iter(loader)
    next(elements)
    with pytest.raises(ValueError, match=message):
        elements.set_state(change(elements.get_state()))
    assert history(elements) == history(iter(loader))[1:]


def test_a_state_of_the_wrong_kind_or_count_is_named():
    state = iter(loader_of(Rows(10), Fan(), worker_count=2)).get_state()
    with pytest.raises(stoker.StateError, match="worker_count=2"):
        iter(loader_of(Rows(10), Fan(), worker_count="auto")).set_state(state)
    with pytest.raises(TypeError, match="bytes"):
        iter(loader_of(Rows(10))).set_state({})
    with pytest.raises(stoker.StateError, match="worker_count 2"):
        loader_of(Rows(10)).load_state_dict(loader_of(Rows(10), worker_count=2).state_dict())
    reseeded = DataLoader(data_source=Rows(10), sampler=grain.samplers.SequentialSampler(10, seed=1))
    with pytest.raises(stoker.StateError, match="seed"):
        reseeded.load_state_dict(loader_of(Rows(10)).state_dict())
    assert isinstance(iter(loader_of(Rows(1))), grain.DataLoaderIterator)


def test_orbax_checkpoints_go_both_ways_between_grain_and_stoker(tmp_path):
    script = """
        import os
        import grain
        import orbax.checkpoint as ocp
        from orbax.checkpoint import v1
        from tests.grain.pipelines import loader_of

        def ours():
            return iter(loader_of(range(9), worker_count="auto", executor="thread"))

        def theirs():
            return iter(loader_of(range(9), kind=grain.DataLoader))

        for name, saving, restoring in (("out", ours, theirs), ("in", theirs, ours)):
            saved, old, new = saving(), restoring(), restoring()
            assert [next(saved) for _ in range(4)] == [0, 1, 2, 3]
            with ocp.CheckpointManager(os.path.abspath(name)) as manager:
                manager.save(0, args=ocp.args.Composite(data=grain.checkpoint.CheckpointSave(saved)))
                manager.wait_until_finished()
                manager.restore(0, args=ocp.args.Composite(data=grain.checkpoint.CheckpointRestore(old)))
            v1.save_checkpointables(os.path.abspath(name + "_v1"), {"data": saved})
            v1.load_checkpointables(os.path.abspath(name + "_v1"), {"data": new})
            print(list(old), list(new))
        """
    done = run_script(tmp_path, script, env={"PYTHONPATH": IMPORT_PATH})
    assert done.stdout.splitlines() == ["[4, 5, 6, 7, 8] [4, 5, 6, 7, 8]"] * 2


def fails_when_called(records):
    next(records)
    raise OSError("no vocabulary")


def ignoring_errors(records):
    while True:
        try:
            yield next(records)
        except StopIteration:
            return
        except OSError:
            continue


@pytest.mark.parametrize("worker_count", [0, "auto", 2])
@pytest.mark.parametrize("later", [(), (ignoring_errors,)])
def test_a_callable_that_fails_as_it_is_called_raises_and_leaves_the_state_at_the_start(worker_count, later):
    with loader_of(Rows(9), fails_when_called, *later, worker_count=worker_count) as loader:
        iterator = iter(loader)
        before = iterator.get_state(), loader.state_dict()
        with pytest.raises(OSError, match="no vocabulary"):
            next(iterator)
        assert list(iterator) == []
        assert (iterator.get_state(), loader.state_dict()) == before
