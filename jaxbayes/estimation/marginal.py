"""The evidence, or marginal likelihood, log p(D)."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.core import weights
from jaxbayes.core.backend import float_dtype
from jaxbayes.core.keys import host_generator
from jaxbayes.core.problems import lists_early_problems
from jaxbayes.core.trees import Array, PyTree, take, to_device
from jaxbayes.estimation import sources
from jaxbayes.estimation.approximate import fit_at_mode
from jaxbayes.estimation.bridge import bridge
from jaxbayes.estimation.gaussian import evaluator, match_gaussian
from jaxbayes.estimation.generative import bind_with
from jaxbayes.estimation.problem import FlatDensity, continuous_layout
from jaxbayes.kernels import hmc
from jaxbayes.montecarlo import tempering
from jaxbayes.results.fit import Fit
from jaxbayes.results.problems import Problem, warn, weight_problems
from jaxbayes.target import Layout, Model, prepare_data
from jaxbayes.target.density import LogDensity
from jaxbayes.target.generative import unpacks
from jaxbayes.target.supports import real, sum_to_zero

_CHAINS, _PARTICLES = 8, 4000
_DEGREES = 5  # of the Student's t that SMC starts from


@dataclass(frozen=True, repr=False)
class Evidence:
    """The result of `evidence`: log p(D) in nats, its standard error, and how it was found."""

    log_value: float
    standard_error: float
    method: str
    problems: list[Problem] = field(default_factory=list)

    def __repr__(self) -> str:
        title = f"Log evidence by {self.method}: {self.log_value:.3f} ± {self.standard_error:.3f}"
        return "\n".join([title, *(f"! {problem}" for problem in self.problems)])


def _improper_prior(log_prior: LogDensity, layout: Layout, point: np.ndarray) -> list[Problem]:
    """Look for a coordinate along which the prior does not die away, however far one goes."""
    pairs = zip(layout.supports, layout.free_shapes, strict=True)
    far = np.concatenate(
        [np.full(math.prod(s), 1e9 if kind in (real, sum_to_zero) else 20) for kind, s in pairs]
    )
    probed = np.unique(np.linspace(0, layout.size - 1, 200).astype(int))
    steps = (probed[:, None] == np.arange(layout.size)) * far
    points = point + np.concatenate([steps, -steps, 2 * steps, -2 * steps])
    near, beyond = evaluator(FlatDensity(log_prior, layout, True), None)(points).reshape(2, 2, -1)
    level = (np.isfinite(near) & (beyond > near - 1e-3)).any(0)
    if not level.any():
        return []
    message = (
        f'The prior of "{layout.names[probed[level.argmax()]]}" does not fall off, so it looks '
        "improper and the evidence has no meaning. Give every parameter a normalised prior."
    )
    return [Problem("improper_prior", message)]


def _student(vector: Array, args: tuple[PyTree, tuple[Array, ...]]) -> Array:
    mean, whitening, constant = args[1]
    squares = jnp.sum(jnp.matmul(whitening, vector - mean, precision="highest") ** 2)
    return constant - (_DEGREES + len(vector)) / 2 * jnp.log1p(squares / _DEGREES)


@dataclass(frozen=True)
class _BesideStart:
    density: FlatDensity

    def __call__(self, vector: Array, args: tuple[PyTree, PyTree]) -> Array:
        return self.density(vector, args[0])


def _temper_from_fit(
    key: Array, density: FlatDensity, points: np.ndarray, log_weights: np.ndarray, data: PyTree
) -> Fit:
    """SMC from a Student's t around the draws, whose heavy tails cover what they missed."""
    generator, size = host_generator(key).spawn(1)[0], density.layout.size
    gaussian = match_gaussian(points.reshape(-1, size), weights.normalise(log_weights))
    noise = generator.standard_normal((_PARTICLES, size))
    noise /= np.sqrt(generator.chisquare(_DEGREES, (_PARTICLES, 1)) / _DEGREES)
    constant = math.lgamma((_DEGREES + size) / 2) - math.lgamma(_DEGREES / 2)
    constant -= gaussian.log_volume + size / 2 * math.log(_DEGREES / 2)
    particles, start = jax.tree.map(
        lambda x: np.asarray(x, float_dtype()),
        (gaussian.colour(noise), (gaussian.mean, np.linalg.inv(gaussian.root), constant)),
    )
    path = tempering.Path(_student, _BesideStart(density), jax.tree.structure(0), (real,))
    return tempering.temper(key, path, particles, (data, start), kernel=hmc(), chains=_CHAINS)


def _reported(fit: Fit) -> Evidence:
    value, error = fit.estimates["log_evidence"], fit.estimates["log_evidence_error"]
    return Evidence(value, error, fit.method, list(fit.problems))


def _by_importance(log_ratios: np.ndarray) -> Evidence:
    """Draws from an approximation are no end of a bridge, but their density is known."""
    smoothed, shape = weights.smooth(log_ratios)
    problems = weight_problems(log_ratios, shape, "Use a fit by sample.")
    return Evidence(*weights.log_mean(smoothed), "importance", problems)


