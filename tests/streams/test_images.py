"""A ``Compose`` in a stream's ``map``, as a program meets it: through both loaders, from tar shards."""

import copy
import functools
import io
import random

import pytest

pytest.importorskip("torchvision")
pytest.importorskip("simplejpeg")

import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2

import stoker
import stoker.torch
from stoker.errors import ShardError
from stoker.vision import encoded, slots
from tests.streams.shards import write_tar
from tests.vision import chains
from tests.vision.chains import MEAN, STD

ROWS, BATCH, SIDE = 48, 6, 96
FILES = [chains.encoded(chains.picture(random.Random(at), 130 + at, 110), "420") for at in range(ROWS)]
V1 = v1.Compose([v1.RandomResizedCrop(SIDE), v1.RandomHorizontalFlip(), v1.ToTensor(), v1.Normalize(MEAN, STD)])
V2 = v2.Compose(
    [v2.RandomResizedCrop(SIDE), v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
)
DOORS = {
    "Loader": lambda stream, workers=1, **options: stoker.Loader(stream, BATCH, workers=workers, seed=0, **options),
    "torch": lambda stream, workers=1, **options: stoker.torch.DataLoader(
        stream, BATCH, num_workers=workers, **options
    ),
}
UNREPLACED = {"workers": 0, "start": "auto", "replace_transforms": False}


def shards_of(folder, files):
    samples = [{"__key__": f"{at:02}", "jpg": data, "cls": at} for at, data in enumerate(files)]
    return stoker.stream([write_tar(folder / f"{at}.tar", samples[at::3]) for at in range(3)]).shuffle()


@pytest.fixture
def shards(tmp_path):
    return shards_of(tmp_path, FILES)


def by_pillow(row):
    return {**row, "jpg": Image.open(io.BytesIO(row["jpg"])).convert("RGB"), "cls": int(row["cls"])}


def images_of(loader):
    with loader:
        batches = [(batch["cls"].tolist(), chains.details(batch["jpg"].contiguous())) for batch in loader]
        return batches, loader.report().steps


def check_equal_to_torchvision(door, shards, then, **options):
    """Returns the report's steps."""
    ours, steps = images_of(DOORS[door](then(shards.decode()), **options))
    theirs, none = images_of(DOORS[door](then(shards.map(by_pillow)), **{**options, **UNREPLACED}))
    is_equal = ours == theirs  # pytest would take minutes to show the difference.
    assert is_equal
    assert ours
    assert not none
    return steps


@pytest.fixture
def tally(monkeypatch, tmp_path):
    """Counts, over forked workers too, the images that Pillow decoded and the batches that needed no stacking."""
    log = tmp_path / "tally"
    log.touch()

    def noting(owner, name, word):
        original = getattr(owner, name)

        def noted(*arguments):
            if (result := original(*arguments)) is not None:
                with log.open("a") as file:
                    print(word, file=file)
            return result

        monkeypatch.setattr(owner, name, noted)

    noting(encoded, "_by_pillow", "pillow")
    noting(slots.Slots, "stacked", "placed")
    return lambda word: log.read_text().split().count(word)


def transformed(row, steps):
    return {"jpg": steps(row["jpg"]), "cls": row["cls"]}


def closed_over(steps):
    return lambda row: transformed(row, steps)


class Holder:
    def __init__(self):
        self.steps = copy.deepcopy(V1)

    def __call__(self, row):
        return transformed(row, self.steps)


MAPS = {
    "global": lambda row: {"jpg": V1(row["jpg"]), "cls": row["cls"]},
    "closure": closed_over(copy.deepcopy(V1)),
    "attribute": Holder(),
    "partial": functools.partial(transformed, steps=copy.deepcopy(V1)),
    "v2 on a field": closed_over(V2),
    "v2 on the row": V2,
}


@pytest.mark.parametrize(("door", "workers"), [("Loader", 0), ("torch", 0), ("Loader", 2)])
def test_the_kernels_run_at_any_worker_count(shards, door, workers):
    steps = check_equal_to_torchvision(door, shards, lambda stream: stream.map(MAPS["global"]), workers=workers)
    assert steps["open and decode"] == steps["Normalize"] == ""


@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize("name", MAPS)
def test_a_compose_in_a_map_runs_on_the_kernels_and_gives_torchvisions_bits(shards, tally, door, name):
    steps = check_equal_to_torchvision(door, shards, lambda stream: stream.map(MAPS[name]), start="fork")
    assert {"open and decode", "RandomResizedCrop", "Normalize"} <= steps.keys()
    assert set(steps.values()) == {""}
    assert BATCH < tally("pillow") <= 2 * BATCH  # A first small batch is torchvision's, and then some are compared.
    if not name.startswith("v2"):
        assert tally("placed") == ROWS // BATCH - 2


LATER = {
    "filter before": lambda stream: stream.filter(lambda row: row["jpg"].width % 5).map(V2),
    "filter after": lambda stream: stream.map(Holder()).filter(lambda row: row["cls"] % 5),
    "changed in place": lambda stream: stream.map(Holder()).map(lambda row: {**row, "jpg": row["jpg"].mul_(2)}),
    "some replaced": lambda stream: stream.map(Holder()).map(
        lambda row: {**row, "jpg": -row["jpg"]} if row["cls"] % 2 else row
    ),
    "second view": lambda stream: stream.map(lambda row: {"first": V1(row["jpg"]), **transformed(row, V1)}),
    "strides seen": lambda stream: stream.map(V2).map(lambda row: {**row, "jpg": row["jpg"] * row["jpg"].stride(0)}),
}


@pytest.mark.parametrize("name", LATER)
def test_other_stages_get_what_torchvision_would_give_them(shards, name):
    assert check_equal_to_torchvision("Loader", shards, LATER[name])["open and decode"] == ""


@pytest.mark.parametrize(("door", "fills"), [("Loader", True), ("torch", False)])
def test_other_kinds_of_image_and_damaged_ones_do_not_disturb_their_batches(tmp_path, door, fills):
    forms = [*chains.FORMS] * (ROWS // len(chains.FORMS))
    files = [chains.encoded(chains.picture(random.Random(at), 99, 80), form) for at, form in enumerate(forms)]
    files[::7] = [chains.damaged(data, "cut") for data in files[::7]]
    shards, options = shards_of(tmp_path, files), {"on_error": "skip", "fill_batches": fills}
    with pytest.warns(Warning, match="[Ss]kip"):
        check_equal_to_torchvision(door, shards, lambda stream: stream.map(Holder()), **options)
    with pytest.raises(ShardError, match="'jpg' cannot be decoded") as raised:
        images_of(DOORS[door](shards.decode().map(Holder())))
    assert ".tar" in f"{raised.value} {getattr(raised.value, '__notes__', '')}"
