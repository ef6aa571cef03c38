"""States that are taken, or loaded, in unusual places."""

import copy
import multiprocessing
import pickle
import signal
import time

import pytest

import stoker
import stoker.torch

FRONT_DOORS = {
    "Loader": lambda rows, workers, **options: stoker.Loader(rows, 1, workers=workers, **options),
    "torch": lambda rows, workers, **options: stoker.torch.DataLoader(rows, 1, num_workers=workers, **options),
}


@pytest.fixture(params=FRONT_DOORS)
def make(request):
    return FRONT_DOORS[request.param]


class Rows:
    def __init__(self, length=10, seconds=0.0):
        self.length, self.seconds = length, seconds

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return index


class Tally(Rows):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return 100 * self.reads + index

    def state_dict(self):
        return {"reads": self.reads}

    def load_state_dict(self, state):
        self.reads = state["reads"]


def values(batches):
    return [int(batch[0]) for batch in batches]


def rest(loader, state):
    loader.load_state_dict(state)
    return values(loader)


@pytest.mark.parametrize("workers", [1, 3, "auto"])
def test_a_datasets_own_state_is_restored_on_threads(make, workers):
    with make(Tally(), workers, executor="thread") as loader:
        batches = iter(loader)
        seen = values([next(batches) for _ in range(4)])
        state = loader.state_dict()
    assert seen + rest(make(Tally(), workers, executor="thread"), state) == [101 * at + 100 for at in range(10)]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_forked_checkpoint_writer_gets_the_state_at_the_fork(make, workers):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    with ours, theirs, make(Rows(), workers) as loader:
        batches = iter(loader)
        next(batches), next(batches)
        writer = context.Process(target=lambda: theirs.send(loader.state_dict()))
        writer.start()
        state = ours.recv()
        writer.join()
        assert values(batches) == list(range(2, 10))
    assert rest(make(Rows(), workers), state) == list(range(2, 10))


def test_a_copy_of_a_loader_has_the_state_at_the_copy(make):
    with make(Rows(), 1) as loader:
        batches = iter(loader)
        next(batches)
        twin = copy.copy(loader)
        next(batches)
    assert rest(make(Rows(), 0), twin.state_dict()) == list(range(1, 10))


@pytest.mark.timeout(120, method="thread")  # The usual method needs the alarm signal itself.
@pytest.mark.parametrize("options", [{"workers": 0}, {"workers": 2}, {"workers": 2, "executor": "thread"}])
def test_a_signal_handler_never_counts_a_batch_that_next_is_still_working_on(make, options):
    seen, taken = [], []

    def checkpoint(_number, frame):
        while frame is not None and frame.f_code.co_name != "__next__":
            frame = frame.f_back
        if frame is not None and seen:
            taken.append((len(seen), loader.state_dict()))
        signal.setitimer(signal.ITIMER_REAL, 0.0001)

    previous = signal.signal(signal.SIGALRM, checkpoint)
    try:
        with make(Rows(1500, 1e-5), **options) as loader:
            batches = iter(loader)
            signal.setitimer(signal.ITIMER_REAL, 0.0001)
            for batch in batches:
                seen.append(batch)
    finally:
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert len(taken) > 30
    for count, state in taken[:: len(taken) // 30]:
        resumed = make(Rows(1500), 0)
        resumed.load_state_dict(state)
        assert count == 1500 or values([next(iter(resumed))]) == [count]


def test_an_iterator_tells_whether_it_is_closed(make):
    with make(Rows(), 1) as loader:
        batches = iter(loader)
        assert not batches.closed
    assert batches.closed


class OddSampler:
    def __iter__(self):
        return iter(range(10))

    def state_dict(self):
        return {"key": lambda: 0}

    def load_state_dict(self, state):
        pass


def test_a_used_loader_pickles_even_if_its_samplers_state_does_not():
    loader = stoker.torch.DataLoader(Rows(), sampler=OddSampler(), num_workers=0)
    next(iter(loader))
    assert values(pickle.loads(pickle.dumps(loader))) == list(range(10))


def test_a_subclass_may_have_a_session_of_its_own():
    class Fetching(stoker.torch.DataLoader):
        def __init__(self):
            super().__init__(Rows(), num_workers=0)
            self._session = "the user's"

    loader = Fetching()
    next(iter(loader))
    assert (rest(loader, loader.state_dict()), loader._session) == (list(range(1, 10)), "the user's")
