"""The public APIs. Each only translates its calls to `Request`s, and `Event`s to its responses."""
