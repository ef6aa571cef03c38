import inspect
import itertools
import os
import random
import signal
import threading
import time

import grain
import numpy as np
import pytest

import stoker
from stoker.grain import DataLoader
from tests.grain.pipelines import SERIAL, Apply, Fan, Jitter, Keep, Pack, Rows, Thin, history, loader_of, plain
from tests.support import descendants, run_script, wait_until, workers

Batch = grain.transforms.Batch


def test_it_takes_every_argument_of_grains_with_the_same_default():
    ours = inspect.signature(DataLoader).parameters
    for name, theirs in inspect.signature(grain.DataLoader).parameters.items():
        assert (ours[name].default, ours[name].kind) == (theirs.default, theirs.kind)
    options = loader_of([0], worker_count=None, worker_buffer_size=3).multiprocessing_options
    assert options == grain.MultiprocessingOptions(os.cpu_count(), 3)


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"worker_count": -1}, ValueError, "worker_count"),
        ({"worker_count": "many"}, ValueError, "worker_count"),
        ({"worker_buffer_size": -1}, ValueError, "worker_buffer_size"),
        ({"workers": 2}, TypeError, "worker_count"),
        ({"on_error": "ignore"}, ValueError, "on_error"),
        ({"timeout": 5}, ValueError, "needs workers"),
        ({"operations": [Batch(0)]}, ValueError, r"operations\[0\].batch_size"),
        ({"operations": [Batch(1), Fan]}, TypeError, r"operations\[1\] is the class Fan"),
        ({"operations": [3]}, TypeError, "is a int"),
        ({"data_source": iter([])}, TypeError, "data_source must have __getitem__"),
        ({"sampler": [grain.RecordMetadata(0, 0)]}, ValueError, "No shard options"),
        ({"shard_options": (0, 2)}, TypeError, "ShardOptions"),
    ],
)
def test_a_bad_argument_is_named_at_construction(arguments, kind, message):
    with pytest.raises(kind, match=message):
        DataLoader(**{"data_source": [0], "sampler": grain.samplers.SequentialSampler(1), **arguments})


@pytest.mark.parametrize("function", [lambda x: x + 1, lambda x: 5, lambda records: (each.data for each in records)])
def test_a_function_of_one_element_is_told_to_be_a_map(function):
    with pytest.raises(TypeError, match=r"subclass grain\.transforms\.Map"):
        list(loader_of(range(3), function))


def test_deprecated_operations_and_none_are_passed_on_as_in_grain():
    import grain.python as old

    operations = [old.FilterOperation(bool), old.MapOperation(lambda x: [x, None]), old.BatchOperation(2)]
    for steps in (operations, [Apply(lambda _: None)]):
        expected = plain(list(loader_of(range(9), *steps, kind=grain.DataLoader)))
        assert plain(list(loader_of(range(9), *steps, worker_count="auto"))) == expected


@pytest.mark.parametrize("rest", [[], [Keep(bool), Batch(1), Batch(1)], [lambda records: records]], ids=len)
def test_auto_runs_the_leading_operations_on_several_workers(rest):
    def pid_after_a_nap(_):
        time.sleep(0.02)
        return os.getpid()

    pids = set()
    for element in loader_of(range(3000), Apply(pid_after_a_nap), *rest, worker_count="auto"):
        pids.add(int(np.sum(element)))
        if len(pids) > 1:
            break
    assert len(pids - {os.getpid()}) == 2


def test_auto_gives_the_draws_of_no_workers_to_a_map_or_a_source_that_holds_a_generator():
    class Noisy(list):
        def __getitem__(self, key):
            return key + self.rng.random()

    def elements(in_source, count):
        source, rng = Noisy(range(99)), np.random.default_rng(0)
        source.rng = rng
        parts = (source,) if in_source else (range(99), Apply(lambda x: x + rng.random()))
        with loader_of(*parts, worker_count=count, read_options=SERIAL) as loader:
            return list(loader), loader.report().advice

    for in_source in (False, True):
        assert elements(in_source, "auto")[0] == elements(in_source, 0)[0]
    assert "operations[0] (Apply)" in elements(False, "auto")[1][0]


def test_workers_and_passes_draw_different_global_random_numbers_and_a_new_run_the_same():
    runs = [loader_of(range(40), Apply(lambda _: (random.random(), np.random.rand())), worker_count=2) for _ in "ab"]
    first, second = list(runs[0]), list(runs[0])
    assert len({number for pair in first + second for number in pair}) == 160
    assert list(runs[1]) == first


