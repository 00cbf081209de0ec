"""Questions about a log-density that its gradient at a few points can answer."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxbayes.adaptation.hierarchy.coordinates import Scaling, log_scale
from jaxbayes.core.backend import float_dtype
from jaxbayes.target import Layout
from jaxbayes.target.supports import real

Vector = Float[np.ndarray, " size"]
Points = Float[np.ndarray, "*points size"]
Indices = Int[np.ndarray, " count"]
_SHRUNK = 2.0**-16
_SHARPER = 6.0  # the log of the factor on a prior's precision that sets its gradient apart


class Term(NamedTuple):
    """A part of the density whose precision is proportional to exp(a · h)."""

    rows: Indices
    """The coordinates whose gradient it reaches: the effects, and what their mean is made of."""
    scaling: Scaling
    is_normal: bool = True
    noise: Scaling | None = None
    """The scale of another term of the same effects, such as their measurements."""

    def only(self, mask: np.ndarray) -> "Term":
        """The same term, at some of its rows."""
        shared = len(self.scaling.parents) == 1
        scaling = self.scaling if shared else Scaling(*(x[mask] for x in self.scaling))
        return self._replace(rows=self.rows[mask], scaling=scaling)


def _ends(layout: Layout) -> tuple[Vector, Vector]:
    """Where each coordinate's value ends, below and above. NaN if it has no value of its own."""
    ends = []
    for shape, free, support in zip(
        layout.shapes, layout.free_shapes, layout.supports, strict=True
    ):
        pair = [support.constrain(np.full(free, x))[0] for x in (-1e3, 1e3)]
        ends.append(np.reshape(pair if shape == free else np.full((2, *free), np.nan), (2, -1)))
    return tuple(np.hstack(ends))


class Probes:
    """A density's gradient on the flat vector, in which the `noncentred` effects are centred.

    Asking for several points at once saves waiting for the device after each.
    """

    def __init__(self, gradients: Callable[[np.ndarray], np.ndarray], layout: Layout) -> None:
        """`gradients` takes and returns a matrix with a row for each point."""
        self._gradients, self.count = gradients, 0
        self.noncentred: Sequence[Term] = ()
        self._as_normal: list[tuple[Term, np.ndarray]] = []
        self.rounding = float(np.finfo(float_dtype()).eps)
        sizes = [int(np.prod(shape)) for shape in layout.free_shapes]
        self.leaves = np.repeat(np.arange(len(sizes)), sizes)
        self.is_real = np.repeat([support == real for support in layout.supports], sizes)
        low, high = _ends(layout)
        self.is_positive = (low >= 0) & (low < high)
        bounded = self.is_positive & (high < np.inf)
        self.floors = np.where(bounded, low / (high - low), -1.0) if bounded.any() else None
        self.generator = np.random.default_rng(0)

    def factors(self, points: np.ndarray) -> np.ndarray:
        """The user's coordinates over the centred ones."""
        exponents = np.zeros(points.shape)
        for rows, scaling, *_ in self.noncentred:
            exponents[..., rows] += scaling(log_scale(points, self.floors)) / 2
        return np.exp(exponents)

    def __call__(self, point: Points) -> Points:
        """At the scales of `noncentred` effects it lacks their share, which nothing asks for."""
        gradient = self._centred(point)
        for term, precision in self._as_normal:
            weight = np.exp(term.scaling(log_scale(point, self.floors)))
            normal = -weight * np.matvec(precision, point[..., term.rows])
            gradient[..., term.rows] += normal - self.shrunk(term, point)[..., term.rows]
        return gradient

    def _centred(self, point: Points) -> Points:
        factors = self.factors(point) if self.noncentred else 1.0
        points = (point * factors).reshape(-1, point.shape[-1])
        self.count += len(points)
        return factors * self._gradients(points).reshape(point.shape).astype(float)

    def shrunk(self, term: Term, point: Points) -> Points:
        """The gradient of any term f(x / s), which outweighs the rest where x and s are small."""
        (scales,), (exponents,) = term.scaling
        point = self.rescaled(point, scales, -2 * np.log(_SHRUNK) / exponents)
        point[..., term.rows] *= _SHRUNK
        return _SHRUNK * self._centred(point)

    def treat_as_normal(self, term: Term, point: Vector) -> None:
        """From now on, replace this term by the normal one that pulls as hard at one scale."""
        sd, peak = np.exp(-term.scaling(log_scale(point, self.floors)) / 2), point.copy()
        peak[term.rows] = 0
        down, up = (
            self.shrunk(term, np.array([moved(peak, row, by) for row in term.rows]))[:, term.rows]
            for by in (-sd[0], sd[0])
        )
        self._as_normal.append((term, (down - up) * sd / 2))

    def offsets(self, count: int) -> Vector:
        """Random moves that are neither small nor alike."""
        return self.generator.uniform(0.3, 1, count) * self.generator.choice([-1, 1], count)

    def rescaled(self, point: Points, scales: np.ndarray, change: np.ndarray | float) -> Points:
        """`point` with the logs of these scales changed. It is NaN where that leaves a support."""
        moved = point.copy()
        moved[..., scales] += change
        if self.floors is not None:
            floors = self.floors[scales]
            share = np.exp(log_scale(point[..., scales], floors) + change) - floors
            moved[..., scales] = np.where(
                floors < 0, moved[..., scales], np.log(share / (1 - share))
            )
        return moved

    def prior_gradient(self, term: Term, point: Points, gradient: Points | None = None) -> Points:
        """A term's share of the `gradient` at `point`, at the term's rows."""
        parents, exponents = term.scaling
        used = exponents != 0
        sharper = self.rescaled(point, parents[used], _SHARPER / used.shape[1] / exponents[used])
        if gradient is None:
            there, gradient = self(np.array([sharper, point]))
        else:
            there = self(sharper)
        return (there - gradient)[..., term.rows] / np.expm1(_SHARPER * used.mean(1))


def moved(point: Vector, rows: np.ndarray | int, by: np.ndarray | float) -> Vector:
    """A copy of `point`, with `by` added at `rows`."""
    result = point.copy()
    result[rows] += by
    return result
