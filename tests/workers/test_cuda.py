"""What the real torch says and does in workers: over a stand-in for CUDA's runtime, and on a card if there is one."""

import json

import pytest

from tests.support import ROOT, run_script
from tests.system import cuda_stand_in, nvml_stand_in

LIBRARY = """
import os, torch

with open("imports", "a") as file:
    print(os.getpid(), file=file)
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "true"
TABLE = torch.arange(4).cuda()

class Rows:
    def __init__(self):
        self.whole = torch.arange(1 << 20, dtype=torch.float32).view(4, -1).cuda()
        self.rows = list(self.whole)
        self.layer = torch.nn.Linear(2, 2).to(torch.bfloat16).cuda()
        self.odd = [torch.ones(3, dtype=torch.uint16).cuda(), torch.empty(0).cuda()]

    def describe(self):
        tensors = [self.rows[1][:2], TABLE, *self.layer.parameters(), *self.odd, torch.ones(1).cuda()]
        storages = {each.untyped_storage().data_ptr() for each in [self.whole, *self.rows]}
        values = [[str(each.device), str(each.dtype), each.requires_grad, each.tolist()] for each in tensors]
        return values, len(storages)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        if index == 2 and not os.path.exists("died"):
            open("died", "w").close()
            os._exit(1)
        about = [os.getpid(), os.getppid(), self.describe(), os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"]]
        return self.rows[index][:3], about
"""

SCRIPT = """
import json, os, psutil, torch
from torch.cuda import device_count, is_available, is_initialized
import stoker
from stoker.system import nvml
from stoker.torch import DataLoader
from stoker.workers import gpus
from tests.workers.probes import Calls, in_worker

def sight():
    torch.manual_seed(1), torch.cuda.manual_seed(1), torch.cuda.manual_seed_all(1), torch.cuda.empty_cache()
    with torch.random.fork_rng():
        answers = [is_available(), device_count(), is_initialized(), torch.cuda.is_available()]
    general = torch.accelerator
    return [*answers, general.is_available(), general.device_count(), bool(general.current_accelerator(True))]

def error_of(load):
    try:
        load()
    except Exception as error:
        return str(error)

def forked():
    return in_worker(sight), error_of(lambda: in_worker(lambda: torch.ones(1).cuda()))

os.environ["LOCAL_RANK"] = "3"
facts = {"by rank": [gpus.rank_device(), os.path.exists("cuda.txt")], "last": device_count() - 1}
is_available()
facts["forked early"] = forked()
torch.ones(1).to(facts["last"])
facts["by use"] = gpus.rank_device()
os.environ["LOCAL_RANK"] = "0"
torch.cuda.set_device(facts["last"])
import library
rows = library.Rows()
device_count()
facts["forked late"], facts["own sight"] = forked(), sight()

source = Calls(rows.__getitem__, 4)
with DataLoader(source, None, num_workers=2, multiprocessing_context="spawn", collate_fn=tuple) as loader:
    batches = [*loader, *loader]
    facts["rows"] = [[str(row.device), row.tolist()] for row, _ in batches]
    facts["workers"], facts["expected"] = [about for _, about in batches], rows.describe()
    (template,) = [each.pid for each in psutil.Process().children() if "# stoker" in each.cmdline()[-2]]
    facts["template"] = template, nvml.has_context(template)
    facts["findings"] = [each.code for each in loader.report().findings]
    source.function = lambda _: (os.getpid(), torch.cuda.is_initialized(), nvml.has_context(os.getpid()))
    facts["idle"] = list(loader)
    source.function = lambda _: os.environ.update(CUDA_VISIBLE_DEVICES="0") or str(torch.ones(1).cuda().device)
    facts["own choice"] = list(map("".join, loader))
    source.function, loader.worker_gpus = rows.__getitem__, False
    facts["refused"] = error_of(lambda: list(loader))
facts["importers"] = list(map(int, open("imports")))
print(json.dumps(facts))
"""


def facts_in(folder, environment):
    (folder / "library.py").write_text(LIBRARY)
    return json.loads(run_script(folder, SCRIPT, env={**environment, "PYTHONPATH": f"{ROOT}:{ROOT / 'src'}"}).stdout)


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cuda")
    nvml_stand_in.describe(folder, {}, {}, {}, {})
    facts = facts_in(folder, {**cuda_stand_in.build(folder), **nvml_stand_in.build(folder)})
    return {**facts, **{what: cuda_stand_in.calls(folder, what) for what in ("start", "context")}}


@pytest.fixture(scope="module", params=["stand-in", pytest.param("card", marks=pytest.mark.gpu)])
def facts(request, tmp_path_factory):
    return (
        facts_in(tmp_path_factory.mktemp("card"), {})
        if request.param == "card"
        else request.getfixturevalue("stand_in")
    )


@pytest.mark.parametrize("when", ["forked early", "forked late"])
def test_a_fork_of_a_trainer_that_has_used_cuda_sees_no_gpu_and_is_told_of_worker_gpus(facts, when):
    sight, error = facts[when]
    assert sight == [False, 0, False, False, False, 0, False]
    assert "worker_gpus" in error
    assert all(facts["own sight"])


def test_spawned_workers_hold_and_return_cuda_tensors_on_the_trainers_device(facts):
    rows = [[f"cuda:{facts['last']}", [(row << 18) + at for at in range(3)]] for row in range(4)]
    assert facts["rows"] == 2 * rows
    assert [described for _, _, described, _ in facts["workers"]] == 8 * [facts["expected"]]
    assert not {"gpu-context", "gpu-dataset"} & set(facts["findings"])


def test_spawn_with_worker_gpus_false_refuses_cuda_tensors(facts):
    assert "worker_gpus=True" in facts["refused"]


def test_one_template_forks_every_worker_without_having_opened_the_job(facts):
    template, has_context = facts["template"]
    assert {parent for _, parent, _, _ in facts["workers"]} == {template}
    assert len(facts["importers"]) >= 5  # The trainer, and most of five workers: one was replaced.
    assert template not in facts["importers"]
    assert not has_context


def test_workers_that_never_use_cuda_do_not_start_it(facts):
    assert [started for _, *started in facts["idle"]] == 4 * [[False, False]]


def test_a_worker_that_chooses_a_card_itself_gets_it(facts):
    assert facts["own choice"] == 4 * ["cuda:0"]


def test_neither_the_trainer_nor_a_module_makes_jax_preallocate_in_a_worker(facts):
    assert {setting for *_, setting in facts["workers"]} == {"false"}


def test_the_driver_hears_nothing_of_the_template_or_of_idle_workers_and_has_no_context_on_another_card(stand_in):
    assert not {stand_in["template"][0], *(pid for pid, *_ in stand_in["idle"])} & stand_in["start"].keys()
    assert all(stand_in["context"][pid] == [3] for pid, *_ in stand_in["workers"])


def test_a_trainer_that_has_set_no_device_is_taken_to_be_on_its_local_ranks(stand_in):
    assert stand_in["by use"] == 3
    assert stand_in["by rank"] == [3, False]  # Asking did not start the driver.
