"""Read image files as upright arrays of one shape.

Colour is read at 8 bits, without its profile. Grey keeps all its levels, with white at 65,535 for
16 bits, and at 1 or 255 for floats.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

from jaxcpc.data.source import DEFAULT_READING, Damaged, FileSource, Reading

MAX_PIXELS = 80_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
_CROPPED = (
    "Over half of some images is cropped away, because their shape is far from the model's. "
    "Pad or tile them, or give the model their image_shape."
)
_FIRST_FRAME = "Only the first frame of an animation or a stack is read. Save each as a file."
_FLATTENED = (
    "Some images come out blank once they are put on white, scaled down or made grey. "
    "Give them a dark background, crop them to their subject, or use a model of three channels."
)
_FEW_LEVELS = (
    "16-bit colour is read at 8 bits, which leaves dark images few levels. "
    "Scale them so that white is 65,535, or pass arrays."
)


class ImageFiles(FileSource):
    """Images, scaled to cover `frame` (height, width, 1 or 3) and cropped to it.

    `frame` starts as the files' median size, with one channel if all are grey. With a `zoom`
    above 1 they are scaled that much larger, which leaves room for random crops. Pixels are
    8-bit, or floats from 0 to 1 if any file holds more than that.
    """

    what = "image"
    extensions = (
        ".png", ".jpg", ".jpeg", ".jfif", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".pgm", ".ppm",
    )  # fmt: skip
    unsupported = (".heic", ".heif", ".avif", ".jxl", ".dng", ".svg")
    dtype, timed = np.dtype(np.uint8), False

    def __init__(self, path: str | os.PathLike, reading: Reading = DEFAULT_READING) -> None:
        self._shapes: list[tuple[int, int, int]] = []
        super().__init__(path, reading)
        height, width, _ = np.median(self._shapes, axis=0)
        self.frame = int(height), int(width), max(shape[2] for shape in self._shapes)
        self.zoom = 1.0

    def measure(self, file: Path) -> list[int]:
        with _opened(file) as image:
            # Asking a PNG for its EXIF data decodes all of it.
            exif = image.getexif() if "exif" in image.info else {}
            width, height = image.size[:: -1 if exif.get(ExifTags.Base.Orientation, 1) > 4 else 1]
            self._shapes.append((height, width, 1 if Image.getmodebase(image.mode) == "L" else 3))
            if _is_deep(image) and self.reading.version > 1:
                self.dtype = np.dtype(np.float32)
        return [1]

    def read(self, index: int, start: int, length: int) -> np.ndarray:
        return self._crop(index, (0.5, 0.5))

    def sample(self, generator: np.random.Generator, index: int, window: int) -> np.ndarray:
        return self._crop(index, (generator.random(), generator.random()))

    def _crop(self, index: int, place: tuple[float, float]) -> np.ndarray:
        (height, width, channels), name = self.frame, self.names[index]
        with _opened(self.paths[index]) as image:
            # A phone's JPEG may hold a depth map or a preview as its second frame.
            if image.format != "MPO" and getattr(image, "is_animated", False):
                self.note(name, _FIRST_FRAME)
            narrowed = not _is_deep(image) and any(";16" in str(tile[3]) for tile in image.tile)
            side = round(2 * self.zoom * max(height, width))
            image.draft(None, (side, side))  # A JPEG decodes much faster at a reduced size.
            upright = ImageOps.exif_transpose(image)
            flat = _flatten(upright, self.dtype)
        if narrowed and (levels := int(np.max(flat.getextrema())) + 1) <= 64:
            self.note(name, _FEW_LEVELS, f"{levels} of 256")
        scale = min(flat.width / width, flat.height / height)
        if (kept := scale**2 * width * height / (flat.width * flat.height)) < 0.5:
            self.note(name, _CROPPED, f"{1 - kept:.0%} is lost")
        scale /= self.zoom
        across, down = min(scale * width, flat.width), min(scale * height, flat.height)
        left, top = place[0] * (flat.width - across), place[1] * (flat.height - down)
        box = left, top, min(left + across, flat.width), min(top + down, flat.height)
        resized = flat.resize((width, height), Image.Resampling.BILINEAR, box)
        pixels = np.atleast_3d(np.asarray(resized))
        if pixels.shape[2] != channels:
            # The plain mean, as the model takes it of arrays.
            pixels = pixels.mean(2, keepdims=True).repeat(channels, 2)
        if not _is_deep(upright) and _contrast(pixels) <= 1 and _shows_something(upright, box):
            self.note(name, _FLATTENED)
        return (pixels.round() if self.dtype == np.uint8 else pixels / 255).astype(self.dtype)


def _is_deep(image: Image.Image) -> bool:
    return image.mode == "F" or image.mode.startswith("I")


def _contrast(pixels: np.ndarray) -> float:
    """The widest range within a channel."""
    return max(np.ptp(pixels[..., channel]) for channel in range(pixels.shape[2]))


def _shows_something(image: Image.Image, box: tuple[float, float, float, float]) -> bool:
    return _contrast(np.asarray(image.crop(box).convert("RGBA").convert("RGBa"))) >= 64


def _flatten(image: Image.Image, dtype: np.dtype) -> Image.Image:
    """Grey or RGB from 0 to 255, on white where it is transparent."""
    if _is_deep(image):
        # Pillow's own conversion clips these at 255.
        values = np.asarray(image, np.float64)
        top = 65_535 if image.mode != "F" else 1 if values.max() <= 1.01 else 255
        if not (values.min() >= -0.01 * top and values.max() <= 1.01 * top):
            raise Damaged(f"its pixels are not all between 0 and {top}; rescale them")
        values = values.clip(0, top) * 255 / top
        return Image.fromarray((values.round() if dtype == np.uint8 else values).astype(dtype))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("L" if image.mode in ("1", "L") else "RGB")


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[ImageFile.ImageFile]:
    too_large = f"it has more than {MAX_PIXELS:,} pixels; scale it down"
    try:
        with Image.open(file, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Damaged(too_large)
            yield image
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise Damaged(too_large) from error
    except Image.UnidentifiedImageError as error:
        raise Damaged("it is not an image in a supported format") from error
    except (Damaged, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise many types on damaged bytes.
        raise Damaged(f"it cannot be decoded ({error})") from error
