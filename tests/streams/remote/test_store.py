"""Each test of ``place`` runs against rclone's S3 server and against a web server."""

import logging
import os
import socket
import sys
import threading
import time
import traceback
from types import SimpleNamespace

import pytest

import stoker
from stoker.errors import FetchError, MissingExtra, ShardError
from stoker.streams.listing import patterns_of
from stoker.streams.remote import download, failures
from tests.streams.remote.support import (
    all_text,
    check_patterns,
    check_what_is_not_there,
    is_tar,
    on_threads,
    one,
    put,
    read,
)
from tests.streams.servers import KEY, SECRET, Reply, Server, s3_options, s3_server
from tests.streams.shards import write_parquet


@pytest.fixture(params=["s3", "http"])
def place(request, s3_if_installed, root, bucket, make_store):
    is_s3 = request.param == "s3"
    with Server(upstream=request.getfixturevalue("s3").url) if is_s3 else Server(root) as server:
        yield SimpleNamespace(
            server=server,
            url=f"{'s3:/' if is_s3 else server.url}/{bucket.name}",
            store=lambda **more: make_store(s3_options(server.url) if is_s3 else {}, **more),
        )


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(download, "PIECE_BYTES", 100)


def test_patterns_find_what_they_find_on_disk(place, bucket):
    check_patterns(place.store(), place.url, bucket)


def test_a_delta_table_is_refused(place, bucket):
    put(bucket / "t/a.tar")
    put(bucket / "t/_delta_log/0.json")
    with pytest.raises(ShardError, match=f"{place.url}/t is a Delta table"):
        place.store().find([place.url], is_tar)


def test_the_folders_in_a_bucket_give_columns(s3, bucket, tmp_path):
    for name in "n=1", "n=2", "_temporary/n=2":
        write_parquet(bucket / f"run=0/{name}/a.parquet", [{"id": 7}])
    rows = stoker.stream(f"s3://{bucket.name}/run=0/", storage_options=s3_options(s3.url), cache_dir=tmp_path)
    assert list(rows) == [{"id": 7, "n": 1}, {"id": 7, "n": 2}]


def test_what_is_not_there_is_named_at_once(place, bucket):
    check_what_is_not_there(place.store(), place.url, bucket)
    assert len(place.server.requests) <= 10


def test_many_names_in_a_bucket_take_one_listing(s3, bucket, make_store):
    for number in range(100):
        put(bucket / f"{number:03}.tar", number)
    with Server(upstream=s3.url) as server:
        store, patterns = make_store(s3_options(server.url)), patterns_of(f"s3://{bucket.name}/{{099..050}}.tar")
        listed = store.find(patterns, is_tar)
        assert [shard.size for (shard,) in listed] == list(range(99, 49, -1))
        assert len(server.requests) == 1
        server.fail(403)  # Listing is not allowed.
        assert store.find(patterns, is_tar) == listed
        with pytest.raises(FetchError, match=r"100\.tar does not exist"):
            store.find([*patterns, f"s3://{bucket.name}/100.tar"], is_tar)


def test_requests_overlap(web, bucket, make_store, small_pieces):
    """Each request is held until all 20 of its kind have come."""
    data = [put(bucket / f"{number}.tar", 2000) for number in range(20)]
    store, barrier = make_store(), threading.Barrier(20, timeout=15)
    web.fail(*[barrier.wait] * 60)
    shards = [shard for (shard,) in store.find(patterns_of(f"{web.url}/{bucket.name}/{{0..19}}.tar"), is_tar)]
    assert on_threads(lambda shard: read(store, shard, 5, 9), shards) == [each[5:9] for each in data]
    assert read(store, shards[0]) == data[0]
    assert len(web.requests) == 60


def test_only_the_range_is_fetched_and_only_once(place, bucket, small_pieces):
    data, store = put(bucket / "a.tar"), place.store()
    shard = one(store, f"{place.url}/a.tar")
    place.server.reset()
    place.server.latency = 0.05
    assert on_threads(lambda _: read(store, shard, 130, 777), range(32)) == [data[130:777]] * 32
    assert read(place.store(), shard, 130, 777) == data[130:777]
    assert read(store, shard, 5, 5) == b""
    assert (place.server.bytes_sent, len(place.server.requests)) == (647, 7)


def test_a_passing_fault_is_outlasted(place, bucket, monkeypatch):
    monkeypatch.setattr(failures, "_STALL_SECONDS", 0.15)
    store = place.store()
    for fault in 429, 503, "cut", "reset", "stall", "silent":
        data = put(bucket / f"{fault}.tar")
        place.server.fail(fault)
        shard = one(store, f"{place.url}/{fault}*")
        place.server.fail(fault)
        assert read(store, shard) == data, fault


def test_a_cut_answer_is_continued_for_as_long_as_bytes_come(place, bucket, monkeypatch):
    data, shard = put(bucket / "a.tar"), one(place.store(), f"{place.url}/a.tar")
    monkeypatch.setenv("STOKER_FETCH_SECONDS", "0.2")
    monkeypatch.setattr(failures.Patience, "stall", 20)
    place.server.reset()
    place.server.latency = 0.06
    place.server.fail(*["cut"] * 5)
    assert read(place.store(), shard) == data
    assert place.server.bytes_sent == len(data)


