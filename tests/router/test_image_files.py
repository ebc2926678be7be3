"""Image files as people save them, and as attackers do."""

import base64
import io
import random
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

from shardline_router.core import request
from shardline_router.core.errors import RequestError
from shardline_router.images.decoding import ImageFileReader
from shardline_router.images.sources import inline_bytes
from support.image_files import png, png_bomb, png_chunk, saved
from support.vision import picture

PICTURE = picture(40, 24)
FORMATS = ["PNG", "JPEG", "WEBP", "GIF"]


def opened(data):
    return ImageFileReader(data, "image", 1_000_000)


def pixels(data):
    image = (reader := opened(data)).decode()
    assert (image.mode, image.size) == ("RGB", reader.size)
    return np.asarray(image)


@pytest.mark.parametrize(
    ("format", "mode", "options"),
    [
        *(("PNG", mode, {}) for mode in ("1", "L", "P", "RGB")),
        *(("JPEG", mode, {"comment": "hi", "icc_profile": b"x"}) for mode in ("L", "RGB", "CMYK")),
        ("JPEG", "RGB", {"progressive": True, "restart_marker_rows": 1}),
        ("JPEG", "RGB", {"keep_rgb": True}),
        ("MPO", "RGB", {"save_all": True, "append_images": [picture(9, 9)]}),
        ("WEBP", "RGB", {}),
        ("GIF", "P", {"comment": "hi" * 300, "interlace": True}),
    ],
)
def test_the_pixels_are_those_that_pillow_reads_from_the_whole_file(format, mode, options):
    data = saved(PICTURE.convert(mode), format, **options)
    assert (pixels(data) == np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))).all()


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP"])
@pytest.mark.parametrize("byte_order", "<>")
def test_exif_turns_an_image_upright(format, byte_order):
    for orientation in range(10):
        exif = Image.Exif()
        exif.endian = byte_order
        exif.update({0x010F: "A camera", 0x0112: orientation})
        data = saved(PICTURE, format, exif=exif)
        upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        assert np.array_equal(pixels(data), np.asarray(upright))


@pytest.mark.parametrize(
    ("format", "mode"),
    [("PNG", "RGBA"), ("PNG", "LA"), ("PNG", "P"), ("WEBP", "RGBA"), ("GIF", "RGBA")],
)
def test_what_is_transparent_shows_white(format, mode):
    image = Image.new("RGBA", (2, 1), "black")
    image.putpixel((1, 0), (0, 0, 0, 0))
    assert pixels(saved(image.convert(mode), format, lossless=True)).tolist() == [
        [[0] * 3, [255] * 3]
    ]


def test_16_bits_are_scaled_and_not_clipped():
    levels = struct.pack(">3H", 0x1000, 0x8000, 0xC0FF)
    assert pixels(png(3, 1, b"\0" + levels, 16))[0, :, 0].tolist() == [16, 128, 192]
    assert pixels(png(1, 1, b"\0" + levels, 16, colour_type=2)).tolist() == [[[16, 128, 192]]]
    keyed = png(3, 1, b"\0" + levels, 16, before=png_chunk(b"tRNS", levels[:2]))
    assert pixels(keyed)[0, :, 0].tolist() == [255, 128, 192]


@pytest.mark.parametrize("format", ["PNG", "WEBP", "GIF"])
def test_an_animation_gives_its_first_frame(format):
    first, second = (Image.new("RGB", (4, 4), colour) for colour in ("red", "blue"))
    disposal = {"disposal": 2} if format == "GIF" else {}
    data = saved(first, format, save_all=True, append_images=[second], lossless=True, **disposal)
    assert (pixels(data) == (255, 0, 0)).all()


def with_size(format, width, height):
    data = bytearray(saved(PICTURE, format, lossless=True))
    if format == "JPEG":
        struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, height, width)
    elif format == "GIF":  # The screen stays small, and only the frame is large.
        struct.pack_into("<HH", data, data.index(b",\0\0\0\0") + 5, width, height)
    else:
        struct.pack_into("<I", data, 21, width - 1 | height - 1 << 14)
    return bytes(data)


