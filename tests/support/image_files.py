"""Image files for tests: ordinary ones, and small ones that would unpack to gigabytes."""

import base64
import io
import struct
import zlib


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def data_url(data, media_type="image/png"):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png(width, height, rows, depth=8, colour_type=0, before=b"", after=b""):
    """`rows` are the pixels' bytes, each row after a filter byte. The rest are more chunks."""
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0))
    pixels = png_chunk(b"IDAT", zlib.compress(rows))
    return b"\x89PNG\r\n\x1a\n" + header + before + pixels + after + png_chunk(b"IEND", b"")


def png_bomb():
    """A valid file of some 70 kB, which is 1.7 GB in RGB."""
    return png(24000, 24000, bytes(3001 * 24000), depth=1)