@pytest.mark.parametrize(("fault", "words"), [(503, "HTTP 503"), ("silent", "stalls"), ("reset", "hangs up")])
def test_a_lasting_fault_ends_at_the_deadline(place, bucket, monkeypatch, fault, words):
    data = put(bucket / "a.tar")
    shard = one(patient := place.store(), f"{place.url}/a.tar")
    with monkeypatch.context() as patch:
        patch.setenv("STOKER_FETCH_SECONDS", "0.2")
        patch.setattr(failures.Patience, "stall", 0.1 if fault == "silent" else 20)
        place.server.fail(*[fault] * 100)
        with pytest.raises(FetchError, match=rf"a\.tar.*{words}.*0.2 s.*STOKER_FETCH_SECONDS"):
            read(place.store(), shard)
    assert len(place.server.requests) < 20
    place.server.reset()
    assert read(patient, shard) == data


def test_retry_after_is_obeyed(web, bucket, make_store):
    put(bucket / "a.tar")
    web.fail(Reply(429, {"Retry-After": "1"}))
    began = time.monotonic()
    one(make_store(), f"{web.url}/{bucket.name}/a.tar")
    assert time.monotonic() - began >= 1


def test_a_host_that_cannot_be_reached_is_soon_given_up(make_store, monkeypatch):
    monkeypatch.setattr(failures, "_UNREACHABLE_SECONDS", 0.2)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        for store, pattern in (make_store(), f"{url}/a.tar"), (make_store(s3_options(url)), "s3://bucket/a.tar"):
            with pytest.raises(FetchError, match=r"a\.tar cannot be reached.*0\.2 s"):
                one(store, pattern)


def test_a_refusal_is_not_tried_again(place, bucket):
    put(bucket / "a.tar")
    shard = one(store := place.store(), f"{place.url}/a.tar")
    for status, words in (403, "is denied"), (401, "is denied"), (404, "does not exist"):
        place.server.reset()
        place.server.fail(status)
        with pytest.raises(FetchError, match=rf"a\.tar {words}"):
            read(store, shard)
        assert len(place.server.requests) == 1


@pytest.mark.parametrize("size", [1000, 1200, 300])
def test_an_object_that_changes_in_the_middle_of_a_fetch_is_an_error(place, bucket, size):
    put(bucket / "a.tar")
    shard = one(store := place.store(), f"{place.url}/a.tar")
    place.server.fail("cut", lambda: put(bucket / "a.tar", size, seed=1))
    with pytest.raises(FetchError, match=r"a\.tar has changed"):
        read(store, shard)
    assert read(store, one(store, shard.name)) == (bucket / "a.tar").read_bytes()


def test_without_etags_the_date_is_the_version(root, web, bucket, make_store):
    web.etags = False
    with s3_server(root, etags=False) as s3:
        for store, url in (make_store(), web.url), (make_store(s3.storage_options), "s3:/"):
            data = put(bucket / "a.tar")
            ((shard,),) = store.find([f"{url}/{bucket.name}"], is_tar)
            assert read(store, shard) == data
            put(bucket / "a.tar", seed=1)
            with pytest.raises(FetchError, match="has changed"):
                read(store, shard, 0, 10)


def test_without_a_version_nothing_is_taken_from_an_earlier_run(web, bucket, make_store, said):
    web.etags = web.dates = False
    for seed in range(2):
        data, store = put(bucket / "a.tar", seed=seed), make_store()
        assert read(store, one(store, f"{web.url}/{bucket.name}/a.tar")) == data
    assert "neither an ETag nor a date" in said[0]


def test_a_server_without_ranges_sends_a_shard_once(web, bucket, make_store, small_pieces):
    web.ranges = False
    data, store = put(bucket / "a.tar"), make_store()
    shard = one(store, f"{web.url}/{bucket.name}/a.tar")
    web.reset()
    web.fail("cut")
    assert [read(store, shard, 900, 1000), read(store, shard, 3, 500)] == [data[900:], data[3:500]]
    assert len(web.requests) == 2


def test_other_bytes_than_were_asked_for_are_not_taken(web, bucket, make_store):
    data, store = put(bucket / "a.tar"), make_store()
    shard = one(store, f"{web.url}/{bucket.name}/a.tar")
    tag = {"ETag": shard.version}
    web.fail(Reply(200, tag, data), Reply(206, {**tag, "Content-Range": "bytes 0-9/1000"}, data[:10]))
    assert read(store, shard, 10, 20) == data[10:20]


def test_a_signature_does_not_choose_the_object_but_another_parameter_may(web, bucket, make_store):
    put(bucket / "a.tar")
    store, url = make_store(), f"{web.url}/{bucket.name}/a.tar"
    shards = [one(store, f"{url}?{query}") for query in ("id=1&X-Amz-Signature=a%2F", "id=1&X-Amz-Signature=b", "id=2")]
    web.reset()
    for shard in shards:
        read(store, shard)
    assert [each.path.partition("?")[2] for each in web.requests] == ["id=1&X-Amz-Signature=a%2F", "id=2"]
    with pytest.raises(FetchError, match="cannot be told apart"):
        store.find([f"{url}?id=1", f"{url}?id=2"], is_tar)


