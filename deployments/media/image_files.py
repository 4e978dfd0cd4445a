"""A picture that a program gives in its own process, as the file that a request would carry."""

import io
import os
from pathlib import Path

import PIL.Image

from deployments.media.images import MAX_IMAGE_BYTES, measure, refusal
from deployments.protocol.messages import Image

Picture = str | os.PathLike[str] | bytes | PIL.Image.Image

_PNG_MODES = ("1", "L", "LA", "I;16", "I;16B", "P", "RGB", "RGBA")


def image_of(picture: Picture, where: str) -> Image:
    """From a file's path, a file's bytes or a Pillow image."""
    if isinstance(picture, PIL.Image.Image):
        picture = _saved(picture, where)
    elif isinstance(picture, str | os.PathLike):
        picture = _read(picture, where)
    elif not isinstance(picture, bytes):
        raise refusal(where, "must be a path, a file's bytes or a Pillow image")
    measure(image := Image(picture, where))
    return image


def _read(path: str | os.PathLike[str], where: str) -> bytes:
    if str(path).startswith(("data:", "http://", "https://")):
        raise refusal(where, "is a URL. Give a path, a file's bytes or a Pillow image")
    try:
        with Path(path).expanduser().open("rb") as file:
            return file.read(MAX_IMAGE_BYTES + 1)
    except OSError as error:
        raise refusal(where, f"at {str(path)[:200]} cannot be read: {error.strerror}") from None


def _saved(picture: PIL.Image.Image, where: str) -> bytes:
    """Without loss, unless that takes too many bytes, as it does for a phone's photo."""
    try:
        exif, file = picture.getexif(), io.BytesIO()
        if picture.mode not in _PNG_MODES:
            picture = picture.convert("RGBA" if picture.has_transparency_data else "RGB")
        picture.save(file, "PNG", compress_level=1, exif=exif)
        if file.tell() > MAX_IMAGE_BYTES and picture.mode in ("L", "RGB"):
            picture.save(file := io.BytesIO(), "JPEG", quality=95, exif=exif)
    except (OSError, ValueError) as error:
        raise refusal(where, f"cannot be read by Pillow: {error}") from None
    return file.getvalue()
