"""Streams under Accelerate, Trainer and Lightning: two ranks of torchrun, and then one process that resumes."""

import json
import os
import subprocess

import pytest

import stoker
from tests.streams.corpus import write_corpus
from tests.support import run_script
from tests.torch.launch import TORCHRUN_ENV, torchrun

STREAMS = """
import stoker

FILTERED = []

def is_kept(row):
    FILTERED.append(row["id"])
    return row["id"] % 5

def streams(folder):
    counted = stoker.stream(f"{folder}/parquet", columns="id").shuffle(1)
    lines, more = (stoker.stream(f"{folder}/{name}", columns="id").shuffle(2) for name in ("jsonl", "more"))
    return {"counted": counted, "finite": lines, "endless": more.filter(is_kept).repeat()}
"""

COMMON = """
import contextlib, gc, itertools, json, logging, os, pickle, sys, warnings
import stoker.torch

results = {"imported": sorted({"lightning", "transformers", "accelerate", "torchdata"} & set(sys.modules))}
if "RANK" not in os.environ:
    import pytorch_lightning
import lightning as L, torch, torch.distributed as dist
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from transformers import Trainer, TrainerCallback, TrainingArguments
from stoker.torch import DataLoader, LightningCallback, TransformersCallback

gc.freeze()
sys.modules.update(adlfs=None, gcsfs=None, s3fs=None)  # Lightning would import them all to save a local file.
logging.disable(logging.WARNING)
WORLD, RANK = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
if WORLD > 1:
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=RANK, world_size=WORLD)
STREAMS = streams(".")

@contextlib.contextmanager
def case(name):
    FILTERED.clear()
    result = results[name] = {"seen": []}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", stoker.StokerWarning)
        try:
            yield result
        except (TypeError, ValueError) as error:
            if not name.startswith("refused"):
                raise
            result["error"] = str(error)
    result["warnings"] = [str(each.message) for each in caught if each.category is stoker.StokerWarning]
    result["filtered"] = len(FILTERED)

def accelerator(**configuration):
    return Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**configuration))

def ids(batches):
    return [batch["id"].tolist() for batch in batches]

class Model(torch.nn.Module):
    def __init__(self, seen):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), seen
    def forward(self, id):
        self.seen.append(id.tolist())
        return {"loss": self.weight.sum(), "id": id}

def train(name, kind, dispatch, callback, checkpoint=None, callbacks=(), **more):
    arguments = TrainingArguments(
        name, per_device_train_batch_size=SIZES[kind] // WORLD, use_cpu=True, report_to=[], disable_tqdm=True,
        max_steps=STEPS, dataloader_pin_memory=False, accelerator_config={"dispatch_batches": dispatch},
        **{"save_steps": 5, "save_strategy": "no" if checkpoint else "steps", **more},
    )
    with case(name) as result:
        callbacks = [TransformersCallback()] * callback + list(callbacks)
        trainer = Trainer(Model(result["seen"]), arguments, train_dataset=STREAMS[kind], callbacks=callbacks)
        trainer.train(checkpoint)
        result["reported"] = stoker.torch.report(trainer).batches

class Module(L.LightningModule):
    def __init__(self, seen, name):
        super().__init__()
        self.weight, self.seen, self.name = torch.nn.Parameter(torch.ones(1)), seen, name
    def training_step(self, batch, index):
        self.seen.append(batch["id"].tolist())
        return self.weight.sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
    def on_train_batch_end(self, *_):
        if self.global_step % 5 == 0:
            self.trainer.save_checkpoint(f"{self.name} {self.global_step}.ckpt")

def fit(name, kind, callback, checkpoint=None, loader=DataLoader, module=Module):
    with case(name) as result, loader(STREAMS[kind], SIZES[kind] // WORLD) as batches:
        L.Trainer(
            accelerator="cpu", devices=WORLD, logger=False, enable_checkpointing=False, enable_progress_bar=False,
            enable_model_summary=False, max_steps=STEPS, callbacks=[LightningCallback()] * callback,
        ).fit(module(result["seen"], name), batches, ckpt_path=checkpoint)
"""

