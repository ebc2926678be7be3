"""Running a model over many inputs: the `LLM` class, and `shardline batch`."""
