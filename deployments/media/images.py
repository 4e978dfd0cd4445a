"""Pictures, read by their content and not by their name or media type.

Everything that is past a limit is refused from the header, before a pixel is decoded.
"""

import io
import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import PIL.Image
from PIL.ExifTags import Base as ExifTag
from PIL.Image import Transpose
from PIL.ImageFile import ImageFile

from deployments.errors import InvalidRequest
from deployments.protocol.messages import Image
from deployments.protocol.specs import ChatSpec, ModelSpec

MAX_IMAGE_BYTES = 32 * 2**20
MAX_PIXELS = 80_000_000
MAX_SIDE_PIXELS = 65_535
# Pillow skips junk a byte at a time, in Python. A real file takes a few thousand reads.
MAX_READS = 250_000
NO_TOWER = "it has no vision tower"

SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",  # and MPO, which is a JPEG with more pictures after it
    "PNG": rb"\x89PNG",
    "WebP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a",
}
REFUSED_SIGNATURES = {
    "in AVIF format": rb"....ftyp(avi[fs]|mif1.{4,20}avif)",
    "in HEIC format": rb"....ftyp(hei[cmsx]|hev[cmsx]|m[is]f1)",
    "a video": rb"....ftyp|\x1a\x45\xdf\xa3",
    "in TIFF or a camera's raw format": rb"II\*\x00|MM\x00\*",
    "in BMP format": rb"BM....\x00\x00",
    "in JPEG XL format": rb"\xff\x0a|\x00\x00\x00\x0cJXL ",
    "a PDF document": rb"%PDF",
    "in SVG format": rb"[^\x00]*<svg",
    "a web page": rb"(?i)\s*<(!doctype html|html)",
}
# What makes a picture upright, by its EXIF orientation. From 5 on, width and height swap.
TURNS = {
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}
# What Pillow raises for a malformed file.
MALFORMED = (OSError, SyntaxError, ValueError, EOFError, IndexError, TypeError, struct.error)


def measure(image: Image) -> tuple[int, int]:
    """Width and height once upright, from the header alone."""
    with _opened(image) as picture:
        width, height = picture.size
        return (height, width) if _orientation(picture) >= 5 else (width, height)


def decode(image: Image) -> PIL.Image.Image:
    """The first frame in 8-bit RGB: upright, and with what is transparent laid on white."""
    with _opened(image) as file:
        turn = TURNS.get(_orientation(file))
        picture = _in_eight_bits(file)
        if picture.has_transparency_data:
            white = PIL.Image.new("RGBA", picture.size, "white")
            picture = PIL.Image.alpha_composite(white, picture.convert("RGBA"))
        if picture.mode != "RGB":
            picture = picture.convert("RGB")
        picture = picture.copy() if turn is None else picture.transpose(turn)
    picture.info.clear()  # or a processor that reads EXIF would turn it again
    return picture


def check_readable(
    places: Sequence[str], spec: ModelSpec, why_blind: str | None, model: str = "this model"
) -> None:
    """Refuses the images at these places if the model cannot see, or they are too many for it."""
    if not isinstance(spec, ChatSpec) or why_blind:
        why = why_blind if isinstance(spec, ChatSpec) else "only the kind `chat` reads images"
        message = f"{model} cannot read the image, because {why}"
        raise InvalidRequest(message, places[0] or None, "images_not_supported")
    if len(places) > (most := spec.max_images):
        message = f"the request has {len(places)} images, and max_images allows {most}"
        raise InvalidRequest(message, places[most] or None, "too_many_images")


def refusal(where: str, cause: str) -> InvalidRequest:
    """The error for the image at `where`. `cause` goes on from "the image"."""
    return InvalidRequest(f"the image {cause}", where or None, "invalid_image")


def too_many_bytes(where: str) -> InvalidRequest:
    return refusal(where, f"is over the limit of {MAX_IMAGE_BYTES >> 20} MiB. Scale it down")


class _BoundedReads(io.BytesIO):
    reads = 0

    def read(self, size: int | None = -1, /) -> bytes:
        self.reads += 1
        if self.reads > MAX_READS:
            raise OSError("too many reads")
        return super().read(size)


@contextmanager
def _opened(image: Image) -> Iterator[ImageFile]:
    """The file with its header read and checked. Pillow's errors may quote it, so none is shown."""
    name = _format_of(image)
    limits = f"{MAX_PIXELS // 10**6} megapixels, and {MAX_SIDE_PIXELS:,} pixels a side"
    too_large = f"The limits are {limits}. Scale it down"
    try:
        with PIL.Image.open(_BoundedReads(image.data), formats=[name.upper()]) as picture:
            width, height = picture.size
            if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE_PIXELS:
                raise refusal(image.where, f"has {width:,} × {height:,} pixels. {too_large}")
            yield picture
    except PIL.Image.DecompressionBombError:
        raise refusal(image.where, f"has too many pixels. {too_large}") from None
    except MALFORMED:
        raise refusal(image.where, f"is a {name} file that is damaged or truncated") from None


def _format_of(image: Image) -> str:
    if not image.data:
        raise refusal(image.where, "is empty")
    if len(image.data) > MAX_IMAGE_BYTES:
        raise too_many_bytes(image.where)
    if name := _matching(SIGNATURES, image.data):
        return name
    found = _matching(REFUSED_SIGNATURES, image.data) or "damaged, or in no known image format"
    raise refusal(image.where, f"is {found}. Send JPEG, PNG, WebP or GIF")


def _matching(signatures: dict[str, bytes], data: bytes) -> str | None:
    start = data[:512]
    return next((name for name, sign in signatures.items() if re.match(sign, start, re.S)), None)


def _orientation(picture: ImageFile) -> int:
    """As in a browser, a picture whose EXIF is damaged is upright."""
    try:
        # PNG's own method would decode the pixels, to look for EXIF after them.
        orientation = PIL.Image.Image.getexif(picture).get(ExifTag.Orientation)
    except MALFORMED:
        return 1
    return orientation if isinstance(orientation, int) and orientation in TURNS else 1


def _in_eight_bits(file: ImageFile) -> PIL.Image.Image:
    """Pillow clips 16-bit grey, and leaves a PNG's transparent colour at the file's own depth."""
    stored_as = file.tile[0].args if file.format == "PNG" else None
    file.load()
    clear = file.info.get("transparency")
    if file.mode == "I;16":
        samples = np.asarray(file)
        grey = (samples >> 8).astype(np.uint8)
        if clear is not None:
            grey[samples == clear] = 255
        return PIL.Image.fromarray(grey)
    if clear is not None and stored_as == "RGB;16B":
        file.info["transparency"] = tuple(sample >> 8 for sample in clear)
    elif clear is not None and stored_as in ("L;2", "L;4"):
        file.info["transparency"] = clear * (85 if stored_as == "L;2" else 17)
    return file
