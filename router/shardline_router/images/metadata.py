"""Takes the metadata out of an image file, before Pillow sees it.

Pillow unpacks comments, colour profiles and EXIF while it opens a file. A few kilobytes of those
can grow to gigabytes, and of all that they say, only the orientation matters here.

Each `strip_` function returns the file without its metadata, and its EXIF block or nothing. It
raises ValueError, IndexError or struct.error if the file is damaged.
"""

import re
import struct
from itertools import islice

# A real file has a few thousand at most, and each costs a turn of a loop in Python.
_MAX_SEGMENTS = 1 << 16
# Each scan of a progressive JPEG goes over all its pixels. Encoders write about ten.
_MAX_SCANS = 100
_PNG_CHUNKS = {b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND"}
_JPEG_MARKER = re.compile(rb"\xff[^\x00\xff]")
_JPEG_SCAN = re.compile(rb"\xff\xda\x00(?:\x08\x01|\x0a\x02|\x0c\x03|\x0e\x04)")
# APP1 to APP15 and comments. APP0 and APP14 stay, as they say what the colour channels mean.
_JPEG_METADATA = {*range(0xE1, 0xEE), 0xEF, 0xFE}
_EXIF_PREFIX = b"Exif\0\0"
_ORIENTATION_TAG = 0x0112
_TOO_MANY = f"it has more than {_MAX_SEGMENTS} segments"


def strip_png(data: bytes) -> tuple[bytes, bytes]:
    """An animation loses all but its default image."""
    kept, exif, at = [data[:8]], b"", 8
    for _ in range(_MAX_SEGMENTS):
        length, kind = struct.unpack_from(">I4s", data, at)
        end = at + 12 + length
        if kind in _PNG_CHUNKS:
            kept.append(data[at:end])
        elif kind == b"eXIf":
            exif = data[at + 8 : end - 4]
        if kind == b"IEND" or end >= len(data):
            return b"".join(kept), exif
        at = end
    raise ValueError(_TOO_MANY)


def strip_jpeg(data: bytes) -> tuple[bytes, bytes]:
    kept, exif, at = [data[:2]], b"", 2
    for _ in range(_MAX_SEGMENTS):
        if not (found := _JPEG_MARKER.search(data, at)):
            raise ValueError("it ends before its pixels")
        at, marker = found.start(), found[0][1]
        if marker == 0xDA:
            if next(islice(_JPEG_SCAN.finditer(data, at), _MAX_SCANS, None), None):
                raise ValueError(f"it has more than {_MAX_SCANS} scans")
            return b"".join([*kept, data[at:]]), exif
        end = at + 2 + max(2, int.from_bytes(data[at + 2 : at + 4]))
        if marker in _JPEG_METADATA:
            if not exif and data.startswith(_EXIF_PREFIX, at + 4):
                exif = data[at + 4 : end]
        elif 0xC0 <= marker <= 0xEE and not 0xD0 <= marker <= 0xD9:
            kept.append(data[at:end])
        else:  # These have no length, so Pillow would find segments in what is skipped here.
            raise ValueError("it has a marker out of place")
        at = end
    raise ValueError(_TOO_MANY)


def strip_gif(data: bytes) -> tuple[bytes, bytes]:
    """Only the first frame is ever read, so what follows its start stays as it is."""
    flags = data[10]
    header = at = 13 + (3 << (flags & 7) + 1 if flags & 0x80 else 0)
    control, in_extension = b"", False
    for _ in range(_MAX_SEGMENTS):
        if in_extension:
            in_extension, at = bool(data[at]), at + 1 + data[at]
        elif data[at] == ord(","):
            return data[:header] + control + data[at:], b""
        elif data[at] == ord("!"):
            if data[at + 1] == 0xF9:
                # Transparency stays. The disposal goes, as Pillow allocates a frame for it.
                control = b"!\xf9\x04" + bytes([data[at + 3] & 1, 0, 0, data[at + 6], 0])
            in_extension, at = True, at + 2
        else:
            at += 1
    raise ValueError(_TOO_MANY)


def orientation(exif: bytes) -> int:
    """EXIF's orientation, from 1 to 8. Like a viewer, it takes damaged EXIF to mean upright."""
    tiff = exif.removeprefix(_EXIF_PREFIX)
    order = "<" if tiff.startswith(b"II") else ">"
    try:
        (directory,) = struct.unpack_from(f"{order}I", tiff, 4)
        (count,) = struct.unpack_from(f"{order}H", tiff, directory)
        for at in range(directory + 2, directory + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(f"{order}HH", tiff, at)
            if tag == _ORIENTATION_TAG:
                (value,) = struct.unpack_from(order + ("H" if kind == 3 else "I"), tiff, at + 8)
                return int(value) if 1 <= value <= 8 else 1
    except struct.error:
        pass
    return 1
