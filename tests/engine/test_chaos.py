import contextlib
import os
import random
import signal
import threading
import time
import zlib

import numpy as np
import psutil
import pytest

import stoker
from stoker.engine import supervisor
from tests.support import descriptors, workers

pytestmark = pytest.mark.filterwarnings("ignore::stoker.errors.StokerWarning")


def sample(index, rng=np.random):
    """An array for the arena, and text too long for a socket's buffer, so that workers die in both writes."""
    text = f"{random.random()}" * (60_000 if index % 16 == 0 else 1)
    return {"index": index, "image": np.full(20_000, rng.random()), "text": text}


class Indexed:
    def __len__(self):
        return 120

    def __getitem__(self, index):
        return sample(index)


class Pinned(Indexed):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __getitem__(self, index):
        return sample(index, self.rng)


class Replayed:
    def __iter__(self):
        return map(sample, range(120))


class Stateful:
    position = 0

    def __iter__(self):
        while self.position < 120:
            self.position += 1
            yield sample(self.position)
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def digest(batch):
    return batch["index"].tolist(), zlib.crc32(batch["image"]), zlib.crc32("".join(batch["text"]).encode())


def strike(rng):
    """Runs beside the consumer, and lands a fraction of a batch's time later."""
    time.sleep(rng.random() * 0.004)
    with contextlib.suppress(psutil.NoSuchProcess, IndexError):
        victim, luck = rng.choice(workers()), rng.random()
        if luck < 0.7:
            victim.kill()
            return
        victim.suspend()
        if luck < 0.95:
            time.sleep(0.005)
            victim.resume()


@pytest.mark.parametrize("source", [Indexed, Pinned, Replayed, Stateful])
@pytest.mark.parametrize("seed", [0, 1])
def test_random_kills_and_stops_change_no_batch(monkeypatch, source, seed):
    monkeypatch.setattr(supervisor, "STOPPED_SECONDS", 0.05)
    options = {"batch_size": 2, "workers": 3, "persistent_workers": True, "retries": 20, "seed": seed}
    with stoker.Loader(source(), **options) as loader:
        expected = [digest(batch) for _ in range(2) for batch in loader]
    rng, strikes, kept = random.Random(seed), [], []
    with stoker.Loader(source(), **options) as loader:
        for _ in range(2):
            for batch in loader:
                kept.append(batch)
                if rng.random() < 0.2:
                    for thread in strikes[-1:]:
                        thread.join()  # Or the epoch may be over before any of them lands.
                    strikes.append(threading.Thread(target=strike, args=(random.Random(rng.random()),)))
                    strikes[-1].start()
        for thread in strikes:
            thread.join()
        assert loader.report().deaths >= 3
    assert [digest(batch) for batch in kept] == expected


def test_a_worker_killed_half_way_through_sending_a_batch_delivers_none_of_it():
    def text(index):
        return str(index) * 8_000_000

    def is_blocked_in_a_write(worker):
        with open(f"/proc/{worker.pid}/wchan") as file:
            return "sock_alloc_send" in file.read()

    loader = stoker.Loader(range(4), None, transform=text, workers=1)
    batches = iter(loader)
    deadline = time.monotonic() + 2  # Not every kernel says where a process sleeps.
    while not any(map(is_blocked_in_a_write, workers())) and (time.monotonic() < deadline or not workers()):
        time.sleep(0.01)
    workers()[0].kill()
    assert [batch == text(index) for index, batch in enumerate(batches)] == [True] * 4
    assert loader.report().deaths == 1


def test_deaths_leak_no_descriptor_in_the_consumer_or_the_template():
    def die_often(index):
        if index % 10 == 9:
            os.kill(os.getpid(), signal.SIGKILL)
        return index

    counts = []
    loader = stoker.Loader(range(250), 5, transform=die_often, workers=1, on_error="skip", retries=0)
    for _ in loader:
        counts.append(len(descriptors()) + sum(child.num_fds() for child in psutil.Process().children()))
    assert loader.report().deaths == 25
    assert min(counts[-10:]) <= min(counts[:10])