@pytest.mark.parametrize(
    "options", [{"worker_count": 1}, {"worker_count": "auto"}, {"worker_count": 1, "executor": "thread"}]
)
def test_elements_that_were_written_to_one_buffer_arrive_apart(options):
    small, large, words = np.zeros(2), np.zeros(5000), bytearray(1)

    def overwrite(at):
        small[:], large[:], words[0] = at, at, at
        return {"small": small, "rest": [large, words]}

    elements = list(loader_of(range(200), Apply(overwrite), **options))
    assert [(each["small"][0], each["rest"][0][0], each["rest"][1][0]) for each in elements] == [
        (at,) * 3 for at in range(200)
    ]


def fail_at(*keys):
    def check(element):
        if element in keys:
            raise KeyError(f"bad {element}")
        return element

    return Apply(check)


@pytest.mark.parametrize("count", [1, 3, "auto"])
def test_an_exception_comes_at_its_place_with_its_record_and_ends_the_iterator_without_moving_its_state(count):
    elements = iter(loader_of(range(500), fail_at(300), worker_count=count))
    assert list(itertools.islice(elements, 300)) == list(range(300))
    state = elements.get_state()
    with pytest.raises(KeyError, match=r"(?s)sample 300.*in check.*bad 300"):
        next(elements)
    assert (list(elements), elements.get_state(), descendants()) == ([], state, [])


def test_without_workers_the_iterator_goes_on_after_an_exception_as_grains_does():
    def outcomes(kind):
        elements, seen = iter(loader_of(range(9), fail_at(3), Batch(2), kind=kind)), []
        for _ in range(5):
            try:
                seen.append(next(elements).tolist())
            except KeyError:
                seen.append("error")
        return seen

    assert outcomes(DataLoader) == outcomes(grain.DataLoader) == [[0, 1], "error", [4, 5], [6, 7], [8]]


@pytest.mark.parametrize("count", [0, 1])
def test_a_stray_stop_iteration_does_not_end_the_data_quietly(count):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(loader_of(range(3), Apply(lambda _: next(iter(()))), worker_count=count))


def test_a_batch_that_cannot_be_stacked_names_its_records():
    with pytest.raises(ValueError, match=r"collating samples \[0, 1\]"):
        list(loader_of([np.ones(2), np.ones(3)], Batch(2), worker_count=1))


@pytest.mark.parametrize("count", [0, 2, "auto"])
def test_a_skipped_record_acts_as_if_filtered_and_is_reported(count):
    early, late = Keep(lambda x: x not in (7, 150)), Keep(lambda x: x != 90)
    expected = plain(list(loader_of(range(200), early, iter, late, Batch(4), worker_count=count, executor="thread")))
    loader = loader_of(range(200), fail_at(7, 150), iter, fail_at(90), Batch(4), worker_count=count, on_error="skip")
    with pytest.warns(stoker.StokerWarning, match="Skipped sample"):
        assert plain(list(loader)) == expected
    report = loader.report()
    assert sorted(int(each["sample"]) for each in report.skipped) == [7, 90, 150]
    assert report.batches == len(expected)
    assert report.to_html()


@pytest.mark.filterwarnings("ignore:Skipped sample")
@pytest.mark.parametrize("count", [0, 1, "auto"])
@pytest.mark.parametrize("epochs", [1, None])
def test_skipping_stops_when_everything_fails(count, epochs):
    sampler = grain.samplers.IndexSampler(5, num_epochs=epochs)
    loader = DataLoader(
        data_source=[1] * 5, sampler=sampler, operations=[fail_at(1)], worker_count=count, on_error="skip"
    )
    with pytest.raises(stoker.TooManyFailures):
        list(loader)


@pytest.mark.filterwarnings("ignore::stoker.StokerWarning")
@pytest.mark.parametrize("count", [2, "auto"])
@pytest.mark.parametrize(
    "steps", [[Jitter(), Batch(3)], [Pack(), Batch(2)], [Fan(), Thin(3), Fan(), Batch(3)]], ids=len
)
def test_killed_workers_change_no_element_and_no_state(count, steps, tmp_path):
    def die_once(element):
        if element["id"] % 100 == 50 and not (mark := tmp_path / str(element["id"])).exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return element

    expected = history(iter(loader_of(Rows(300), *steps, worker_count=count, executor="thread")))
    with loader_of(Rows(300), Apply(die_once), *steps, worker_count=count, retries=5) as loader:
        assert history(iter(loader)) == expected
        assert loader.report().deaths == 3


@pytest.mark.filterwarnings("ignore::stoker.StokerWarning")
@pytest.mark.parametrize("count", [2, "auto"])
def test_a_record_that_kills_its_worker_is_named_by_its_key_or_skipped(count):
    sampler = grain.samplers.IndexSampler(300, shuffle=True, num_epochs=1, seed=0)
    crash = Apply(lambda key: os.kill(os.getpid(), signal.SIGKILL) if key == 77 else key)
    arguments = {"data_source": range(300), "sampler": sampler, "operations": [crash], "worker_count": count}
    with pytest.raises(stoker.WorkerCrashed, match="sample 77 killed"):
        list(DataLoader(**arguments))
    assert sorted(DataLoader(**arguments, on_error="skip")) == [key for key in range(300) if key != 77]


