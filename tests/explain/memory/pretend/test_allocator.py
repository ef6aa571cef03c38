import random

import pytest

from stoker.explain.memory.pretend.allocator import Allocator

MIB = 1 << 20


ROOM = 1 << 40


@pytest.mark.parametrize(
    ("request_", "allocated", "reserved"),
    [(1, 512, 2 * MIB), (MIB, MIB, 2 * MIB), (MIB + 1, MIB + 512, 20 * MIB), (11 * MIB, 12 * MIB, 12 * MIB)],
)
def test_the_allocator_rounds_as_torchs_does(request_, allocated, reserved):
    allocator = Allocator()
    allocator.take(request_, ROOM)
    assert (allocator.allocated, allocator.reserved) == (allocated, reserved)


def test_the_allocator_reuses_its_cache_and_empties_it_when_the_card_is_full():
    allocator = Allocator()
    allocator.free(allocator.take(40 * MIB, ROOM))
    allocator.free(allocator.take(30 * MIB, ROOM))
    assert allocator.reserved == 40 * MIB
    allocator.take(50 * MIB, 60 * MIB)
    assert allocator.reserved == 50 * MIB


def test_chunks_never_overlap_and_all_come_back():
    draw, allocator, held = random.Random(0), Allocator(), []
    for _ in range(1500):
        if held and draw.random() < 0.48:
            allocator.free(held.pop(draw.randrange(len(held))))
        else:
            held.append(allocator.take(int(2 ** draw.uniform(0, 26)), ROOM))
        spans = sorted((chunk.start, chunk.start + chunk.size) for chunk in held)
        assert all(end <= start for (_, end), (start, _) in zip(spans, spans[1:], strict=False))  # noqa: RUF007
    for chunk in held:
        allocator.free(chunk)
    allocator.empty_cache()
    assert (allocator.allocated, allocator.reserved) == (0, 0)