TWO_RANKS = """
for dispatch in (None, False):
    for split in (False, True):
        made = accelerator(dispatch_batches=dispatch, split_batches=split)
        with case(f"prepared {dispatch} {split}") as result:
            loader = made.prepare(DataLoader(STREAMS["counted"], 20 if split else 10, num_workers=1))
            result["length"], result["seen"] = len(loader), ids(loader) + ids(loader)
    made = accelerator(dispatch_batches=dispatch)
    with case(f"skipped {dispatch}") as result:
        loader = made.prepare(DataLoader(STREAMS["counted"], 10))
        rest = skip_first_batches(loader, 5)
        rest.set_epoch(1)
        loader.set_epoch(2)
        result["seen"] = ids(rest) + ids(loader)
    with case(f"refused uncounted {dispatch}"):
        next(iter(made.prepare(DataLoader(STREAMS["finite"], 10))))
    with case(f"{'refused ' * (dispatch is None)}bucket") as result:
        buckets = STREAMS["finite"].bucket(lambda row: 1 + row["id"] % 4, 12).repeat().take(8)
        result["seen"] = ids(made.prepare(DataLoader(buckets, None)))
    with case(f"evaluated {dispatch}") as result:
        arguments = TrainingArguments(
            "evaluated", per_device_eval_batch_size=10, use_cpu=True, report_to=[], disable_tqdm=True,
            accelerator_config={"dispatch_batches": dispatch},
        )
        rows = STREAMS["counted"].take(46 if dispatch is False else 45)
        result["predicted"] = Trainer(Model([]), arguments).predict(rows).predictions[1].tolist()

with case("uneven") as result:
    result["seen"] = ids(accelerator(dispatch_batches=False).prepare(DataLoader(STREAMS["counted"].take(45), 10)))
with case("refused stateful"):
    next(iter(accelerator(use_stateful_dataloader=True).prepare(DataLoader(STREAMS["counted"], 10))))
with case("stateful") as result:
    made = accelerator(dispatch_batches=False, use_stateful_dataloader=True)
    loader = made.prepare(DataLoader(STREAMS["counted"].map(dict), 10, num_workers=2))
    for batch in itertools.chain(loader, loader):
        result["seen"] += ids([batch])
        if len(result["seen"]) in (10, 15):
            made.save_state(f"stateful {len(result['seen'])}")
            result[f"state {len(result['seen'])}"] = loader.state_dict()

for kind, dispatch in itertools.product(("counted", "endless"), (None, False)):
    name = f"trainer {kind} {dispatch}"
    train(name, kind, dispatch, True)
    for callback in (False, True):
        train(f"{name} {callback} 15", kind, dispatch, callback, f"{name}/checkpoint-15")
train("accumulating", "endless", False, True, gradient_accumulation_steps=2)

class Failing(Module):
    def on_train_batch_start(self, batch, index):
        if self.global_step == 3:
            if RANK == 0:
                try:
                    raise OSError
                except OSError:
                    self.trainer.save_checkpoint("failed.ckpt")
            else:
                self.trainer.strategy.barrier()  # All that saving asks of the other ranks without the callback.

fit("failing", "counted", True, module=Failing)
for kind, callback in (("counted", True), ("endless", True), ("endless", False)):
    name = f"lightning {kind} {callback}"
    fit(name, kind, callback)
    fit(f"{name} 15", kind, callback, f"{name} 15.ckpt")
fit("native", "endless", True, loader=lambda *arguments: stoker.Loader(*arguments, workers=0))

with open(f"2-{RANK}.json", "w") as file:
    json.dump(results, file)
dist.barrier()
dist.destroy_process_group()
"""

ONE_RANK = """
for step in (10, 15):
    with case(f"stateful {step}") as result:
        made = accelerator(use_stateful_dataloader=True)
        loader = made.prepare(DataLoader(STREAMS["counted"].map(dict), 20))
        made.load_state(f"stateful {step}")
        result["seen"] = ids(loader) + ids(loader)

for kind, dispatch in itertools.product(("counted", "endless"), (None, False)):
    name = f"trainer {kind} {dispatch}"
    for step in (10, 15):
        train(f"{name} True {step}", kind, dispatch, True, f"{name}/checkpoint-{step}")
    train(f"{name} False 15", kind, dispatch, False, f"{name}/checkpoint-15")
train(
    "accumulated", "endless", None, True, "accumulating/checkpoint-15", gradient_accumulation_steps=2,
    restore_callback_states_from_checkpoint=True,
)
train("finite", "finite", None, True)
train("finite 15", "finite", None, True, "finite/checkpoint-15")

class SavingLate(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_save |= state.global_step == 7

train("late", "endless", None, True, callbacks=[SavingLate()])
train("late 7", "endless", None, True, "late/checkpoint-7")
STREAMS["list"], SIZES["list"] = [{"id": 1}] * 4, 2
train("refused list", "list", None, True)

for kind, callback in (("counted", True), ("endless", True), ("endless", False)):
    for step in (10, 15):
        fit(f"lightning {kind} {callback} {step} alone", kind, callback, f"lightning {kind} {callback} {step}.ckpt")
fit("failed", "counted", True, "failed.ckpt")
fit("native 15", "endless", True, "native 15.ckpt")
copy = pickle.loads(pickle.dumps(LightningCallback()))
results["is a callback"] = [isinstance(copy, each.Callback) for each in (L, pytorch_lightning)]

with open("1-0.json", "w") as file:
    json.dump(results, file)
"""

