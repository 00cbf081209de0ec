"""Checks on the examples themselves, which files and arrays pass alike.

Each reads only until an example passes, which in ordinary data the first one does.
"""

import contextlib
import warnings
from collections.abc import Iterator

import numpy as np

from jaxcpc.data.source import Damaged, DataWarning, Source

_PIECE = 16_384


def check_pixels(source: Source) -> None:
    """Refuse pixels outside their type's range, and warn if all images are nearly black."""
    top = 65_535 if source.dtype == np.uint16 else 255 if source.dtype.kind in "iu" else 1
    lowest, highest = source.lowest, source.highest
    if lowest < -0.01 * top or highest > 1.01 * top:
        raise ValueError(
            f"{source.dtype} pixels must lie between 0 and {top}, and these run from "
            f"{lowest:g} to {highest:g}. Rescale them to floats from 0 to 1."
        )
    for image in _pieces(source):
        if (highest := max(highest, float(image.max()))) >= top / 12:
            return
    if highest > 0:
        warnings.warn(
            f"The brightest pixel is {highest / top:.2%} of white, so these images are nearly "
            "black, as when 12-bit data are stored in 16 bits. If they should not be, multiply "
            f"the pixels by {top / highest:.3g}.",
            DataWarning,
            stacklevel=4,
        )


def check_signal(source: Source) -> None:
    """Warn if the model would see nothing but zeros."""
    read = False
    for piece in _pieces(source):
        if piece.any():
            return
        read = True
    if read:
        warnings.warn(
            "Every example is blank: silent, black or all zeros. Check how the data were made.",
            DataWarning,
            stacklevel=4,
        )


def _pieces(source: Source) -> Iterator[np.ndarray]:
    for index, size in enumerate(source.sizes.tolist()):
        with contextlib.suppress(Damaged):  # The caller's own reading will name the file.
            for start in range(0, size, _PIECE):
                yield source.read(index, start, min(_PIECE, size - start))
