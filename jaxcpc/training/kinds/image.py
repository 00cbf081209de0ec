"""Images: files of any size, or arrays of one."""

import os
from typing import Any

import numpy as np
from flax import nnx

from jaxcpc.data.arrays import Arrays
from jaxcpc.data.checks import check_pixels
from jaxcpc.data.images import ImageFiles
from jaxcpc.data.source import Reading, Source
from jaxcpc.models.image import ImageCPC
from jaxcpc.training.kind import Kind, is_path


class Images(Kind):
    model, presets = ImageCPC, ("tiny", "small", "v1", "v2")

    def open(self, model: ImageCPC, data: Any, reading: Reading, *, adapt: bool) -> Source:
        source = ImageFiles(data, reading) if is_path(data) else data
        if isinstance(source, ImageFiles):
            if (channels := model.image_shape[2]) not in (1, 3):
                raise ValueError(f"Files give 1 or 3 channels, not {channels}. Use arrays.")
            # The papers crop their images out of 300 × 300 pixels.
            source.frame = model.image_shape
            source.zoom = 300 / model.design.side if model.design.large else 1.0
        else:
            source = Arrays(data, timed=False)
        check_pixels(source)
        return source

    def for_files(
        self, path: str | os.PathLike, preset: str | None, reading: Reading, rngs: nnx.Rngs
    ) -> tuple[ImageCPC, Source]:
        images = ImageFiles(path, reading)
        preset = preset or ("tiny" if max(images.frame[:2]) <= 16 else "small")
        return ImageCPC(preset, image_shape=images.frame, rngs=rngs), images

    def axes(self, model: ImageCPC) -> int:
        return 3

    def batch_type(self, model: ImageCPC) -> tuple[str, type, list[str]]:
        return "batch, {}, {}, {}".format(*model.image_shape), np.float32, []

    def noise(self, model: ImageCPC, batch: np.ndarray) -> np.ndarray:
        """At the model's own size, since resizing blends neighbouring pixels."""
        side, channels = model.design.side, model.design.channels
        return np.random.default_rng(0).random((2, side, side, channels), np.float32)


KIND = Images()
