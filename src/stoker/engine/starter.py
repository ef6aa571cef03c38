"""Choose between a fork and a clean start, and keep a clean template between epochs."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from stoker.engine.job import Job
from stoker.engine.options import Options
from stoker.engine.worker import loop as worker
from stoker.system import shm
from stoker.transport import parcel
from stoker.workers import gpus, threads
from stoker.workers.settings import Settings
from stoker.workers.template import Template

if TYPE_CHECKING:
    from stoker.engine.ray_link import Fleet


def clean_environment(thread_count: int, *, sees_gpus: bool) -> dict[str, str]:
    return {
        # Importing pyarrow would start a thread, and a template with threads cannot fork its workers.
        "JE_ARROW_MALLOC_CONF": "background_thread:false",
        **os.environ,
        **threads.environment(thread_count),
        **({} if sees_gpus else gpus.HIDDEN),
    }


class Starter:
    def __init__(self) -> None:
        self.how = ""
        self.why = ""
        self.fork_deadlocked = False
        self._spare: Template | None = None
        self._spare_sees_gpus = False
        self._clean: dict[Template, bool] = {}
        self.fleet: Fleet | None = None
        """Hosts on Ray nodes, kept between epochs as a clean template is."""

    def start(self, job: Job, options: Options, thread_count: int) -> Template:
        how, why = self._choose(options)
        if how == "clean":
            template = self.start_clean(job, options, thread_count, why, renew_locks=self.fork_deadlocked)
        else:
            template = Template.snapshot(worker.main_of(job), thread_count)
        self._record(how, why if template.forks else f"{why}; loading the job starts threads, so no worker is forked")
        return template

    def _choose(self, options: Options) -> tuple[str, str]:
        if self.fork_deadlocked:
            return "clean", DEADLOCKED
        if options.start != "auto":
            return options.start, f'start="{options.start}" was asked for'
        if options.worker_gpus:
            return "clean", "a forked worker cannot use a GPU"
        if runtime := gpus.live_runtime():
            return "clean", f"{runtime} is running, which does not survive a fork"
        return "fork", "nothing is running that a fork would break"

    def _record(self, how: str, why: str) -> None:
        self.how = how
        self.why = why if shm.has_memfd() else f"{why}; without memfd, arenas are temporary files"

    def start_clean(self, job: Job, options: Options, thread_count: int, why: str, *, renew_locks: bool) -> Template:
        environment = clean_environment(thread_count, sees_gpus=options.worker_gpus)
        if self._spare is not None:
            self._spare.receive()
            if not self._spare.alive or self._spare_sees_gpus != options.worker_gpus:
                self.close()
        template, self._spare = self._spare or Template.clean(environment), None
        try:
            fd = parcel.pack(Settings.capture(environment), job, why, renew_locks=renew_locks, gpus=options.worker_gpus)
            try:
                template.load(worker.open_parcel, fd, thread_count)
            finally:
                os.close(fd)
        except BaseException:
            template.close(gently=False)
            raise
        self._clean[template] = options.worker_gpus
        return template

    def give_up_forking(self) -> None:
        self.fork_deadlocked = True
        self._record("clean", DEADLOCKED)

    def is_clean(self, template: Template) -> bool:
        return template in self._clean

    def take_back(self, template: Template, *, gently: bool) -> None:
        """End a template's workers. One clean template stays up, so that imports are paid once."""
        sees_gpus = self._clean.pop(template, None)
        if sees_gpus is None or self._spare is not None or not (gently and template.alive):
            template.close(gently=gently)
        else:
            self._spare, self._spare_sees_gpus = template, sees_gpus
            template.unload()

    def close(self) -> None:
        spare, self._spare = self._spare, None
        if spare is not None:
            spare.close()
        fleet, self.fleet = self.fleet, None
        if fleet is not None:
            fleet.close()


DEADLOCKED = "a forked worker deadlocked on something that it inherited"
