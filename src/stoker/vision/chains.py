"""Run a chain of steps with each run of known ones replaced, and compare the first results with the original's."""

from __future__ import annotations

import collections
import functools
import math
import threading
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from PIL import Image

from stoker.engine.job import TURNED_OFF
from stoker.vision import files, known, lazy, mixup, slots, tables
from stoker.vision.attempts import Attempt, Run
from stoker.vision.encoded import EncodedImage
from stoker.vision.lazy import Declined, Unreadable

OPENING = "open and decode"
_OPEN = "PIL.Image.open"
_CHECKS = 2
"""How often each run of steps, and each kind of work in it, is compared with the original."""
_SMALL = 64 * 64
"""Under this many pixels, a look-up must stand for two steps to pay."""
_NO_GAIN = "at its place in the chain, a replacement would be no faster"
_NO_KERNEL = "stoker has no kernel for these settings and images"
_NOT_A_JPEG = "the file is not a complete grey or colour JPEG"
_NOT_AN_IMAGE = "its input is not an 8-bit RGB image in a form that the kernels take"
_ON_A_THREAD = "it draws random numbers, and worker threads share one generator"

Loader = Callable[[Any], Any]


class Chains:
    def __init__(self, steps: dict[str, str]) -> None:
        """``steps`` gets each step's name, and why it was never replaced, or nothing if it was."""
        self._steps = steps
        self._checked: collections.Counter[Hashable] = collections.Counter()
        self.has_replaced = False
        patched = known.patched_functions()
        self._opens = _OPEN not in patched
        self.is_off = bool(others := [name for name in patched if name != _OPEN])
        if others:
            steps["Compose"] = f"the program has its own {', '.join(others)}"
        self.is_in_run = False
        """While this is true, torchvision's own steps are running, and a ``Compose`` among them is left alone."""

    def apply(self, steps: Iterable[Any], value: Any, loader: Loader | None = None) -> Any:
        """With ``loader``, which is torchvision's for Pillow, ``value`` is a path."""
        # The comparison with the original rewinds torch's generator, which threads share.
        may_draw = threading.current_thread() is threading.main_thread()
        run: Run = []
        for step in known.flattened(steps):
            kind = known.kind_of(step)
            if kind and (may_draw or not kind.is_random):
                run.append((step, kind))
                continue
            value, loader, run = self._run(run, value, loader), None, []
            if (name := known.name_of(step)) not in self._steps:
                self._steps[name] = _ON_A_THREAD if kind else known.why_unknown(step)
            value = step(value)
        return self._run(run, value, loader, is_whole=loader is not None)

    def _run(self, run: Run, value: Any, loader: Loader | None, *, is_whole: bool = False) -> Any:
        """``is_whole`` says that it makes a folder's sample from its path."""
        if not run and loader is None:
            return value
        if type(value) is dict and (field := _only_image(value, run)) is not None:
            return {**value, field: self._run(run, value[field], None)}
        self.is_in_run = True
        try:
            used: set[Hashable] = set()
            if loader is not None:
                if self._opens and (image := files.open_rgb(value, used)) is not None:
                    attempt = Attempt(run, functools.partial(loader, value), used, [OPENING])
                    return self._guarded(attempt, image, is_unseen=is_whole and slots.current.are_unseen)
                self._steps.setdefault(OPENING, _NOT_A_JPEG if self._opens else f"the program has its own {_OPEN}")
                value = loader(value)
            if type(value) is EncodedImage and "transparency" not in value.info:
                return self._guarded(Attempt(run, value.decoded, used, [OPENING]), value.lazy(used))
            for position, (step, kind) in enumerate(run):
                is_image = lazy.is_rgb(value) or (kind.is_table and tables.takes(value))
                if is_image and _gains(run[position:], value):
                    return self._guarded(Attempt(run[position:], lambda: value, used, []), value)  # noqa: B023
                self._steps.setdefault(known.name_of(step), _NO_GAIN if is_image else _NOT_AN_IMAGE)
                value = step(value)
            return value
        finally:
            self.is_in_run = False

    def _is_checked(self, attempt: Attempt, *more: Hashable) -> bool:
        return all(self._checked[each] >= _CHECKS for each in (*attempt.work, *more))

    def _guarded(self, attempt: Attempt, value: Any, *, is_unseen: bool = False) -> Any:
        if self.is_off:
            return attempt.original()
        result = failure = None
        try:
            result = attempt.replacement(value, lambda last: is_unseen and self._is_checked(attempt, last))
        except Exception as error:
            failure = error
        if isinstance(failure, Unreadable):
            raise failure.error
        if failure is None and self._is_checked(attempt):
            return result
        after = attempt.state()
        expected = attempt.original()  # A fault of the image or of a step is raised here.
        if isinstance(failure, Declined):
            return expected
        names = [known.name_of(step) for step, _ in attempt.run]
        if failure is None and _same(result, expected) and _same(after, attempt.state()):
            self._checked.update(attempt.work)
            self.has_replaced = self.has_replaced or bool(attempt.replaced)
            self._steps |= dict.fromkeys(names, _NO_KERNEL) | self._steps
            self._steps |= dict.fromkeys(map(_name, attempt.replaced), "")
        else:
            self._turn_off([*map(_name, attempt.replaced), *names], failure)
        return expected

    def mix(self, batch: Any, params: dict[str, Any], original: Callable[[], Any]) -> Any:
        if type(share := params.get("lam")) is not float or not mixup.takes(batch, params.get("batch_size", 0)):
            return original()
        result = mixup.mix(batch, share)
        if not self._checked["MixUp", batch.dtype]:
            if not _same(result, expected := original()):
                self._turn_off(["MixUp"], None)
                return expected
            self._checked["MixUp", batch.dtype] = 1
            self._steps["MixUp"], self.has_replaced = "", True
        return result

    def _turn_off(self, names: list[str], failure: Exception | None) -> None:
        self.is_off = True
        what = f"raised {type(failure).__name__}: {failure}" if failure else "gave another result than torchvision"
        reason = f"{TURNED_OFF}, since for {', '.join(dict.fromkeys(names))} it {what}"
        self._steps |= dict.fromkeys([*(name for name, why in self._steps.items() if not why), *names], reason)