pytestmark = pytest.mark.timeout(600)
SIZES, STEPS = {"counted": 20, "finite": 20, "endless": 1024}, 22
"""The global batches. An epoch of ``counted`` has ten, and ``endless`` gets through several blocks in each lane."""
CURE = "dispatch_batches=False"


def script(body):
    return f"SIZES, STEPS = {SIZES}, {STEPS}\n{STREAMS}{COMMON}{body}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainers")
    for kind in ("parquet", "jsonl"):
        write_corpus(folder / kind, kind)
    # Each pass and block has a fixed cost. A run of ``endless`` still makes over twenty passes of these.
    write_corpus(folder / "more", "jsonl", (200, 3, 355, 125, 316, 1))
    return folder


@pytest.fixture(scope="module")
def streams(folder):
    exec(STREAMS, names := {})
    return names["streams"](folder)


@pytest.fixture(scope="module")
def whole(streams):
    """The global batches of the native loader, over as many epochs as it takes."""
    found = {}
    for kind, stream in streams.items():
        with stoker.Loader(stream, SIZES[kind], workers=0) as loader:
            batches = (sorted(batch["id"].tolist()) for _ in range(9) for batch in loader)
            found[kind] = [next(batches) for _ in range(2 * STEPS)]
    return found


@pytest.fixture(scope="module")
def two(folder):
    (folder / "train.py").write_text(script(TWO_RANKS))
    env = {**os.environ, **TORCHRUN_ENV, "HF_HUB_OFFLINE": "1"}
    done = subprocess.run([*torchrun(folder, 2), "train.py"], cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]
    return [json.loads((folder / f"2-{rank}.json").read_text()) for rank in range(2)]


@pytest.fixture(scope="module")
def one(folder, two):
    run_script(folder, script(ONE_RANK), timeout=500, env={"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"})
    return [json.loads((folder / "1-0.json").read_text())]


def seen(ranks, name):
    steps = zip(*(rank[name]["seen"] for rank in ranks), strict=True)
    return [sorted(each for batch in step for each in batch) for step in steps]


def filtered(ranks, name):
    return sum(rank[name]["filtered"] for rank in ranks)


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("dispatch", [None, False])
def test_accelerate_gives_the_global_batches_and_their_count(two, whole, dispatch, split):
    name = f"prepared {dispatch} {split}"
    assert seen(two, name) == whole["counted"][:20]
    assert [rank[name]["length"] for rank in two] == [10, 10]


def test_only_the_main_process_reads_and_warns_when_it_dispatches(two):
    main, other = (rank["trainer endless None"] for rank in two)
    assert other["filtered"] == other["reported"] == 0 < main["filtered"]
    assert other["warnings"] == []
    assert [CURE in each for each in main["warnings"]] == [True]


@pytest.mark.parametrize("name", ["trainer endless False", "lightning endless True"])
def test_each_rank_processes_only_its_own_part(two, name):
    assert [rank[name]["warnings"] for rank in two] == [[], []]
    assert max(rank[name]["filtered"] for rank in two) < 0.6 * filtered(two, "trainer endless None")


@pytest.mark.parametrize("dispatch", [None, False])
def test_set_epoch_and_skip_first_batches_lead_to_the_same_batches(two, whole, dispatch):
    assert seen(two, f"skipped {dispatch}") == whole["counted"][15:30]


@pytest.mark.parametrize(("dispatch", "count"), [(None, 45), (False, 46)])
def test_trainer_predicts_each_row_once(two, streams, dispatch, count):
    with stoker.Loader(streams["counted"].take(count), count, workers=0) as loader:
        (batch,) = loader
    assert sorted(two[0][f"evaluated {dispatch}"]["predicted"]) == sorted(batch["id"].tolist())


