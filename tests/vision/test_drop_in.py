"""The replacement as a program meets it: through ``stoker.torch.DataLoader``, beside torch's."""

import functools
import json
import pickle
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data
from torchvision import transforms as T
from torchvision.datasets import DatasetFolder, ImageFolder
from torchvision.transforms import v2

import stoker.torch
from stoker.vision import resizing
from tests.support import run_script
from tests.vision import chains
from tests.vision.chains import MEAN, STD

BASIC = ("open and decode", "RandomResizedCrop", "RandomHorizontalFlip", "ToTensor", "Normalize")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("photographs"), random.Random(0)
    for number in range(24):
        path = folder / str(number % 3) / f"{number}.jpg"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(chains.encoded(chains.picture(rng, rng.randint(90, 160), rng.randint(90, 160)), "420"))
    return folder


def basic(*between):
    return T.Compose(
        [T.RandomResizedCrop(64), T.RandomHorizontalFlip(), *between, T.ToTensor(), T.Normalize(MEAN, STD)]
    )


def epochs(loader):
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    return [chains.details(batch) for _ in range(2) for batch in loader], torch.get_rng_state().tolist()


def steps_with_equal_batches(dataset, workers=0, options=None, **arguments):
    arguments |= {"batch_size": 4, "shuffle": True, "num_workers": workers}
    with stoker.torch.DataLoader(dataset, **arguments, seeding="worker", **options or {}) as ours:
        is_equal = epochs(ours) == epochs(data.DataLoader(dataset, **arguments))
        assert is_equal
        return ours.report().steps


class OpensItself(data.Dataset):
    def __init__(self, folder, transform):
        self.paths, self.recipes = sorted(folder.rglob("*.jpg")), {"train": transform}

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.recipes["train"](Image.open(self.paths[index]).convert("RGB")), index


@pytest.mark.parametrize("workers", [0, 2])
def test_an_image_folder_inside_subset_and_concat_is_replaced(folder, workers):
    dataset = data.ConcatDataset([data.Subset(ImageFolder(folder, basic()), range(0, 24, 2))] * 2)
    assert steps_with_equal_batches(dataset, workers) == dict.fromkeys(BASIC, "")


def test_a_dataset_that_opens_the_image_gains_on_the_rest(folder):
    assert steps_with_equal_batches(OpensItself(folder, basic()), 2) == dict.fromkeys(BASIC[1:], "")


def test_two_views_of_one_image_are_replaced_inside_the_users_step(folder):
    chain = basic(T.RandomApply([T.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8), T.RandomGrayscale(0.3), T.GaussianBlur(9))
    steps = steps_with_equal_batches(ImageFolder(folder, lambda image: [chain(image), chain(image)]))
    assert steps.pop("<lambda>") == "it is not torchvision's own"
    assert steps == dict.fromkeys([*BASIC, "RandomApply(ColorJitter)", "RandomGrayscale", "GaussianBlur"], "")


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("to_image_first", [False, True])
def test_v2_with_mixup_in_the_collate_function(folder, workers, to_image_first):
    first = [v2.RandomResizedCrop(64), v2.RandAugment(), v2.ToImage()]
    first = first[-1:] + first[:-1] if to_image_first else first
    chain = v2.Compose([*first, v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD), v2.RandomErasing()])
    mixup = v2.MixUp(num_classes=3)

    def collate(samples):
        images, labels = data.default_collate(samples)
        return mixup(images.contiguous(), labels)

    steps = steps_with_equal_batches(ImageFolder(folder, chain), workers, collate_fn=collate)
    assert steps["MixUp"] == steps["ToImage"] == steps["Normalize"] == ""
    assert bool(steps["RandomResizedCrop"]) == to_image_first
    assert "no kernel" in steps["RandomErasing"]


def test_the_option_turns_it_off(folder):
    assert steps_with_equal_batches(ImageFolder(folder, basic()), 2, {"replace_transforms": False}) == {}


def test_the_users_objects_and_torchvision_are_as_they_were(folder):
    dataset = ImageFolder(folder, basic(T.RandAugment()))
    owners = (T.Compose, v2.Compose, DatasetFolder, T.RandAugment, T.functional)
    before = pickle.dumps(dataset), [dict(vars(each)) for each in owners]
    for _ in stoker.torch.DataLoader(dataset, batch_size=4):
        assert (pickle.dumps(dataset), [dict(vars(each)) for each in owners]) == before


