"""Decides what each step computes. No I/O, no clock, no asyncio."""