class Meeting:
    """A slow source in which record 20 waits for record 23."""

    def __init__(self):
        self.met = threading.Event()

    def __len__(self):
        return 40

    def __getitem__(self, key):
        time.sleep(0.001)
        if key == 23:
            self.met.set()
        return key if key != 20 or self.met.wait(20) else None


@pytest.mark.parametrize("options", [{"worker_count": 0}, {"worker_count": 1}, {"worker_count": "auto"}], ids=str)
def test_a_slow_source_is_read_on_threads(options):
    assert [batch.tolist() for batch in loader_of(Meeting(), Batch(40), **options)] == [list(range(40))]


def test_workers_are_not_forked_from_array_records_thread_pool(tmp_path):
    script = """
        from array_record.python.array_record_data_source import ArrayRecordDataSource
        from array_record.python.array_record_module import ArrayRecordWriter
        import stoker

        def load(source):
            with stoker.Loader(source, None, workers=2, retries=0) as loader:
                print(list(loader) == list(source), loader.report().start)

        load(range(3))
        writer = ArrayRecordWriter("records", "group_size:1")
        for number in range(3000):
            writer.write(b"%d" % number * 50)
        writer.close()
        load(ArrayRecordDataSource("records"))
        """
    done = run_script(tmp_path, script, env={"OPENBLAS_NUM_THREADS": "1"})
    assert done.stdout.splitlines() == ["True fork", "True clean"]


class Connecting(grain.transforms.Map):
    """It connects at first use, and leaves the connection out of its pickle."""

    opened_by = None

    def __getstate__(self):
        return {**vars(self), "opened_by": None}

    def __len__(self):
        return 4

    def __getitem__(self, _):
        return self.map(True)

    def map(self, so_far):
        self.opened_by = self.opened_by or os.getpid()
        return so_far and self.opened_by == os.getpid()


@pytest.mark.parametrize("count", [2, "auto"])
def test_a_forked_worker_does_not_use_a_connection_that_getstate_leaves_out(count):
    source, operation = Connecting(), Connecting()
    assert operation.map(source[0])
    assert list(loader_of(source, operation, worker_count=count, start="fork")) == [True] * 4


def test_read_options_can_forbid_threads():
    class Slow(list):
        def __getitem__(self, key):
            time.sleep(0.001)
            return threading.get_ident()

    assert set(loader_of(Slow(range(20)), read_options=SERIAL)) == {threading.get_ident()}


def test_without_workers_no_operation_runs_ahead():
    seen = []
    elements = iter(loader_of(range(99), Apply(seen.append)))
    list(itertools.islice(elements, 50))
    assert seen == list(range(50))


def test_start_prefetch_makes_worker_buffer_size_elements_ahead_and_no_worker_starts_before(tmp_path):
    touch = Apply(lambda at: (tmp_path / str(at)).touch())
    elements = iter(loader_of(range(99), touch, worker_count=2, worker_buffer_size=5))
    assert descendants() == []
    elements.start_prefetch()
    elements.start_prefetch()
    wait_until(lambda: len(os.listdir(tmp_path)) >= 10)
    assert len(workers()) == 2
    assert len(os.listdir(tmp_path)) <= 12


@pytest.mark.parametrize("count", [0, 2])
def test_after_an_interrupt_or_close_the_iterator_goes_on_with_nothing_lost(count):
    trainer, interrupts = os.getpid(), [5]

    def interrupt(at):
        if os.getpid() == trainer and at in interrupts:
            interrupts.clear()
            raise KeyboardInterrupt
        return at

    loader = loader_of(range(16), Apply(interrupt), Batch(4), worker_count=count)
    elements = iter(loader)
    got = [next(elements)]
    if count:
        loader.close()
        assert descendants() == []
    else:
        with pytest.raises(KeyboardInterrupt):
            next(elements)
    assert plain([*got, *elements]) == plain(list(loader))


def test_an_element_that_takes_too_long_times_out():
    loader = loader_of(range(3), Apply(lambda at: time.sleep(60 * at)), worker_count=1, timeout=1)
    with pytest.raises(stoker.LoaderTimeout):
        list(loader)


def test_what_cannot_be_pickled_for_a_clean_start_is_named():
    lock = threading.Lock()
    with pytest.raises(stoker.NotPicklable, match=r"operations\[0\].function's variable lock"):
        next(iter(loader_of([0], Apply(lambda _: lock), worker_count=1, start="clean")))
