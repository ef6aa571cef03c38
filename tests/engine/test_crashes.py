import ctypes
import os
import random
import signal
import sys
import time

import numpy as np
import pytest

import stoker
from stoker.engine.executors.process import exits
from stoker.errors import StokerWarning, WorkerCrashed
from stoker.system import proc
from tests.support import templates, wait_until, workers

pytestmark = pytest.mark.filterwarnings("ignore::stoker.errors.StokerWarning")


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def segfault():
    ctypes.string_at(0)


def hard_exit():
    os._exit(3)


def soft_exit():
    sys.exit(4)


def kill_template():
    os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(300)


DEATHS = [(kill, "SIGKILL"), (segfault, "SIGSEGV"), (hard_exit, "exit code 3"), (soft_exit, "exit code 4")]


class Trap:
    """Calls ``die`` at one sample, the first ``times`` times that any process gets there."""

    def __init__(self, folder=None, at=None, die=kill, times=1):
        self.folder, self.at, self.die, self.times = folder, at, die, times

    def __call__(self, index):
        if index == self.at and (sprung := self.sprung()) < self.times:
            (self.folder / f"sprung {sprung}").touch()
            self.die()

    def sprung(self):
        return len(list(self.folder.glob("sprung *")))


class Noisy:
    def __init__(self, trap, length=40):
        self.trap, self.length = trap, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.trap(index)
        return np.array([index, random.random(), np.random.rand()])


class Batched(Noisy):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class OwnGenerator(Noisy):
    def __init__(self, trap):
        super().__init__(trap)
        self.rng = np.random.default_rng(1)

    def __getitem__(self, index):
        return np.append(super().__getitem__(index), self.rng.random())


class Iterable:
    def __init__(self, trap):
        self.trap = trap

    def __iter__(self):
        for index in range(40):
            self.trap(index)
            yield np.array([index, random.random(), np.random.rand()])


class Stateful(Iterable):
    position = 0

    def __iter__(self):
        while self.position < 40:
            self.trap(self.position)
            self.position += 1
            yield np.array([self.position, random.random(), np.random.rand()])
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def read(source, epochs=1, **options):
    with stoker.Loader(source, 4, **{"workers": 2, **options}) as loader:
        return [batch.tobytes() for _ in range(epochs) for batch in loader]


@pytest.mark.parametrize(("die", "cause"), DEATHS)
def test_a_death_leaves_the_stream_unchanged_and_warns_once(tmp_path, die, cause):
    with pytest.warns(StokerWarning) as caught:
        batches = read(Noisy(Trap(tmp_path, 13, die, times=2)))
    assert batches == read(Noisy(Trap()))
    [text] = [str(each.message) for each in caught if each.category is StokerWarning]
    assert f"died ({cause}) while it was loading sample 13" in text


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (Noisy, {"start": "clean"}),
        (Noisy, {"seeding": "worker"}),
        (Noisy, {"workers": "auto"}),
        (Batched, {}),
        (OwnGenerator, {}),
        (Iterable, {}),
        (Iterable, {"seeding": "worker"}),
        (Stateful, {}),
    ],
)
@pytest.mark.parametrize("at", [0, 39])
def test_every_kind_of_worker_is_restored_exactly(tmp_path, source, options, at):
    trap = Trap(tmp_path, at, times=2)
    assert read(source(trap), **options) == read(source(Trap()), **{**options, "start": "fork"})
    assert trap.sprung() == 2


@pytest.mark.parametrize("source", [Noisy, OwnGenerator, Iterable, Stateful])
@pytest.mark.parametrize("seeding", ["batch", "worker"])
@pytest.mark.parametrize("after", [10, 13])
def test_persistent_workers_keep_what_earlier_epochs_left_in_them(source, seeding, after):
    options = {"workers": 2, "persistent_workers": True, "seeding": seeding}
    batches = []
    with stoker.Loader(source(Trap()), 4, **options) as loader:
        for _ in range(3):
            for batch in loader:
                batches.append(batch.tobytes())
                if len(batches) == after:
                    for worker in workers():
                        worker.kill()
        assert loader.report().deaths
    assert batches == read(source(Trap()), 3, **options)


@pytest.mark.parametrize(("source", "replayed"), [(Iterable, True), (Stateful, False)])
def test_only_a_stream_without_a_state_is_replayed(tmp_path, source, replayed):
    with pytest.warns(StokerWarning, match="died") as caught:
        read(source(Trap(tmp_path, 21)))
    assert any("replayed" in str(each.message) for each in caught) == replayed


@pytest.mark.parametrize(("die", "cause"), DEATHS)
@pytest.mark.parametrize("source", [Noisy, Batched])
def test_a_deadly_sample_is_named_with_the_cause_and_stack(tmp_path, source, die, cause):
    with pytest.raises(WorkerCrashed) as caught:
        read(source(Trap(tmp_path, 13, die, times=99)))
    text = str(caught.value)
    assert text.startswith(f"sample 13 killed its worker 3 times ({cause}).")
    assert "dataset[13]" in text
    assert "fork" not in text
    assert die is kill or ("in __getitem__" in text and f"in {die.__name__}" in text)


