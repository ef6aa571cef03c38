"""No test here starts a process or sleeps."""

import collections
import itertools
import random

import pytest

from stoker import LoaderTimeout, StokerWarning, WorkerCrashed
from stoker.engine.assignment import Assignment, Rule
from stoker.engine.counters import Counters
from stoker.engine.dispatcher import Delivery
from stoker.engine.engine import Origin
from stoker.engine.job import Description, Job
from stoker.engine.options import Options
from stoker.engine.pacing import Pacing
from stoker.engine.position import Position
from stoker.engine.protocol import Cancel, Died, Done, Finished, Offer, Resize, Start, Stop
from stoker.engine.random import seeds
from stoker.engine.scheduler import AHEAD, RunPlan, Scheduler
from stoker.engine.task import Draw, Kind, Outcome, RunKey
from tests.engine.simulation import FakeClock, FakeExecutor, SimulatedEngine

pytestmark = pytest.mark.filterwarnings("ignore:Worker .* died")


def begin(scheduler, rule=Rule.ANY, workers=2, tasks=4, *, finishes=False):
    plan = RunPlan(RunKey(), Assignment(rule, workers), seeds.roots_of(0), {})
    scheduler.begin(plan, Position(), Pacing(4, 1 << 30, strict=False), ordered=True, finishes=finishes)
    scheduler.handle(Resize(workers, 1, 4, 1 << 30), 0.0)
    for number in range(tasks):
        scheduler.add(Draw([number]))
    return scheduler


def started(*arguments, **keywords):
    return begin(Scheduler(Options(), Counters()), *arguments, **keywords)


def offers(scheduler):
    scheduler.dispatch(None)
    return {each.work.number: each for each in scheduler.commands() if isinstance(each, Offer)}


def finish(scheduler, offer, value=None):
    scheduler.handle(Done(offer.worker, offer.ticket, Outcome(Kind.BATCH, value)), 0.0)


def test_results_are_taken_in_the_order_of_their_tasks():
    scheduler = started()
    offered = offers(scheduler)
    finish(scheduler, offered[1])
    assert scheduler.take() is None
    finish(scheduler, offered[0])
    assert [task.number for task in iter(scheduler.take, None)] == [0, 1]


def test_assigned_tasks_go_to_their_workers_in_turn():
    scheduler = started(Rule.IN_TURN, workers=3)
    assert [scheduler.roster.workers[offer.worker].index for offer in offers(scheduler).values()] == [0, 1, 2, 0]


def test_a_dead_worker_is_replaced_in_its_place_and_only_its_tasks_run_again():
    scheduler = started(Rule.IN_TURN)
    first = offers(scheduler)[0]
    scheduler.handle(Died(first.worker, first.ticket, 0, "SIGKILL", "", ""), 1.0)
    stop, start = scheduler.commands()
    assert (type(stop), stop.worker, type(start), start.setup.index) == (Stop, first.worker, Start, 0)
    again = offers(scheduler)
    assert {number: offer.worker for number, offer in again.items()} == {0: start.worker, 2: start.worker}
    assert (again[0].begin is not None, again[2].begin is not None) == (True, False)


def test_a_worker_that_is_to_go_finishes_its_tasks_first():
    scheduler = started()
    offered = offers(scheduler)
    scheduler.handle(Resize(1, 1, 4, 1 << 30), 0.0)
    finish(scheduler, offered[1])
    assert scheduler.commands() == []
    finish(scheduler, offered[3])
    assert scheduler.commands() == [Stop(offered[3].worker, kill=False)]


def test_a_cancelled_tasks_result_is_not_taken_for_the_next_runs():
    scheduler = started(workers=1, tasks=1)
    old = offers(scheduler)[0]
    scheduler.cancel(0.0)
    assert scheduler.commands() == [Cancel(old.worker, old.ticket)]
    begin(scheduler, workers=1, tasks=1)
    finish(scheduler, old, "old")
    assert scheduler.take() is None
    finish(scheduler, offers(scheduler)[0], "new")
    assert scheduler.take().outcome.value == "new"


def test_the_last_stage_works_only_a_few_batches_ahead_and_none_is_taken_before_it():
    scheduler = started(finishes=True)
    for offer in offers(scheduler).values():
        finish(scheduler, offer)
    assert scheduler.take() is None
    for number in range(AHEAD):
        task = scheduler.unfinished()
        scheduler.handle(Finished(task, f"copy {number}", failed=False), 0.0)
    assert scheduler.unfinished() is None
    assert scheduler.take().outcome.value == "copy 0"
    assert scheduler.unfinished().number == AHEAD


def job_of(**description):
    job = Job()
    job.description = Description(**description)
    return job


def draws(count, first=0):
    return (Draw([number], number) for number in range(first, count))


def test_a_slow_task_holds_up_no_other_worker():
    executor = FakeExecutor(FakeClock(), seconds=lambda indices: 3.0 if indices == [5] else 0.01)
    run = SimulatedEngine(executor).run(job_of(), draws(600), Options(workers=4))
    assert list(run) == [(0, [number]) for number in range(600)]
    assert executor.clock.time < 3.2
    assert executor.closed


