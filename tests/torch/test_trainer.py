"""Accelerate and ``transformers.Trainer`` keep process-wide state, so they run in scripts that serve several tests."""

import json

import pytest

from tests.support import run_script

COMMON = """
import gc, json, multiprocessing, os, random
import numpy as np, torch
from accelerate import Accelerator
from torch.utils import data
from transformers import Trainer, TrainingArguments
import stoker.torch
from stoker.torch import workers

gc.freeze()  # Each training collects, and need not walk these imports.

def sample(index):
    on_stoker = multiprocessing.current_process().name == "StokerWorker"
    return {"x": torch.tensor([on_stoker, index, random.random(), np.random.rand(), torch.rand(()).item()])}

class Rows(data.Dataset):
    def __init__(self, bad=None):
        self.bad = bad
    def __len__(self):
        return 12
    def __getitem__(self, index):
        if index == self.bad:
            raise OSError("unreadable")
        return sample(index)

class Stream(data.IterableDataset):
    def __init__(self, length=12):
        self.length = length
    def __iter__(self):
        return map(sample, range(self.length))

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.seen = []
    def forward(self, x):
        self.seen.append(x.tolist())
        return {"loss": (self.weight * torch.rand(1)).sum()}

reported = {}

def train(name, dataset, count, checkpoint=None, **more):
    model = Model()
    arguments = TrainingArguments(
        name, per_device_train_batch_size=4 // WORLD, dataloader_num_workers=count, use_cpu=True, report_to=[],
        save_steps=1, save_strategy="no" if checkpoint else "steps", disable_tqdm=True, max_steps=9,
        dataloader_pin_memory=False, **more,
    )
    trainer = Trainer(model, arguments, train_dataset=dataset)
    before = stoker.torch.report(trainer)
    trainer.train(checkpoint and f"{name}/checkpoint-{checkpoint}")
    reported[f"{name} {checkpoint}"] = [before.batches, stoker.torch.report(trainer).batches]
    return model.seen

def compare(name, dataset, count, later_count=None, steps=(3, 4), **more):
    whole = train(name, dataset, count, **more)
    return {"whole": whole, "resumed": {n: train(name, dataset, later_count or count, n, **more) for n in steps}}

def prepared(dataset, **options):
    loader = Accelerator(cpu=True).prepare(stoker.torch.DataLoader(dataset, 2, num_workers=1, **options))
    return [[batch["x"].tolist() for batch in loader] for _ in range(2)]
"""

ONE_RANK = """
WORLD = 1
results = {
    "marked": compare("a", Rows(), workers(1)),
    "another count": compare("b", Rows(), workers(2), workers()),
    "persistent": compare("c", Rows(), workers(1), dataloader_persistent_workers=True),
    "iterable": compare("d", Stream(36), workers(1)),
    "skipping": train("e", Rows(bad=5), workers(1, on_error="skip")),
    "plain": train("f", Rows(), 1),
    "prepared": prepared(Rows(bad=5), on_error="skip"),
    "dispatched": prepared(Stream()),
}
stoker.torch.install()
results["installed"] = compare("g", Rows(), 1)

def nested(call, depth=60):
    return nested(call, depth - 1) if depth else call()

# Profilers and decorators put any number of frames between Accelerate and the loader.
plain_iter = data.DataLoader.__iter__
data.DataLoader.__iter__ = lambda loader: nested(lambda: plain_iter(loader))
results["wrapped"] = compare("h", Rows(), 1)
results["reported"] = reported
json.dump(results, open("results.json", "w"))
"""

TWO_RANKS = """
WORLD, rank = 2, 0 if (child := os.fork()) else 1
os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
results = compare("a", Rows(), workers(1))
results["prepared"] = prepared(Rows(bad=5), on_error="skip")
with open(f"{rank}.json", "w") as file:
    json.dump(results, file)
torch.distributed.barrier()
torch.distributed.destroy_process_group()
if child:
    assert os.waitpid(child, 0)[1] == 0
"""

pytestmark = pytest.mark.timeout(400)
OFFLINE = {"HF_HUB_OFFLINE": "1", "MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainer")
    run_script(folder, COMMON + ONE_RANK, timeout=380, env=OFFLINE)
    return json.loads((folder / "results.json").read_text())


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ddp")
    run_script(folder, COMMON + TWO_RANKS, timeout=380, env=OFFLINE)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def column(batches, number):
    return [sample[number] for batch in batches for sample in batch]


def assert_resumes(run):
    whole = run["whole"]
    assert set(column(whole, 0)) == {True}
    assert len(set(column(whole, 4))) == len(column(whole, 4))
    for step, rest in run["resumed"].items():
        assert rest == whole[int(step) :] != [], step


@pytest.mark.parametrize("case", ["marked", "another count", "persistent", "iterable", "installed", "wrapped"])
def test_a_resumed_trainer_sees_the_augmented_batches_of_an_unbroken_one(results, case):
    assert_resumes(results[case])


def test_the_report_of_a_trainer_is_that_of_its_training_loader_after_a_resume_too(results):
    reported = results["reported"]
    for name in "acg":
        assert [reported[f"{name} {step}"] for step in (None, 3, 4)] == [[0, 9], [0, 6], [0, 5]]
    assert reported["f None"] == [0, 0]


def test_trainer_keeps_the_options_and_torchs_order(results):
    assert set(column(results["plain"], 0)) == {False}
    assert set(column(results["skipping"], 0)) == {True}
    assert column(results["skipping"], 1) == [index for index in column(results["plain"], 1) if index != 5]


@pytest.mark.parametrize(("case", "missing"), [("prepared", {5}), ("dispatched", set())])
def test_accelerate_keeps_the_engine_and_its_options_and_each_epoch_differs(results, case, missing):
    first, second = results[case]
    assert set(column(first + second, 0)) == {True}
    assert column(first, 1) == column(second, 1) == sorted(set(range(12)) - missing)
    assert not set(column(first, 4)) & set(column(second, 4))


def test_two_ranks_of_trainer_split_the_data_and_resume(ranks):
    epoch = ranks[0]["whole"][:3] + ranks[1]["whole"][:3]
    assert sorted(column(epoch, 1)) == list(range(12))
    assert len(set(column(epoch, 4))) == 12
    for rank in ranks:
        assert_resumes(rank)


def test_accelerate_keeps_the_engine_and_its_options_when_it_shards(ranks):
    epoch = ranks[0]["prepared"][0] + ranks[1]["prepared"][0]
    assert set(column(epoch, 0)) == {True}
    assert sorted(column(epoch, 1)) == [index for index in range(12) if index != 5]
