"""``"auto"`` with real workers that hold GPU memory."""

import json

import pytest

from tests.support import ROOT, run_script
from tests.system.nvml_stand_in import build, describe

START = """
import json, os, time, psutil, stoker
from tests.workers.probes import Calls

def workers():
    return [worker.pid for template in psutil.Process().children() for worker in template.children()]

def load_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        for _ in range(10):
            next(batches)
        look()
"""

ON_THE_STAND_IN = """
from stoker.engine import card
from tests.system.nvml_stand_in import describe

def look():
    counts.append(len(pids := workers()))
    describe(".", {os.getpid(): trainer << 30, **dict.fromkeys(pids, 3 << 30)})

card.LOOK_SECONDS, trainer, counts = 0.05, 4, []
look()
with stoker.Loader(Calls(lambda _: time.sleep(0.01), 1 << 20), None, worker_gpus=True) as loader:
    batches = iter(loader)
    next(batches), look()
    load_until(lambda: counts[-1] >= 3)
    load_until(lambda: False, 0.5)
    trainer = 7
    load_until(lambda: counts[-1] < 3)
    print(json.dumps([max(counts), counts[-1], loader.report().decisions]))
"""

ROOM_FOR_ONE = """
def load():
    if os.path.exists("taken"):
        open("refused", "w").close()
        raise MemoryError

class Model:
    def __reduce__(self):
        return load, ()

def look():
    open("taken", "w").close()

source = Calls(lambda index: time.sleep(0.01) or index, 1 << 20)
source.model = Model()
with stoker.Loader(source, None, worker_gpus=True) as loader:
    batches = iter(loader)
    load_until(lambda: os.path.exists("refused"))
    first, *later = (next(batches) for _ in range(30))
    assert later == list(range(first + 1, first + 30))
"""

ON_A_CARD = """
import torch

def hold(_):
    if not hasattr(torch, "held"):
        torch.held = torch.empty(size, dtype=torch.uint8, device="cuda")
    time.sleep(0.02)

def look():
    counts.append(len(workers()))
    spare.append(torch.cuda.mem_get_info()[0] / total)

free, total = torch.cuda.mem_get_info()
size, counts, spare = int((free - total / 10) / 3.8), [0], []
with stoker.Loader(Calls(hold, 1 << 20), None, worker_gpus=True) as loader:
    batches = iter(loader)
    load_until(lambda: counts[-1] >= 2)
    load_until(lambda: False, 4)
    print(json.dumps([max(counts), min(spare)]))
"""
PATH = {"PYTHONPATH": f"{ROOT}:{ROOT / 'src'}"}


def test_auto_grows_to_what_the_card_holds_and_makes_way_for_the_trainer(tmp_path):
    most, last, decisions = json.loads(run_script(tmp_path, START + ON_THE_STAND_IN, env=PATH | build(tmp_path)).stdout)
    assert (most, last) == (3, 2), decisions
    assert decisions[0].startswith("start with 1")
    assert "3 -> 2: a worker takes 3.0 GiB of the GPU, which has 0 B free" in decisions


def test_an_added_worker_that_cannot_load_the_job_ends_no_run(tmp_path):
    describe(tmp_path, {})
    run_script(tmp_path, START + ROOM_FOR_ONE, env=PATH | build(tmp_path))
    assert (tmp_path / "refused").exists()


@pytest.mark.gpu
def test_auto_stays_within_a_real_cards_memory(tmp_path):
    most, least_spare = json.loads(run_script(tmp_path, START + ON_A_CARD, env=PATH).stdout)
    assert 2 <= most <= 3
    assert least_spare > 0.05
