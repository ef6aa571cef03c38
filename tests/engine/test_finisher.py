"""A run's last stage works while the consumer is away."""

import contextlib
import os
import signal
import threading
import time

import pytest

import stoker
from stoker.device.transfer import Transfer
from stoker.engine.dispatcher import Delivery
from stoker.engine.engine import Engine
from stoker.engine.job import Description, Job
from stoker.engine.options import Options
from stoker.engine.scheduler import AHEAD
from stoker.engine.task import Draw
from stoker.engine.worker.step import EndOfStream
from tests.support import wait_until, workers


class Loading(Job):
    def run(self, indices, step):
        time.sleep(0.005)
        return indices[0]


@pytest.fixture
def start():
    engine = Engine()
    yield lambda finish, tasks=None, **options: engine.run(
        Loading(),
        tasks or (Draw([number]) for number in range(12)),
        Options(**{"workers": 1, **options}),
        delivery=Delivery(transfer=Transfer(finish)),
    )
    engine.close()


@pytest.mark.parametrize("executor", ["process", "thread"])
def test_the_next_batches_are_loaded_and_copied_with_no_call_of_next(start, executor):
    copied = []
    run = start(lambda batch: copied.append(batch) or -batch, executor=executor)
    for number in range(12):
        wait_until(lambda number=number: len(copied) == min(12, number + AHEAD))
        assert next(run) == -number
    assert (copied, list(run)) == (list(range(12)), [])


def test_tasks_are_drawn_on_the_consumers_thread_alone(start):
    drawing, finishing = set(), set()
    tasks = (drawing.add(threading.current_thread()) or Draw([number]) for number in range(12))
    assert len(list(start(lambda _: finishing.add(threading.current_thread()), tasks))) == 12
    assert drawing == {threading.current_thread()} != finishing


def test_a_copy_that_fails_is_raised_in_its_batchs_place(start):
    run = start(lambda batch: 1 / (batch - 1))
    assert next(run) == -1
    with pytest.raises(ZeroDivisionError):
        next(run)
    assert next(run) == 1


def test_a_death_while_the_consumer_is_away_loses_nothing(start):
    run = start(lambda batch: batch)
    next(run)
    (worker,) = workers()
    os.kill(worker.pid, signal.SIGKILL)
    wait_until(lambda: not worker.is_running())
    with pytest.warns(stoker.StokerWarning, match="died"):
        assert list(run) == list(range(1, 12))


class Counting(Job):
    description = Description(streaming=True)

    def run(self, indices, step):
        if self.progress == 6:
            raise EndOfStream
        self.progress += 1
        return self.progress


def test_unordered_a_streams_end_does_not_overtake_its_batches_in_the_last_stage():
    delivery = Delivery(ordered=False, transfer=Transfer(lambda batch: time.sleep(0.02) or batch))
    with contextlib.closing(Engine()) as engine:
        assert sorted(engine.run(Counting(), None, Options(workers=2), delivery=delivery)) == sorted([*range(1, 7)] * 2)


@pytest.mark.timeout(20)
def test_kept_workers_are_replaced_after_a_death_in_an_abandoned_run():
    class Stuck(Job):
        def run(self, indices, step):
            time.sleep(indices[0])
            return indices[0]

    job, options, delivery = Stuck(), Options(workers=1), Delivery(transfer=Transfer(abs), keeps_workers=True)
    with contextlib.closing(Engine()) as engine:
        run = engine.run(job, iter([Draw([0]), Draw([300])]), options, delivery=delivery)
        next(run)
        (worker,) = workers()
        worker.kill()
        wait_until(lambda: run._dispatcher._finisher._left_over)
        with pytest.warns(stoker.StokerWarning, match="died"):
            assert list(engine.run(job, iter([Draw([0])]), options, delivery=delivery, after=run)) == [0]


def test_a_chore_is_done_by_the_thread_while_the_consumer_is_away(start):
    copying, threads = threading.Semaphore(1), []
    run = start(lambda batch: copying.acquire(timeout=20) and batch)
    assert next(run) == 0
    run.soon(lambda: threads.append(threading.current_thread().name))
    copying.release(12)
    assert wait_until(lambda: threads) == ["StokerFinisher"]
