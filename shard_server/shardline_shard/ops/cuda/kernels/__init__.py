"""Triton kernels, each with the function that launches it.

Every offset that can pass 2^31 elements is computed in 64 bits. Upper-case parameters are
compile-time constants, and BLOCK_* are Triton tile sizes. KV_BLOCK is the tokens in a KV block.
"""