@pytest.mark.parametrize("retries", [0, 1, 4])
def test_a_deadly_task_fails_in_its_place_after_its_retries(tmp_path, retries):
    trap = Trap(tmp_path, 13, times=99)
    batches = iter(stoker.Loader(Noisy(trap), 4, workers=2, retries=retries))
    assert [next(batches)[0, 0] for _ in range(3)] == [0, 4, 8]
    with pytest.raises(WorkerCrashed, match="sample 13"):
        next(batches)
    assert [batch[0, 0] for batch in batches] == list(range(16, 40, 4))
    assert trap.sprung() == retries + 1


def test_a_deadly_sample_of_a_stream_is_named(tmp_path):
    with pytest.raises(WorkerCrashed, match="sample 21 of the iterator killed its worker 3 times"):
        read(Iterable(Trap(tmp_path, 21, times=99)))


def test_a_deadly_collate_names_the_batch():
    with pytest.raises(WorkerCrashed, match=r"the batch of samples \[0, 1, 2, 3\] killed its worker"):
        read(Noisy(Trap()), collate=lambda _: kill(), on_error="skip")


def test_a_death_is_noticed_though_the_workers_child_holds_its_channel(tmp_path):
    def fork_and_die():
        if os.fork() == 0:
            time.sleep(300)
        kill()

    assert read(Noisy(Trap(tmp_path, 13, fork_and_die))) == read(Noisy(Trap()))


@pytest.fixture
def vmstat(tmp_path, monkeypatch):
    path = tmp_path / "vmstat"
    path.write_text("oom_kill 7\n")
    monkeypatch.setattr(proc, "VMSTAT", str(path))
    return path


def test_a_kill_for_memory_is_named_as_such(tmp_path, vmstat):
    def run_out():
        vmstat.write_text("oom_kill 8\n")
        kill()

    with pytest.raises(WorkerCrashed, match=r"(?s)ran out of memory.*memory_limit"):
        read(Noisy(Trap(tmp_path, 13, run_out)), retries=0)


def test_each_kill_for_memory_explains_one_sigkill(vmstat):
    kills = exits.OomKills()
    vmstat.write_text("oom_kill 9\n")
    causes = [exits.cause_of(-number, kills) for number in (signal.SIGSEGV, *[signal.SIGKILL] * 3)]
    assert causes == ["SIGSEGV", exits.OUT_OF_MEMORY, exits.OUT_OF_MEMORY, "SIGKILL"]


def test_an_old_kill_for_memory_explains_nothing(vmstat, monkeypatch):
    monkeypatch.setattr(exits, "OOM_LOOK_SECONDS", 0)
    monkeypatch.setattr(exits, "OOM_SECONDS", 0)
    kills = exits.OomKills()
    vmstat.write_text("oom_kill 8\n")
    kills.keep_up()
    assert exits.cause_of(-signal.SIGKILL, kills) == "SIGKILL"


@pytest.mark.parametrize("source", [Noisy, OwnGenerator, Iterable, Stateful])
def test_the_stream_outlives_its_template(tmp_path, source):
    with pytest.warns(StokerWarning, match="The process that starts the workers died"):
        batches = read(source(Trap(tmp_path, 21, kill_template)))
    assert batches == read(source(Trap()))


@pytest.mark.parametrize("options", [{"persistent_workers": True}, {"start": "clean"}])
def test_a_template_that_dies_between_epochs_is_replaced(options):
    with stoker.Loader(Noisy(Trap()), 4, workers=2, **options) as loader:
        batches = [batch.tobytes() for batch in loader]
        [template] = templates()
        template.kill()
        wait_until(lambda: template.status() == "zombie")
        batches += [batch.tobytes() for batch in loader]
    assert batches == read(Noisy(Trap()), 2)


def test_a_template_that_keeps_dying_fails_clearly():
    with pytest.raises(WorkerCrashed, match="The process that starts the workers died 3 times in a row"):
        read(Noisy(lambda _: kill_template()), workers=1)


def test_workers_that_die_as_they_start_fail_clearly():
    from stoker.torch import DataLoader

    loader = DataLoader(list(range(8)), num_workers=1, worker_init_fn=lambda _: segfault())
    with pytest.raises(WorkerCrashed, match=r"(?s)died 3 times as it started \(SIGSEGV\).*in segfault"):
        list(loader)


@pytest.mark.parametrize("stateful", [False, True])
def test_one_of_several_torch_streams_is_restored_in_its_turn(tmp_path, stateful):
    import torch

    from stoker.torch import DataLoader

    class Sharded(Stateful if stateful else Iterable, torch.utils.data.IterableDataset):
        def __iter__(self):
            worker = torch.utils.data.get_worker_info().id
            return (np.append(sample, [worker, torch.rand(()).item()]) for sample in super().__iter__())

    def batches(trap):
        loader = DataLoader(Sharded(trap), 4, num_workers=3, generator=torch.Generator().manual_seed(0))
        return [batch.tolist() for batch in loader]

    trap = Trap(tmp_path, 21, times=2)
    assert batches(trap) == batches(Trap())
    assert trap.sprung() == 2


def test_a_large_pool_that_dies_at_once_comes_back_whole():
    with stoker.Loader(Noisy(Trap(), 400), 4, workers=20, seeding="worker", persistent_workers=True) as loader:
        assert len(list(loader)) == 100
        for worker in workers():
            worker.kill()
        assert [batch[0, 0] for batch in loader] == list(range(0, 400, 4))
        assert (len(workers()), loader.report().deaths) == (20, 20)
