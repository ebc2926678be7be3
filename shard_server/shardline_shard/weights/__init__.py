"""Checkpoint readers. Every format comes out as one of the types in `types`."""
