"""What a model learns about its recordings before training. Missing values are left out."""

from collections.abc import Iterator

import numpy as np

from jaxcpc.data.source import Source


def moments(source: Source) -> tuple[np.ndarray, np.ndarray]:
    """Each feature's mean and standard deviation, or 1 where it is constant."""
    count = np.maximum(sum((~np.isnan(block)).sum(0) for block in _blocks(source)), 1)
    mean = sum(np.nansum(block, 0, np.float64) for block in _blocks(source)) / count
    squares = sum(np.nansum((block - mean) ** 2, 0) for block in _blocks(source))
    deviation = np.sqrt(squares / count)
    return mean, np.where(deviation > 1e-7 * abs(mean), deviation, 1.0)


def sample(source: Source, pieces: int = 256, length: int = 256) -> np.ndarray:
    """Pieces from evenly spaced places, as (pieces, time, features), padded with NaN."""
    ends, length = np.cumsum(source.sizes), min(length, int(source.sizes.max()))
    features = int(np.prod(source.frame))
    pieces = max(min(pieces, -(-int(ends[-1]) // length), 2**21 // (length * features)), 1)
    found = np.full((pieces, length, features), np.nan, np.float32)
    for row, place in enumerate(np.linspace(0, ends[-1], pieces, endpoint=False).astype(int)):
        index = int(np.searchsorted(ends, place, side="right"))
        start = max(min(place - ends[index], -length) + source.sizes[index], 0)
        piece = source.read(index, int(start), length)
        found[row, : len(piece)] = piece.reshape(len(piece), -1)
    return found


def time_scale(pieces: np.ndarray) -> int:
    """The lag at which a typical signal's variogram is halfway from lag 1 to its highest.

    Starting from lag 1 leaves measurement noise out. Each piece counts alike, however quiet.
    """
    lags = range(1, min(pieces.shape[1] // 2, 64) + 1)
    if len(lags) < 2:
        return 1
    steps = (np.ma.masked_invalid(pieces[:, lag:] - pieces[:, :-lag]) for lag in lags)
    means = np.ma.stack([(each.astype(np.float64) ** 2).mean(1) for each in steps], axis=-1)
    curves = means.reshape(-1, len(lags)).filled(0)
    curves = curves[curves.max(1) > 0]
    halfway = (curves[:, :1] + curves.max(1, keepdims=True)) / 2
    return int(np.median((curves >= halfway).argmax(1))) + 1 if len(curves) else 1


def _blocks(source: Source) -> Iterator[np.ndarray]:
    for index, size in enumerate(source.sizes):
        for start in range(0, size, 65_536):
            yield source.read(index, start, 65_536)
