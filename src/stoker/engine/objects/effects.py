"""What a function's instructions show that it may do. The code is read, never run."""

from __future__ import annotations

import dis
import functools
import itertools
import types
from collections.abc import Iterator

from stoker.engine.objects.loading_code import blocks_of

_STORES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_SLICE", "DELETE_ATTR", "DELETE_GLOBAL", "DELETE_SUBSCR", "INPLACE_")
_MUTATORS = frozenset(
    {
        *("append", "appendleft", "extend", "insert", "remove", "pop", "popleft", "popitem", "clear", "sort"),
        *("reverse", "rotate", "add", "discard", "update", "setdefault", "shuffle", "fill", "put", "copyto", "paste"),
        *("putmask", "thumbnail", "setattr", "delattr", "heappush", "heappop", "__setitem__", "__setattr__"),
    }
)
_NEW = ("BUILD_MAP", "BUILD_CONST_KEY_MAP", "BUILD_LIST", "BUILD_SET")


@functools.lru_cache(1024)
def may_write(code: types.CodeType) -> bool:
    """False if it is seen to change nothing in place, other than containers that it made itself."""
    for block in blocks_of(code):
        steps = list(dis.get_instructions(block))
        made = _made_here(block, steps)
        for owner, key, step in zip(steps, steps[1:], steps[2:], strict=False):
            name = step.argval if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL") else ""
            if step.opname == "STORE_SUBSCR":
                writes = not (_local(owner) in made and key.opname in ("LOAD_CONST", "LOAD_FAST"))
            elif name in _MUTATORS or (name.endswith("_") and not name.endswith("__")):
                writes = _local(key) not in made
            else:
                writes = step.opname.startswith(_STORES) or (step.opname == "BINARY_OP" and step.argrepr.endswith("="))
            if writes:
                return True
        if any(type(each) is tuple and ("out" in each or "inplace" in each) for each in block.co_consts):
            return True
    return False


def _local(step: dis.Instruction) -> str | None:
    return step.argval if step.opname.startswith("LOAD_FAST") and type(step.argval) is str else None


def _made_here(code: types.CodeType, steps: list[dis.Instruction]) -> set[str]:
    """The variables that only ever hold a container that was just made."""
    made, others = set[str](), set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    for before, step in itertools.pairwise(steps):
        if step.opname.startswith("STORE_FAST"):
            is_new = before.opname in _NEW and not step.is_jump_target and type(step.argval) is str
            (made if is_new else others).update([step.argval] if type(step.argval) is str else step.argval)
    return made - others


def relies_on(code: types.CodeType, function: str) -> bool:
    """Whether it calls that function and only ever takes attributes of the result, so that None would break it."""
    steps = [step for block in blocks_of(code) for step in dis.get_instructions(block)]
    uses = list(_uses_of_result(steps, function))
    catches = any(step.opname in ("CHECK_EXC_MATCH", "JUMP_IF_NOT_EXC_MATCH") for step in steps)
    return bool(uses) and not catches and all(step.opname == "LOAD_ATTR" for step in uses)


def _uses_of_result(steps: list[dis.Instruction], function: str) -> Iterator[dis.Instruction]:
    for at, step in enumerate(steps):
        if step.argval == function and step.opname in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD"):
            use = next(each for each in steps[at + 1 :] if not each.opname.startswith(("PUSH_NULL", "PRECALL", "CALL")))
            if use.opname in ("STORE_FAST", "STORE_DEREF"):
                pairs = itertools.pairwise(steps)
                yield from (then for load, then in pairs if load.opname[:5] == "LOAD_" and load.argval == use.argval)
            else:
                yield use
