"""Leave-one-out cross-validation from one fit, by Pareto-smoothed importance sampling."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxbayes.core import batches, weights
from jaxbayes.core.compile import Program
from jaxbayes.core.problems import lists_early_problems
from jaxbayes.core.trees import Array, PyTree, count_of, take, to_device, to_host
from jaxbayes.estimation import sources
from jaxbayes.estimation.generative import bind_with, require_independent
from jaxbayes.estimation.minibatch import same_values, take_rows
from jaxbayes.estimation.predictive import pointwise
from jaxbayes.estimation.problem import require_model
from jaxbayes.results import diagnostics
from jaxbayes.results.fit import Fit
from jaxbayes.results.problems import Problem, columns, warn
from jaxbayes.target import Model, prepare_data
from jaxbayes.target.density import LogDensity
from jaxbayes.target.generative import GenerativeModel, unpacks

_HELD = 2**25  # log-likelihood values in memory at once
_CACHED = 2**18  # and in the processor's cache


@dataclass(frozen=True, eq=False, repr=False)
class Loo:
    """The result of `loo`.

    Attributes:
        elpd: the expected log predictive density, Σᵢ log p(yᵢ | all but yᵢ). Higher is better.
        standard_error: of `elpd`, from the spread over observations.
        effective_parameters: by how much the density of the data as fitted exceeds `elpd`.
        pointwise: each observation's term of `elpd`.
        pareto_k: each observation's k̂. Above 0.7 its term is unreliable.
        problems: empty when the estimate is sound.
    """

    elpd: float
    standard_error: float
    effective_parameters: float
    pointwise: np.ndarray
    pareto_k: np.ndarray
    problems: list[Problem]

    def __repr__(self) -> str:
        title = (
            f"LOO over {self.pointwise.size} observations: elpd {self.elpd:.2f} ± "
            f"{self.standard_error:.2f}, {self.effective_parameters:.1f} effective parameters, "
            f"largest k̂ {self.pareto_k.max():.2f}"
        )
        return "\n".join([title, *(f"! {problem}" for problem in self.problems)])


def _terms(
    prior: LogDensity, likelihood: Any, params: PyTree, data: PyTree, rows: Array | None
) -> tuple[Array, Array]:
    """The log-likelihood of some or all rows, and the whole log-density."""
    values = likelihood(params, data)
    return (values if rows is None else values[rows]).ravel(), prior(params) + values.sum()


def _blocks(model: Model, fit: Fit, draws: PyTree, data: PyTree) -> Iterator[np.ndarray]:
    """Log-likelihoods of shape (draws, observations), for one block of observations at a time."""
    likelihood = Program(pointwise, model.log_likelihood)
    program = Program(_terms, model.log_prior, likelihood)
    count, shape = (
        count_of(draws),
        likelihood.eval_shape(take(draws, 0), data).shape,
    )
    if count * math.prod(shape) <= _HELD or not shape:
        values, densities = batches.map_draws(program, draws, data, None)
        sources.check_same_posterior(fit, slice(None), densities)
        yield values
        return
    few = np.linspace(0, count - 1, 16).astype(int)
    expected, densities = batches.map_draws(program, take(draws, few), data, None)
    sources.check_same_posterior(fit, few, densities)
    width, on_host = math.prod(shape[1:]), to_host(data)
    size = batches.even_size(shape[0], max(1, _HELD // (count * width)))
    for rows, real in batches.padded_ranges(0, shape[0], size):
        start, kept = rows[0] * width, real * width
        # Cutting the data is much cheaper, but wrong if rows depend on each other, as in a series.
        try:
            values, _ = batches.map_draws(program, draws, take_rows(on_host, shape[0], rows), None)
            separable = same_values(values[few, :kept], expected[:, start : start + kept])
        except (TypeError, ValueError, IndexError):
            separable = False
        if not separable:
            values, _ = batches.map_draws(program, draws, data, rows)
        yield values[:, :kept]


def _efficiency(fit: Fit) -> float:
    """The draws' mean effective sample size, as a share of their number."""
    if fit.log_weights is not None:
        return 1.0
    leaves = [columns(np.asarray(leaf))[..., :100] for leaf in jax.tree.leaves(fit.draws)[:100]]
    values = np.concatenate(leaves, -1)
    sizes = diagnostics.ess_mean(values)
    sizes = sizes[np.isfinite(sizes)]
    return float(sizes.mean()) / math.prod(values.shape[:2]) if sizes.size else 1.0


