import grain
import numpy as np
import pytest

from stoker.grain import internals, shuffle

stock = internals.index_shuffle_module.index_shuffle


@pytest.mark.parametrize("last", [2**14, 2**16 - 1, 2**16, 2**16 + 1, 999_999, 2**18, 2**18 + 1, 2**32 + 5, 2**48 - 2])
def test_many_places_at_once_go_where_grain_puts_each(last):
    rng = np.random.default_rng(last)
    for seed in (0, 2**32 - 1, int(rng.integers(2**32))):
        places = [0, last, *rng.integers(last, size=200).tolist()]
        expected = [stock(place, last, seed, shuffle.ROUNDS) for place in places]
        assert shuffle.shuffled(np.array(places, np.uint64), last, seed).tolist() == expected


def test_evenly_spaced_places_seldom_ask_grain_and_another_answer_of_its_own_wins():
    def answers(function):
        asked = []
        shuffler = shuffle.Shuffler(lambda *given: asked.append(given) or function(*given), 50_000, looks_ahead=True)
        places = [(place, seed) for seed in (5, 6) for place in range(1, 50_000, 7)]
        assert [shuffler(*each) for each in places] == [function(place, 49_999, seed, 4) for place, seed in places]
        return len(asked) / len(places)

    assert answers(stock) < 0.05
    assert answers(lambda place, *_: place) == 1


def test_a_sliced_dataset_and_a_sampler_keep_their_order_from_one_epoch_into_the_next(monkeypatch):
    monkeypatch.setattr(internals, "TAKES_SHORTCUTS", True)
    dataset = grain.MapDataset.range(20_000).shuffle(2**32 - 1).repeat()[1::3]
    assert list(map(internals.lookup_of(dataset), range(6000, 7500))) == [dataset[at] for at in range(6000, 7500)]
    sampler = grain.samplers.IndexSampler(40_001, grain.sharding.ShardOptions(1, 2), shuffle=True, seed=3)
    indices = range(39_001, 42_000, 2)
    assert list(map(internals.key_function(sampler), indices)) == [sampler[at].record_key for at in indices]
