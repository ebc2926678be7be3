"""Allocates KV blocks and recurrent states, and finds prefix hits. No I/O and no clock."""
