"""The code behind `shardline bench` and `shardline profile`."""
