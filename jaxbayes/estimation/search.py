"""The search for a mode: minibatch steps, restarts, L-BFGS, and the estimate that comes of it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.core.compile import Program
from jaxbayes.core.trees import Array, PyTree, namespace, to_device
from jaxbayes.estimation.estimate import Estimate
from jaxbayes.estimation.minibatch import Minibatches
from jaxbayes.estimation.objective import HostObjective, Objective
from jaxbayes.estimation.optimum import Optimum, minimise, minimise_without_hessian
from jaxbayes.estimation.problem import FlatDensity
from jaxbayes.estimation.verdict import Verdict, is_certified, is_collapsing, judge
from jaxbayes.target import Layout
from jaxbayes.target.generative import aliases_of, with_aliased

LARGEST_HESSIAN = 1000


@dataclass(frozen=True)
class Search:
    """The options of `map_estimate`, checked."""

    density: FlatDensity
    tolerance: float
    method: str
    max_steps: int = 5000
    hessian: bool = True
    restarts: int = 0
    minibatches: Minibatches | None = None
    optimizer: Any = None
    batch_steps: int = 0


def default_tolerance(dtype: np.dtype) -> float:
    """The accuracy, in standard errors, that this precision can be asked for."""
    return 1e-4 if dtype == np.float64 else 0.02


def _optimise(search: Search, objective: Objective, start: Array, key: Array) -> Optimum:
    xp, tolerance = objective.xp, search.tolerance

    ascend = Program(Minibatches.ascend, search.minibatches, search.optimizer, search.batch_steps)

    def from_one_start(start: Array) -> Optimum:
        if search.minibatches:
            both = xp.stack([start, objective.fetch(ascend(key, start, objective.data))])
            # A learning rate that does not suit the problem must not spoil the exact finish.
            (before, after), _ = objective.at_rows(both)
            start = xp.where(after < before, both[1], start)
        run = minimise if search.hessian else minimise_without_hessian
        return run(objective, start, max_steps=search.max_steps, tolerance=tolerance)

    if not search.restarts:
        return from_one_start(start)

    def with_score(start: Array) -> tuple[Optimum, Array]:
        """A certified optimum wins a tie with one that is not, and anything beats a collapse."""
        optimum = from_one_start(start)
        score = optimum.point.value - xp.where(is_certified(optimum, tolerance), 0.01, 0)
        collapsed = is_collapsing(objective, optimum, start, tolerance).any()
        return optimum, xp.where(collapsed, np.finfo(start.dtype).max, score)

    # Spreads from a half to four, since nothing says how far away another mode may be.
    spreads = np.append(0, np.geomspace(0.5, 4, search.restarts + 2)[1:-1]).astype(start.dtype)
    noise = objective.fetch(jax.random.normal(key, (len(spreads), len(start)), start.dtype))
    constrained = objective.jacobian_slope(start + 1e-3) != 0
    scale = xp.where(constrained, 1, 1 + abs(start))
    optima, scores = objective.map(with_score, start[None] + spreads[:, None] * noise * scale[None])
    return jax.tree.map(lambda x: x[xp.argmin(scores)], optima)


def _constrain(
    density: FlatDensity, position: Array, root: Array | None, data: PyTree
) -> tuple[PyTree, Array | None]:
    """The parameters in the user's coordinates, and their covariance by the delta method."""

    def reported(vector: Array) -> PyTree:
        return with_aliased(density.logdensity, density.layout.unflatten(vector)[0], data)

    params, push = jax.linearize(reported, position)
    if root is None:
        return params, None
    axes = jnp.concatenate(
        [x.reshape(len(root), -1) for x in jax.tree.leaves(jax.vmap(push)(root.T))], 1
    )
    return params, jnp.matmul(axes.T, axes, precision="highest")