def test_a_url_that_s3_has_signed_is_read(s3, bucket, make_store):
    import s3fs

    data, store = put(bucket / "a b.tar"), make_store()
    signer = s3fs.S3FileSystem(
        **s3.storage_options, config_kwargs={"signature_version": "s3v4"}, skip_instance_cache=True
    )
    shard = one(store, signer.url(f"{bucket.name}/a b.tar"))
    assert (shard.name, read(store, shard)) == (f"{s3.url}/{bucket.name}/a%20b.tar", data)


def test_each_scheme_may_have_its_own_options(s3, web, bucket, make_store):
    data = put(bucket / "a.tar")
    store = make_store({"s3": s3.storage_options, "https": {"headers": {"X-Token": "t"}}})
    listed = store.find([f"s3://{bucket.name}", f"{web.url}/{bucket.name}"], is_tar)
    assert [read(store, shard) for (shard,) in listed] == [data, data]
    assert {each.headers["X-Token"] for each in web.requests} == {"t"}


@pytest.mark.parametrize("fault", [403, 400, 503, "reset", Reply(302, {"Location": "/"})])
def test_credentials_stay_in_the_address(web, bucket, make_store, monkeypatch, tmp_path, said, caplog, fault):
    monkeypatch.setenv("STOKER_FETCH_SECONDS", "2")
    caplog.set_level(logging.INFO)
    put(bucket / "a.tar")
    url = f"{web.url.replace('//', f'//me:{SECRET}@')}/{bucket.name}/a.tar?token={SECRET}"
    shard = one(store := make_store(), url)
    read(store, shard, 0, 10)
    assert web.requests[-1].path.endswith(SECRET) and web.requests[-1].headers["Authorization"].startswith("Basic")
    monkeypatch.setenv("STOKER_FETCH_SECONDS", "0.1")
    web.fail(*[fault] * 100)
    texts = [repr(shard), *map(str, tmp_path.rglob("*")), *(str(each.read_bytes()) for each in tmp_path.glob("*/*/*"))]
    for call in lambda: read(make_store(), shard), lambda: one(make_store(), url):
        with pytest.raises(FetchError, match=r"a\.tar") as caught:
            call()
        texts += [all_text(caught.value), *traceback.format_exception(caught.value)]
    assert SECRET not in " ".join([*texts, *said, caplog.text])


def test_keys_in_an_s3_url_are_used_and_not_shown(s3, bucket, make_store):
    data, store = put(bucket / "a.tar"), make_store({**s3.storage_options, "secret": "wrong"})
    shard = one(store, f"s3://{KEY}:{SECRET}@{bucket.name}/a.tar")
    assert (shard.name, read(store, shard)) == (f"s3://{bucket.name}/a.tar", data)
    with pytest.raises(FetchError, match=r"Access to s3://.*a\.tar is denied.*storage_options") as caught:
        one(store, shard.name)
    assert "wrong" not in all_text(caught.value)


def test_an_unknown_option_is_named_without_its_value(place, bucket, make_store):
    options = s3_options(place.server.url) if place.url.startswith("s3") else {}
    with pytest.raises(FetchError, match=r"a\.tar cannot be fetched.*'pasword'") as caught:
        one(make_store({**options, "pasword": SECRET}), f"{place.url}/a.tar")
    assert SECRET not in all_text(caught.value)


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("nosuch://me:secret@127.0.0.1/a.tar", "no store that stoker reads"),
        ("s3:///a.tar", "names no bucket"),
        ("s3://bucket/a.tar?sig=secret", "Pass them as storage_options"),
    ],
)
def test_a_url_that_cannot_be_used_is_refused(web, make_store, url, words):
    with pytest.raises(ValueError, match=words) as caught:
        one(make_store(s3_options(web.url)), url)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("seconds", ["soon", "0", "nan"])
def test_a_bad_deadline_is_refused(make_store, monkeypatch, seconds):
    monkeypatch.setenv("STOKER_FETCH_SECONDS", seconds)
    with pytest.raises(ValueError, match="STOKER_FETCH_SECONDS must be a positive"):
        make_store()


def test_a_missing_client_names_the_extra(web, make_store, monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(MissingExtra, match=r"s3fs.*pip install .*\[remote\]"):
        one(make_store(s3_options(web.url)), "s3://bucket/a.tar")


def test_a_write_that_fails_is_not_blamed_on_the_store(place, bucket, monkeypatch, said, small_pieces):
    def pwrite(fd, data, offset, real=os.pwrite):
        if offset >= 500 and "memfd" not in os.readlink(f"/proc/self/fd/{fd}"):
            raise OSError(28, os.strerror(28))
        return real(fd, data, offset)

    data, store = put(bucket / "a.tar"), place.store()
    monkeypatch.setattr(os, "pwrite", pwrite)
    assert read(store, one(store, f"{place.url}/a.tar")) == data
    assert len(said) == 1 and "No space left" in said[0]
