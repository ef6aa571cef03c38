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


def get(generator: Any) -> bytes:
    if isinstance(generator, random.Random):
        return get_python(generator)
    if isinstance(generator, np.random.RandomState):
        return get_legacy(generator)
    if isinstance(generator, np.random.Generator):
        return json.dumps(generator.bit_generator.state, default=np.ndarray.tolist).encode()
    tensor = generator.get_state()
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


def put(generator: Any, state: bytes) -> None:
    if isinstance(generator, random.Random):
        put_python(generator, state)
    elif isinstance(generator, np.random.RandomState):
        put_legacy(generator, state)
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
def _twister_at(address: int) -> memoryview:
    """It keeps nothing alive: use it only while the generator is held."""
    return memoryview((ctypes.c_char * _TWISTER_BYTES).from_address(address)).cast("B")


def _finds_pythons_twister() -> bool:
    """Whether the place and the words follow the object's header, as they have in every CPython so far."""
    probe = random.Random(0)
    if sys.implementation.name != "cpython" or random.Random.__basicsize__ < _HEADER + _TWISTER_BYTES:
        return False
    *words, place = probe.getstate()[1]
    return _twister_at(id(probe) + _HEADER) == array("I", [place, *words]).tobytes()


_HEADER = object.__basicsize__
_COPIED = random.Random if _finds_pythons_twister() else None


def get_python(generator: random.Random) -> bytes:
    if type(generator) is _COPIED:
        raw, gauss = _twister_at(id(generator) + _HEADER).tobytes(), generator.gauss_next  # type: ignore[attr-defined]
        state = raw[4:] + raw[:4]
    else:
        _, words, gauss = generator.getstate()
        state = array("I", words).tobytes()
    return state if gauss is None else state + _DOUBLE.pack(gauss)


def put_python(generator: random.Random, state: bytes) -> None:
    if type(generator) is _COPIED and len(state) == _TWISTER_BYTES and _is_in_range(state):
        _twister_at(id(generator) + _HEADER)[:] = state[-4:] + state[:-4]
        generator.gauss_next = None  # type: ignore[attr-defined]
    else:
        gauss = _DOUBLE.unpack(state[_TWISTER_BYTES:])[0] if len(state) > _TWISTER_BYTES else None
        generator.setstate((3, tuple(array("I", state[:_TWISTER_BYTES])), gauss))


def _is_in_range(state: bytes) -> bool:
    return int.from_bytes(state[-4:], sys.byteorder) <= 624


def _numpys_twister(generator: np.random.RandomState) -> memoryview | None:
    bits = generator._bit_generator
    return _twister_at(bits.ctypes.state_address) if type(bits) is np.random.MT19937 else None


def _take_left_over(generator: np.random.RandomState, twister: memoryview, state: bytes) -> float | None:
    """Normals come in pairs, and drawing one that was left over leaves the twister in ``state``."""
    normal = generator.standard_normal()
    if twister.tobytes() == state:
        return normal
    generator.standard_normal()
    return None


def get_legacy(generator: np.random.RandomState) -> bytes:
    if (twister := _numpys_twister(generator)) is None:
        return json.dumps(generator.get_state(legacy=False), default=np.ndarray.tolist).encode()
    state = twister.tobytes()
    if (normal := _take_left_over(generator, twister, state)) is None:
        twister[:] = state
    else:
        put_legacy(generator, state := state + _DOUBLE.pack(normal))
    return state


def put_legacy(generator: np.random.RandomState, state: bytes) -> None:
    if (twister := _numpys_twister(generator)) is None:
        generator.set_state(json.loads(state))
    elif len(state) == _TWISTER_BYTES:
        _take_left_over(generator, twister, twister.tobytes())
        twister[:] = state
    else:
        words = np.frombuffer(state, np.uint32, 625).tolist()
        generator.set_state(("MT19937", words[:624], words[624], 1, _DOUBLE.unpack(state[_TWISTER_BYTES:])[0]))