def test_a_task_that_keeps_killing_its_worker_fails_alone():
    executor = FakeExecutor(FakeClock(), dies=lambda indices: indices == [3])
    run = SimulatedEngine(executor).run(job_of(), draws(8), Options(workers=2, retries=2))
    assert [indices for _, indices in itertools.islice(run, 3)] == [[0], [1], [2]]
    with pytest.raises(WorkerCrashed, match="sample 3 killed its worker 3 times"):
        next(run)
    assert [indices for _, indices in run] == [[4], [5], [6], [7]]
    assert executor.happened["died"] == 3


def test_a_task_that_hangs_is_warned_of_then_timed_out_and_the_rest_come():
    executor = FakeExecutor(FakeClock(), seconds=lambda indices: 1e9 if indices == [2] else 0.01)
    run = SimulatedEngine(executor).run(job_of(), draws(6), Options(workers=2, timeout=60))
    next(run), next(run)
    with pytest.warns(StokerWarning, match="has been loading sample 2"), pytest.raises(LoaderTimeout):
        next(run)
    assert executor.clock.time == pytest.approx(60, abs=0.2)
    assert [indices for _, indices in run] == [[3], [4], [5]]
    assert executor.happened["killed"] == 1


def storm(seed, **keywords):
    """Uneven tasks, deaths, lost pools, and a tuner that resizes and replaces at random."""
    chance = random.Random(seed)

    def decide(run):
        return chance.randint(1, 6), tuple(worker.id for worker in run.workers if chance.random() < 0.1)

    executor = FakeExecutor(
        FakeClock(),
        seconds=lambda _: chance.choice([0.0, 0.001, 0.02, 0.02, 0.02, 0.3, 4.0]),
        dies=lambda _: chance.random() < 0.05,
        losses=0.01,
        seed=seed,
        **keywords,
    )
    return chance, executor, SimulatedEngine(executor, decide)


def consume(run, count, chance, clock):
    batches = []
    for batch in itertools.islice(run, count):
        batches.append(batch)
        clock.sleep(chance.choice([0.0, 0.0, 0.01, 0.5]))
    return batches


STORMY = Options(workers="auto", retries=20)


@pytest.mark.parametrize("ordered", [True, False])
def test_no_batch_is_lost_repeated_or_stale_through_deaths_resizes_and_cancellations(ordered):
    happened = collections.Counter()
    for seed in range(100):
        chance, executor, engine = storm(seed)
        run, delivery = None, Delivery(ordered=ordered, draws_freely=seed % 2 == 0, keeps_workers=True)
        for number in range(4):
            run = engine.run(job_of(), draws(40), STORMY, Origin(RunKey(number)), delivery, run)
            wanted = chance.choice([None, chance.randrange(40)])
            batches = consume(run, wanted, chance, executor.clock)
            everything = [(number, [each]) for each in range(40)]
            if ordered:
                assert batches == everything[:wanted], seed
            else:
                assert sorted(batches) == [each for each in everything if wanted is None or each in batches], seed
        engine.close()
        assert executor.closed
        happened += executor.happened
    assert all(happened[each] >= 20 for each in ("died", "lost", "retired", "killed", "cancelled")), happened


def in_two_parts(seed, job, tasks, **keywords):
    """The batches of a run that is dropped somewhere, and of another engine's that goes on from its position."""
    batches, origin = [], Origin(workers=3)
    for part in range(2):
        chance, executor, engine = storm(2 * seed + part, **keywords)
        run = engine.run(job, tasks(origin.position.number), STORMY, origin)
        batches += consume(run, None if part else chance.randrange(30), chance, executor.clock)
        origin = origin._replace(position=run.position)
        engine.close()
    return batches


def test_workers_with_a_state_give_the_same_batches_through_faults_and_a_resume():
    expected = [(0, [number], number % 3, number // 3) for number in range(40)]
    for seed in range(100):
        assert in_two_parts(seed, job_of(stateful=True), lambda first: draws(40, first)) == expected, seed


def test_streams_of_unequal_lengths_are_taken_in_turn_through_faults_and_a_resume():
    for seed in range(100):
        lengths = random.Random(seed).choices(range(20), k=3)
        expected = [(0, None, worker, at) for at in range(20) for worker in range(3) if at < lengths[worker]]
        assert in_two_parts(seed, job_of(streaming=True), lambda _: None, lengths=lengths) == expected, seed


def test_workers_that_were_handed_over_go_if_the_next_run_is_interrupted_as_it_is_made(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    executor, delivery = FakeExecutor(FakeClock()), Delivery(keeps_workers=True)
    engine = SimulatedEngine(executor)
    run = engine.run(job_of(), draws(4), Options(workers=2), delivery=delivery)
    assert (len(list(run)), executor.closed) == (4, False)
    monkeypatch.setattr("stoker.engine.engine.Dispatcher", interrupt)
    with pytest.raises(KeyboardInterrupt):
        engine.run(job_of(), draws(4), Options(workers=2), delivery=delivery, after=run)
    assert executor.closed
