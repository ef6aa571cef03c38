"""Rows straight from shards: their description, their order, and the process that reads them."""
