"""What `shardline quantize` reads and where it writes. The method is in `shardline_shard`."""
