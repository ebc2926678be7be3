"""`shardline bench`."""