def test_a_change_to_a_step_between_batches_is_followed(folder):
    def run(loader, **options):
        chain = basic()
        torch.manual_seed(0)
        for number, batch in enumerate(loader(ImageFolder(folder, chain), batch_size=4, **options)):
            yield chains.details(batch)
            chain.transforms[0].size, chain.transforms[-1].mean = (32 + number, 40), [0.1 * number] * 3

    is_equal = list(run(stoker.torch.DataLoader, seeding="worker")) == list(run(data.DataLoader))
    assert is_equal


@pytest.mark.parametrize("fault", ["pixels", "error", "draw"])
def test_a_difference_turns_it_off_and_no_users_step_runs_twice(folder, monkeypatch, fault):
    def faulty(*arguments, real=resizing.resize):
        if fault == "error":
            raise RuntimeError("a later release")
        if fault == "draw":
            torch.rand(1)
        return real(*arguments) ^ np.uint32(fault == "pixels")

    monkeypatch.setattr(resizing, "resize", faulty)
    calls = []
    steps = steps_with_equal_batches(ImageFolder(folder, basic(T.Lambda(lambda image: calls.append(1) or image))))
    assert "turned itself off" in steps["RandomResizedCrop"]
    assert ("a later release" in steps["RandomResizedCrop"]) == (fault == "error")
    assert len(calls) == 2 * 2 * 24


def test_on_threads_only_steps_that_draw_nothing_are_replaced(folder):
    chain = T.Compose([T.Resize(70), T.CenterCrop(64), T.RandomHorizontalFlip(p=1), T.ToTensor()])
    steps = steps_with_equal_batches_in_order(ImageFolder(folder, chain))
    assert "threads share" in steps.pop("RandomHorizontalFlip")
    assert set(steps.values()) == {""}


def steps_with_equal_batches_in_order(dataset):
    with stoker.torch.DataLoader(dataset, 4, num_workers=2, executor="thread") as loader:
        is_equal = epochs(loader)[0] == epochs(data.DataLoader(dataset, 4))[0]
        assert is_equal
        return loader.report().steps


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("training", [False, True])
def test_timms_transforms_give_equal_batches(folder, training):
    from timm.data import create_transform

    recipe = {"auto_augment": "rand-m9-mstd0.5", "re_prob": 0.5, "interpolation": "bicubic"}
    dataset = ImageFolder(folder, create_transform(64, is_training=training, **recipe))
    steps = steps_with_equal_batches(dataset, 2)
    assert steps["open and decode"] == steps.get("Resize", "") == ""
    assert ("Resize" in steps) != training
    assert steps["MaybeToTensor"] == "it is not torchvision's own"


TIMM = """
import hashlib, random, sys, numpy, torch
from timm.data import create_dataset, create_loader

kept = []  # A loader that has gone shares its report with the next one from its line.
for training in (False, True):
    torch.manual_seed(0), random.seed(0), numpy.random.seed(0)
    loader = create_loader(
        create_dataset("", sys.argv[1]), 64, 4, is_training=training, num_workers=2, device=torch.device("cpu"),
        auto_augment="rand-m9-mstd0.5", re_prob=0.5, interpolation="bicubic",
    )
    kept.append(loader)
    print(hashlib.sha256(b"".join(part.numpy().tobytes() for batch in loader for part in batch)).hexdigest())
"""


def test_timms_loader_gives_equal_batches_under_stoker_run(folder, tmp_path):
    (script := tmp_path / "train.py").write_text(TIMM)
    run = ["-m", "stoker", "run", "--seeding", "worker"]
    printed = [
        subprocess.run([sys.executable, *how, script, folder], capture_output=True, text=True, check=True).stdout
        for how in (
            [],
            [*run, "--report", tmp_path / "on.json"],
            [*run, "--no-replace-transforms", "--report", tmp_path / "off.json"],
        )
    ]
    assert len(printed[0].split()) == 2
    assert printed[0] == printed[1] == printed[2]
    replaced = [
        [each.read_text().count('"CenterCrop": ""') for each in tmp_path.glob(f"{name}*.json")]
        for name in ("on", "off")
    ]
    assert any(replaced[0])
    assert not any(replaced[1])


