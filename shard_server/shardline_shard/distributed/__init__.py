"""How the shards of a replica combine their results."""
