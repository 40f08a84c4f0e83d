"""Decodes a picture as a viewer shows it, and cuts it into a tower's patches."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import product

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from headway.core.cancellation import Cancelled, checkpoint
from headway.images.sources import image_error
from headway.models.vision.tower import Layout, Processor, Size

MAX_PIXELS = 50_000_000
MAX_SIDE = 65_535

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_TOO_LARGE = f"has over {MAX_PIXELS:,} pixels, or over {MAX_SIDE:,} on a side"
_Turn = Image.Transpose
# By EXIF's orientation. From 5 on, the width and the height change places.
_TURNS = {
    2: _Turn.FLIP_LEFT_RIGHT,
    3: _Turn.ROTATE_180,
    4: _Turn.FLIP_TOP_BOTTOM,
    5: _Turn.TRANSPOSE,
    6: _Turn.ROTATE_270,
    7: _Turn.TRANSVERSE,
    8: _Turn.ROTATE_90,
}


class Picture:
    """Making one reads only its header. Of an animation, it is the first frame."""

    def __init__(self, file: bytes, number: int) -> None:
        """`number` is what errors call it."""
        self._file, self._number = file, number
        with self._opened() as image:
            size, self._orientation = image.size, _orientation(image)
        if size[0] * size[1] > MAX_PIXELS or max(size) > MAX_SIDE:
            raise image_error(number, _TOO_LARGE)
        self.size = Size(*size[::-1]) if self._orientation >= 5 else Size(*size)

    def tiles(self, layout: Layout, processor: Processor) -> Iterator[NDArray[np.uint8]]:
        with self._opened() as stored:
            image = _as_rgb(stored)
        if self._orientation in _TURNS:
            image = image.transpose(_TURNS[self._orientation])
        for size in layout.sizes:
            checkpoint()
            image = image.resize(size, processor.resample)
        if tile := layout.tile:
            tops, lefts = range(0, image.height, tile.height), range(0, image.width, tile.width)
            for top, left in product(tops, lefts):
                box = left, top, left + tile.width, top + tile.height
                yield _patches(image.crop(box), processor)
            image = image.resize(tile, processor.resample)
        yield _patches(image, processor)

    @contextmanager
    def _opened(self) -> Iterator[Image.Image]:
        try:
            yield Image.open(io.BytesIO(self._file), formats=_FORMATS)
        except Cancelled:
            raise
        except UnidentifiedImageError:
            raise image_error(self._number, "is not a PNG, JPEG, WebP or GIF file") from None
        except Image.DecompressionBombError:
            raise image_error(self._number, _TOO_LARGE) from None
        except Exception as error:  # Pillow's decoders raise many kinds.
            raise image_error(self._number, f"is damaged or incomplete: {error}") from None


def _orientation(image: Image.Image) -> int:
    """`getexif` would decode a PNG. A viewer passes over EXIF data that it cannot read."""
    exif = Image.Exif()
    with suppress(Exception):
        exif.load(image.info.get("exif", b""))
        if (orientation := exif.get(ExifTags.Base.Orientation)) in _TURNS:
            return int(orientation)
    return 1


def _as_rgb(image: Image.Image) -> Image.Image:
    image.load()
    if image.mode.startswith("I"):  # Pillow would clip 16 bits of grey, and not scale them.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):
            screen = ImageCms.createProfile("sRGB")
            image = (
                ImageCms.profileToProfile(image, io.BytesIO(profile), screen, outputMode="RGB")
                or image
            )
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")


def _patches(image: Image.Image, processor: Processor) -> NDArray[np.uint8]:
    patch, merge = processor.patch, processor.merge
    down, across = image.height // (patch * merge), image.width // (patch * merge)
    pixels = np.asarray(image).reshape(down, merge, patch, across, merge, patch, 3)
    return np.ascontiguousarray(pixels.transpose(0, 3, 1, 4, 6, 2, 5))
