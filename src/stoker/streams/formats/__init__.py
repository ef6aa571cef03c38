"""The formats of shards."""
