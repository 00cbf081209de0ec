"""Read image files as upright 8-bit arrays of one shape."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from jaxcpc.data.source import Damaged, FileSource

MAX_PIXELS = 80_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "PPM")


class ImageFiles(FileSource):
    """Images, scaled to cover `frame` (height, width, 1 or 3) and cropped to it.

    `frame` starts as the files' median size, with one channel if all are grey. With a `zoom`
    above 1 they are scaled that much larger, which leaves room for random crops.
    """

    what = "image"
    extensions = (
        ".png", ".jpg", ".jpeg", ".jfif", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".pgm", ".ppm",
    )  # fmt: skip
    unsupported = (".heic", ".heif", ".avif", ".jxl", ".dng", ".svg")
    dtype, timed = np.dtype(np.uint8), False

    def __init__(self, path: str | os.PathLike) -> None:
        self._shapes: list[tuple[int, int, int]] = []
        super().__init__(path)
        height, width, _ = np.median(self._shapes, axis=0)
        self.frame = int(height), int(width), max(shape[2] for shape in self._shapes)
        self.zoom = 1.0

    def measure(self, file: Path) -> list[int]:
        with _opened(file) as image:
            # Asking a PNG for its EXIF data decodes all of it.
            exif = image.getexif() if "exif" in image.info else {}
            width, height = image.size[:: -1 if exif.get(ExifTags.Base.Orientation, 1) > 4 else 1]
            self._shapes.append((height, width, 1 if Image.getmodebase(image.mode) == "L" else 3))
        return [1]

    def read(self, index: int, start: int, length: int) -> np.ndarray:
        return self._crop(index, (0.5, 0.5))

    def sample(self, generator: np.random.Generator, index: int, window: int) -> np.ndarray:
        return self._crop(index, (generator.random(), generator.random()))

    def _crop(self, index: int, place: tuple[float, float]) -> np.ndarray:
        height, width, channels = self.frame
        with _opened(self.paths[index]) as image:
            side = round(2 * self.zoom * max(height, width))
            image.draft(None, (side, side))  # A JPEG decodes much faster at a reduced size.
            flat = _flatten(ImageOps.exif_transpose(image))
        scale = min(flat.width / width, flat.height / height) / self.zoom
        across, down = min(scale * width, flat.width), min(scale * height, flat.height)
        left, top = place[0] * (flat.width - across), place[1] * (flat.height - down)
        box = left, top, min(left + across, flat.width), min(top + down, flat.height)
        resized = flat.resize((width, height), Image.Resampling.BILINEAR, box)
        pixels = np.atleast_3d(np.asarray(resized))
        if pixels.shape[2] != channels:
            # The plain mean, as the model takes it of arrays.
            pixels = pixels.mean(2, keepdims=True).round().repeat(channels, 2)
        return pixels.astype(np.uint8)


def _flatten(image: Image.Image) -> Image.Image:
    """8-bit grey or RGB, on white where it is transparent."""
    if image.mode == "F" or image.mode.startswith("I"):
        # Pillow's own conversion clips these at 255.
        values = np.asarray(image, np.float64)
        top = 65_535 if image.mode != "F" else 1 if values.max() <= 1 else 255
        if not (values.min() >= 0 and values.max() <= top):
            raise Damaged(f"its pixels are not all between 0 and {top}; rescale them")
        return Image.fromarray((values * 255 / top).round().astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("L" if image.mode in ("1", "L") else "RGB")


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[Image.Image]:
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
