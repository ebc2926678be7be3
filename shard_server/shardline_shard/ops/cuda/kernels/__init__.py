"""Triton kernels. Every offset that can pass 2^31 elements is computed in 64 bits."""
