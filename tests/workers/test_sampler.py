"""Sampling leaves the sampled code as it would be without."""

import contextlib
import ctypes
import gc
import os
import random
import signal
import sys
import threading
import time
import weakref

import pytest

from stoker.system.limits import usable_workers
from stoker.workers.sampler import Sampler
from tests.support import wait_until


def sampled(task):
    sampler = Sampler()
    assert sampler.is_due(time.perf_counter())
    return sampler.around(task)


def test_no_call_is_interrupted_and_no_signal_timer_thread_or_generator_is_touched():
    def surroundings():
        handlers = [signal.getsignal(each) for each in signal.valid_signals()]
        timers = [signal.getitimer(each) for each in (signal.ITIMER_PROF, signal.ITIMER_VIRTUAL)]
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
        return handlers, timers, mask, threading.enumerate(), sys.getprofile(), sys.gettrace(), random.getstate()

    before = surroundings()
    (code, during), profile = sampled(lambda: (ctypes.CDLL(None).usleep(100_000), surroundings()))
    assert (code, during) == (0, before)
    assert profile.looks


@pytest.mark.parametrize("fails", [False, True])
def test_nothing_outlasts_the_task(fails):
    def task():
        time.sleep(0.01)
        if fails:
            raise KeyboardInterrupt

    interval, threads = sys.getswitchinterval(), set(os.listdir("/proc/self/task"))
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt) if fails else contextlib.nullcontext():
            sampled(task)
        assert sys.getswitchinterval() == interval
    wait_until(lambda: set(os.listdir("/proc/self/task")) <= threads)


def test_a_switch_interval_that_the_task_sets_stands():
    interval = sys.getswitchinterval()
    try:
        sampled(lambda: sys.setswitchinterval(0.25))
        assert sys.getswitchinterval() == pytest.approx(0.25)
    finally:
        sys.setswitchinterval(interval)


def test_threads_that_compete_for_the_gil_get_their_switch_interval_back():
    interval, done = sys.getswitchinterval(), threading.Event()

    def compete():
        while not done.is_set():
            sorted(str(each) for each in range(100))

    thread = threading.Thread(target=compete)
    thread.start()
    try:
        sampled(lambda: wait_until(lambda: sys.getswitchinterval() == interval))
    finally:
        done.set()
        thread.join()


def test_a_child_that_the_task_forks_returns_through_the_sampler_unchanged():
    interval, pid = sys.getswitchinterval(), os.getpid()
    try:
        child, _ = sampled(os.fork)
        sampled(lambda: time.sleep(0.005))
        if not child:
            os._exit(sys.getswitchinterval() != interval)
    finally:
        if os.getpid() != pid:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_tasks_too_quick_for_a_look_are_hardly_ever_sampled():
    sampler, count = Sampler(), 0
    for _ in range(20_000):
        if sampler.is_due(0.0):
            count += 1
            sampler.around(int)
    assert count < 100


def test_a_worker_far_past_the_cores_is_sampled_at_its_first_task_and_then_seldom():
    sampler, found = Sampler(1000 * usable_workers()), []
    for number in range(20):
        if sampler.is_due(0.0):
            sampler.around(time.sleep, 0.005)
            found.append(number)
    assert found == [0]


def test_threads_that_are_sampled_at_once_keep_no_local_of_a_bystander_alive(monkeypatch):
    def train():
        model = set()
        threads = [threading.Thread(target=sampled, args=(lambda: time.sleep(0.02),)) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return weakref.ref(model)

    def while_others_look(current_frames=sys._current_frames):
        time.sleep(0.01)
        frames = current_frames()
        time.sleep(0.01)
        return frames

    monkeypatch.setattr(sys, "_current_frames", while_others_look)
    gc.disable()
    try:
        models = [train() for _ in range(5)]
        wait_until(lambda: not any(model() is not None for model in models), seconds=5)
    finally:
        gc.enable()


def test_a_transforms_variables_are_never_read_since_that_can_crash():
    class Image:
        def __del__(self):
            freed_on.append(threading.get_ident())

    source = "class Step:\n def forward(self):\n  image = Image(); sleep(0.05); del image; sleep(0.05)"
    freed_on, module = [], {"__name__": "torchvision.steps", "Image": Image, "sleep": time.sleep}
    exec(source, module)
    _, profile = sampled(module["Step"]().forward)
    assert freed_on == [threading.get_ident()]
    assert profile.looks > 1
