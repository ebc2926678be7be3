"""Turns the images of a chat into `Image` messages. Pillow is never imported."""

import base64
import contextlib
import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardline._client.errors import excerpt, invalid, must_be
from shardline._client.fields import set_field, unknown
from shardline_proto import generation_pb2 as pb

PART_TYPES = ("image_url", "input_image", "image")  # Chat's, Responses' and transformers'
_SOURCE_KEYS = ("image_url", "image", "url", "data")
_KINDS = "a URL, a file's bytes, a pathlib.Path or a PIL image"
_PNG_MODES = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")
_MAX_PNG_BYTES = 8 << 20  # a quarter of the default --payload-limit of a model that takes images
_MAX_FILE_BYTES = 1 << 30  # A protobuf message holds under 2 GiB.
_ORIENTATION = 0x0112  # the EXIF tag


def is_image(value: object) -> bool:
    return isinstance(value, bytes | bytearray | memoryview | pb.Image) or _is_slow(value)


def has_slow_image(value: object, depth: int = 6) -> bool:
    """Whether an input holds a file or a PIL image, down to the depth of a part in a batch."""
    if isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, list | tuple):
        return _is_slow(value)
    if not (depth and value) or isinstance(value[0], int):  # Token ids can be many.
        return False
    return any(has_slow_image(entry, depth - 1) for entry in value if not isinstance(entry, str))


def of_part(fields: Mapping[Any, Any], path: str) -> pb.Image:
    """Reads a part such as `{"image_url": {"url": ...}}`, whose `type` has been removed."""
    for key in fields:
        if key not in (*_SOURCE_KEYS, "detail"):
            raise unknown(key, _SOURCE_KEYS, path)
    keys = [key for key in _SOURCE_KEYS if fields.get(key) is not None]
    if len(keys) != 1:
        raise invalid(path, 'must have one image, as in {"image_url": {"url": ...}}')
    value, path = fields[keys[0]], f"{path}.{keys[0]}"
    return of_part(value, path) if isinstance(value, Mapping) else image(value, path)


def image(value: Any, path: str) -> pb.Image:
    if isinstance(value, pb.Image):
        return value
    if isinstance(value, str):
        return _url(value, path)
    if isinstance(value, bytes | bytearray | memoryview):
        return pb.Image(data=bytes(value))
    if isinstance(value, os.PathLike):
        return pb.Image(data=_read(value, path))
    if not _is_pil(value):
        raise must_be(path, _KINDS, value)
    try:
        return pb.Image(data=_encoded(value))
    except Exception as error:  # Pillow decodes lazily, and a broken file raises many kinds.
        raise invalid(path, f"cannot be encoded: {error}") from error


def _is_slow(value: object) -> bool:
    return isinstance(value, os.PathLike) or _is_pil(value)


def _is_pil(value: object) -> bool:
    return hasattr(type(value), "getbands") and hasattr(type(value), "save")


def _url(url: str, path: str) -> pb.Image:
    # A string is never read as a path. Messages often come from an application's own users, who
    # could then have any of its files described to them.
    if not url[:8].lower().startswith(("data:", "http://", "https://")):
        raise invalid(path, f"is {excerpt(url)}, which is not a URL; give a file as a pathlib.Path")
    header, _, text = url.partition(",")
    if header.startswith("data:") and header.endswith(";base64"):
        # The bytes are a quarter smaller. The server judges whatever is not plain base64.
        with contextlib.suppress(ValueError):
            return pb.Image(data=base64.b64decode(text, validate=True))
    set_field(message := pb.Image(), "url", url, path)
    return message


def _read(file: "os.PathLike[Any]", path: str) -> bytes:
    try:
        found = Path(os.fsdecode(file))
        if found.stat().st_size > _MAX_FILE_BYTES:
            raise invalid(path, f"is a file of over {_MAX_FILE_BYTES >> 30} GiB")
        return found.read_bytes()
    except (OSError, TypeError, ValueError) as error:
        raise invalid(path, f"cannot be read: {error}") from None


def _encoded(picture: Any) -> bytes:
    """Returns a PNG, which loses nothing, or a JPEG if an opaque picture's PNG is too large."""
    tags = picture.getexif()
    exif = type(tags)()  # Only the orientation is sent, as the rest may say where a photo is from.
    exif[_ORIENTATION] = tags.get(_ORIENTATION, 1)
    if picture.mode in ("I", "I;16B", "I;16L"):
        picture = picture.convert("I").convert("I;16")
    elif picture.mode not in _PNG_MODES:
        picture = picture.convert("RGBA" if picture.mode.endswith(("A", "a")) else "RGB")
    picture.save(file := io.BytesIO(), "PNG", exif=exif, compress_level=1)
    if file.tell() > _MAX_PNG_BYTES and _is_opaque_photo(picture):
        picture.convert("RGB").save(file := io.BytesIO(), "JPEG", exif=exif, quality=90)
    return file.getvalue()


def _is_opaque_photo(picture: Any) -> bool:
    if picture.mode == "RGBA":
        return bool(picture.getchannel("A").getextrema()[0] == 255)
    return picture.mode in ("L", "RGB") and "transparency" not in picture.info
