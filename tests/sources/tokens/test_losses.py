import json
import warnings

import numpy as np
import pytest

import stoker
from stoker.sources import Mix, TokenShards, write_tokens

BOS = 50256


@pytest.fixture
def shard(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def write(length, bos=BOS, vocabulary=BOS, lead=0):
        tokens = np.random.default_rng(0).integers(0, vocabulary, 400_000)
        tokens[lead::length] = bos
        write_tokens(path := tmp_path / f"{length}.bin", tokens)
        return path

    return write


def said(*arguments, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        TokenShards(*arguments, **options)
    assert all(each.filename == __file__ for each in caught)
    return [str(each.message) for each in caught]


def test_the_default_packing_warns_if_it_drops_much_and_a_chosen_one_does_not(shard):
    (message,) = said(shard(2000), 999)
    assert "drops 50.0% of the tokens" in message
    assert 'packing="stream"' in message
    assert said(shard(2000), 999, "bos") == said(shard(2000), 999, "best_fit") == said(shard(50, lead=9), 999) == []
    assert said(shard(100_000), 999, "bos") == []


@pytest.mark.parametrize("options", [{}, {"packing": "best_fit"}, {"packing": "stream", "positions": True}])
def test_the_bos_id_of_another_tokenizer_gets_one_warning_that_offers_the_right_one(shard, options):
    path = shard(50, 128_000, 128_000)
    for given in ({}, {"bos_id": BOS}):
        (message,) = said(path, 999, **options, **given)
        assert "bos_id=50256 looks wrong" in message
        assert "begins with 128000" in message
    assert said(path, 999, bos_id=128_000, **options) == said(path, 999, "stream") == []


def test_the_default_bos_id_looks_wrong_where_it_is_a_common_token_of_a_larger_vocabulary(shard):
    path = shard(50, BOS, 128_000, lead=9)
    assert "has ids up to 127999" in said(path, 999)[0]
    assert said(path, 999, bos_id=BOS) == []


def test_the_report_has_the_dropped_share(shard):
    half, whole = TokenShards(shard(2000), 999, "bos"), TokenShards(shard(50), 999)
    loaders = {0.5: stoker.torch.DataLoader(half, 8), 0.25: stoker.Loader(Mix([half, whole], [1, 1]), 8)}
    for share, loader in loaders.items():
        list(loader)
        report = loader.report()
        assert report.dropped_fraction == json.loads(json.dumps(report.to_dict()))["dropped_fraction"] == share
        assert f"{share:.1%} of the shards' tokens" in str(report)
        assert f"{share:.1%}" in report.to_html()
    assert stoker.Loader(range(3)).report().dropped_fraction is None
