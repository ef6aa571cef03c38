"""The real engine over workers that exist only on paper, and a clock that moves only when the engine waits."""

import collections
import random
from dataclasses import dataclass, field

from stoker.engine.engine import Engine
from stoker.engine.executors.base import Executor, Status
from stoker.engine.pool import Clock
from stoker.engine.protocol import Died, Done, Lost, Ready, Resize
from stoker.engine.random import seeds
from stoker.engine.task import Checkpoint, Kind, Outcome, Timing

NEVER = float("inf")


class FakeClock(Clock):
    def __init__(self):
        self.time = 0.0

    def now(self):
        return self.time

    def sleep(self, seconds):
        self.time += seconds


@dataclass
class FakeWorker:
    index: int
    since: float
    ready: bool = False
    offers: collections.deque = field(default_factory=collections.deque)
    tickets: int = 0
    cancelled: int = 0
    due: float = NEVER
    begin: object = None
    count: int = 0
    """Its only state: how many tasks it has run, which its checkpoints carry."""


class FakeExecutor(Executor):
    """A batch is ``(run number, indices)``. For an assigned task, the worker's index and count follow.

    It also checks every command against the protocol.
    """

    def __init__(self, clock, seconds=lambda indices: 0.01, dies=lambda indices: False, lengths=(), losses=0.0, seed=0):
        self.clock, self.seconds, self.dies, self.lengths, self.losses = clock, seconds, dies, lengths, losses
        self.workers = {}
        self.gone = set()
        self.unstopped = {}
        self.happened = collections.Counter()
        self.closed = False
        self._random = random.Random(seed)

    def start(self, command):
        assert command.worker not in self.workers.keys() | self.gone, "an id was used twice"
        assert command.setup.index not in self.unstopped.values(), "two workers have one index"
        self.unstopped[command.worker] = command.setup.index
        self.workers[command.worker] = FakeWorker(command.setup.index, self.clock.time, due=self.clock.time + 0.02)
        self.happened["start"] += 1

    def offer(self, command):
        assert command.worker in self.unstopped, "a task was offered to a worker that had been stopped"
        if worker := self.workers.get(command.worker):
            worker.tickets += 1
            assert command.ticket == worker.tickets
            worker.offers.append(command)
            self._take_next(worker)

    def cancel(self, command):
        if worker := self.workers.get(command.worker):
            worker.cancelled = command.ticket

    def stop(self, command):
        del self.unstopped[command.worker]
        self.gone.add(command.worker)
        if worker := self.workers.pop(command.worker, None):
            assert command.kill or not worker.offers, "a worker was retired with tasks in hand"
            self.happened["killed" if command.kill else "retired"] += 1

    def _take_next(self, worker):
        if worker.ready and worker.offers and worker.due == NEVER:
            offer, worker.since = worker.offers[0], self.clock.time
            worker.due = worker.since + (0 if offer.ticket <= worker.cancelled else self.seconds(offer.work.indices))

    def poll(self, timeout):
        soonest = min((worker.due for worker in self.workers.values()), default=NEVER)
        self.clock.time = max(self.clock.time, min(soonest, self.clock.time + timeout))
        assert self.clock.time < 3600, "the run makes no progress"
        events = [self._step(*each) for each in list(self.workers.items()) if each[1].due <= self.clock.time]
        if events and self.workers and self._random.random() < self.losses:
            events.append(Lost(tuple(self.workers)))
            self.workers.clear()
            self.happened["lost"] += 1
        return events

    def _step(self, name, worker):
        worker.due = NEVER
        if worker.ready:
            event = self._finish(name, worker, worker.offers.popleft())
        else:
            worker.ready, event = True, Ready(name, 0, seeds.roots_of(0), holds_generators=False, failed=False)
        self._take_next(worker)
        return event

    def _finish(self, name, worker, offer):
        if begin := offer.begin:
            checkpoint = begin.latest or begin.opening
            worker.begin, worker.count = begin, checkpoint.replay if checkpoint else 0
        if offer.ticket <= worker.cancelled and self._random.random() < 0.5:  # The others got past their last sample.
            self.happened["cancelled"] += 1
            return Done(name, offer.ticket, Outcome(Kind.CANCELLED))
        if self.dies(offer.work.indices):
            del self.workers[name]
            self.happened["died"] += 1
            return Died(name, offer.ticket, 0, "SIGSEGV", "", "on paper")
        if self.lengths and worker.count >= self.lengths[worker.index]:
            return Done(name, offer.ticket, Outcome(Kind.END))
        batch, checkpoint = (worker.begin.key.number, offer.work.indices), None
        if worker.begin.assigned:
            batch, worker.count = (*batch, worker.index, worker.count), worker.count + 1
            checkpoint = Checkpoint({}, None, worker.count)
        return Done(name, offer.ticket, Outcome(Kind.BATCH, batch, Timing(self.clock.time - worker.since), checkpoint))

    def status(self, worker):
        each = self.workers.get(worker)
        return Status(each.offers[0].ticket, self.clock.time - each.since) if each and each.offers else Status()

    def close(self, *, gently=True):
        self.workers.clear()
        self.closed = True


class ScriptedTuner:
    def __init__(self, decide):
        self._decide = decide

    def start(self, run):
        return self.tick(run)

    def tick(self, run):
        size, replace = self._decide(run)
        return Resize(size, 1, 2 * size, 1 << 30, replace)

    def stop(self, run):
        pass


class SimulatedEngine(Engine):
    """``decide`` maps the tuner's snapshot to a worker count and the ids of workers to replace."""

    def __init__(self, executor, decide=lambda run: (run.options.workers, ())):
        super().__init__(executor.clock)
        self.tuner = ScriptedTuner(decide)
        self._fake = executor

    def _executor(self, job, options):
        return self._fake
