"""Which of a chain's steps are torchvision's own, unchanged, and what is done in their place."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from stoker.common import torch_internals

T = TypeVar("T")


class Kind(NamedTuple):
    is_table: bool = False
    """True if each value that it gives follows from one byte of the image. Other steps run on a ``LazyImage``."""
    is_random: bool = False
    computes: bool = False
    """False if it only chooses pixels, which saves time only before or after other work."""


_COMPUTING = (
    *("RandomResizedCrop", "ColorJitter", "RandomGrayscale", "GaussianBlur", "RandAugment", "TrivialAugmentWide"),
    *("AutoAugment", "RandomRotation", "RandomAffine", "RandomAdjustSharpness", "RandomAutocontrast"),
    *("RandomEqualize", "RandomPosterize", "RandomSolarize"),
)
_TABLE = ("ToTensor", "PILToTensor", "ToImage", "ToDtype", "ConvertImageDtype", "Normalize", "ToPureTensor")
_KINDS = {
    **dict.fromkeys(("Compose", "CenterCrop", "RGB"), Kind()),
    **dict.fromkeys(("RandomApply", "RandomCrop", "RandomHorizontalFlip", "RandomVerticalFlip"), Kind(is_random=True)),
    **dict.fromkeys(("Resize", "Grayscale"), Kind(computes=True)),
    **dict.fromkeys(_COMPUTING, Kind(is_random=True, computes=True)),
    **dict.fromkeys(_TABLE, Kind(is_table=True)),
}
_PACKAGE = "torchvision.transforms."
_STOCK = {"torchvision", "torch", "PIL", "numpy", "typing_extensions", *sys.stdlib_module_names}
_CALLED = (
    *(
        _PACKAGE + name
        for name in ("functional", "_functional_pil", "_functional_tensor", "autoaugment", "v2.functional")
    ),
    *("PIL.Image", "PIL.ImageOps"),
)


def _by_class(function: Callable[[type], T]) -> Callable[[type], T]:
    return functools.lru_cache(1024)(function)


def package_of(function: Any) -> str:
    """By its globals, since a wrapper takes over the name. stoker's own hooks count as what they stand in for."""
    function = getattr(function, "__func__", function)
    names = getattr(getattr(function, "stands_in_for", function), "__globals__", {})
    return str(names.get("__name__")).partition(".")[0]


def _is_foreign(value: Any) -> bool:
    is_function = isinstance(value, (types.FunctionType, types.MethodType, staticmethod, functools.partial))
    return is_function and package_of(value) not in _STOCK


def patched_functions() -> list[str]:
    """The functions that the program has put into torchvision or Pillow. User code must not run twice."""
    _kind_of_class.cache_clear()  # type: ignore[attr-defined]
    owners = [sys.modules[name] for name in _CALLED if name in sys.modules] + [sys.modules["PIL.Image"].Image]
    return [f"{each.__name__}.{name}" for each in owners for name, value in vars(each).items() if _is_foreign(value)]


@_by_class
def _kind_of_class(cls: type) -> Kind | None:
    if not str(cls.__module__).startswith(_PACKAGE):
        return None
    methods = [each for base in cls.__mro__ if base.__module__.startswith(_PACKAGE) for each in vars(base).values()]
    return None if any(map(_is_foreign, methods)) else _KINDS.get(cls.__name__)


def kind_of(step: Any) -> Kind | None:
    """None if it must run as it is."""
    kind = _kind_of_class(type(step))
    if kind is None or _is_altered(step):
        return None
    if type(step).__name__ not in ("Compose", "RandomApply"):
        return kind
    if not is_list(step.transforms):
        return None
    kinds = [kind, *filter(None, map(kind_of, step.transforms))]
    merged = Kind(*map(any, zip(*kinds, strict=True)))
    return merged if len(kinds) > len(step.transforms) and not merged.is_table else None


def is_v2(step: Any) -> bool:
    """Of a step that has a kind: True if it and all steps inside it are v2's."""
    return type(step).__module__.startswith(_PACKAGE + "v2") and all(map(is_v2, getattr(step, "transforms", ())))


def is_image_tensor(value: Any) -> bool:
    """A plain tensor or a ``tv_tensors.Image``, in ordinary memory."""
    torch, images = sys.modules["torch"], sys.modules.get("torchvision.tv_tensors")
    if type(value) is not torch.Tensor and type(value) is not getattr(images, "Image", None):
        return False
    return bool(value.is_cpu and value.layout is torch.strided and not (value.is_nested or value.requires_grad))


def is_list(steps: Any) -> bool:
    return type(steps) in (list, tuple) or type(steps) is sys.modules["torch"].nn.ModuleList


def _is_altered(step: Any) -> bool:
    return not _methods_of(type(step)).isdisjoint(vars(step)) or torch_internals.has_hooks(step)


@_by_class
def _methods_of(cls: type) -> frozenset[str]:
    return frozenset(name for each in cls.__mro__ for name, value in vars(each).items() if callable(value))


def flattened(steps: Iterable[Any]) -> Iterator[Any]:
    for step in steps:
        if type(step).__name__ == "Compose" and _kind_of_class(type(step)) and not _is_altered(step):
            yield from flattened(step.transforms)
        else:
            yield step


def name_of(step: Any) -> str:
    cls = type(step)
    if cls.__module__ == "builtins":
        return str(getattr(step, "__name__", cls.__name__))
    if str(cls.__module__).startswith(_PACKAGE):
        holds = cls.__name__ == "RandomApply" and is_list(step.transforms)
        return f"RandomApply({', '.join(map(name_of, step.transforms))})" if holds else cls.__name__
    return f"{cls.__module__}.{cls.__name__}" if cls.__name__ in _KINDS else cls.__name__


def why_unknown(step: Any) -> str:
    cls = type(step)
    if not str(cls.__module__).startswith(_PACKAGE) or cls.__name__ == "Lambda":
        return "it is not torchvision's own"
    if cls.__name__ not in _KINDS:
        return "stoker has no kernel for it"
    if _kind_of_class(cls) and not _is_altered(step):
        return "a step inside it has no replacement"
    return "it has a hook, or a method that is not torchvision's"
