"""Estimate a metric from centred draws and, where there are any, their gradients.

The covariance that minimises the Fisher divergence to a normal is the matrix geometric mean of
cov(draws) and cov(gradients)⁻¹ (Seyboldt, Carlson and Carpenter, the method of nutpie). It is exact
for a Gaussian after d + 1 draws, wherever they lie. With few draws for the dimension, directions
come from one part of the draws and their lengths from another, so that noise gets length 1.
"""

from typing import NamedTuple

import numpy as np

from jaxbayes.kernels.metric import RANK_BLOCK, Dense, LowRank, Metric

DENSE_UP_TO = 48
FULL_RANK_UP_TO = 256
MOST_DIRECTIONS = 64
LONGEST = 1e15
"""No scale passes this or its inverse, which keeps squares finite in float32."""
_GROWTH = 100.0  # the most that a scale grows in one window
_RIDGE = 1e-8


class Geometry(NamedTuple):
    """A = diag(scale) (I + Uᵀ diag(stretch − 1) U), in float64, with U = `directions`."""

    scale: np.ndarray
    directions: np.ndarray
    stretch: np.ndarray

    def _correct(self, rows: np.ndarray, power: float) -> np.ndarray:
        return rows + ((rows @ self.directions.T) * (self.stretch**power - 1)) @ self.directions

    def moves(self, rows: np.ndarray) -> np.ndarray:
        """Rows of draws, whitened."""
        return self._correct(rows / self.scale, -1)

    def slopes(self, rows: np.ndarray) -> np.ndarray:
        """Rows of gradients, whitened."""
        return self._correct(rows * self.scale, 1)

    def misfit(self, draws: np.ndarray, gradients: np.ndarray) -> float:
        """1 if this metric whitens a Gaussian up to a factor, and more for anything else."""
        moves, slopes = self.moves(draws), self.slopes(gradients)
        return float(np.linalg.norm(moves) * np.linalg.norm(slopes) / abs(np.vdot(moves, slopes)))


def diagonal(scale: np.ndarray) -> Geometry:
    """A geometry with no correction."""
    return Geometry(scale, np.zeros((0, len(scale))), np.zeros(0))


