"""Lightning changes process-wide state, so it runs in scripts, each of which serves several tests."""

import json

import pytest

from tests.support import run_script

COMMON = """
import gc, json, logging, multiprocessing, random, sys, warnings
import lightning as L, numpy as np, torch
from torch.utils import data
import stoker, stoker.torch

gc.freeze()  # Collections need not walk these imports at each of the many fits.
sys.modules.update(adlfs=None, gcsfs=None, s3fs=None)  # Lightning would import them all to save a local file.
logging.disable(logging.WARNING)
warnings.simplefilter("error", stoker.StokerWarning)
warnings.filterwarnings("ignore", "The dataset has no state_dict")

def sample(index):
    draws = f"{random.random():.5f} {np.random.rand():.5f} {torch.rand(()).item():.5f}"
    return f"{multiprocessing.current_process().name} {index} {draws}"

class Rows(data.Dataset):
    def __init__(self, length=6, bad=None):
        self.length, self.bad = length, bad
    def __len__(self):
        return self.length
    def __getitem__(self, index):
        if index == self.bad:
            raise OSError("unreadable")
        return sample(index)

class Stream(data.IterableDataset):
    def __iter__(self):
        return map(sample, range(6))

class Model(L.LightningModule):
    def __init__(self, make, name=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.make, self.name, self.seen, self.saved = make, name, [], {}
    def train_dataloader(self):
        return self.make()
    def training_step(self, batch, index):
        self.seen.append(list(batch))
        return (self.weight * torch.rand(1)).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
    def save(self, moment):
        if self.name and self.current_epoch == 1:
            self.saved[moment] = len(self.seen)
            self.trainer.save_checkpoint(f"{self.name}-{moment}.ckpt")
    def on_train_batch_end(self, output, batch, index):
        if index == 0 or self.trainer.is_last_batch:
            self.save("last batch" if index else "mid-epoch")
    def on_train_epoch_end(self):
        self.save("epoch end")

def fit(model, checkpoint=None, strategy=lambda: "auto", **arguments):
    L.seed_everything(3, workers=True)
    L.Trainer(
        accelerator="cpu", logger=False, enable_checkpointing=False, enable_progress_bar=False,
        enable_model_summary=False, strategy=strategy(), **{"max_epochs": 3, **arguments},
    ).fit(model, ckpt_path=checkpoint)
    return model

def compare(name, make, kind=Model, **arguments):
    whole = fit(kind(make, name), **arguments)
    resumed = {
        moment: [done, fit(kind(make), f"{name}-{moment}.ckpt", **arguments).seen]
        for moment, done in whole.saved.items()
    }
    return {"whole": whole.seen, "resumed": resumed}

def loader(dataset, **arguments):
    return lambda: stoker.torch.DataLoader(dataset, 2, **{"num_workers": 1, **arguments})
"""

ONE_RANK = """
class Validating(Model):
    def val_dataloader(self):
        return loader(Rows(2), num_workers=0)()
    def validation_step(self, batch, index):
        pass
    def on_validation_end(self):
        self.save("validation end")

def nested(call, depth=60):
    return nested(call, depth - 1) if depth else call()

class Wrapped(stoker.torch.DataLoader):
    "Profilers, decorators and subclasses put any number of frames between Lightning and the loader."
    def __iter__(self):
        return nested(super().__iter__)
    def state_dict(self):
        return nested(super().state_dict)
    def load_state_dict(self, state):
        load = super().load_state_dict
        nested(lambda: load(state))

results = {
    "wrapped": compare("w", lambda: Wrapped(Rows(), 2, shuffle=True, num_workers=1)),
    "validating": compare("v", loader(Rows(), shuffle=True), Validating),
    "shuffled": compare("a", loader(Rows(), shuffle=True)),
    "persistent": compare("b", loader(Rows(), shuffle=True, persistent_workers=True)),
    "limited": compare("c", loader(Rows(20), shuffle=True), limit_train_batches=3),
    "by steps": compare("d", loader(Rows(), shuffle=True), max_epochs=-1, max_steps=9),
    "distributed sampler": compare("e", lambda: loader(Rows(), sampler=data.DistributedSampler(Rows(), 1, 0))()),
    "no length": compare("f", loader(Stream())),
    "no length, limited": compare("g", loader(Stream()), limit_train_batches=2),
    "native": compare("h", lambda: stoker.Loader(Rows(), batch_size=2, shuffle=True, workers=1, collate=list)),
}
results["other data"] = fit(Model(loader(Rows(4))), "a-epoch end.ckpt").seen
stoker.torch.install()
plain = lambda: data.DataLoader(Rows(), 2, num_workers=0)
through_fabric = L.Fabric(accelerator="cpu").setup_dataloaders(plain())
list(through_fabric)
reported = [L.Trainer(accelerator="cpu", logger=False), fit(Validating(plain)).trainer, through_fabric]
results["reported"] = [stoker.torch.report(each).batches for each in reported]
results["installed"] = compare(
    "i", lambda: data.DataLoader(Rows(), 2, sampler=data.DistributedSampler(Rows(), 1, 0), num_workers=1)
)
json.dump(results, open("results.json", "w"))
"""

