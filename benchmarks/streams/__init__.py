"""Reading shards of Parquet, JSONL and tar, by stoker and by its peers."""
