"""From an observer's measurements to a verdict and findings. All slow reading happens here, when a report is made."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from typing import NamedTuple

from stoker.engine.counters import Counters
from stoker.explain import dataset, functions, machine, samplers, speed
from stoker.explain.finding import Finding
from stoker.explain.history import Course
from stoker.explain.observer import Observer
from stoker.explain.processes import Process, workers_on_gpu
from stoker.explain.subject import Workers
from stoker.system import limits, load, nvml

_STEADY_SECONDS = 0.5


class Diagnosis(NamedTuple):
    verdict: speed.Verdict
    reason: str
    findings: list[Finding]
    processes: list[Process]
    dropped_fraction: float | None


def diagnose(
    observer: Observer, workers: Workers, course: Course, *, threads: int, start: str, judged: Counters | None = None
) -> Diagnosis:
    """``start`` is how worker processes came to be, if any did. ``judged`` stands in for the observer's counters."""
    observer.monitor.read_exactly(workers)
    gpus = nvml.gpus()
    observer.monitor.note_gpus(nvml.memory_by_pid() if gpus else {})
    processes = observer.monitor.workers()
    resources = speed.Resources(
        workers=workers.size,
        threads=observer.monitor.busy_threads or threads,
        threaded=observer.subject.threaded or not workers.size,
        cores=math.inf if observer.subject.remote else limits.usable_cores(machine.ROOT),
        memory_room=observer.memory_room,
        worker_bytes=observer.monitor.gauge.mean,
        memory_is_low=any(machine.low_memory(limits.memory_budget(machine.ROOT))),
        is_map=observer.subject.collected,
    )
    work = _work(observer, course, workers.size)
    verdict, reason = speed.verdict(judged or observer.counters, work, resources)
    pressure = observer.pressure.until_now() if observer.pressure else machine.Pressure(None, {})
    findings = [
        *_of_the_data(observer, processes, 0 if observer.subject.threaded else workers.size, start),
        *(() if observer.subject.worker_gpus else workers_on_gpu(processes)),
        *machine.stray_contexts(gpus, os.getpid()),
        *speed.too_many_workers(work, resources, limits.local_world_size()),
        *machine.throttled(pressure.throttling),
        *machine.power_saving(),
        *_of_a_slow_loader(observer, course, verdict, pressure),
    ]
    return Diagnosis(
        verdict, reason, findings, [observer.monitor.trainer(), *processes], observer.held.dropped_fraction
    )


def _work(observer: Observer, course: Course, workers: int) -> speed.TaskTimes:
    """Since the worker count last changed, if that says enough; else since the start."""
    counters, moments = observer.counters, course.moments
    work = speed.TaskTimes(counters.wall, counters.cpu, counters.runqueue, counters.elapsed)
    changed = max((at for at, moment in enumerate(moments) if at and moment.workers != workers), default=None)
    if changed is not None and changed + 2 < len(moments):
        first, last = moments[changed + 1], moments[-1]
        if last.time - first.time >= _STEADY_SECONDS and last.wall > first.wall:
            spent = (last.wall - first.wall, last.cpu - first.cpu, last.runqueue - first.runqueue)
            work = speed.TaskTimes(*spent, last.time - first.time)
    if not workers and not work.runqueue:  # Inline tasks read no such clock, so they get their part of the thread's.
        ran, queued = (now - then for now, then in zip(load.thread_times(), observer.thread_times, strict=True))
        work = work._replace(runqueue=max(0.0, min(work.wall - work.cpu, work.cpu * queued / ran)) if ran > 0 else 0.0)
    return work


def stream_findings(observer: Observer) -> Iterator[Finding]:
    if any(observer.repeats.findings(may_split=False)):  # Only then is the code worth reading.
        names = observer.held.names | observer.held.init_names
        yield from observer.repeats.findings(may_split=bool({"get_worker_info", "getpid"} & names))


def generator_findings(observer: Observer, *, forked: bool) -> Iterator[Finding]:
    if states := dict(observer.counters.generator_states):
        yield from dataset.repeated_generators(observer.held, states, observer.subject, forked=forked)


def handle_findings(observer: Observer, workers: int) -> Iterator[Finding]:
    return dataset.forked_handles(observer.held, shares_offsets=observer.subject.stock and workers > 1)


def _of_the_data(observer: Observer, processes: list[Process], count: int, start: str) -> Iterator[Finding]:
    subject, held, counters = observer.subject, observer.held, observer.counters
    forked = bool(count) and start == "fork"
    yield from stream_findings(observer)
    yield from generator_findings(observer, forked=forked)
    yield from observer.passes.findings(counters.batches)
    yield from samplers.nested_batches(subject.sampler)
    if forked:
        yield from handle_findings(observer, count)
    if not subject.worker_gpus:
        yield from dataset.gpu_tensors(held)
    if count and start:
        private = max((each.private_bytes for each in processes), default=0) or None
        grown, pickles = observer.monitor.grown, subject.stock and not forked
        yield from dataset.copied_memory(held, count, private, grown, forked=forked, pickles_arrays=pickles)
    yield from observer.kept.findings()
    yield from observer.padding.findings(counters.stepped)


def _of_a_slow_loader(
    observer: Observer, course: Course, verdict: str, pressure: machine.Pressure
) -> Iterator[Finding]:
    counters = observer.counters
    if verdict not in ("io", "cpu") or counters.overhead > counters.waited:
        return  # Quicker tasks would gain little.
    yield from functions.findings(counters, computing=verdict == "cpu")
    if verdict == "io":
        found = list(speed.io_contention(course.tasks, course.calls))
        yield from found or machine.swamped_disk(pressure.disks, counters.elapsed)
    elif observer.monitor.workers():
        yield from machine.kernel_time(*observer.monitor.cpu_seconds, "the workers'")
    elif observer.own_usage.resident and not observer.subject.remote:
        then, now = observer.own_usage, observer.latest_usage
        user, kernel = now.user - then.user, now.kernel - then.kernel
        if counters.cpu > (user + kernel) / 2:  # Else the kernel's time may well be the trainer's.
            yield from machine.kernel_time(user, kernel, "this process's")
