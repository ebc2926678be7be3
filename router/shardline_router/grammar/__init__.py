"""Structured output: compiles grammars with llguidance, and computes their token masks."""
