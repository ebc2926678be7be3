"""Allocates the KV cache and finds prefix hits in it. No I/O and no clock."""
