"""From an image file's bytes to upright 8-bit RGB."""

import io
import re
import threading
from contextlib import nullcontext

import numpy as np
from PIL import Image, ImageOps

from cil_export.common.errors import reading

MAX_PIXELS = 2**27
FILLS_16_BITS = "saecli.fills_16_bits"  # in `info`, for 16-bit images alone
_LARGE_PIXELS = 2**24
_one_large_at_a_time = threading.Lock()


def decode(content: bytes, origin: str) -> Image.Image:
    if content[4:8] == b"ftyp":  # how HEIC files begin
        import pi_heif

        pi_heif.register_heif_opener()
    with reading(origin, "an image", "Remove or replace it."):
        try:
            image = Image.open(io.BytesIO(content))
        except Image.UnidentifiedImageError:
            raise ValueError("its format is unknown") from None
        pixels = image.width * image.height
        if pixels > MAX_PIXELS:
            raise ValueError(f"it has more than {MAX_PIXELS:,} pixels, the limit")
        # Pillow opens 16-bit colour as 8-bit, and only its decoder's arguments show that.
        is_deep = re.search(r"I;16|;16[BLN]|'ppm.*65535", f"{image.mode}{image.tile[:1]}")
        with _one_large_at_a_time if pixels > _LARGE_PIXELS else nullcontext():
            rgb = _to_rgb(image)
        if is_deep:
            rgb.info[FILLS_16_BITS] = _fills_16_bits(np.asarray(rgb))
        return rgb


def _fills_16_bits(levels: np.ndarray) -> bool:
    """A few white pixels don't count: they may be a marker, or a faulty part of the sensor."""
    return bool(np.mean((levels >= 64) & (levels < 255)) > 0.001 or np.mean(levels == 255) > 0.05)


def _to_rgb(image: Image.Image) -> Image.Image:
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I;16"):  # convert() would clip these to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in ("F", "I"):
        raise ValueError("its 32-bit pixels have no fixed range")
    return (image.convert("RGBA") if image.mode == "P" else image).convert("RGB")