def _only_image(row: dict[Any, Any], run: Run) -> Any:
    """The field of a stream's row that these steps would change, if it is the only one. v2's take a whole row."""
    fields = [field for field, value in row.items() if not _is_json(value)]
    is_only = len(fields) == 1 and type(row[fields[0]]) is EncodedImage
    return fields[0] if is_only and run and all(known.is_v2(step) for step, _ in run) else None


def _is_json(value: Any) -> bool:
    if type(value) in (dict, list):
        return all(map(_is_json, value.values() if type(value) is dict else value))
    return value is None or type(value) in (str, bytes, int, float, bool)


def _gains(run: Run, image: Any) -> bool:
    if isinstance(image, Image.Image) and any(kind.computes for _, kind in run):
        return True
    return sum(kind.is_table for _, kind in run) > (math.prod(tables.size_of(image)) < _SMALL)


def _name(step: Any) -> str:
    return OPENING if step is OPENING else known.name_of(step)


def _same(ours: Any, theirs: Any) -> bool:
    return ours is theirs or (type(ours) is type(theirs) and _contents(ours) == _contents(theirs))


def _contents(value: Any) -> Any:
    if isinstance(value, Image.Image):
        return value.mode, value.size, value.info, value.tobytes()
    if isinstance(value, torch.Tensor):
        memory = value.detach().as_subclass(torch.Tensor).clone(memory_format=torch.contiguous_format).view(-1)
        return value.dtype, value.shape, value.stride(), memory.view(torch.uint8).numpy().tobytes()
    return id(value)
