class LoadError(Exception):
    """The shard cannot start; the message says why, and what to do about it."""
