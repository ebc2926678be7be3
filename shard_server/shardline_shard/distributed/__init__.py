"""Tensor-parallel collectives, with which the shards of a replica combine their results."""