def _by_scalar(verdicts: Array, layout: Layout) -> Array:
    """From a verdict for each coordinate to one for each of the user's scalars."""
    xp, parts = namespace(verdicts), _split(verdicts, layout.free_shapes)
    for index, (shape, support) in enumerate(zip(layout.shapes, layout.supports, strict=True)):
        part = parts[index]
        if support._bounded:
            part = xp.where(part == Verdict.RUNAWAY, int(Verdict.BOUNDARY), part)
        if part.shape != shape or support._bounded:
            # Its coordinates are mixed, so the scalars of a vector or a matrix share the worst.
            shared = 0
            while shared < min(part.ndim - 1, len(shape)) and part.shape[shared] == shape[shared]:
                shared += 1
            worst = part.reshape(*shape[:shared], -1).max(-1)
            part = xp.broadcast_to(worst.reshape(worst.shape + (1,) * (len(shape) - shared)), shape)
        parts[index] = part
    return xp.concatenate([part.ravel() for part in parts])


def _verdicts_with_aliased(
    verdicts: Array, layout: Layout, params: PyTree, aliases: Mapping[str, str]
) -> tuple[Array, Layout]:
    """Verdicts and a layout for `params`, where each aliased parameter has its alias's worst."""
    xp = namespace(verdicts)
    known = jax.tree.unflatten(layout.structure, _split(verdicts, layout.shapes))
    known |= {n: xp.full(params[n].shape, known[alias].max()) for n, alias in aliases.items()}
    supports = jax.tree.unflatten(layout.structure, layout.supports)
    return xp.concatenate([x.ravel() for x in jax.tree.leaves(known)]), Layout.of(params, supports)


def _split(vector: Array, shapes: Any) -> list[Array]:
    parts = namespace(vector).split(vector, np.cumsum([math.prod(s) for s in shapes])[:-1])
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


def _find(
    search: Search, objective: Objective, start: Array, key: Array
) -> tuple[Estimate, Optimum]:
    xp, layout = objective.xp, search.density.layout
    optimum = _optimise(search, objective, start, key)
    converged = is_certified(optimum, search.tolerance)
    if xp is np and not np.isfinite(optimum.point.value):
        search.density.refuse_start(start, objective.data)
    if xp is np and converged:
        verdicts = np.zeros(layout.size, np.int32)
    else:
        verdicts = judge(
            objective, start, optimum, max_steps=search.max_steps, tolerance=search.tolerance
        )
    verdicts, errors = _by_scalar(verdicts, layout), None
    params, covariance = objective.fetch(
        Program(_constrain, search.density)(optimum.point.position, optimum.root, objective.data)
    )
    if aliases := aliases_of(search.density.logdensity):
        verdicts, layout = _verdicts_with_aliased(verdicts, layout, params, aliases)
    if covariance is not None:
        # A collapse distorts every entry of the Hessian.
        void = (verdicts > 0) | (verdicts.max() >= Verdict.UNBOUNDED)
        covariance = xp.where(void[:, None] | void[None, :], np.nan, covariance)
        errors = _split(xp.sqrt(xp.diagonal(covariance)), layout.shapes)
        errors = jax.tree.unflatten(layout.structure, errors)
    estimate = Estimate(
        params=params,
        converged=bool(converged) if xp is np else converged,
        standard_errors=errors,
        covariance=covariance,
        logdensity=-optimum.point.value,
        distance=optimum.distance,
        steps=optimum.steps,
        _verdicts=verdicts,
        _layout=layout,
        method=search.method,
    )
    return estimate, optimum


def _find_traced(
    search: Search, start: Array, data: PyTree, key: Array
) -> tuple[Estimate, Optimum]:
    objective = Objective(search.minibatches or search.density, search.density.layout, start, data)
    with jax.default_matmul_precision("highest"):
        return _find(search, objective, start, key)


def find_mode(
    search: Search, start: Array, data: PyTree, key: Array = None
) -> tuple[Estimate, Optimum]:
    """Run the search. Outside `jit` and `vmap` the results are NumPy, and a bad start raises."""
    density = search.minibatches or search.density
    objective = HostObjective(density, search.density.layout, start, to_device(data))
    if objective.is_traced(start, key):
        return Program(_find_traced, search)(start, data, key)
    with np.errstate(all="ignore"):
        return _find(search, objective, start, key)
