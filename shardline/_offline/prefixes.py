"""Orders prompts so that those which start alike run together, and so hit the prefix cache."""

import zlib

_CHUNK_BYTES = 64  # about one KV block of English
_MAX_BYTES = 1 << 20


def sort_key(prompt: bytes) -> bytes:
    """Prompts with a common start get keys with a common start, which are a 16th of their size."""
    ends = range(_CHUNK_BYTES, min(len(prompt), _MAX_BYTES) + 1, _CHUNK_BYTES)
    return b"".join([zlib.crc32(prompt[end - _CHUNK_BYTES : end]).to_bytes(4) for end in ends])