TWO_RANKS = """
import os

class OverAFile(L.pytorch.strategies.DDPStrategy):
    "torch's own rendezvous listens on every interface."
    def setup_distributed(self):
        if not torch.distributed.is_initialized():
            rank = int(os.environ.get("LOCAL_RANK", 0))
            torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        super().setup_distributed()

ddp = {"devices": 2, "strategy": OverAFile}
results = compare("a", loader(Rows(12), shuffle=True), **ddp)
results["stream"] = compare("b", loader(Stream()), **ddp)
made_outside = loader(Rows(8, bad=5), on_error="skip")()
warnings.simplefilter("ignore", stoker.StokerWarning)
results["skipping"] = fit(Model(lambda: made_outside), max_epochs=1, **ddp).seen
plain = lambda: data.DataLoader(Rows(4), 2, num_workers=1)
results["plain"] = fit(Model(plain), max_epochs=1, **ddp).seen
from stoker.system import limits
limits.usable_workers = lambda: 4
automatic = loader(Rows(16), num_workers="auto", seeding="worker")
results["workers"] = fit(Model(automatic), max_epochs=1, **ddp).trainer.train_dataloader.report().workers
json.dump(results, open(f"{torch.distributed.get_rank()}.json", "w"))
torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""

pytestmark = pytest.mark.timeout(400)
MOMENTS = ("mid-epoch", "last batch", "epoch end")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lightning")
    run_script(folder, COMMON + ONE_RANK, timeout=380)
    return json.loads((folder / "results.json").read_text())


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ddp")
    (folder / "train.py").write_text(COMMON + TWO_RANKS)
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "GLOO_SOCKET_IFNAME": "lo"}
    run_script(folder, "import stoker.__main__", "run", "train.py", timeout=380, env=env)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def column(batches, number):
    return [sample.split()[number] for batch in batches for sample in batch]


@pytest.mark.parametrize(
    "case",
    [
        "shuffled",
        "validating",
        "wrapped",
        "persistent",
        "limited",
        "by steps",
        "distributed sampler",
        "no length",
        "no length, limited",
        "native",
    ],
)
def test_a_resumed_fit_sees_the_batches_of_an_unbroken_one(results, case):
    whole = results[case]["whole"]
    assert set(column(whole, 0)) == {"StokerWorker"}
    assert len(set(column(whole, 4))) == 2 * len(whole)
    assert set(MOMENTS) <= set(results[case]["resumed"])
    for moment, (done, rest) in results[case]["resumed"].items():
        assert rest
        assert rest == whole[done:], moment


def test_a_report_reaches_the_training_loader_of_a_trainer_and_through_fabrics_wrapper(results):
    assert results["reported"] == [0, 9, 3]


def test_a_run_may_change_its_dataset_between_epochs(results):
    assert column(results["other data"], 1) == ["0", "1", "2", "3"]


def test_a_plain_loader_under_install_resumes_in_its_samplers_epoch(results):
    done, rest = results["installed"]["resumed"]["epoch end"]
    assert set(column(rest, 0)) == {"StokerWorker"}
    assert column(rest, 1) == column(results["installed"]["whole"][done:], 1)


def test_two_ranks_split_each_epoch_and_augment_differently(ranks):
    for start in (0, 3, 6):
        epoch = [batch for rank in ranks for batch in rank["whole"][start : start + 3]]
        assert sorted(map(int, column(epoch, 1))) == list(range(12))
        assert set(column(epoch, 0)) == {"StokerWorker"}
        assert len(set(column(epoch, 4))) == 12


@pytest.mark.parametrize("moment", MOMENTS)
def test_each_rank_resumes_from_the_checkpoint_of_rank_zero(ranks, moment):
    for rank in ranks:
        for run in (rank, rank["stream"]):
            done, rest = run["resumed"][moment]
            assert rest == run["whole"][done:]


def test_a_loader_rebuilt_for_ddp_keeps_its_options(ranks):
    batches = ranks[0]["skipping"] + ranks[1]["skipping"]
    assert set(column(batches, 0)) == {"StokerWorker"}
    assert sorted(map(int, column(batches, 1))) == [0, 1, 2, 3, 4, 6, 7]


def test_stoker_run_reaches_the_rank_that_lightning_launches(ranks):
    assert [column(rank["plain"], 0) for rank in ranks] == [["StokerWorker"] * 2] * 2


def test_the_ranks_that_lightning_launches_divide_the_cores(ranks):
    assert [rank["workers"] for rank in ranks] == [2, 2]
