import collections
import itertools
import pickle

import numpy as np
import pytest
import torch
from PIL import Image

import stoker
from stoker.errors import StateError
from stoker.sources import Images, Mix, Table
from stoker.sources.mix.order import Interleaving, RowCycle
from stoker.torch import DataLoader
from tests.sources.test_base import Noisy

APART = 10**6


def ranges(sizes):
    return [range(APART * at, APART * at + size) for at, size in enumerate(sizes)]


def tables(sizes, **options):
    return [Table({"id": np.array(rows), "name": [str(row) for row in rows]}, **options) for rows in ranges(sizes)]


def worst_stretch(ids, counts):
    """By how many rows any source is off its share, in the stretch where it is off most."""
    errors = [np.cumsum(np.r_[0, (ids // APART == at) - count / len(ids)]) for at, count in enumerate(counts)]
    return max(np.ptp(each) for each in errors)


@pytest.mark.parametrize("seed", range(10))
def test_every_stretch_holds_the_proportions_shuffled_or_not(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 400, count := rng.choice([1, 2, 3, 7, 40]))
    weights = rng.random(count) ** 3 + 0.002
    mix = Mix(tables(sizes), weights, seed, length=3000)
    ids = mix[:]["id"]
    assert ids[::7].tolist() == [mix[row]["id"] for row in range(0, 3000, 7)]
    assert np.abs(mix.counts - 3000 * weights / weights.sum()).max() < 1
    loader = stoker.Loader(mix, 500, shuffle=True, workers=0)
    epochs = [np.concatenate([batch["id"] for batch in loader]) for _ in range(2)]
    for order in (ids, *epochs):
        assert worst_stretch(order, mix.counts) < (1 if count <= 2 else 4)
        assert np.array_equal(np.sort(order), np.sort(ids))
    assert len({order.tobytes() for order in (ids, *epochs)}) == 3


def test_by_default_every_row_comes_and_no_row_repeats_before_its_source_is_used_up():
    mix = Mix(ranges([90, 4, 50]), [0.9, 0.1, 0])
    ids = list(mix)
    assert (len(mix), mix.counts) == (100, (90, 10, 0))
    assert sorted(each for each in ids if each < APART) == list(range(90))
    repeated = [each - APART for each in ids if each >= APART]
    assert sorted(repeated[:4]) == sorted(repeated[4:8]) == [0, 1, 2, 3]
    assert [APART * source + row for source, row in map(mix.locate, range(100))] == ids


@pytest.mark.parametrize("size", [1000, 4096, 30_030, 10**9])
def test_a_part_of_a_source_is_spread_over_all_of_it(size):
    tenths = collections.Counter(row * 10 // size for row in Mix([range(size)], [1], length=100))
    assert all(7 <= tenths[tenth] <= 13 for tenth in range(10))


def test_the_seed_decides_the_rows_and_they_stay_the_same_for_saved_states():
    def make(seed):
        return Mix([range(10), range(100, 105)], [2, 1], seed)

    assert (
        list(make(0))
        == list(pickle.loads(pickle.dumps(make(0))))
        == [7, 104, 0, 3, 101, 6, 9, 103, 2, 5, 100, 8, 1, 102, 4]
    )
    assert next(iter(stoker.Loader(make(0), 15, shuffle=True, workers=0))).tolist() == [
        2,
        9,
        102,
        7,
        3,
        104,
        6,
        0,
        100,
        1,
        5,
        101,
        8,
        4,
        103,
    ]
    assert len({tuple(make(seed)) for seed in range(6)}) == 6


def test_trillions_of_rows_need_no_table_and_lose_no_precision():
    counts = [10**13 + 7, 3 * 10**12 + 1, 999_999_999_989]
    pattern, walk = Interleaving(counts, 1), RowCycle(10**14 + 31, 1)
    rows = np.r_[np.random.default_rng(0).integers(sum(counts), size=500), 0, sum(counts) - 1]
    for source, positions, turns in pattern.split(rows):
        assert [pattern.turn_at(row) for row in rows[positions].tolist()] == [(source, turn) for turn in turns]
        assert np.array_equal(pattern.rows_of(source, turns), rows[positions])
        assert walk.rows(turns).tolist() == [walk.row(turn) for turn in turns.tolist()]


def test_ranks_share_the_rows_and_a_state_resumes_at_another_world_size():
    mix, seen = Mix(ranges([90, 30]), [3, 1]), []
    for rank in range(2):
        with stoker.Loader(mix, 8, shuffle=True, shard=(rank, 2), workers=0) as loader:
            seen += itertools.islice(loader, 3)
            saved = loader.state_dict()
    for rank in range(3):
        resumed = stoker.Loader(mix, 8, shuffle=True, shard=(rank, 3), workers=0)
        resumed.load_state_dict(saved)
        seen += resumed
    assert sorted(np.concatenate(seen)) == sorted(mix)
    with pytest.raises(StateError, match="mixture"):
        stoker.Loader(Mix(ranges([60, 60]), [1, 1]), 8, shuffle=True).load_state_dict(saved)


def test_a_user_s_source_mixes_with_a_built_in_one_and_is_collated_by_each_loader():
    own = [{"id": np.int64(APART + row), "name": str(APART + row)} for row in range(6)]
    mix, alike = Mix([tables([12])[0], own], [2, 1]), Mix(tables([12, 6]), [2, 1])
    for loader in (stoker.Loader(mix, 18, workers=1), DataLoader(mix, 18, num_workers=1), DataLoader(alike, 18)):
        [batch] = loader
        assert isinstance(batch["id"], torch.Tensor) == isinstance(loader, DataLoader)
        assert (batch["id"].tolist(), batch["name"]) == (alike[:]["id"].tolist(), alike[:]["name"])


def test_mixtures_nest_and_give_tensordicts():
    first, second, third = tables([8, 4, 4], tensordict=True)
    mix = Mix([Mix([first, second], [2, 1]), third], [3, 1])
    assert mix[:].batch_size == (16,)
    assert mix[:]["id"].tolist() == [mix[row]["id"] for row in range(16)]
    assert list(mix[:]["name"]) == [str(each) for each in mix[:]["id"].tolist()]


def test_a_bad_row_is_named_by_its_place_in_the_mixture_or_skipped():
    mix = Mix([Noisy({3}), Mix([Noisy({5, 6}), Noisy()], [1, 1])], [1, 2])
    good = Mix([Noisy(), Mix([Noisy(), Noisy()], [1, 1])], [1, 2])[:][1]["row"]
    inner = mix.sources[1]
    bad = [
        at
        for at, (source, row) in enumerate(map(mix.locate, range(120)))
        if (inner.locate(row) in [(0, 5), (0, 6)] if source else row == 3)
    ]
    with pytest.raises(OSError, match=rf"sample {bad[0]}\b"):
        list(stoker.Loader(mix, 1, workers=0))
    for batch_size in (1, 7):
        batches = list(stoker.Loader(mix, batch_size, workers=0, on_error="skip"))
        assert np.concatenate([each["row"] for _, each in batches]).tolist() == np.delete(good, bad).tolist()
        noise = np.concatenate([wide[:, 0] for wide, _ in batches])
        assert len(set(noise)) == 117


@pytest.mark.parametrize(
    ("sources", "weights", "message"),
    [
        ([], [], "a weight for each"),
        ([range(3)], [1, 2], "a weight for each"),
        ([range(3)] * 2, [1, -1], r"weights\[1\]"),
        ([range(3)] * 2, [1, float("nan")], r"weights\[1\]"),
        ([range(3)] * 2, [0, 0], "All weights are 0"),
        ([range(3), []], [1, 1], r"sources\[1\] is empty"),
        ([range(3), iter([])], [1, 1], r"sources\[1\].*__len__"),
        (["a.bin"], [1], r"sources\[0\] is a str"),
        ({"a": range(3)}, [1], "must be a list"),
        ([range(3)] * 2, [1, 1e-20], "length="),
    ],
)
def test_bad_arguments_are_named(sources, weights, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Mix(sources, weights)


def test_sources_that_cannot_share_a_batch_are_named():
    mix = Mix([Table({"x": np.zeros((4, 3))}), Table({"x": np.zeros((4, 1))})], [1, 1])
    with pytest.raises(ValueError, match=r"sample\['x'\] is an array of shape"):
        mix[:]


def test_image_folders_mix_whole_batches(tmp_path):
    for shade in (0, 255):
        (folder := tmp_path / str(shade) / "class").mkdir(parents=True)
        for name in "abc":
            Image.new("RGB", (20, 20), (shade,) * 3).save(folder / f"{name}.png")
    mix = Mix([Images(tmp_path / name, size=8, normalize=None, dtype="uint8") for name in ("0", "255")], [1, 2])
    [(images, labels)] = DataLoader(mix, 9, num_workers=1)
    assert images.flatten(1)[:, 0].tolist() == [255 * mix.locate(row)[0] for row in range(9)]
    assert labels.tolist() == [0] * 9