@pytest.mark.parametrize("format", FORMATS)
def test_too_many_pixels_are_refused_from_the_header(format, monkeypatch):
    bombs = [png_bomb()] if format == "PNG" else [with_size(format, n, n) for n in (9000, 16000)]
    monkeypatch.delattr(ImageFile.ImageFile, "load")
    for data in bombs:
        with pytest.raises(RequestError, match=r"`image` .*pixels.*scale it down"):
            opened(data)


def test_a_sliver_is_refused():
    assert opened(png(200, 1, bytes(201))).size == (200, 1)
    with pytest.raises(RequestError, match="at most 200 times"):
        opened(png(201, 1, bytes(202)))


def test_metadata_is_never_unpacked():
    packed = zlib.compress(bytes(1 << 20))
    texts = b"".join(png_chunk(b"zTXt", b"%d\0\0" % n + packed) for n in range(50))
    # Each of these EXIF entries has the whole block for its value.
    entries = b"".join(struct.pack("<HHII", 1000 + n, 7, 60000, 8) for n in range(5000))
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 5000) + entries + bytes(4)
    jpeg = saved(PICTURE, "JPEG")
    files = [
        png(1, 1, b"\0\0", before=texts + png_chunk(b"eXIf", exif[6:]), after=texts),
        jpeg[:2] + b"\xff\xe1" + (len(exif) + 2).to_bytes(2) + exif + jpeg[2:],
        saved(PICTURE, "WEBP", exif=exif),
    ]
    tracemalloc.start()
    try:
        assert [pixels(data).shape[0] for data in files] == [1, 24, 24]
        assert tracemalloc.get_traced_memory()[1] < 2 << 20
    finally:
        tracemalloc.stop()


def test_endless_scans_and_chunks_are_refused():
    jpeg = saved(PICTURE, "JPEG", progressive=True)
    with pytest.raises(RequestError, match="more than 100 scans"):
        opened(jpeg[:-2] + jpeg[jpeg.rindex(b"\xff\xda") : -2] * 100 + jpeg[-2:])
    with pytest.raises(RequestError, match="segments"):
        opened(png(1, 1, b"\0\0", before=png_chunk(b"IDAT", b"") * 70000))


@pytest.mark.parametrize("format", ["BMP", "TIFF", "EPS", "ICO"])
def test_other_formats_are_refused(format):
    with pytest.raises(RequestError, match="not a PNG, JPEG, WebP or GIF"):
        opened(saved(PICTURE, format))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("format", FORMATS)
def test_a_damaged_file_is_decoded_or_refused(format):
    rng, whole, refused = random.Random(0), saved(PICTURE, format), 0
    with pytest.raises(RequestError, match="damaged"):
        pixels(whole[: len(whole) * 3 // 4])
    for _ in range(300):
        data = bytearray(whole)
        for _ in range(rng.randint(1, 4)):
            data[rng.randrange(rng.choice([40, len(data)]))] = rng.choice([0, 255, 33, 218])
        try:
            pixels(bytes(data))
        except RequestError:
            refused += 1
    assert refused > 30


def test_base64_as_tools_write_it():
    data = bytes(range(256))
    text = base64.b64encode(data).decode()
    for url in [
        "data:image/png;base64," + base64.encodebytes(data).decode().replace("\n", "\r\n"),
        "data:;base64," + text.rstrip("="),
        " DATA:text/plain;charset=utf-8;BASE64, " + base64.urlsafe_b64encode(data).decode(),
        "data:image/png;base64," + text.replace("+", "%2B").replace("=", "%3d"),
    ]:
        assert inline_bytes(request.Image(url)) == data
    for url in ["data:image/png;base64,b'AAAA'", "data:;base64,é", "data:image/png,AAAA"]:
        with pytest.raises(RequestError, match="base64"):
            inline_bytes(request.Image(url))
