"""Reads an image file: first its header, which the limits are checked on, and then its pixels."""

import contextlib
import io
from collections.abc import Callable, Iterator
from typing import NamedTuple

from PIL import GifImagePlugin, Image, ImageFile, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from shardline_router.core.errors import RequestError, invalid
from shardline_router.core.limits import MAX_ASPECT_RATIO
from shardline_router.images import metadata


class _Format(NamedTuple):
    name: str
    signature: bytes
    plugin: Callable[[io.BytesIO], ImageFile.ImageFile]
    strip: Callable[[bytes], tuple[bytes, bytes]]
    bytes_per_pixel: int = 12  # at the peak of decoding. Pillow keeps a pixel in four.


# The file's first bytes decide, as media types are often wrong. No other decoder ever runs.
_FORMATS = [
    _Format("PNG", b"\x89PNG\r\n\x1a\n", PngImagePlugin.PngImageFile, metadata.strip_png),
    _Format("JPEG", b"\xff\xd8\xff", JpegImagePlugin.JpegImageFile, metadata.strip_jpeg),
    _Format("GIF", b"GIF8", GifImagePlugin.GifImageFile, metadata.strip_gif),
    # Pillow hands a WebP's metadata over unread.
    _Format("WebP", b"RIFF", WebPImagePlugin.WebPImageFile, lambda data: (data, b""), 20),
]
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class ImageFileReader:
    """A file whose header is within the limits. Errors are `RequestError`s that name `field`."""

    def __init__(self, data: bytes, field: str, max_pixels: int) -> None:
        format = next((f for f in _FORMATS if data.startswith(f.signature)), None)
        if not format or (format.name == "WebP" and data[8:12] != b"WEBP"):
            raise invalid(field, "is not a PNG, JPEG, WebP or GIF image; convert it to one")
        self._format, self._field = format, field
        with self._as_request_errors():
            self._data, exif = format.strip(data)
            header = format.plugin(io.BytesIO(self._data))
        self._orientation = metadata.orientation(exif or header.info.get("exif", b""))
        width, height = header.size[::-1] if self._orientation >= 5 else header.size
        if width * height > max_pixels:
            raise invalid(
                field,
                f"is {width} x {height} pixels, but an image may have at most {max_pixels} "
                "(--max-image-pixels); scale it down",
            )
        if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
            raise invalid(
                field,
                f"is {width} x {height} pixels, but one side may be at most {MAX_ASPECT_RATIO} "
                "times the other; crop or pad it",
            )
        self.size = width, height  # when it is upright
        self.decoding_bytes = width * height * format.bytes_per_pixel

    def decode(self) -> Image.Image:
        """The first frame as a viewer shows it: upright, in 8-bit RGB, and over white."""
        with self._as_request_errors():
            image = _as_rgb(self._format.plugin(io.BytesIO(self._data)))
        turn = _TURNS.get(self._orientation)
        return image if turn is None else image.transpose(turn)

    @contextlib.contextmanager
    def _as_request_errors(self) -> Iterator[None]:
        try:
            yield
        except Image.DecompressionBombError:
            raise invalid(self._field, "has too many pixels to open; scale it down") from None
        except Exception as error:  # A decoder can fail in any way on a damaged file.
            raise self._damaged(error) from None

    def _damaged(self, error: Exception) -> RequestError:
        detail = f" ({str(error)[:100]})" if isinstance(error, OSError | ValueError) else ""
        return invalid(self._field, f"is a damaged {self._format.name} file{detail}; save it again")


def _as_rgb(image: Image.Image) -> Image.Image:
    image.load()
    if image.mode.startswith("I"):
        image = _from_16_bit_grey(image)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    if image.mode != "RGBA":
        image = image.convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(image, mask=image)
    return page


def _from_16_bit_grey(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns nearly all of such an image white."""
    levels = [level >> 8 for level in range(1 << 16)]
    if (transparent := image.info.pop("transparency", None)) is not None:
        levels[transparent] = 255
    return image.convert("I").point(levels, "L")
