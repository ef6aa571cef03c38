import gzip
import io
import struct
import tracemalloc

import pytest
import zstandard

from stoker.errors import ShardError
from tests.streams.formats.reading import RangeStore, read
from tests.streams.shards import compress, tar_bytes, write_bytes

CODECS = ["a.gz", "a.zst", "a.bz2", "a.xz"]
ROWS = [{"n": n, "text": "words " * 50} for n in range(8000)]
TEXT = b"".join(b'{"n": %d, "text": "%s"}\n' % (n, b"words " * 50) for n in range(8000))


@pytest.mark.parametrize("codec", [*CODECS, "plain"])
def test_the_first_bytes_decide_the_codec_whatever_the_name(tmp_path, codec):
    archive = compress(tar_bytes([("a.txt", b"x")]), codec)
    for name in ("a.tar", "a.tar.gz"):
        assert [row["txt"] for row in read(write_bytes(tmp_path / name, archive))] == [b"x"]
    text = compress(TEXT[: TEXT.index(b'{"n": 50,')], codec)
    assert read(write_bytes(tmp_path / "a.jsonl.zst", text)) == ROWS[:50]
    assert read(write_bytes(tmp_path / "a.jsonl", text), step=50, store=RangeStore()) == ROWS[:50]


@pytest.mark.parametrize("codec", CODECS)
def test_every_frame_is_read(tmp_path, codec):
    frames = [compress(part, codec) for part in (TEXT[:1000], b"", TEXT[1000:2_500_000], TEXT[2_500_000:])]
    assert read(write_bytes(tmp_path / "a.jsonl.gz", b"".join(frames))) == ROWS


@pytest.mark.parametrize("codec", CODECS)
def test_a_damaged_later_frame_is_not_taken_for_the_end(tmp_path, codec):
    frame = compress(b"{}\n", codec)
    with pytest.raises(ShardError, match=r"a\.jsonl\.gz is damaged"):
        read(write_bytes(tmp_path / "a.jsonl.gz", frame + b"?" + frame[1:]))


def test_zstd_may_have_skippable_frames_no_content_size_and_a_long_window(tmp_path):
    parameters = zstandard.ZstdCompressionParameters(window_log=31, write_content_size=0)
    file = io.BytesIO()
    with zstandard.ZstdCompressor(compression_params=parameters).stream_writer(file, closefd=False) as writer:
        writer.write(TEXT)
    assert zstandard.get_frame_parameters(file.getvalue()).window_size == 2 << 30
    skippable = struct.pack("<II", 0x184D2A5E, 3) + b"abc"
    assert read(write_bytes(tmp_path / "a.jsonl.zst", skippable + file.getvalue() + skippable)) == ROWS


def test_gzip_may_be_padded_with_zeros(tmp_path):
    assert read(write_bytes(tmp_path / "a.jsonl.gz", gzip.compress(b"{}\n") + bytes(1000))) == [{}]


@pytest.mark.parametrize(
    ("name", "message"), [("a.tar.zst", "grows from .* 200 times"), ("a.jsonl.zst", "longer than the limit of 64")]
)
def test_a_shard_that_expands_without_end_is_refused_in_bounded_memory(tmp_path, name, message):
    path = write_bytes(tmp_path / name, zstandard.compress(b"x" * (16 << 20)) * 1000)
    tracemalloc.start()
    try:
        with pytest.raises(ShardError, match=message) as caught:
            read(path)
        assert tracemalloc.get_traced_memory()[1] < 100 << 20
    finally:
        tracemalloc.stop()
    assert name in str(caught.value)
