"""Reads the images that `/image` names in `shardline chat`."""

import contextlib
import io
import shlex
import warnings
from pathlib import Path
from urllib.parse import unquote, urlsplit

from PIL import Image, ImageOps, UnidentifiedImageError

from shardline._errors import CommandError
from shardline_proto import generation_pb2 as pb

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_MIN_SIDE = 64  # Scaling down stops here, as little could be seen in less.


def names(typed: str) -> list[str]:
    """Splits what follows `/image`. A terminal quotes or escapes a path that is dragged onto it."""
    if not typed:
        raise CommandError("/image needs a file, as in /image photo.jpg")
    with contextlib.suppress(OSError, ValueError, RuntimeError):
        if _path(typed).exists():  # It was typed as it is, perhaps with spaces or an apostrophe.
            return [typed]
    try:
        return shlex.split(typed)
    except ValueError:
        return [typed]


def read(name: str, max_bytes: int, max_pixels: int) -> tuple[pb.Image, str]:
    """Returns the image, scaled down if it is over a limit, and a description of it."""
    if name.lower().startswith(("http://", "https://")):
        return pb.Image(url=name), name
    try:
        path = _path(name)
        # The file is the user's own, so Pillow's warning about large ones would only be noise.
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as image:
            if path.stat().st_size <= max_bytes and image.width * image.height <= max_pixels:
                image.load()  # A broken file is refused now, and not with the next message.
                return pb.Image(data=path.read_bytes()), path.name
            data, (width, height) = _scaled_down(image, max_bytes, max_pixels)
    except UnidentifiedImageError:
        raise CommandError(f"{name} is not a PNG, JPEG, WebP or GIF image") from None
    except (OSError, ValueError, RuntimeError, SyntaxError, Image.DecompressionBombError) as error:
        reason = getattr(error, "strerror", None) or error
        raise CommandError(f"cannot read {name}: {reason}") from None
    return pb.Image(data=data), f"{path.name}, as a JPEG of {width} x {height} to fit the limits"


def _path(name: str) -> Path:
    if name.startswith("file://"):
        return Path(unquote(urlsplit(name).path))
    return Path(name).expanduser()


def _scaled_down(
    image: Image.Image, max_bytes: int, max_pixels: int
) -> tuple[bytes, tuple[int, int]]:
    upright = ImageOps.exif_transpose(image)
    if upright.mode.startswith("I"):  # Pillow would clip 16 bits to 8, and not scale them.
        upright = upright.convert("I").point(lambda value: value / 257)
    upright = upright.convert("RGBA")
    opaque = Image.new("RGB", upright.size, "white")
    opaque.paste(upright, mask=upright)
    scale = min(1.0, (max_pixels / (opaque.width * opaque.height)) ** 0.5)
    while True:
        size = max(1, int(opaque.width * scale)), max(1, int(opaque.height * scale))
        opaque.resize(size).save(file := io.BytesIO(), "JPEG", quality=90)
        if file.tell() <= max_bytes:
            return file.getvalue(), size
        if max(size) <= _MIN_SIDE:
            raise CommandError("the conversation has no room for another image; /clear starts anew")
        scale *= 0.9 * (max_bytes / file.tell()) ** 0.5
