"""The lowest layer of the shard: any other folder may import it."""
