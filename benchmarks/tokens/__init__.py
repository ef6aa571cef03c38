"""Token shards beside a packing loop written by hand."""
