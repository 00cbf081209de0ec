"""Rejection and importance sampling: independent proposals, weighed against the target."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.core import batches, weights
from jaxbayes.core.backend import float_dtype
from jaxbayes.core.compile import Program
from jaxbayes.core.keys import host_generator, typed_key
from jaxbayes.core.problems import lists_early_problems
from jaxbayes.core.trees import Array, PyTree, take, to_device
from jaxbayes.results.derived import Annotations, Derived
from jaxbayes.results.fit import Fit
from jaxbayes.results.labels import Coords, Dims
from jaxbayes.results.problems import Problem, warn, weight_problems
from jaxbayes.target import Model, Target, prepare_data
from jaxbayes.target.checks import check_density, require_scalar
from jaxbayes.target.density import LogDensity
from jaxbayes.target.generative import bind
from jaxbayes.target.inputs import whole_number
from jaxbayes.target.supports import mirror

Propose = Callable[[Array], PyTree]


def _propose(
    logdensity: LogDensity,
    propose: Propose,
    log_proposal: LogDensity,
    supports: tuple[Any, tuple[Any, ...]],
    index: Array,
    key: Array,
    data: PyTree,
) -> tuple[PyTree, Array, Array]:
    """One proposal, with the log-densities of the target and of the proposal there."""
    position = propose(jax.random.fold_in(key, index))
    target = Target(logdensity, data, jax.tree.unflatten(*supports))
    require_scalar(jax.eval_shape(target.inside, position))
    require_scalar(proposal := log_proposal(position), "log_proposal")
    return position, target(position), jnp.asarray(proposal, float_dtype())


class _Proposals:
    """Numbered proposals, made and weighed in batches."""

    def __init__(
        self,
        key: Array,
        logdensity: LogDensity,
        propose: Propose,
        log_proposal: LogDensity,
        data: PyTree,
        supports: PyTree,
    ) -> None:
        logdensity, data = bind(logdensity, data)
        self.args = typed_key(key), to_device(prepare_data(data))
        position = Program(propose).eval_shape(self.args[0])
        check_density(logdensity, position, self.args[1])
        if isinstance(logdensity, Model):
            supports = logdensity.supports if supports is None else supports
        self.problem = logdensity, position, self.args[1]
        self.supports = mirror(position, supports)
        leaves, structure = jax.tree.flatten(self.supports)
        self.program = Program(
            _propose, logdensity, propose, log_proposal, (structure, tuple(leaves))
        )
        self.batch = batches.batch_size(self.program, np.uint32(0), *self.args)

    def __call__(self, start: int, count: int) -> tuple[PyTree, np.ndarray, np.ndarray]:
        """Positions, their log-densities, and the log ratios of target to proposal."""
        index = np.arange(start, start + count, dtype=np.uint32)
        positions, target, proposal = batches.map_draws(self.program, index, *self.args)
        if not np.isfinite(proposal).all():
            raise ValueError(
                f"log_proposal is {proposal[~np.isfinite(proposal)][0]} at a point that propose "
                "drew. The two must describe the same distribution."
            )
        return positions, target, target.astype(np.float64) - proposal


@lists_early_problems
def importance(
    key: Array,
    logdensity: LogDensity,
    propose: Propose,
    log_proposal: LogDensity,
    *,
    data: PyTree = None,
    supports: PyTree = None,
    draws: int = 4000,
    smooth: bool = True,
    derived: Derived | None = None,
    dims: Dims | None = None,
    coords: Coords | None = None,
) -> Fit:
    """Draw from `propose(key)`, and weigh each draw by exp(logdensity − log_proposal).

    Returns a weighted `Fit` of one chain. Its `estimates` are `pareto_k`, `ess`, and the log of
    the target's normaliser, `log_evidence`, with `log_evidence_error`; for that, `log_proposal`
    must be normalised. `smooth` applies Pareto smoothing, which trades a small bias for variance.
    `derived`, `dims` and `coords` are those of `sample`.

    >>> from jax.scipy.stats import cauchy
    >>> fit = importance(jax.random.key(0), lambda x: -x**2 / 2, jax.random.cauchy, cauchy.logpdf)
    >>> round(fit.estimates["log_evidence"], 1)  # log √(2π)
    0.9
    """
    draws = whole_number("draws", draws, 25)
    proposals = _Proposals(key, logdensity, propose, log_proposal, data, supports)
    annotations = Annotations(*proposals.problem, derived, dims, coords)
    positions, densities, ratios = proposals(0, draws)
    if not np.isfinite(ratios).any():
        raise ValueError(
            f"logdensity is -inf or NaN at all {draws} proposals. Propose where the target lives."
        )
    smoothed, shape = weights.smooth(ratios)
    log_weights = smoothed if smooth else ratios
    value, error = weights.log_mean(log_weights)
    remedy = "Use a proposal that is closer to the target and has heavier tails."
    fit = Fit(
        batches.one_chain(positions),
        stats={"logdensity": densities[None]},
        problems=weight_problems(ratios, shape, remedy),
        supports=proposals.supports,
        log_weights=log_weights[None],
        method="importance",
        estimates={
            "log_evidence": value,
            "log_evidence_error": error,
            "pareto_k": shape,
            "ess": weights.effective_size(log_weights),
        },
    )
    warn((fit := annotations.add_to(fit)).problems)
    return fit


@lists_early_problems
def rejection(
    key: Array,
    logdensity: LogDensity,
    propose: Propose,
    log_proposal: LogDensity,
    *,
    log_bound: float,
    data: PyTree = None,
    supports: PyTree = None,
    draws: int = 4000,
    max_proposals: int = 10**8,
    derived: Derived | None = None,
    dims: Dims | None = None,
    coords: Coords | None = None,
) -> Fit:
    """Exactly `draws` independent draws, given that logdensity ≤ log_proposal + log_bound.

    Returns a `Fit` of one chain, whose `estimates` are `acceptance_rate`, `log_evidence` and
    `log_evidence_error`. A proposal at which the target exceeds the envelope is reported. It raises
    `RuntimeError` as soon as it is clear that `max_proposals` will not be enough. `derived`,
    `dims` and `coords` are those of `sample`.

    >>> fit = rejection(jax.random.key(0), jnp.log, jax.random.uniform, lambda x: 0.0, log_bound=0)
    >>> fit.draws.shape, round(fit.estimates["acceptance_rate"], 1)
    ((1, 4000), 0.5)
    """
    draws = whole_number("draws", draws)
    if whole_number("max_proposals", max_proposals) > 2**31:
        raise ValueError(f"max_proposals is {max_proposals}, and at most 2**31 are possible.")
    if not math.isfinite(log_bound := float(log_bound)):
        raise ValueError(f"log_bound must be finite, but it is {log_bound}.")
    proposals = _Proposals(key, logdensity, propose, log_proposal, data, supports)
    annotations = Annotations(*proposals.problem, derived, dims, coords)
    generator, size = host_generator(key), min(proposals.batch, 2**15)
    kept, accepted, proposed, exceeded, highest = [], 0, 0, 0, -math.inf
    while accepted < draws:
        # The most hopeful rate that the counts allow.
        if proposed * draws > max_proposals * (accepted + 3 * accepted**0.5 + 5) or (
            proposed >= max_proposals
        ):
            raise RuntimeError(
                f"Rejection accepted {accepted} of {proposed} proposals, so {draws} draws would "
                f"take more than max_proposals={max_proposals}. log_bound is {log_bound:.6g}, and "
                f"the largest logdensity − log_proposal seen is {highest:.6g}. Lower the bound, "
                "propose closer to the target, or use smc or sample."
            )
        positions, densities, ratios = proposals(proposed, size)
        chosen = np.flatnonzero(ratios - log_bound > -generator.exponential(size=size))
        chosen = chosen[: draws - accepted]
        kept.append(take((positions, densities), chosen))
        accepted += len(chosen)
        proposed += size if accepted < draws else int(chosen[-1]) + 1
        rounding = 16 * np.finfo(densities.dtype).eps * (1 + abs(log_bound) + np.abs(densities))
        exceeded += int(np.sum(ratios - log_bound > rounding))
        highest = max(highest, ratios.max())
    positions, densities = jax.tree.map(lambda *parts: np.concatenate(parts)[None], *kept)
    rate = accepted / proposed
    fit = Fit(
        positions,
        stats={"logdensity": densities},
        supports=proposals.supports,
        method="rejection",
        estimates={
            "acceptance_rate": rate,
            "log_evidence": math.log(rate) + log_bound,
            "log_evidence_error": math.sqrt((1 - rate) / accepted),
        },
    )
    if exceeded:
        message = (
            f"The target exceeds the envelope at {exceeded} of {len(kept) * size} proposals, so "
            f"the draws are not from the target. log_bound is {log_bound:.6g}: raise it above "
            f"{highest:.6g}, or use a proposal with heavier tails."
        )
        fit.problems.append(Problem("envelope", message))
    warn((fit := annotations.add_to(fit)).problems)
    return fit


def resample(key: Array, fit: Fit, *, draws: int | None = None) -> Fit:
    """Equally weighted draws from a weighted fit, as one chain, by systematic resampling.

    `draws` defaults to the weights' effective sample size: more would only be repeats, and
    would make the summary's errors too small.
    """
    if getattr(fit, "log_weights", None) is None or fit.log_weights is None:
        raise ValueError("resample needs a weighted fit, such as one by importance or smc.")
    count = round(weights.effective_size(fit.log_weights)) if draws is None else draws
    generator = host_generator(key)
    chosen = weights.systematic(generator, fit.log_weights, whole_number("draws", count))
    pooled = batches.pooled((fit.draws, fit.stats, fit.derived))
    positions, stats, derived = take(pooled, chosen[None])
    return replace(
        fit,
        draws=positions,
        stats=stats,
        derived=derived,
        problems=list(fit.problems),
        log_weights=None,
        method=f"{fit.method}, resampled",
    )
