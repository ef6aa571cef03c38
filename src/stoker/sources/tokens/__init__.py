"""Rows of tokens for a language model, packed from memory-mapped shards."""

from stoker.sources.tokens.files import write_tokens
from stoker.sources.tokens.source import TokenShards

__all__ = ["TokenShards", "write_tokens"]
