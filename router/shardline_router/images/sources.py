"""Gets the bytes of an image that is inside the request."""

import binascii
import re
from urllib.parse import unquote_to_bytes

from shardline_router.core import limits
from shardline_router.core.errors import invalid
from shardline_router.core.request import Image

SEND_INLINE = "send the image inline, as a base64 `data:` URL"
_DATA_URL = re.compile(r"\s*data:([^,]{0,256}),", re.IGNORECASE)
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def is_inline(image: Image) -> bool:
    return isinstance(image.source, bytes) or bool(_DATA_URL.match(image.source))


def inline_bytes(image: Image) -> bytes:
    """Takes base64 as tools write it: with line breaks, without padding, or URL-safe."""
    data = image.source
    if isinstance(data, str):
        header = _DATA_URL.match(data)
        assert header
        if not header[1].lower().endswith("base64"):
            raise invalid(image.field, "must be base64, as in data:image/png;base64,...")
        text = data[header.end() :].encode(errors="replace")
        for escape in (b"%2B", b"%2F", b"%3D", b"%0A", b"%0D") if b"%" in text else ():
            plain = unquote_to_bytes(escape)
            text = text.replace(escape, plain).replace(escape.lower(), plain)
        text = text.translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
        try:
            data = binascii.a2b_base64(text + b"=" * (-len(text) % 4), strict_mode=True)
        except binascii.Error:
            raise invalid(image.field, "is not valid base64; encode the file again") from None
    check_size(len(data), image.field)
    return data


def check_size(size: int, field: str) -> None:
    if size > limits.MAX_IMAGE_BYTES:
        raise invalid(field, f"is larger than {limits.MAX_IMAGE_BYTES >> 20} MiB; scale it down")