@unpacks
@lists_early_problems
def evidence(
    key: Array,
    model: Model | LogDensity,
    fit: Fit,
    *,
    data: PyTree = None,
    method: Literal["bridge", "laplace", "smc"] = "bridge",
    draw_prior: Callable[[Array], PyTree] | None = None,
) -> Evidence:
    """Estimate log p(D) = log ∫ p(D|θ) p(θ) dθ.

    The prior must be normalised on its support, and the likelihood must keep its constants.

    Args:
        key: the random key.
        model: the `Model`, or the log-density, that the fit was made from.
        fit: its draws, weighted or not.
        data: the data that the fit was made from.
        method: `"bridge"` is bridge sampling, or importance sampling if the fit is by `laplace`,
            `variational` or `pathfinder`. `"laplace"` is Laplace's formula, whose error includes
            its bias as importance sampling measures it. `"smc"` tempers from a Student's t around
            the fit.
        draw_prior: with `"smc"`, temper from the prior instead, to find modes that the fit missed.

    >>> from jaxbayes import laplace
    >>> model = Model(jax.scipy.stats.norm.logpdf, lambda mu, y: jax.scipy.stats.norm.logpdf(y, mu))
    >>> key = jax.random.key(0)
    >>> evidence(key, model, laplace(key, model, 0.0, data=[2.0]), data=[2.0])
    Log evidence by importance: -2.266 ± 0.000
    """
    if method not in ("bridge", "laplace", "smc"):
        raise ValueError(f'method must be "bridge", "laplace" or "smc", but it is {method!r}.')
    if draw_prior is not None and method != "smc":
        raise ValueError('draw_prior is where SMC starts, so it needs method="smc".')
    if not isinstance(fit, Fit):
        raise TypeError(f"evidence needs a Fit, as sample returns, not {type(fit).__name__}.")
    if fit.method.endswith("resampled"):
        raise ValueError("Repeated draws would bias the evidence. Pass the fit before resample.")
    if fit.method == "variational" and method == "bridge" and "log_ratio" not in fit.stats:
        raise ValueError(
            "The data are too large to weigh every draw of this fit. If it has no problems, "
            'fit.estimates["elbo"] is just below the log evidence.'
        )
    model, fit, data = bind_with(model, fit, data, aliased=True)
    generator, data = host_generator(key), to_device(prepare_data(data))
    draws, log_weights, shape = sources.parameters_of(fit, "evidence")
    first = take(draws, 0)
    sources.check_belongs(model, first, data)
    supports = fit._parameters().supports
    if isinstance(model, Model) and model.supports is not None:
        sources.check_supports(model, draws)
        supports = model.supports
    layout = continuous_layout(first, supports, "evidence (unlike smc, which reports one)")
    layout = layout.around(draws)
    if shape[1] < 4 or math.prod(shape) < max(100, 4 * layout.size):
        raise ValueError(
            f"The fit has {shape[0]} × {shape[1]} draws, too few for the evidence of "
            f"{layout.size} parameters. Take at least {max(100, 4 * layout.size)}, 4 in each chain."
        )
    density = FlatDensity(model, layout, jacobian=True)
    with np.errstate(all="ignore"):
        points = layout.flatten(jax.tree.map(lambda x: x.astype(float), draws))
    # Rounding can put a draw on the edge of its support, which is at infinity here.
    log_weights = np.zeros(len(points)) if log_weights is None else log_weights
    usable = np.isfinite(points).all(1) & (log_weights > -np.inf)
    lost = weights.normalise(log_weights)[~usable].sum()
    if lost > 0.5:
        raise ValueError("Most draws of the fit are outside the supports or not finite.")
    points = np.where(usable[:, None], points, points[usable.argmax()])
    log_weights = np.where(usable, log_weights, -np.inf).reshape(shape)
    logdensity = evaluator(density, data, size=1024)
    few = np.flatnonzero(usable)[np.linspace(0, usable.sum() - 1, 64).astype(int)]
    values = logdensity(points[few])
    sources.check_same_posterior(fit, few, values - layout.unflatten(points[few])[1])
    best, points = points[few[values.argmax()]], points.reshape(*shape, -1)
    problems = _improper_prior(model.log_prior, layout, best) if isinstance(model, Model) else []
    problems = problems or sources.unread_parameters(model, first, data)

    if method == "laplace":
        result = _reported(fit_at_mode(key, density, best.astype(float_dtype()), data, 4000))
    elif draw_prior is not None:
        start = tempering.from_proposal(key, model, draw_prior, None, data, supports, _PARTICLES)
        result = _reported(tempering.temper(key, *start, data, kernel=hmc(), chains=_CHAINS))
    elif method == "smc":
        result = _reported(_temper_from_fit(key, density, points, log_weights, data))
    elif "log_ratio" in fit.stats:
        # Against this model's density, which may differ from the fit's by a constant.
        gap = values - layout.unflatten(points.reshape(-1, layout.size)[few])[1]
        gap -= fit.stats["logdensity"].ravel()[few]
        result = _by_importance(fit.stats["log_ratio"] + np.median(gap[np.isfinite(gap)]))
    else:
        result = Evidence(*bridge(generator, logdensity, points, log_weights), "bridge")
        problems += sources.inherited_problems(fit, "the evidence")
        if not result.standard_error < 0.2 or lost > 0.01:
            message = (
                f"Bridge sampling is unreliable here: its error is {result.standard_error:.2f} and "
                f"{lost:.0%} of draws lie on an edge of the supports. Take more draws, or use "
                'method="smc".'
            )
            problems.append(Problem("bridge", message))
    warn(problems := problems + result.problems)
    error = math.hypot(result.standard_error, np.finfo(float_dtype()).eps * abs(result.log_value))
    return Evidence(float(result.log_value), error, result.method, problems)
