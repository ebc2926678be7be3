"""`shardline serve`: starts the router and the shards, and keeps the shards alive."""
