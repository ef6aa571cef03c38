import contextlib
import os

import pytest

from stoker.transport.channel import Channel, socket_pair


@pytest.fixture
def ends():
    first, second = map(Channel, socket_pair())
    with contextlib.closing(first), contextlib.closing(second):
        yield first, second


def test_a_message_larger_than_the_socket_never_blocks_and_arrives_whole(ends):
    sender, receiver = ends
    messages, received = [(os.urandom(5 << 20),), ("next",)], []
    for message in messages:
        sender.send(message, wait=False)
    assert sender.unsent
    while len(received) < 2:
        received += receiver.receive(wait=False)
        sender.flush(wait=False)
    assert received == messages


def test_a_frame_that_was_cut_short_is_never_delivered(ends):
    sender, receiver = ends
    sender.send(("whole",), wait=False)
    sender.send((bytes(5 << 20),), wait=False)
    sender.hang_up()
    received = []
    while not receiver.ended:
        received += receiver.receive(wait=True)
    assert received == [("whole",)]
