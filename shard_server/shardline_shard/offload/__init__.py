"""Keeps cache blocks beyond the device: in host memory, and on disk."""
