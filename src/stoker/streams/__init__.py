"""Rows straight from shards: their description, their order, and the process that reads them."""

import sys


def is_stream(value: object) -> bool:
    """It imports nothing, so that a program without streams does not wait for this package to load."""
    return isinstance(value, getattr(sys.modules.get("stoker.streams.description"), "Stream", ()))