def test_last_batches_that_cannot_be_gathered_come_with_a_warning(two):
    assert [len(rank["uneven"]["seen"][-1]) for rank in two] == [3, 2]
    assert ["take(44)" in each for each in two[0]["uneven"]["warnings"]] == [True]


def test_buckets_are_not_divided_again(two, streams):
    buckets = streams["finite"].bucket(lambda row: 1 + row["id"] % 4, 12).repeat().take(8)
    with stoker.Loader(buckets, None, workers=0) as loader:
        batches = [batch["id"].tolist() for batch in loader]
    assert [rank["bucket"]["seen"] for rank in two] == [batches[0::2], batches[1::2]]


@pytest.mark.parametrize(
    ("name", "cure"),
    [("bucket", CURE), ("stateful", CURE), ("uncounted None", "repeat()"), ("uncounted False", "repeat()")],
)
def test_what_accelerate_would_get_wrong_is_refused_on_every_rank(two, name, cure):
    assert all(cure in rank[f"refused {name}"]["error"] for rank in two)


@pytest.mark.parametrize("step", [10, 15])
def test_accelerates_stateful_loader_resumes_on_fewer_ranks(two, one, whole, step):
    assert seen(two, "stateful") == whole["counted"][:20]
    assert two[0]["stateful"][f"state {step}"] == two[1]["stateful"][f"state {step}"]
    assert seen(one, f"stateful {step}") == whole["counted"][step:30]


@pytest.mark.parametrize("dispatch", [None, False])
@pytest.mark.parametrize("kind", ["counted", "endless"])
def test_trainer_resumes_exactly_with_and_without_the_callback_on_any_ranks(two, one, whole, kind, dispatch):
    name = f"trainer {kind} {dispatch}"
    assert seen(two, name) == whole[kind][:STEPS]
    assert seen(one, f"{name} True 10") == whole[kind][10:STEPS]
    for ranks in (two, one):
        assert seen(ranks, f"{name} True 15") == seen(ranks, f"{name} False 15") == whole[kind][15:STEPS]
        assert ranks[0][f"{name} True 15"]["reported"] >= STEPS - 15


@pytest.mark.parametrize("dispatch", [None, False])
def test_trainers_callback_saves_the_replay(two, one, dispatch):
    name = f"trainer endless {dispatch}"
    for ranks in (two, one):
        assert filtered(ranks, f"{name} True 15") < filtered(ranks, f"{name} False 15") - 10 * SIZES["endless"]


def test_trainer_resumes_with_gradient_accumulation(two, one, whole):
    assert seen(two, "accumulating") == whole["endless"]
    assert seen(one, "accumulated") == whole["endless"][30:]


def test_the_callback_resumes_an_uncounted_stream_after_its_first_pass(one, whole):
    assert seen(one, "finite") == whole["finite"][:STEPS]
    assert seen(one, "finite 15") == whole["finite"][15:STEPS]


def test_a_checkpoint_that_the_callback_missed_still_resumes_exactly(one, whole):
    assert seen(one, "late 7") == whole["endless"][7:STEPS]


def test_trainers_callback_refuses_other_data(one):
    assert "Pass the stream as train_dataset" in one[0]["refused list"]["error"]


@pytest.mark.parametrize(("kind", "callback"), [("counted", True), ("endless", True), ("endless", False)])
def test_lightning_resumes_exactly_on_any_ranks(two, one, whole, kind, callback):
    name = f"lightning {kind} {callback}"
    assert seen(two, name) == whole[kind][:STEPS]
    assert seen(two, f"{name} 15") == seen(one, f"{name} 15 alone") == whole[kind][15:STEPS]
    assert seen(one, f"{name} 10 alone") == whole[kind][10:STEPS]


def test_lightnings_callback_saves_the_replay(two, one):
    for ranks, end in ((two, "15"), (one, "15 alone")):
        replaying = filtered(ranks, f"lightning endless False {end}")
        assert filtered(ranks, f"lightning endless True {end}") < replaying - 5 * SIZES["endless"]
    assert seen(one, "native 15") == seen(two, "native")[15:] != []
    assert filtered(one, "native 15") < replaying - 5 * SIZES["endless"]


def test_a_rank_that_saves_after_an_error_does_not_wait_for_the_others_states(one, whole):
    assert seen(one, "failed") == whole["counted"][3:STEPS]


def test_a_callback_imports_its_library_only_when_it_is_used(one):
    assert one[0]["imported"] == []


def test_lightnings_callback_fits_both_its_packages_and_can_be_sent_to_spawned_ranks(one):
    assert one[0]["is a callback"] == [True, True]
