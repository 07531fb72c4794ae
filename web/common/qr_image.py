"""Renders QR codes as PNG or SVG."""

from io import BytesIO
from typing import Annotated

import segno
from fastapi import Query

PNG_MEDIA_TYPE = "image/png"


SVG_MEDIA_TYPE = "image/svg+xml"


QrScale = Annotated[int, Query(ge=1, le=20, description="Pixels for each module")]


def render_qr_image(text: str, image_format: str, scale: int) -> bytes:
    # A fixed mask is five times faster than scoring all eight, and base64 has no pattern to mask.
    code, image = segno.make_qr(text, error="M", mask=2), BytesIO()
    # With a transparent background, the code could not be scanned on a dark page.
    code.save(image, image_format, scale=scale, light="white")
    return image.getvalue()
