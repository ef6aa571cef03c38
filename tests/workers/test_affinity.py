import os

import pytest

from tests.support import run_script

CPUS = sorted(os.sched_getaffinity(0))

pytestmark = pytest.mark.skipif(len(CPUS) < 2, reason="needs two CPUs")

SHOW = """
import os, stoker

for start in ("fork", "clean"):
    print(*stoker.Loader([0], None, transform=lambda _: str(sorted(os.sched_getaffinity(0))), workers=1, start=start))
"""


def test_workers_have_the_trainers_cpus_whatever_a_fork_hook_does(tmp_path):
    hook = f"import os; os.register_at_fork(after_in_child=lambda: os.sched_setaffinity(0, {CPUS[:1]}))"
    assert run_script(tmp_path, hook + SHOW).stdout == f"{CPUS}\n" * 2


def test_workers_do_not_share_the_core_that_openmp_bound_the_trainer_to(tmp_path):
    bind = "import os, torch; print(len(os.sched_getaffinity(0)))"
    assert run_script(tmp_path, bind + SHOW, env={"OMP_PROC_BIND": "true"}).stdout == "1\n" + f"{CPUS}\n" * 2


def test_a_trainers_own_choice_of_cpus_holds_for_its_workers(tmp_path):
    choice = f"import os; os.sched_setaffinity(0, {CPUS[-1:]})"
    assert run_script(tmp_path, choice + SHOW).stdout == f"{CPUS[-1:]}\n" * 2


def test_an_init_functions_choice_of_cpus_holds():
    from stoker.torch import DataLoader

    loader = DataLoader(
        [0],
        num_workers=1,
        worker_init_fn=lambda _: os.sched_setaffinity(0, CPUS[-1:]),
        collate_fn=lambda _: sorted(os.sched_getaffinity(0)),
    )
    assert list(loader) == [CPUS[-1:]]
