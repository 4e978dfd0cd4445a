"""Small pictures, as files and as each dialect sends them."""

import base64
import io
import struct
import zlib

from PIL import Image


def saved(picture, kind="PNG", **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def plain(colour="red", size=(8, 6), kind="PNG"):
    return saved(Image.new("RGB", size, colour), kind)


def raw_png(width, height, depth=8, colour_type=2, rows=(b"",), **chunks):
    """For what Pillow cannot write, and for a header that claims any size."""

    def chunk(name, data):
        return struct.pack(">I4s", len(data), name) + data + zlib.crc32(name + data).to_bytes(4)

    header = struct.pack(">IIBB3x", width, height, depth, colour_type)
    pixels = zlib.compress(b"".join(b"\0" + row for row in rows))
    parts = {"IHDR": header, **chunks, "IDAT": pixels, "IEND": b""}
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunk(n.encode(), data) for n, data in parts.items())


def encoded(data):
    return base64.b64encode(data).decode()


def data_url(data, media_type="image/png"):
    return f"data:{media_type};base64,{encoded(data)}"
