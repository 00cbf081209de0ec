"""A start from spectral clustering. From a random one, a chain merges groups and stays merged."""

from typing import Any

import numpy as np

from jaxbayes.core.backend import float_dtype
from jaxbayes.models.mmsb.network import Form

_SMOOTHING = 0.1
_SAMPLE = 20_000


def start(
    generator: np.random.Generator, size: int, links: np.ndarray, groups: int, form: Form
) -> dict[str, np.ndarray]:
    """The best of several clusterings, softened."""
    both = links if form.directed else np.concatenate([links, links[:, ::-1]])
    degrees = np.stack([np.bincount(ends, minlength=size) for ends in both.T], 1)
    weights = (degrees + 0.5) / (degrees.mean() + 0.5) if form.degree_corrected else degrees * 0 + 1

    def blocks_of(labels: np.ndarray) -> tuple[float, np.ndarray]:
        """The Poisson blockmodel's profile log-likelihood, and its rates."""
        counts = np.bincount(labels[both] @ [groups, 1], minlength=groups**2)
        exposure = np.outer(*(np.bincount(labels, side, groups) for side in weights.T)).ravel()
        cells = form.cells(groups).ravel()
        density = len(both) / size**2
        rates = ((np.bincount(cells, counts) + density) / (np.bincount(cells, exposure) + 1))[cells]
        return counts @ np.log(rates) - exposure @ rates, rates.reshape(groups, groups)

    tries = int(np.clip(20_000 // size, 2, 10))
    candidates = [
        _cluster(generator, points, groups)
        for points in _embeddings(generator, both, degrees, groups, form)
        for _ in range(tries)
    ]
    labels = max(candidates, key=lambda labels: blocks_of(labels)[0])
    blocks = blocks_of(labels)[1]
    position = {
        "memberships": (1 - _SMOOTHING) * (labels[:, None] == np.arange(groups))
        + _SMOOTHING / groups,
        "blocks": blocks if form.link == "poisson" else np.minimum(blocks, 0.99),
    }
    if form.degree_corrected:
        position |= {"degrees": weights[:, : form.sides], "degree_shape": 2.0}
    return {name: np.asarray(value, float_dtype()) for name, value in position.items()}


def _embeddings(
    generator: np.random.Generator, links: np.ndarray, degrees: np.ndarray, groups: int, form: Form
) -> list[np.ndarray]:
    """Leading vectors of the regularised, normalised adjacency matrix L (Qin and Rohe 2013).

    Those of L + Lᵀ find groups that link within themselves. Those of LLᵀ + LᵀL find any pattern.
    """
    from scipy import sparse

    size, scales = len(degrees), ((degrees + degrees.mean()) ** -0.5).astype(np.float32)
    values = scales[links[:, 0], 0] * scales[links[:, 1], 1]
    matrix = sparse.csr_array((values, tuple(links.T)), shape=(size, size))
    symmetric, flipped = (matrix + matrix.T).tocsr(), matrix.T.tocsr()

    def leading(operator: Any) -> np.ndarray:
        basis = generator.standard_normal((size, min(size, groups + 8)), np.float32)
        for _ in range(10):
            basis = np.linalg.qr(operator(operator(operator(basis))))[0]
        return basis @ np.linalg.eigh(basis.T @ operator(basis))[1][:, -groups:]

    found = [leading(lambda x: x + symmetric @ x)]
    if not form.assortative and form.directed:
        found.append(leading(lambda x: matrix @ (flipped @ x) + flipped @ (matrix @ x)))
    elif not form.assortative:
        found.append(leading(lambda x: matrix @ (matrix @ x)))
    return [x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-20) for x in found]


def _cluster(generator: np.random.Generator, points: np.ndarray, groups: int) -> np.ndarray:
    """Spherical k-means on a sample of the points, seeded by the greedy form of k-means++."""
    sample = points[generator.permutation(len(points))[:_SAMPLE]]
    centres = np.zeros((groups, points.shape[1]), points.dtype)
    distances = np.full(len(sample), 2.0)
    for group in range(groups):
        choices = sample[generator.choice(len(sample), 5, p=distances / distances.sum())]
        outcomes = np.clip(1 - choices @ sample.T, 1e-9, distances)
        best = outcomes.sum(1).argmin()
        centres[group], distances = choices[best], outcomes[best]
    for _ in range(15):
        members = (sample @ centres.T).argmax(1) == np.arange(groups)[:, None]
        centres = members.astype(points.dtype) @ sample + 1e-6 * centres
        centres /= np.maximum(np.linalg.norm(centres, axis=1, keepdims=True), 1e-20)
    return (points @ centres.T).argmax(1)
