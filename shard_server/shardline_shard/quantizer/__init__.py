"""Writes a GPTQ checkpoint from a float one, calibrated on passages of tokens."""