def _leave_out(values: np.ndarray, base: np.ndarray, efficiency: float) -> np.ndarray:
    """Each row's held-out density, its density as fitted, and its k̂."""
    ratios = base - values
    shapes = weights.pareto_smooth(ratios, efficiency)
    held_out = weights.log_sum_exp(ratios + values) - weights.log_sum_exp(ratios)
    return np.stack(
        [held_out, weights.log_sum_exp(base + values) - weights.log_sum_exp(base), shapes]
    )


@unpacks
@lists_early_problems
def loo(model: Model, fit: Fit, *, data: PyTree = None) -> Loo:
    """Estimate how well the model predicts each observation when that one is left out.

    `data` is what the fit was made from. Weighted draws work, and draws by `laplace` or
    `variational` are weighted to the posterior first. It warns of observations with a high k̂.

    >>> from jaxbayes import laplace
    >>> model = Model(lambda mu: -mu**2 / 2, lambda mu, y: jax.scipy.stats.norm.logpdf(y, mu))
    >>> y = np.linspace(-1, 1, 20)
    >>> round(loo(model, laplace(jax.random.key(0), model, 0.0, data=y), data=y).elpd)
    -23
    """
    require_model(model, "loo")
    if not isinstance(fit, Fit):
        raise TypeError(f"loo needs a Fit, as sample returns, but it got {type(fit).__name__}.")
    model, fit, data = bind_with(model, fit, data, aliased=True)
    require_independent(model, "loo")
    data = to_device(prepare_data(data))
    draws, log_weights, _ = sources.parameters_of(fit, "loo")
    first, count = take(draws, 0), count_of(draws)
    if count < 100:
        raise ValueError(f"loo needs at least 100 draws, but the fit has {count}.")
    sources.check_belongs(model, first, data)
    sources.check_supports(model, draws)
    shape = Program(pointwise, model.log_likelihood).eval_shape(first, data).shape
    if isinstance(model, GenerativeModel) and math.prod(shape) < 2:
        raise ValueError(
            f"loo needs several observations, but the likelihood of {model} has {math.prod(shape)}."
            " A multivariate site counts as one, and so does a series whose states are summed out."
        )
    if "log_ratio" in fit.stats:
        log_weights = fit.stats["log_ratio"].ravel()
    base = np.zeros(count) if log_weights is None else log_weights - log_weights.max()
    efficiency, step = _efficiency(fit), max(1, _CACHED // count)
    parts: list[np.ndarray] = []
    for block in _blocks(model, fit, draws, data):
        block[base == -np.inf] = 0
        if not (finite := np.isfinite(block).all(0)).all():
            raise ValueError(
                f"log_likelihood is not finite for observation "
                f"{sum(part.shape[1] for part in parts) + finite.argmin()} at some draws, as it "
                "cannot be in this posterior. Is the fit from another model?"
            )
        for start in range(0, block.shape[1], step):
            rows = np.ascontiguousarray(block[:, start : start + step].T)
            parts.append(_leave_out(rows, base.astype(block.dtype), efficiency))
    held_out, fitted, shapes = np.concatenate(parts, 1)
    problems = sources.inherited_problems(fit, "elpd")
    if (bad := shapes > weights.pareto_limit(count)).any():
        worst = ", ".join(map(str, np.argsort(-shapes)[: min(5, bad.sum())]))
        message = (
            f"k̂ is above {weights.pareto_limit(count):.2f} for {bad.sum()} of {bad.size} "
            f"observations, at worst {shapes.max():.2f} (indices {worst}). They sway the fit, "
            "so elpd is likely too high. Refit without each and use log_predictive, or use a "
            "likelihood with heavier tails."
        )
        problems.append(Problem("pareto_k", message))
    warn(problems)
    return Loo(
        elpd=float(held_out.sum()),
        standard_error=float(np.sqrt(held_out.size) * held_out.std()),
        effective_parameters=float(np.sum(fitted - held_out)),
        pointwise=held_out.reshape(shape),
        pareto_k=shapes.reshape(shape),
        problems=problems,
    )
