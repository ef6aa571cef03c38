"""One client for each kind of store. A client's module is imported when its scheme is first used."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from typing import Any

from stoker.errors import MissingExtra
from stoker.streams.remote.clients.base import Client, Url
from stoker.streams.remote.failures import Kind, Trouble, diagnose

_MODULES = {
    "s3": "s3",
    "gs": "gcs",
    "az": "azure",
    "hf": "hub",
    "http": "web",
    "https": "web",
    "s3a": "s3",
    "gcs": "gcs",
    "abfs": "azure",
    "abfss": "azure",
}


def check(url: Url) -> None:
    module = _MODULES.get(url.scheme)
    if module is None:
        raise ValueError(f"{url.name} is in no store that stoker reads: s3://, gs://, az://, hf:// or http(s)://.")
    if not url.host:
        raise ValueError(f"{url.name} names no bucket or host. Write it as {url.scheme}://name/path.")
    if (url.query and module != "web") or (url.userinfo and module not in ("web", "s3")):
        raise ValueError(f"The URL of {url.name} has credentials or parameters. Pass them as storage_options.")


def connect(url: Url, storage_options: Mapping[str, Any], stall: float) -> Client:
    """``storage_options`` may have a dict for each scheme, as in fsspec's chained URLs."""
    module = _MODULES[url.scheme]
    by_scheme = {key: each for key, each in storage_options.items() if key in _MODULES and isinstance(each, Mapping)}
    options = {key: each for key, each in storage_options.items() if key not in by_scheme}
    for scheme, each in by_scheme.items():
        options.update(each if _MODULES[scheme] == module else {})
    try:
        client: Client = importlib.import_module(f"{__name__}.{module}").connect(url, options, stall)
        return client
    except MissingExtra:
        raise
    except Exception as error:
        trouble = diagnose(error)
    if trouble.kind in (Kind.REFUSED, Kind.MISSING):
        trouble = Trouble(Kind.REFUSED, f"its client cannot be made from the storage_options {sorted(options)}")
    raise trouble
