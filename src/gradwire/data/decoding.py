"""Encoded images, such as JPEG and PNG, as grey or RGB pixels."""

import io
import warnings
from collections.abc import Callable

import numpy as np
import PIL.Image
from PIL import ImageOps

from gradwire.data.images import Image
from gradwire.errors import UsageError, escaped

SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm"),
)
# Some of Pillow's other formats start outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_MAX_PIXELS, _MAX_SIDE = 2**27, 2**16
_GREY = ("1", "L", "LA", "La", "I", "F")


def decode(data: bytes, name: object, damaged: Callable[[int, str], UsageError]) -> Image:
    """`damaged` makes the error from an offset into `data` and a problem."""
    stream = io.BytesIO(data)
    try:
        # Pillow warns of odd metadata, which the pixels do not depend on.
        with warnings.catch_warnings(action="ignore"):
            image = PIL.Image.open(stream, formats=_FORMATS)
            if image.width * image.height > _MAX_PIXELS or max(image.size) > _MAX_SIDE:
                raise PIL.Image.DecompressionBombError
            ImageOps.exif_transpose(image, in_place=True)
            return pixels_of(image)
    except PIL.Image.DecompressionBombError as error:
        raise UsageError(
            f"{escaped(name)}, offset 0: the header claims over {_MAX_PIXELS:,} pixels or over "
            f"{_MAX_SIDE:,} a side, which are the limits.\nScale the image down, or remove it."
        ) from error
    except PIL.UnidentifiedImageError as error:
        problem = f"the image starts with {data[:8].hex(' ')}, and has no readable header"
        raise damaged(0, problem if data else "the image is empty") from error
    # Its decoders raise errors of many classes.
    except Exception as error:
        at = min(stream.tell(), len(data))
        raise damaged(at, f"the image is cut short or corrupt ({error})") from error


def pixels_of(image: PIL.Image.Image) -> Image:
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        return np.asarray(np.asarray(image) >> 8, np.uint8)[None]
    if image.mode in _GREY:
        return np.asarray(image if image.mode == "L" else image.convert("L"))[None]
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB")).transpose(2, 0, 1)
