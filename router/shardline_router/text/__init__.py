"""Converts between text and tokens: tokenizers, chat templates, stop strings and tool calls."""
