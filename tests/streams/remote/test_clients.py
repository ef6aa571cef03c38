"""gs://, az:// and hf://: the real clients, against stand-ins for their services."""

import base64
import logging
import re

import pytest

import stoker
from stoker.errors import FetchError
from tests.streams.corpus import write_corpus
from tests.streams.remote import stand_ins
from tests.streams.remote.support import all_text, check_patterns, check_what_is_not_there, is_tar, one, put, read
from tests.streams.servers import SECRET, Server


@pytest.fixture(params=["gs", "az", "hf"])
def service(request, root, tmp_path):
    kinds = {"gs": stand_ins.Gcs, "az": stand_ins.Azure, "hf": lambda root: stand_ins.Hub(root, tmp_path / "commits")}
    with kinds[request.param](root) as server:
        yield server


@pytest.fixture
def url(service, bucket):
    return service.prefix + bucket.name


@pytest.fixture
def store(service, make_store):
    return make_store(service.storage_options)


def test_patterns_find_what_they_find_on_disk(store, url, bucket):
    check_patterns(store, url, bucket)


def test_what_is_not_there_is_named(store, url, bucket):
    check_what_is_not_there(store, url, bucket)


def test_only_the_range_is_fetched_despite_faults(service, store, url, bucket):
    data, shard = put(bucket / "a.tar"), one(store, f"{url}/*")  # Asked for a name, gcsfs leaves a request running.
    service.reset()
    service.fail(429, 503, "reset")
    assert read(store, shard, 100, 300) == read(store, shard, 100, 300) == data[100:300]
    assert service.bytes_sent == 200
    assert all(each.headers["Authorization"] for each in service.requests)
    service.fail("cut")
    assert read(store, shard) == data


def test_denied_access_is_named_without_the_credentials(service, store, make_store, url, bucket, caplog):
    caplog.set_level(logging.INFO)
    put(bucket / "a.tar")
    shard, texts = one(store, f"{url}/a.tar"), []
    service.fail(*[403] * 20)
    for call in lambda: read(store, shard), lambda: one(make_store(service.storage_options), shard.name):
        with pytest.raises(FetchError, match=re.escape(f"Access to {url}/a.tar is denied")) as caught:
            call()
        texts.append(all_text(caught.value))
    text = " ".join([*texts, caplog.text, shard.address])
    assert SECRET not in text and base64.b64encode(SECRET.encode()).decode() not in text


@pytest.mark.parametrize("service", ["gs", "az"], indirect=True)
def test_a_changed_object_is_an_error(store, url, bucket):
    put(bucket / "a.tar")
    shard = one(store, f"{url}/a.tar")
    data = put(bucket / "a.tar", seed=1)
    with pytest.raises(FetchError, match=r"a\.tar has changed"):
        read(store, shard)
    assert read(store, one(store, shard.name)) == data


@pytest.mark.parametrize("service", ["az", "hf"], indirect=True)
def test_a_listing_is_tried_again(service, store, url, bucket):
    put(bucket / "a.tar")
    service.fail(503, "reset", 429)
    assert one(store, f"{url}/a.tar").size == 1000


@pytest.mark.parametrize("service", ["hf"], indirect=True)
def test_a_dataset_is_read_at_one_commit(service, store, make_store, url, bucket):
    data = [put(bucket / name) for name in ("a.tar", "b.tar")]
    first = one(store, f"{url}/a.tar")
    put(bucket / "b.tar", seed=1)
    second = one(store, f"{url}/b.tar")
    assert [read(store, first), read(store, second)] == data
    (later,) = make_store(service.storage_options).find([url], is_tar)
    assert [later[0] == first, later[1] == second] == [True, False]


@pytest.mark.parametrize("service", ["gs", "hf"], indirect=True)
def test_a_stream_has_the_rows_that_it_has_on_disk_and_asks_no_other_host(service, url, bucket, tmp_path, monkeypatch):
    """Left to themselves, gcsfs and huggingface_hub would send their telemetry to ``other``."""
    write_corpus(bucket, "jsonl.gz")
    with Server(tmp_path) as other:
        monkeypatch.setenv("GCE_METADATA_HOST", other.url.removeprefix("http://"))
        monkeypatch.setenv("HF_ENDPOINT", other.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
        for name in "NO_GCE_CHECK", "GCSFS_NO_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK":
            monkeypatch.delenv(name, raising=False)
        stream = stoker.stream(f"{url}/*.gz", storage_options=service.storage_options, cache_dir=tmp_path / "cache")
        assert list(stream) == list(stoker.stream(bucket))
    assert not other.requests
