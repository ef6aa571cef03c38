"""Choose between a fork and a clean start, and keep a clean template between runs."""

from __future__ import annotations

import os
from collections.abc import Callable

from stoker.engine.job import Job
from stoker.engine.options import Options
from stoker.engine.worker import loop
from stoker.system import shm
from stoker.transport import parcel
from stoker.workers import gpus, threads
from stoker.workers.control import Main
from stoker.workers.settings import Settings
from stoker.workers.template import Template

_FORK_FAILED = "a forked worker deadlocked or crashed on something that it inherited"


def clean_environment(thread_count: int, *, sees_gpus: bool) -> dict[str, str]:
    return {
        # Importing pyarrow would start a thread, and a template with threads cannot fork its workers.
        "JE_ARROW_MALLOC_CONF": "background_thread:false",
        **{name: value for name, value in os.environ.items() if name not in threads.BINDING_VARIABLES},
        **threads.environment(thread_count),
        **({} if sees_gpus else gpus.HIDDEN),
    }


class Launcher:
    def __init__(self) -> None:
        self.how = self.why = ""
        """``"fork"`` or ``"clean"``, and the reason, for the latest template."""
        self._fork_failed = False
        self._spare: Template | None = None
        self._spare_sees_gpus = False
        self._clean: dict[Template, bool] = {}
        """The clean templates that are in use, and whether each sees the GPUs."""

    def start(self, job: Job, options: Options, thread_count: int) -> Template:
        how, why = self._choose(options)
        if how == "clean":
            template = self.start_clean(job, options, thread_count, fork_failed=self._fork_failed)
        else:
            template = Template.snapshot(loop.main_of(job), thread_count)
        self.how = how
        self.why = why if template.forks else f"{why}; loading the job starts threads, so no worker is forked"
        if not shm.has_memfd():
            self.why += "; without memfd, batches travel through temporary files"
        return template

    def _choose(self, options: Options) -> tuple[str, str]:
        if self._fork_failed:
            return "clean", _FORK_FAILED
        if options.start != "auto":
            return options.start, f'start="{options.start}" was asked for'
        if options.worker_gpus:
            return "clean", "a forked worker cannot use a GPU"
        if runtime := gpus.live_runtime():
            return "clean", f"{runtime} is running, which does not survive a fork"
        return "fork", "nothing is running that a fork would break"

    def start_clean(self, job: Job, options: Options, thread_count: int, *, fork_failed: bool) -> Template:
        environment = clean_environment(thread_count, sees_gpus=options.worker_gpus)
        settings = Settings.capture(environment, gpus.rank_device() if options.worker_gpus and gpus.exist() else None)
        why = _FORK_FAILED if fork_failed else self._choose(options)[1]
        return self.load(
            loop.open_parcel,
            lambda: parcel.pack(settings, job, why, fork_failed=fork_failed, gpus=options.worker_gpus),
            thread_count,
            sees_gpus=options.worker_gpus,
            may_fork=not fork_failed,
        )

    def load(
        self,
        opener: Callable[[int], Main],
        pack: Callable[[], int],
        thread_count: int,
        *,
        sees_gpus: bool,
        may_fork: bool = True,
    ) -> Template:
        """A clean template that has called ``opener`` on the file that ``pack`` gives. It boots meanwhile."""
        if self._spare is not None:
            self._spare.receive()  # Nobody listens to it between runs.
            if not self._spare.alive or self._spare_sees_gpus != sees_gpus:
                self.close()
        template = self._spare or Template.clean(clean_environment(thread_count, sees_gpus=sees_gpus))
        self._spare = None
        try:
            fd = pack()
            try:
                template.load(opener, fd, thread_count, may_fork=may_fork)
            finally:
                os.close(fd)
        except BaseException:
            template.close(gently=False)
            raise
        self._clean[template] = sees_gpus
        return template

    def stop_forking(self) -> None:
        self._fork_failed = True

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
