import io
import random
import struct

import numpy as np
import PIL.Image
import pytest
from PIL import ImageFile, ImageOps

from deployments.errors import InvalidRequest
from deployments.media.images import MAX_IMAGE_BYTES, decode, measure
from deployments.protocol.messages import Image
from tests.support.pictures import plain, raw_png, saved

NOISE = PIL.Image.fromarray(np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8))
RED, WHITE, GREY = (255, 0, 0), (255, 255, 255), (128, 128, 128)


def pair(mode, left, right, palette=None):
    picture = PIL.Image.new(mode, (2, 1), left)
    picture.putpixel((1, 0), right)
    if palette:
        picture.putpalette(palette)
    return picture


def frames(kind, **options):
    first, second = (PIL.Image.new("RGB", (2, 1), colour) for colour in ("red", "blue"))
    return saved(first, kind, save_all=True, append_images=[second], **options)


def words(*values):
    return struct.pack(f">{len(values)}H", *values)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_a_picture_is_turned_once_as_its_exif_says(kind):
    for orientation in range(10):
        exif = PIL.Image.Exif()
        exif[0x0112] = orientation
        image = Image(saved(NOISE, kind, exif=exif))
        expected = ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(image.data)))
        assert measure(image) == expected.size == ((24, 40) if 5 <= orientation <= 8 else (40, 24))
        assert ImageOps.exif_transpose(decode(image)).tobytes() == expected.tobytes()


PALETTE = pair("P", 0, 1, [*RED, 0, 0, 0])
SAVED = {
    "alpha": (saved(pair("RGBA", (0, 0, 0, 127), (0, 0, 0, 0))), [GREY, WHITE]),
    "grey alpha": (saved(pair("LA", (128, 255), (0, 0))), [GREY, WHITE]),
    "WebP alpha": (saved(pair("RGBA", (*RED, 255), 0), "WEBP", lossless=True), [RED, WHITE]),
    "palette": (saved(PALETTE, transparency=1), [RED, WHITE]),
    "palette alpha": (saved(PALETTE, transparency=b"\xff\x7f"), [RED, GREY]),
    "GIF": (saved(PALETTE, "GIF", transparency=1), [RED, WHITE]),
    "clear colour": (saved(pair("RGB", RED, (1, 2, 3)), transparency=(1, 2, 3)), [RED, WHITE]),
    "1 bit": (saved(pair("1", 0, 1)), [(0, 0, 0), WHITE]),
    "2 bits": (raw_png(2, 1, 2, 0, [b"\x90"], tRNS=words(1)), [(170, 170, 170), WHITE]),
    "16-bit grey": (raw_png(2, 1, 16, 0, [words(0x8080, 300)], tRNS=words(300)), [GREY, WHITE]),
    "16-bit grey alpha": (raw_png(2, 1, 16, 4, [words(0x8080, 0xFFFF, 0, 0)]), [GREY, WHITE]),
    "16-bit colour": (
        raw_png(2, 1, 16, 2, [words(0xFFFF, 0, 0, 256, 512, 768)], tRNS=words(256, 512, 768)),
        [RED, WHITE],
    ),
    "CMYK": (saved(PIL.Image.new("CMYK", (2, 1), (0, 255, 255, 0)), "JPEG"), [RED, RED]),
    "MPO": (frames("MPO"), [RED, RED]),
    "animated GIF": (frames("GIF"), [RED, RED]),
    "animated PNG": (frames("PNG"), [RED, RED]),
    "animated WebP": (frames("WEBP", lossless=True), [RED, RED]),
    "damaged EXIF": (saved(pair("RGB", RED, GREY), exif=b"Exif\0\0junk junk"), [RED, GREY]),
    "bytes after the end": (plain(size=(2, 1), kind="JPEG") + b"a phone's video", [RED, RED]),
    "one pixel": (plain(size=(1, 1)), [RED]),
    "very long": (plain(size=(60_000, 1)), [RED] * 60_000),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_picture_reads_as_it_looks_on_white(name):
    data, pixels = SAVED[name]
    picture = decode(Image(data))
    assert (picture.mode, picture.size) == ("RGB", measure(Image(data)))
    np.testing.assert_allclose(np.asarray(picture, int), [pixels], atol=2)


REFUSED = {
    "is empty": b"",
    "in HEIC format. Send JPEG": b"\0\0\0\x18ftypheic\0\0\0\0mif1heic",
    "in AVIF format": b"\0\0\0\x1cftypavif\0\0\0\0avifmif1",
    "in TIFF": plain(kind="TIFF"),
    "in BMP": plain(kind="BMP"),
    "in SVG": b'<?xml version="1.0"?>\n<svg/>',
    "a PDF": b"%PDF-1.7",
    "no known image format": b"private words",
    "a JPEG file that is damaged": b"\xff\xd8\xff" + bytes(2**20),
    "9,000 × 9,000 pixels. The limits are 80 megapixels": raw_png(9000, 9000),
    "1 × 70,000 pixels": raw_png(1, 70_000),
    "too many pixels": raw_png(60_000, 60_000),
    "over the limit of 32 MiB": plain().ljust(MAX_IMAGE_BYTES + 1),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_refusal_names_the_place_and_the_cause_before_any_decoding(cause, monkeypatch):
    monkeypatch.delattr(ImageFile.ImageFile, "load")
    assert measure(Image(raw_png(8160, 6144))) == (8160, 6144)  # a phone's 50 megapixels
    for read in (measure, decode):
        with pytest.raises(InvalidRequest, match=cause) as refusal:
            read(Image(REFUSED[cause], "messages.0.content.1"))
        assert refusal.value.field == "messages.0.content.1"


@pytest.mark.filterwarnings("ignore:::PIL")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF"])
def test_a_cut_file_is_refused_and_a_garbled_one_raises_nothing_else(kind):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    data, rng = saved(NOISE, kind, exif=exif), random.Random(0)
    for size in range(12, len(data) * 9 // 10, 97):
        with pytest.raises(InvalidRequest, match="damaged or truncated"):
            decode(Image(data[:size]))
    for _ in range(200):
        garbled = bytearray(data)
        garbled[rng.randrange(120)] = rng.randrange(256)
        try:
            assert decode(image := Image(bytes(garbled))).size == measure(image)
        except InvalidRequest:
            continue
