"""Name the frames of a running stack as a user would: by transform, by function, or as decoding."""

from __future__ import annotations

import dis
import functools
import inspect
import os
import sys
from types import CodeType, FrameType
from typing import Literal, NamedTuple

from stoker.common import torch_internals
from stoker.common.user_code import is_installed

Role = Literal["own", "step", "decoding", "library"]
PILLOW = "Pillow's decoding"

_DEEPEST = 32
_RESUME = dis.opmap.get("RESUME")
_AUGMENTERS = ("torchvision", "torchaudio", "timm", "albumentations", "kornia", "monai")
_TRANSFORMING = {
    *("forward", "__call__", "transform", "make_params"),
    *("apply", "apply_to_mask", "get_params_dependent_on_data", "apply_transform", "generate_parameters"),
}
"""The methods in which their transforms do the work."""
_DISPATCHERS = ("Transform", "_RandomApplyTransform", "BasicTransform")
"""Base classes that only call those."""
_PIXEL_WORK = ("stoker.vision.", "stoker.sources.images.render", "stoker.system.simd")
_DEFERRED: dict[str, tuple[str, Role]] = {
    "apply": ("Compose", "step"),
    "chains": ("stoker's start of the kernels", "step"),
    "_translate": ("stoker's start of the kernels", "step"),
    "decode": ("stoker's decoding", "decoding"),
    "resize": ("stoker's resizing", "step"),
    "_resample": ("stoker's resizing", "step"),
    "to_tensor": ("stoker's conversion to tensors", "step"),
}


class Frame(NamedTuple):
    name: str
    where: str
    """A file and line of the user's, or a library's name."""
    role: Role


ASLEEP = Frame("(asleep)", "", "library")
"""It ends the stack of a thread that was blocked in a system call."""

Stack = tuple[Frame, ...]
"""Outermost first."""


def stack_of(frame: FrameType | None, root: int) -> Stack | None:
    """The frames above the one whose ``id`` is ``root``, without stoker's. None if that one has returned."""
    if frame is not None and frame.f_code.co_code[frame.f_lasti] == _RESUME and id(frame) != root:
        frame = frame.f_back  # The GIL changes hands as a function begins, but the time was its caller's.
    found: list[Frame] = []
    while frame is not None and id(frame) != root:
        if (named := _named(frame)) is not None and not (found and found[-1] == named):
            found.append(named)
        frame = frame.f_back
    del found[_DEEPEST // 2 : -_DEEPEST // 2]
    return None if frame is None else tuple(reversed(found))


def _named(frame: FrameType) -> Frame | None:
    """Never read ``f_locals`` here. That can let go of the GIL halfway, and crash if the function returns meanwhile."""
    code = frame.f_code
    return _of_code(code, code.co_filename, str(frame.f_globals.get("__name__")))


@functools.lru_cache(maxsize=4096)
def _of_code(code: CodeType, file: str, module: str) -> Frame | None:
    package, function = module.partition(".")[0], code.co_name
    name = getattr(code, "co_qualname", function).rpartition("<locals>.")[2]
    if package == "stoker":
        deferred = _DEFERRED.get(function) if module.startswith(_PIXEL_WORK) else None
        return deferred and Frame(deferred[0], package, deferred[1])
    if module in torch_internals.PLUMBING:
        return None
    if package == "PIL" and _decodes(module, function):
        return Frame(PILLOW, package, "decoding")
    if package in _AUGMENTERS and function == "__getitem__":
        return Frame(name, package, "step")
    if package in _AUGMENTERS and function in _TRANSFORMING and (owner := _class_of(code, module)):
        return None if owner in _DISPATCHERS else Frame(owner, package, "step")
    if function in ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>"):
        return None
    is_generated = file == "<string>" and module != "__main__"
    if is_generated or is_installed(file):
        return Frame(name, package, "library")
    return Frame(name, f"{os.path.basename(file)}:{code.co_firstlineno}", "own")


def _class_of(code: CodeType, module: str) -> str | None:
    """Python 3.10 has no ``co_qualname``."""
    for each in list(getattr(sys.modules.get(module), "__dict__", {}).values()):
        method = vars(each).get(code.co_name) if issubclass(type(each), type) else None
        if method is not None and getattr(inspect.unwrap(method), "__code__", None) is code:
            return str(each.__name__)
    return None


def _decodes(module: str, function: str) -> bool:
    if module == "PIL.Image":
        return function == "open"
    return function == "load" and (module == "PIL.ImageFile" or module.endswith("ImagePlugin"))


def reads_a_dataset(frame: Frame) -> bool:
    return frame.name.endswith(("__getitem__", "__getitems__", "__iter__"))


def blamed(stack: Stack) -> Frame | None:
    """The one frame that a stack's time counts for: the innermost that is more than a library's helper."""
    if known := [each for each in stack if each.role != "library"]:
        return known[-1]
    datasets = [each for each in stack if reads_a_dataset(each)]
    return datasets[-1] if datasets else next((each for each in stack if each != ASLEEP), None)