def most_directions(size: int, chains: int) -> int:
    """How many directions a metric has room for. Every chain holds a copy."""
    room = max(RANK_BLOCK, 2**24 // (size * chains))
    return min(size if size <= FULL_RANK_UP_TO else MOST_DIRECTIONS, room)


def scales(draws: np.ndarray, gradients: np.ndarray | None, old: np.ndarray) -> np.ndarray:
    """The best diagonal metric. Rows are on axis -2. What has not moved keeps its `old` scale."""
    spread = np.sqrt(np.mean(draws**2, -2))
    best = spread
    if gradients is not None:
        steepness = np.sqrt(np.mean(gradients**2, -2))
        best = np.where(steepness > 0, np.sqrt(spread / steepness), spread)
    best = np.where((spread > 0) & np.isfinite(best), best, old)
    return np.clip(np.minimum(best, _GROWTH * np.maximum(old, spread)), 1 / LONGEST, LONGEST)


def estimate(
    draws: np.ndarray, gradients: np.ndarray | None, old_scale: np.ndarray, room: int
) -> Geometry:
    """The geometry of these rows, with at most `room` directions."""
    scale, (count, size) = scales(draws, gradients, old_scale), draws.shape
    if size == 1 or count < 12 or not room:
        return diagonal(scale)
    moves, slopes = draws / scale, None if gradients is None else gradients * scale
    if count >= (20 if slopes is not None else 100) * size:
        directions, stretch = _principal(moves, slopes)
    else:
        # Rows come chain by chain, so the two parts are close to independent.
        cut = count * 2 // 3
        every = 1 if size <= FULL_RANK_UP_TO else -(-cut // (2 * MOST_DIRECTIONS))
        fitted = slice(0, cut, every)
        directions, _ = _principal(moves[fitted], None if slopes is None else slopes[fitted])
        along = [None if x is None else x[cut:] @ directions.T for x in (moves, slopes)]
        stretch = scales(along[0], along[1], np.full(len(directions), 1.0))  # type: ignore[arg-type]
    strength = abs(np.log(stretch))
    kept = np.argsort(-strength)[:room]
    if size > DENSE_UP_TO:  # Each direction now costs time, so it must earn its place.
        kept = kept[strength[kept] > np.log(1.5)]
    return Geometry(scale, directions[kept], stretch[kept])


def _power(matrix: np.ndarray, power: float) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrix)
    return (vectors * np.maximum(values, _RIDGE**2) ** power) @ vectors.T


def _principal(moves: np.ndarray, slopes: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """The axes of the estimated covariance, and the sd along each."""
    rows = moves if slopes is None else np.vstack([moves, slopes])
    basis = None
    if len(rows) < rows.shape[1]:  # Nothing is known outside the span of the rows.
        values, vectors = np.linalg.eigh(rows @ rows.T)
        known = values > 1e-10 * values[-1]
        basis = (vectors[:, known] / np.sqrt(values[known])).T @ rows
        moves, slopes = moves @ basis.T, None if slopes is None else slopes @ basis.T
    ridge = _RIDGE * (np.mean(moves**2) or 1.0) * np.eye(moves.shape[1])
    covariance = moves.T @ moves / len(moves) + ridge
    if slopes is not None:
        ridge = _RIDGE * (np.mean(slopes**2) or 1.0) * np.eye(moves.shape[1])
        values, vectors = np.linalg.eigh(slopes.T @ slopes / len(slopes) + ridge)
        root = vectors * np.sqrt(np.maximum(values, _RIDGE**2))
        inverse_root = vectors / np.sqrt(np.maximum(values, _RIDGE**2))
        covariance = inverse_root @ _power(root.T @ covariance @ root, 0.5) @ inverse_root.T
    values, vectors = np.linalg.eigh(covariance)
    directions = vectors.T if basis is None else vectors.T @ basis
    return directions, np.sqrt(np.clip(values, _RIDGE, 1 / _RIDGE))


def widest(moves: np.ndarray) -> float:
    """The sd along the widest direction, found in half of the rows and measured in the rest."""
    first, second = np.array_split(moves, 2)
    direction = np.sqrt(np.mean(first**2, 0))
    for _ in range(20):
        direction = first.T @ (first @ direction)
        direction /= np.linalg.norm(direction)
    return float(np.sqrt(np.nanmax([np.mean((second @ direction) ** 2), np.mean(moves**2)])))


def to_metric(geometry: Geometry, room: int, dtype: np.dtype) -> Metric:
    """The form that kernels use. Its shapes depend only on the size and on `room`."""
    scale, directions, stretch = geometry
    size = len(scale)
    if size == 1:
        return Metric(scale.astype(dtype))
    if size <= DENSE_UP_TO:
        pair = [geometry._correct(np.eye(size), power).astype(dtype) for power in (1, -1)]
        return Metric(scale.astype(dtype), Dense(*pair))
    blocks = -(-room // RANK_BLOCK)
    padded, lengths = (
        np.zeros((blocks * RANK_BLOCK, size), dtype),
        np.ones(blocks * RANK_BLOCK, dtype),
    )
    padded[: len(stretch)], lengths[: len(stretch)] = directions, stretch
    used = np.asarray(-(-len(stretch) // RANK_BLOCK), np.int32)
    correction = LowRank(padded.reshape(blocks, -1, size), lengths.reshape(blocks, -1), used)
    return Metric(scale.astype(dtype), correction)


def from_metric(metric: Metric) -> Geometry:
    """The inverse of `to_metric`, for one chain."""
    scale, correction = np.asarray(metric.scale, float), metric.correction
    if correction is None:
        return diagonal(scale)
    if isinstance(correction, Dense):
        stretch, vectors = np.linalg.eigh(np.asarray(correction.matrix, float))
        return Geometry(scale, vectors.T, np.maximum(stretch, _RIDGE))
    directions, stretch = (np.asarray(x[: int(correction.blocks)], float) for x in correction[:2])
    return Geometry(scale, directions.reshape(-1, len(scale)), stretch.ravel())
