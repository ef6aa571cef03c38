"""The process-wide settings that a clean start carries over. A fork simply inherits them."""

from __future__ import annotations

import contextlib
import enum
import importlib
import multiprocessing
import os
import pickle
import sys
from dataclasses import dataclass
from typing import Any

import cloudpickle

from stoker.common.torch_internals import loaded_collate_map
from stoker.system.imports import when_imported
from stoker.workers import gpus

_JAX_DEVICE_SETTINGS = ("platform", "visible_devices", "backend", "default_device", "mock_", "collectives")
_PRELOADS = ("torch", "torchvision", "stoker.torch")
"""Slow to import, and known not to start CUDA, as any module of the user's might."""
_PLAIN = (bool, int, float, str, type(None), enum.Enum)

_current: Settings | None = None


@dataclass
class Settings:
    directory: str
    environment: dict[str, str]
    argv: list[str]
    authkey: bytes
    torch_dtype: str | None
    collate_entries: list[bytes]
    jax: dict[str, bytes]
    """Pickled one by one, like the others: some are JAX's own enums, and reading one would import it."""
    flags: dict[str, bytes] | None
    main_flags: list[str]
    gpu: int | None
    """The device on which workers start, or None if they see none or there is none."""
    preloads: list[str]

    @classmethod
    def capture(cls, environment: dict[str, str], gpu: int | None) -> Settings:
        torch = sys.modules.get("torch")
        flags, main_flags = _absl_flags()
        return cls(
            directory=os.getcwd(),
            environment=environment,
            argv=list(sys.argv),
            authkey=bytes(multiprocessing.current_process().authkey),
            torch_dtype=str(torch.get_default_dtype()).removeprefix("torch.") if torch else None,
            collate_entries=list(_pickled(dict(enumerate(loaded_collate_map().items()))).values()),
            jax=_pickled(_jax_settings()),
            flags=flags,
            main_flags=main_flags,
            gpu=gpu,
            preloads=[name for name in _PRELOADS if sys.modules.get(name)],
        )

    def apply_before_job(self) -> None:
        """Frameworks are set up when the job imports them: a job that needs none pays for none."""
        global _current
        _current = self
        os.chdir(self.directory)
        os.environ.clear()
        os.environ.update(self.environment)
        gpus.hide_if_asked(self.environment)
        sys.argv[:] = self.argv
        multiprocessing.current_process().authkey = self.authkey
        when_imported("torch", self._set_up_torch)
        when_imported("jax", self._set_up_jax)

    def preload(self) -> None:
        for name in self.preloads:
            with contextlib.suppress(ImportError):  # Another node may lack it.
                importlib.import_module(name)

    def apply_after_job(self) -> None:
        when_imported("torch", self._set_up_collate)
        when_imported("absl.flags", self._set_up_flags)

    def _set_up_torch(self, torch: Any) -> None:
        if self is _current and self.torch_dtype:
            torch.set_default_dtype(getattr(torch, self.torch_dtype))

    def _set_up_collate(self, _torch: Any) -> None:
        if self is _current and self.collate_entries:
            entries: dict[Any, Any] = {}
            for pickled in self.collate_entries:
                try:
                    entries.update([pickle.loads(pickled)])
                except ImportError as error:  # A package that is importing torch will register its own entry.
                    if "partially initialized" not in str(error):
                        raise
            loaded_collate_map().clear()
            loaded_collate_map().update(entries)

    def _set_up_jax(self, jax: Any) -> None:
        present = jax.config.values
        for name, pickled in self.jax.items():
            if self is _current and name in present and present[name] != (value := pickle.loads(pickled)):
                jax.config.update(name, value)

    def _set_up_flags(self, flags: Any) -> None:
        if self is not _current or self.flags is None:
            return
        for name, value in self.flags.items():
            if name in self.main_flags and name not in flags.FLAGS:
                flags.DEFINE_string(name, None, "Defined by the main script.", allow_override=True)
            if name in flags.FLAGS:
                flags.FLAGS[name].value = pickle.loads(value)
        flags.FLAGS.mark_as_parsed()


def _pickled(values: dict[Any, Any]) -> dict[Any, bytes]:
    """Those values that can be pickled: one that the job never uses must not stop it."""
    pickled = {}
    for name, value in values.items():
        with contextlib.suppress(Exception):
            pickled[name] = cloudpickle.dumps(value)
    return pickled


def _jax_settings() -> dict[str, Any]:
    jax = sys.modules.get("jax")
    return {
        name: value
        for name, value in (jax.config.values if jax else {}).items()
        if isinstance(value, _PLAIN) and not any(word in name for word in _JAX_DEVICE_SETTINGS)
    }


def _absl_flags() -> tuple[dict[str, bytes] | None, list[str]]:
    module = sys.modules.get("absl.flags")
    if module is None or not module.FLAGS.is_parsed():
        return None, []
    by_module = module.FLAGS.flags_by_module_dict()
    main = [flag.name for name in ("__main__", *sys.argv[:1]) for flag in by_module.get(name, ())]
    return _pickled(module.FLAGS.flag_values_dict()), main
