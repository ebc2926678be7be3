"""Structured output, with llguidance."""
