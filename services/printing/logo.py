"""Checks a tenant's logo, and converts it to the form that the templates print."""

__lazy_modules__ = ["typst"]

import struct
from base64 import b64encode
from pathlib import Path
from tempfile import TemporaryDirectory

import typst

from services.printing.typesetter import compile_template

MAX_LOGO_BYTES = 5 * 1024 * 1024
MAX_LOGO_PIXELS = 16_000_000

_PIXELS_PER_INCH = 300
_PNG_SIGNATURE, _JPEG_SIGNATURE = b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff"
_JPEG_FRAME_MARKERS = (0xC0, 0xC1, 0xC2)


class InvalidLogoError(ValueError):
    pass


def normalize_logo(image: bytes) -> bytes:
    """Return a PNG of at most 56 × 18 mm at 300 dpi, which is quick to embed and valid in PDF/A."""
    if len(image) > MAX_LOGO_BYTES:
        raise InvalidLogoError(f"The logo is larger than the limit of {MAX_LOGO_BYTES:,} bytes.")
    width, height = _read_dimensions(image)
    if width * height > MAX_LOGO_PIXELS:
        raise InvalidLogoError(
            f"The logo has {width:,} × {height:,} pixels, and the limit is {MAX_LOGO_PIXELS:,} in all."
        )
    # typst reads a binary file only from disk.
    with TemporaryDirectory() as directory:
        Path(directory, "logo").write_bytes(image)
        try:
            return compile_template("logo", root=directory, format="png", ppi=_PIXELS_PER_INCH)
        except typst.TypstError as error:
            raise InvalidLogoError(f"The logo cannot be decoded: {error.message}.") from None


def wrap_in_svg(logo: bytes) -> str:
    """Return a result of `normalize_logo` as text, which a template can take as an input."""
    width, height = (pixels / _PIXELS_PER_INCH for pixels in _read_dimensions(logo))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}in" height="{height}in">'
        f'<image width="100%" height="100%" href="data:image/png;base64,{b64encode(logo).decode()}"/></svg>'
    )


def _read_dimensions(image: bytes) -> tuple[int, int]:
    """Read the width and height from the header, so that an oversized image is never decoded."""
    try:
        if image.startswith(_PNG_SIGNATURE):
            return struct.unpack_from(">II", image, 16)
        if image.startswith(_JPEG_SIGNATURE):
            offset = 2
            while image[offset + 1] not in _JPEG_FRAME_MARKERS:
                offset += 2 + struct.unpack_from(">H", image, offset + 2)[0]
            height, width = struct.unpack_from(">HH", image, offset + 5)
            return width, height
    except struct.error, IndexError:
        raise InvalidLogoError("The logo's header is truncated or corrupt.") from None
    raise InvalidLogoError("The logo must be a PNG or JPEG image.")
