"""The Python client's conversions. They need only what clients/python/pyproject.toml lists."""
