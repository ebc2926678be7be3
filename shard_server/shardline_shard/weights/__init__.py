"""Checkpoint readers. Every format is read into a float tensor or a `types.QuantizedWeight`."""
