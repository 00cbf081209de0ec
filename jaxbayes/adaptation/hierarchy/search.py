"""Find the coordinates that scale others.

Move a scale's log by t, and the gradient of an effect with a normal prior follows A exp(a t) + B,
where A comes from the prior and B from the data. That is exact, so a few gradients tell, and no
effect is missed, as it can be by a regression on draws. One missed effect would keep the funnel.
"""

from typing import NamedTuple

import numpy as np

from jaxbayes.adaptation.hierarchy.coordinates import Scaling, log_scale_slope
from jaxbayes.adaptation.hierarchy.probes import Indices, Probes, Term, Vector, moved

_EXPONENTS = np.array([-2.0, -1.0, 1.0, 2.0])  # of an sd, a variance, a precision and its root
_TOLERANCE = 0.03
_VISIBLE = 30  # how many roundings a change in a gradient must exceed
_SMALL_LEAF = 8  # A larger leaf is tried whole, as the local scales of other effects.
_MOST_CANDIDATES = 128
_MOST_TRIED_ALONE = 1024


class Link(NamedTuple):
    """What one scale, or one leaf of local scales, does to the gradient."""

    term: Term
    gradient: Vector
    """A, at the term's rows. Links that agree in it scale the same part of the density."""
    reached: Indices
    """The term's rows, and others that it reaches but is not quadratic in."""


def links(probes: Probes, start: Vector) -> list[Link]:
    """All that are found near `start`. It also sets `probes.noncentred`."""
    # Correlations stay at zero, where effects are independent.
    first, second = (
        np.where(probes.is_real | probes.is_positive, start + probes.offsets(len(start)) / 2, 0.0)
        for _ in range(2)
    )
    candidates = _candidates(probes, first, second)
    origin = np.where(probes.is_real, 0.0, first)
    at_origin = probes(origin) if candidates else origin
    guesses = [
        (scales, term)
        for scales in candidates
        if (term := _noncentred(probes, scales, origin, at_origin, second))
    ]
    probes.noncentred = [term for _, term in guesses]
    probes.noncentred = [t for scales, t in guesses if _is_centred_by(probes, scales, t, second)]
    centred = {int(parent) for term in probes.noncentred for parent in term.scaling.parents.flat}

    found, at_first = [], probes(first)
    for scales in candidates:
        exponents, change = _exponents(probes, scales, first, at_first, None)
        link = _link(probes, scales, _commonest(exponents), second) if exponents.any() else None
        if link and (scales[0] in centred or not _is_noise(probes, link.term, second)):
            found.append(link)
        elif not link and len(scales) == 1 and not centred and np.count_nonzero(change) > 2:
            found += _heavy_tailed(probes, scales, second)
    return found


def _candidates(probes: Probes, first: Vector, second: Vector) -> list[Indices]:
    """Single coordinates, the least linear first, and whole leaves."""
    gradients = probes(np.array([first, (first + second) / 2, second]))
    bend = abs(gradients[0] - 2 * gradients[1] + gradients[2])
    bends = bend > _VISIBLE * probes.rounding * abs(gradients).max(0)
    bends &= probes.is_real | probes.is_positive
    sizes = np.bincount(probes.leaves)
    alone = bends & ((sizes[probes.leaves] <= _SMALL_LEAF) | (len(sizes) == 1))
    singles = np.flatnonzero(alone)[np.argsort(-bend[alone])][:_MOST_CANDIDATES]
    leaves = np.unique(probes.leaves[bends & ~alone])[:_MOST_CANDIDATES]
    return [*singles[:, None], *(np.flatnonzero(probes.leaves == leaf) for leaf in leaves)]


def _commonest(exponents: Vector) -> float:
    values, counts = np.unique(exponents[exponents != 0], return_counts=True)
    return float(values[counts.argmax()])


