"""One generator's state as bytes, and its seeding, for each kind of generator.

Python's and NumPy's twisters are copied straight from their memory. Their own methods copy word by word, which takes
longer than a whole small batch.
"""

from __future__ import annotations

import ctypes
import functools
import json
import random
import struct
import sys
from array import array
from typing import Any

import numpy as np

_TWISTER_BYTES = 625 * 4
"""624 words, and the place of the next one."""
_DOUBLE = struct.Struct("<d")
_LEFT_OVER = struct.Struct("id")
"""Whether there is one, and its value."""


def get(generator: Any) -> bytes:
    if isinstance(generator, random.Random):
        return _get_python(generator)
    if isinstance(generator, np.random.RandomState):
        return _get_legacy(generator)
    if isinstance(generator, np.random.Generator):
        return json.dumps(generator.bit_generator.state, default=np.ndarray.tolist).encode()
    tensor = generator.get_state()
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


def put(generator: Any, state: bytes) -> None:
    if isinstance(generator, np.random.RandomState) and type(generator._bit_generator) is not np.random.MT19937:
        generator.set_state(json.loads(state))
    elif isinstance(generator, (random.Random, np.random.RandomState)):
        _put_twister(generator, state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = json.loads(state)
    else:
        generator.set_state(sys.modules["torch"].from_numpy(np.frombuffer(state, np.uint8).copy()))


def seed(generator: Any, value: int) -> None:
    """In place, so that whatever shares the generator follows."""
    if isinstance(generator, random.Random):
        generator.seed(value)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(np.random.RandomState(type(generator._bit_generator)(value)).get_state(legacy=False))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(value).state
    else:
        generator.manual_seed(value)


@functools.lru_cache(64)
def _memory(address: int, size: int) -> memoryview:
    """It keeps nothing alive: use it only while the generator is held."""
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


def _offset_of(contents: bytes, probe: Any) -> int:
    """Where an object of this type keeps such contents, or -1. So no layout is assumed that was not seen."""
    is_cpython = sys.implementation.name == "cpython"
    return ctypes.string_at(id(probe), type(probe).__basicsize__).find(contents) if is_cpython else -1


def _find_offsets() -> tuple[int, int]:
    python, numpy = random.Random(0), np.random.RandomState(0)
    *words, place = python.getstate()[1]
    numpy.standard_normal()
    normal: Any = numpy.get_state()
    twister, left_over = array("I", [place, *words]).tobytes(), _LEFT_OVER.pack(*normal[3:])
    return _offset_of(twister, python), _offset_of(left_over, numpy)


_PYTHONS_OFFSET, _LEFT_OVER_OFFSET = _find_offsets()


def pythons_memory(generator: random.Random) -> memoryview | None:
    """The place of the next word, and the words."""
    found = _PYTHONS_OFFSET >= 0 and type(generator) is random.Random
    return _memory(id(generator) + _PYTHONS_OFFSET, _TWISTER_BYTES) if found else None


def numpys_memory(generator: np.random.RandomState) -> tuple[memoryview, memoryview] | None:
    """The words and the place of the next, and then the normal that may be left over of a pair."""
    bits = generator._bit_generator
    if _LEFT_OVER_OFFSET < 0 or type(bits) is not np.random.MT19937:
        return None
    left_over = _memory(id(generator) + _LEFT_OVER_OFFSET, _LEFT_OVER.size)
    return _memory(bits.ctypes.state_address, _TWISTER_BYTES), left_over


def _get_python(generator: random.Random) -> bytes:
    if (memory := pythons_memory(generator)) is not None:
        state, gauss = memory[4:].tobytes() + memory[:4].tobytes(), generator.gauss_next  # type: ignore[attr-defined]
    else:
        _, words, gauss = generator.getstate()
        state = array("I", words).tobytes()
    return state if gauss is None else state + _DOUBLE.pack(gauss)


def _get_legacy(generator: np.random.RandomState) -> bytes:
    if (memory := numpys_memory(generator)) is not None:
        state, (has_gauss, gauss) = memory[0].tobytes(), _LEFT_OVER.unpack(memory[1])
    elif type(generator._bit_generator) is np.random.MT19937:
        _, words, place, has_gauss, gauss = generator.get_state()
        state = array("I", [*words, place]).tobytes()
    else:
        return json.dumps(generator.get_state(legacy=False), default=np.ndarray.tolist).encode()
    return state + _DOUBLE.pack(gauss) if has_gauss else state


def _put_twister(generator: Any, state: bytes) -> None:
    words = array("I", state[:_TWISTER_BYTES]).tolist()
    gauss = _DOUBLE.unpack(state[_TWISTER_BYTES:])[0] if len(state) > _TWISTER_BYTES else None
    if isinstance(generator, random.Random):
        generator.setstate((3, tuple(words), gauss))
    else:
        generator.set_state(("MT19937", words[:624], words[624], gauss is not None, gauss or 0.0))
