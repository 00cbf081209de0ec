"""Give the stages their values, from the density's curvature at a typical point.

From the last stage to the first, each is fitted and then integrated out (a Schur complement), so
that a stage sees the data as they bear on it once the later effects are free to follow.
"""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from jaxbayes.adaptation.hierarchy.coordinates import Coordinates, Scaling, Stage, log_scale
from jaxbayes.adaptation.hierarchy.probes import Probes, Term, Vector, moved

Matrix = Float[np.ndarray, "rows columns"]
_LEAST_STEP = 0.003  # of a coordinate's spread; rounding makes it ten times that in float32
_COLOURS = 32  # Effects that are placed alone are moved in this many groups.
_COLUMNS_AT_ONCE = 32
_NEAR_ZERO = 10  # spreads, within which the origin is zero, so a shrunken effect keeps its digits


class _Curvature(NamedTuple):
    """Minus the Hessian, with a row for each effect and a column for each that is in a block."""

    total: Matrix
    priors: list[Matrix | None]
    """Each stage's own term, at its rows."""
    error: Vector
    """About how wrong a row of `total` is, as its asymmetry shows."""


def fitted(coordinates: Coordinates, probes: Probes, draws: Matrix) -> Coordinates | None:
    """The same stages, fitted where these draws lie. None if the density gives no answer there."""
    order, (head, *spans) = coordinates.order, coordinates.spans
    terms = [
        s.scaling and Term(order[span], Scaling(order[s.scaling.parents], s.scaling.exponents))
        for s, span in zip(coordinates.stages, spans, strict=True)
    ]
    probes.noncentred = [
        term.only(stage.noncentred)
        for term, stage in zip(terms, coordinates.stages, strict=True)
        if term and stage.noncentred is not None
    ]
    draws = draws / probes.factors(draws)
    centre = np.median(draws, 0)
    spread = np.median(abs(draws - centre), 0) * 1.5
    step = max(6 * probes.rounding ** (1 / 3), _LEAST_STEP)
    # Powers of two, from a centre that is a multiple of them, are not rounded.
    steps = 2.0 ** np.round(np.log2(step * spread + 1e3 * probes.rounding * abs(centre) + 1e-30))
    centre = np.round(centre / steps) * steps
    origin, effects = centre.copy(), order[head.stop :]
    origin[effects] *= (abs(centre) > _NEAR_ZERO * spread)[effects]

    for term, stage in zip(terms, coordinates.stages, strict=True):
        if term and stage.heavy_tailed is not None:
            probes.treat_as_normal(term, centre)
    total, priors, error = _curvature(coordinates, terms, probes, centre, steps)
    gradient, distance = probes(centre)[effects], (centre - origin)[effects]
    logs, stages = log_scale(centre, probes.floors), list[Stage]()
    for stage, span, term, prior in [*zip(coordinates.stages, spans, terms, priors, strict=True)][
        ::-1
    ]:
        earlier, own = (
            slice(span.start - head.stop),
            slice(span.start - head.stop, span.stop - head.stop),
        )
        slopes, alone = total[own, earlier], stage.basis.ndim == 1
        prior = np.zeros_like(total[own]) if prior is None else prior
        if not np.isfinite(total[own].sum() + prior.sum()):
            return None
        if alone:
            basis, shares = _each_alone(*_diagonals(term, probes, centre, steps))
        else:
            # A direction that the data only seem to bound would have a funnel at large scales.
            doubt = np.diag(error[own]) if term else 0.0
            basis, shares = _block(total[own, own] - doubt, prior[:, own], 10 * probes.rounding)

        def along(values: np.ndarray, basis: np.ndarray = basis) -> np.ndarray:
            return (basis * values.T).T if basis.ndim == 1 else basis.T @ values

        pull, slopes, prior_slopes = along(gradient[own]), along(slopes), along(prior[:, earlier])
        place = distance[own] / basis if alone else np.linalg.solve(basis, distance[own])
        intercept = pull + place + slopes @ distance[earlier]
        stage = stage._replace(origin=origin[order[span]], basis=basis, data_intercept=intercept)
        if stage.prior_slopes is not None:
            stage = stage._replace(prior_slopes=-prior_slopes.T)
        if stage.data_slopes is not None:
            stage = stage._replace(data_slopes=(prior_slopes - slopes).T)
        if term:
            from_prior = along(probes.prior_gradient(term, origin))
            stage = stage._replace(
                offset=term.scaling(logs),
                prior_precision=shares,
                data_precision=1 - shares,
                prior_intercept=from_prior,
                data_intercept=intercept - from_prior,
            )
        if stage.noise is not None:
            stage = stage._replace(noise_line=np.append(-stage.noise(logs[order]), 1))
        stages.insert(0, stage)
        total[earlier, earlier] -= slopes.T @ slopes
        gradient[earlier] -= slopes.T @ pull
    new = coordinates._replace(stages=tuple(stages))
    new = jax.tree.map(lambda x, old: x.astype(old.dtype, "C"), new, coordinates)
    return new if all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(new)) else None