def _exponents(
    probes: Probes,
    scales: Indices,
    point: Vector,
    gradient: Vector,
    known: Vector | None,
    step: float = -1.5,
) -> tuple[Vector, Vector]:
    """For each coordinate, the `known` a that two steps show, or 0; and the first step's change."""
    near, far = probes(np.array([probes.rescaled(point, scales, k * step) for k in (1, 2)]))
    before, after = near - gradient, far - near
    visible = np.minimum(abs(before), abs(after)) > _VISIBLE * probes.rounding * abs(near)
    visible[scales] = False
    shown = np.where(visible, np.log(after / before), np.nan)
    known = _usual_or_shown(shown / step) if known is None else known
    fits = abs(shown[:, None] - step * known) < _TOLERANCE
    return np.where(visible, fits @ known, 0.0), before


def _usual_or_shown(shown: Vector) -> Vector:
    """The usual exponents, and any other that most rows show, as for a scale of exp(1.5 v)."""
    shown = np.sort(shown[np.isfinite(shown)])
    if len(shown) < 3:
        return _EXPONENTS
    middle = shown[len(shown) // 2]
    is_shared = np.mean(abs(shown - middle) < _TOLERANCE / 10) > 0.6
    is_new = abs(middle - np.append(_EXPONENTS, 0)).min() > 3 * _TOLERANCE
    return np.append(_EXPONENTS, middle) if is_shared and is_new else _EXPONENTS


def _parents(
    probes: Probes, scales: Indices, rows: Indices, point: Vector, step: float, exponent: float
) -> np.ndarray | None:
    """Which one of the `scales` each row follows, as a column. None if most follow several.

    Moving half of the scales gives one bit of the answer.
    """
    if len(scales) == 1:
        return scales[None]
    numbers, index, gradient = np.arange(len(scales)), np.zeros(len(rows), int), probes(point)[rows]

    def change(steps: Vector | float) -> Vector:
        return probes(probes.rescaled(point, scales, steps))[rows] - gradient

    whole = change(step)
    for bit in range((len(scales) - 1).bit_length()):
        index += (change(step * (numbers >> bit & 1)) / whole > 0.5) << bit
    index, steps = np.minimum(index, len(scales) - 1), step * abs(probes.offsets(len(scales)))
    expected = whole * np.expm1(exponent * steps[index]) / np.expm1(exponent * step)
    agrees = abs(change(steps) / expected - 1) < _TOLERANCE
    return scales[index, None] if agrees.mean() > 0.8 else None


def _noncentred(
    probes: Probes, scales: Indices, origin: Vector, gradient: Vector, elsewhere: Vector
) -> Term | None:
    """Effects that are multiplied by a scale: at zero, their gradient is proportional to it."""
    known, step = _EXPONENTS[:3] / -2, -1.5

    def proportional(point: Vector, gradient: Vector) -> Vector:
        exponents, change = _exponents(probes, scales, point, gradient, known, step)
        whole = abs(change / gradient / np.expm1(step * exponents) - 1) < _TOLERANCE
        return exponents * (whole & probes.is_real)

    if not (exponents := proportional(origin, gradient)).any():
        return None
    # Data can cancel at the origin, but not once the other coordinates have moved.
    point = np.where((exponents != 0) | (probes.is_real & (gradient == 0)), 0.0, elsewhere)
    exponent = _commonest(exponents)
    rows = np.flatnonzero(proportional(point, probes(point)) == exponent)
    if not len(rows) or (parents := _parents(probes, scales, rows, point, step, exponent)) is None:
        return None
    return Term(rows, Scaling(parents, np.full(parents.shape, -2 * exponent)))


def _follow(
    probes: Probes, scales: Indices, exponent: float, point: Vector
) -> tuple[Indices, Vector, Vector]:
    """The rows that follow `exponent` where the prior outweighs the data; A; and that place."""
    sharp = probes.rescaled(point, scales, 4 / exponent)
    known = np.array([exponent])
    exponents, change = _exponents(probes, scales, sharp, probes(sharp), known, 2 / exponent)
    return np.flatnonzero(exponents), change / (np.exp(6) - np.exp(4)), sharp


def _is_centred_by(probes: Probes, scales: Indices, term: Term, point: Vector) -> bool:
    rows = _follow(probes, scales, term.scaling.exponents[0, 0], point)[0]
    return bool(np.isin(term.rows, rows).all())


def _link(probes: Probes, scales: Indices, exponent: float, point: Vector) -> Link | None:
    reached, gradient, sharp = _follow(probes, scales, exponent, point)
    if not len(reached):
        return None
    if (parents := _parents(probes, scales, reached, sharp, 2 / exponent, exponent)) is None:
        return None
    term = Term(reached, Scaling(parents, np.full(parents.shape, exponent)))

    def is_quadratic(rows: Indices) -> bool:
        """Whether the term is so in these rows together, and falls away from its peak."""
        by, part = probes.offsets(len(rows)), term.only(np.searchsorted(reached, rows))
        up, down = probes.prior_gradient(part, np.array([moved(point, rows, x) for x in (by, -by)]))
        bend = abs(up + down - 2 * gradient[rows])
        return bool((bend <= _TOLERANCE / 3 * (abs(up) + abs(down))).all() and by @ (up - down) < 0)

    quadratic = []
    for leaf in np.unique(probes.leaves[reached]):
        rows = reached[probes.leaves[reached] == leaf]
        if is_quadratic(rows):
            quadratic += rows.tolist()
        elif 1 < len(rows) <= _MOST_TRIED_ALONE:
            some = probes.generator.permutation(rows)[:6, None]
            if any(map(is_quadratic, some)):
                quadratic += [row for row in rows if is_quadratic(row[None])]
    if not quadratic:
        return None
    return Link(term.only(np.isin(reached, quadratic)), gradient[quadratic], reached)


def _heavy_tailed(probes: Probes, scales: Indices, point: Vector) -> list[Link]:
    """A prior f(x / s) that is not normal. Halving x and s doubles what s does to the gradient."""
    rows = np.setdiff1d(np.flatnonzero(probes.is_real), scales)

    def effect(point: Vector) -> Vector:
        there, here = probes(np.array([probes.rescaled(point, scales, -3.0), point]))
        return (there - here)[rows]

    def follows(point: Vector) -> np.ndarray:
        whole, halved = effect(point), moved(point, rows, -point[rows] / 2)
        return abs(effect(probes.rescaled(halved, scales, -np.log(2))) / whole - 2) < _TOLERANCE

    if len(rows) < 2 or (found := follows(point)).sum() < 2:
        return []
    # A prior's pulls can cancel at one point, or be lost among the data's.
    found |= follows(moved(point, rows, 2 * probes.offsets(len(rows))))
    term = Term(rows[found], Scaling(scales[None], _EXPONENTS[None, :1]), is_normal=False)
    return [Link(term, effect(point)[found], term.rows)]


def _is_noise(probes: Probes, term: Term, point: Vector) -> bool:
    """Whether the scale is that of many more values than these effects, such as residuals.

    With the effects at the term's peak, the gradient in log w is (n − w × squares) / 2 for a term
    of n values. A prior has no squares left, and as many values as effects.
    """
    point = _peak(probes, term, point)
    scales, exponent = np.unique(term.scaling.parents), term.scaling.exponents[0, 0]
    floors = None if probes.floors is None else probes.floors[scales]
    sharper = None
    for log_weight in range(12, -40, -3):
        place = probes.rescaled(point, scales, log_weight / exponent)
        slopes = probes(place)[scales] / log_scale_slope(place[scales], floors)
        if not (count := 2 * slopes.sum() / exponent) <= 0:
            count = count if sharper is None else count + (count - sharper) / np.expm1(3)
            return not count <= 1.5 * len(term.rows) + 2 * len(scales)
        sharper = count
    return True


def _peak(probes: Probes, term: Term, point: Vector) -> Vector:
    """By conjugate gradients, of which a prior with a few distinct precisions needs only a few."""
    residual = direction = probes.prior_gradient(term, point)
    enough = 1e-10 * (residual @ residual)
    for _ in range(4):
        if not (size := residual @ residual) > enough:
            break
        unit = direction / abs(direction).max()
        curved = residual - probes.prior_gradient(term, moved(point, term.rows, unit))
        length = (residual @ unit) / (unit @ curved)
        point, residual = moved(point, term.rows, length * unit), residual - length * curved
        direction = residual + (residual @ residual) / size * direction
    return point
