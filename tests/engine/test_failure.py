import dataclasses
import pickle
import subprocess
import threading
import urllib.error

import cloudpickle
import pytest

from stoker.engine.worker.failure import Failure
from stoker.errors import add_note


class Described(Exception):
    def __init__(self, reason):
        self.reason = reason

    def __str__(self):
        return f"failed: {self.reason}"


@dataclasses.dataclass
class TwoFields(Exception):
    path: str
    line: int


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


def carried(error, dumps=cloudpickle.dumps):
    try:
        raise error
    except BaseException as caught:
        add_note(caught, "It was loading sample 7.")
        return pickle.loads(pickle.dumps(Failure.of(caught, 2, dumps))).rebuild()


@pytest.mark.parametrize(
    "error",
    [
        ValueError("bad"),
        KeyError("key"),
        StopIteration(),
        FileNotFoundError(2, "No such file", "a.jpg"),
        ImportError("no module", name="x"),
        SyntaxError("bad", ("a.py", 1, 1, "?")),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid"),
        subprocess.CalledProcessError(1, "ffmpeg"),
        urllib.error.URLError("refused"),
        Described("truncated"),
        TwoFields("a.csv", 3),
        Unprintable(),
    ],
    ids=lambda error: type(error).__name__,
)
def test_any_exception_keeps_its_type_and_shows_worker_sample_and_traceback(error):
    rebuilt = carried(error)
    for each in (rebuilt, pickle.loads(pickle.dumps(rebuilt))):
        assert isinstance(each, type(error))
        assert "worker process 2.\nIt was loading sample 7.\nOriginal Traceback" in str(each)
        assert "in carried\n" in str(each)


def test_attributes_travel_unless_they_cannot_be_pickled():
    error = OSError(28, "full")
    error.shard, error.lock = 4, threading.Lock()
    rebuilt = carried(error)
    assert (type(rebuilt), rebuilt.errno, rebuilt.shard, hasattr(rebuilt, "lock")) == (OSError, 28, 4, False)


def test_a_type_that_needs_more_than_a_message_is_a_runtime_error_too():
    rebuilt = carried(TwoFields("a.csv", 3))
    assert isinstance(rebuilt, RuntimeError)
    assert (rebuilt.path, rebuilt.line) == ("a.csv", 3)


def test_a_class_that_cannot_be_pickled_arrives_as_its_base():
    class Locked(LookupError):
        lock = threading.Lock()

    rebuilt = carried(Locked("inner"))
    assert type(rebuilt) is LookupError
    assert "Caught Locked" in str(rebuilt)


def test_a_class_that_the_consumer_cannot_load_arrives_as_a_runtime_error():
    rebuilt = Failure(b"cno_such_module\nError\n.", {}, "text").rebuild()
    assert (type(rebuilt), str(rebuilt)) == (RuntimeError, "text")


def test_the_cause_is_shown():
    error = ValueError("outer")
    error.__cause__ = OSError("inner")
    assert "OSError: inner" in str(carried(error))