def _curvature(
    coordinates: Coordinates,
    terms: list[Term | None],
    probes: Probes,
    centre: Vector,
    steps: Vector,
) -> _Curvature:
    """By central differences, since an intercept and its effects must cancel closely."""
    (head, *spans), stages = coordinates.spans, coordinates.stages
    effects = coordinates.order[head.stop :]
    count = sum(len(stage.origin) for stage in stages if stage.basis.ndim == 2)
    total, gradient = np.zeros((len(effects), count)), probes(centre)
    priors = [term and np.zeros((len(term.rows), count)) for term in terms]
    at_centre = [term and probes.prior_gradient(term, centre, gradient) for term in terms]
    for start in range(0, count, _COLUMNS_AT_ONCE):
        columns = np.arange(start, min(count, start + _COLUMNS_AT_ONCE))
        step = steps[effects[columns]]
        moves = np.zeros((len(columns), len(centre)))
        moves[np.arange(len(columns)), effects[columns]] = step
        above, below = probes(np.array([up := centre + moves, centre - moves]))
        total[:, columns] = (below - above)[:, effects].T / (2 * step)
        for stage, span, term, prior, base in zip(
            stages, spans, terms, priors, at_centre, strict=True
        ):
            first = 0 if stage.prior_slopes is not None else span.start
            own = (first <= head.stop + columns) & (head.stop + columns < span.stop)
            if term and prior is not None and own.any():
                change = base - probes.prior_gradient(term, up[own], above[own])
                prior[:, columns[own]] = change.T / step[own]
    error = abs(total[:count] - total[:count].T).sum(1)
    total[:count] = (total[:count] + total[:count].T) / 2
    return _Curvature(total, priors, error)


def _diagonals(
    term: Term | None, probes: Probes, centre: Vector, steps: Vector
) -> tuple[Vector, Vector]:
    """The total and the prior precision of effects that are placed alone."""
    assert term is not None
    moves, total = (
        steps[term.rows] * np.sign(probes.offsets(len(term.rows))),
        np.zeros(len(term.rows)),
    )
    for colour in range(min(_COLOURS, len(total))):
        rows, by = term.rows[colour::_COLOURS], moves[colour::_COLOURS]
        below, above = probes(np.array([moved(centre, rows, x) for x in (-by, by)]))
        total[colour::_COLOURS] = (below - above)[rows] / (2 * by)
    down, up = (probes.prior_gradient(term, moved(centre, term.rows, x)) for x in (-moves, moves))
    return total, (down - up) / (2 * moves)


def _each_alone(total: Vector, prior: Vector) -> tuple[Vector, Vector]:
    """The basis, and the prior's share of the precision."""
    prior = np.maximum(prior, 0)
    total = np.maximum(total, prior)
    return total**-0.5, prior / total


def _block(total: Matrix, prior: Matrix, ridge: float) -> tuple[Matrix, Vector]:
    """Likewise, along the axes in which both precisions are diagonal."""
    units = np.maximum(abs(np.diag(total)), np.diag(prior)) ** -0.5
    units = np.where(np.isfinite(units), units, 1.0)
    total, prior = (units * (x + x.T) / 2 * units[:, None] for x in (total, prior))
    values, axes = np.linalg.eigh(total - prior)
    values, axes = np.linalg.eigh(prior + (axes * np.maximum(values, 0)) @ axes.T)
    root = axes / np.sqrt(np.maximum(abs(values), ridge))
    shares, axes = np.linalg.eigh(root.T @ prior @ root)
    return units[:, None] * root @ axes, shares.clip(0, 1)