def test_without_the_extra_the_steps_run_as_they_are_and_the_report_says_so(folder, tmp_path):
    source = """
        import json, sys
        sys.modules["llvmlite"] = None
        from torchvision import datasets, transforms
        from stoker.torch import DataLoader

        chain = transforms.Compose([transforms.CenterCrop(8), transforms.ToTensor()])
        loader = DataLoader(datasets.ImageFolder(sys.argv[1], chain), 4)
        assert len(list(loader)) == 6
        print(json.dumps(loader.report().steps))
    """
    assert "stoker[images]" in json.loads(run_script(tmp_path, source, str(folder)).stdout)["Compose"]


@pytest.mark.parametrize(
    ("owner", "name"), [(T.Compose, "__call__"), (T.functional, "resize"), (Image, "open"), (Image.Image, "convert")]
)
def test_a_function_that_the_program_has_patched_runs_once_on_plain_images(folder, monkeypatch, owner, name):
    seen, original = [], getattr(owner, name)

    @functools.wraps(original)
    def patched(*args, **named):
        seen.append(type(args[0]))
        return original(*args, **named)

    monkeypatch.setattr(owner, name, patched)
    steps_with_equal_batches(ImageFolder(folder, basic()))
    assert seen[: len(seen) // 2] == seen[len(seen) // 2 :]
    assert len(seen) == 2 * 2 * 24


def test_statistics_that_are_parameters_are_each_steps_own(folder):
    def dataset(level):
        statistic = torch.nn.Parameter(torch.full((3,), level), requires_grad=False)
        return ImageFolder(folder, T.Compose([T.Resize((9, 9)), T.ToTensor(), T.Normalize(statistic, statistic)]))

    assert steps_with_equal_batches(dataset(0.5) + dataset(0.2))["Resize"] == ""


def test_properties_are_read_as_often_as_by_torchvision(folder):
    class Choosing(T.Compose):
        def __init__(self):
            pass

        transforms = property(lambda self: [T.Resize((9, 9), random.choice([2, 3])), T.ToTensor()])

    class Changing(ImageFolder):
        transform = property(lambda self: random.choice([Choosing(), Choosing()]), lambda self, value: None)

    assert steps_with_equal_batches(Changing(folder)) == {}


def test_a_step_whose_work_pillow_does_is_not_called_replaced(folder):
    chain = T.Compose([T.Resize((20, 20), T.InterpolationMode.LANCZOS), T.ToTensor()])
    assert "no kernel" in steps_with_equal_batches(ImageFolder(folder, chain))["Resize"]


def test_workers_may_be_forked_while_a_thread_loads_the_kernels(folder, tmp_path):
    source = """
        import sys
        from torchvision import datasets, transforms
        from stoker.torch import DataLoader

        chain = transforms.Compose([transforms.Resize((32, 32)), transforms.ToTensor()])
        data = datasets.ImageFolder(sys.argv[1], chain)
        on_a_thread = DataLoader(data, 4, num_workers=1, executor="thread")
        pairs = zip(on_a_thread, DataLoader(data, 4, num_workers=2, timeout=30))
        print(sum(first[0].equal(second[0]) for first, second in pairs))
    """
    assert run_script(tmp_path, source, folder).stdout == "6\n"


class Keeping(OpensItself):
    """It returns a tensor of the sample's own form first, and caches what it made."""

    def __init__(self, *arguments, erases):
        super().__init__(*arguments)
        self.kept, self.erases = {}, erases

    def __getitem__(self, index):
        if self.erases:
            image, _ = super().__getitem__(index)
            return (image if index % 2 else -image), image
        if index not in self.kept:
            self.kept[index] = super().__getitem__(index)
        return self.kept[index]


@pytest.mark.parametrize("erases", [False, True])
def test_samples_that_are_made_in_the_batch_may_be_kept_or_returned_twice(folder, erases):
    def run(loader, **options):
        torch.manual_seed(0)
        dataset = Keeping(folder, basic(), erases=erases)
        batches = loader(dataset, 4, num_workers=1, persistent_workers=True, **options)
        for batch in (batch for _ in range(3) for batch in batches):
            yield chains.details(batch)
            batch[0].zero_()

    is_equal = list(run(stoker.torch.DataLoader, seeding="worker")) == list(run(data.DataLoader))
    assert is_equal


@pytest.mark.parametrize("module", [T, v2], ids=["v1", "v2"])
def test_a_batch_in_which_some_samples_were_made_again_is_equal(folder, module):
    chain = module.Compose([*basic().transforms, module.RandomErasing(0.4), *[v2.ToImage()] * (module is v2)])
    assert steps_with_equal_batches(ImageFolder(folder, chain), 2)["Normalize"] == ""
