"""Adaptive tempered sequential Monte Carlo (Del Moral, Doucet and Jasra, 2006).

The particles form several chains that share the temperatures and the tuning but are never
resampled across, so that their spread gives the evidence an error bar. BlackJAX's SMC has one
population and no such error, and it cannot tune a kernel inside a combinator.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxbayes.core import batches, weights
from jaxbayes.core.compile import Program
from jaxbayes.core.keys import host_generator, typed_key
from jaxbayes.core.problems import lists_early_problems
from jaxbayes.core.trees import Array, PyTree, count_of, take, to_device
from jaxbayes.kernels import Kernel, hmc
from jaxbayes.kernels.contract import KernelLike, as_kernel
from jaxbayes.montecarlo.population import Population
from jaxbayes.results.derived import Annotations, Derived
from jaxbayes.results.fit import Fit
from jaxbayes.results.labels import Coords, Dims
from jaxbayes.results.problems import Problem, warn
from jaxbayes.target import Model, Target, prepare_data
from jaxbayes.target.checks import check_density, require_scalar
from jaxbayes.target.density import LogDensity
from jaxbayes.target.generative import GenerativeModel, bind, unpacks
from jaxbayes.target.inputs import whole_number
from jaxbayes.target.supports import mirror

_MOST_TEMPERATURES = 1000
_MOST_STEPS = 100


@dataclass(frozen=True)
class Path:
    """The densities start^(1 − β) × end^β. Each is a function of a position and the data."""

    start: Callable[[PyTree, PyTree], Array]
    end: LogDensity
    structure: Any
    supports: tuple[Any, ...]

    def ends(self, position: PyTree, data: PyTree) -> tuple[Array, Array]:
        end = Target(self.end, data, jax.tree.unflatten(self.structure, self.supports))
        require_scalar(start := self.start(position, data), "log_proposal")
        require_scalar(jax.eval_shape(end.inside, position))
        return jax.numpy.asarray(start, float), end(position)

    def __call__(self, args: tuple[Array, PyTree]) -> Target:
        beta, data = args

        def tempered(position: PyTree) -> Array:
            end = Target(self.end, data).inside(position)
            return (1 - beta) * self.start(position, data) + beta * end

        return Target(tempered, None, jax.tree.unflatten(self.structure, self.supports))


def _increment(ratios: np.ndarray, most: float, fraction: float) -> float:
    """The rise in β, up to `most`, that leaves this fraction of the effective sample size."""
    ratios = ratios[np.isfinite(ratios)]
    low, high = math.log(most) - 100, math.log(most)
    if weights.effective_size(most * ratios) >= fraction * len(ratios):
        return most
    for _ in range(16):
        middle = (low + high) / 2
        enough = weights.effective_size(math.exp(middle) * ratios) >= fraction * len(ratios)
        low, high = (middle, high) if enough else (low, middle)
    return math.exp(low)


def _columns(positions: PyTree) -> np.ndarray:
    leaves = jax.tree.leaves(positions)
    return np.concatenate([leaf.reshape(len(leaf), -1) for leaf in leaves], 1).astype(float)


def _autocorrelation(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """For each column, the correlation between being above the median before and after."""
    before, after = (x > np.median(x, 0) for x in (before, after))
    spread = before.std(0) * after.std(0)
    covariance = (before & after).mean(0) - before.mean(0) * after.mean(0)
    return np.where(spread > 0, covariance / np.maximum(spread, 1e-12), 0)


def temper(
    key: Array,
    path: Path,
    positions: PyTree,
    data: PyTree,
    *,
    kernel: Kernel,
    chains: int,
    steps: int | None = None,
    ess_fraction: float = 0.7,
) -> Fit:
    """Carry draws from the path's start to its end. Problems are listed, not warned of."""
    generator, count = host_generator(key), count_of(positions)
    ends, dtype = Program(Path.ends, path), jax.dtypes.canonicalize_dtype(float)
    batch = batches.batch_size(ends, take(positions, 0), data)
    population = Population(kernel, path, batch, generator)

    def evaluate(positions: PyTree) -> tuple[np.ndarray, np.ndarray]:
        start, end = batches.map_draws(ends, positions, data)
        if not np.isfinite(start[end > -np.inf]).all():
            raise ValueError(
                "log_proposal, or the model's log_prior, is not finite at a particle. It must "
                "describe the distribution that propose draws from."
            )
        return end, np.where(end > -np.inf, end.astype(float) - np.nan_to_num(start), -np.inf)

    densities, ratios = evaluate(positions)
    beta, log_evidences, temperatures, total_steps, correlations = 0.0, np.zeros(chains), 0, 0, []
    if not np.isfinite(ratios.reshape(chains, -1)).any(1).all():
        raise ValueError(
            f"The density is zero or NaN at {np.sum(ratios == -np.inf)} of {count} starting "
            "particles, too many to go on. Propose where the target lives, or take more draws."
        )
    while beta < 1:
        if (temperatures := temperatures + 1) > _MOST_TEMPERATURES:
            raise RuntimeError(
                f"SMC reached only β = {beta:.3g} in {_MOST_TEMPERATURES} temperatures. Check that "
                "the posterior is proper, or propose closer to it."
            )
        rise = _increment(ratios, 1 - beta, ess_fraction)
        beta = 1.0 if rise == 1 - beta else beta + rise
        log_weights = (rise * ratios).reshape(chains, -1)
        size = log_weights.shape[1]
        log_evidences += weights.log_sum_exp(log_weights) - math.log(size)
        chosen = np.concatenate(
            [
                n * size + weights.systematic(generator, row, size)
                for n, row in enumerate(log_weights)
            ]
        )
        positions = take(positions, chosen)
        population.restart(positions, (np.asarray(beta, dtype), data))
        before, last = np.column_stack([ratios[chosen], _columns(positions)]), 1.0
        for step in range(steps or _MOST_STEPS):
            positions = population.step()
            densities, ratios = evaluate(positions)
            kept = _autocorrelation(before, np.column_stack([ratios, _columns(positions)]))
            # Particles never forget which of two far modes they are in, so a plateau is enough.
            gain, last = last - kept[1:].mean(), kept[1:].mean()
            if not steps and step >= 2 and kept[0] < 0.15 and (last < 0.1 or gain < 0.005):
                break
            if not steps and step >= 20 and gain < 0.001 and kept[0] < 0.6:
                break
        total_steps += step + 1
        correlations.append(kept[0])

    value, error = weights.log_mean(log_evidences) if chains > 1 else (log_evidences[0], math.nan)
    # Few chains make the error itself uncertain: widen it to the sd of Student's t.
    error *= math.sqrt((chains - 1) / max(chains - 3, 0.25))
    error = math.hypot(error, np.finfo(dtype).eps * abs(value))
    draws, densities = jax.tree.map(
        lambda x: x.reshape(chains, -1, *x.shape[1:]), (positions, densities)
    )
    return Fit(
        draws,
        stats={"logdensity": densities},
        problems=_problems(error, float(np.median(correlations)), _columns(positions), chains),
        supports=jax.tree.unflatten(path.structure, path.supports),
        log_weights=np.repeat(log_evidences[:, None], count // chains, 1),
        method="smc",
        estimates={
            "log_evidence": float(value),
            "log_evidence_error": error,
            "temperatures": temperatures,
            "steps": total_steps,
        },
    )


def _problems(error: float, correlation: float, values: np.ndarray, chains: int) -> list[Problem]:
    problems = []
    remedy = "Take more draws or steps, or use a kernel that mixes better."
    means = values.reshape(chains, -1, values.shape[1]).mean(1)
    # The variance of the chains' means is that of the draws, over a chain's effective size.
    if error > 0.3 or (means.var(0) > values.var(0) / 10).any():
        message = (
            f"The {chains} SMC chains disagree (the log evidence is ± {error:.2f}), so estimates "
            f"rest on a few particles. {remedy}"
        )
        problems.append(Problem("smc_chains", message))
    if correlation > 0.9:
        message = f"The kernel hardly moves the particles, so they are mostly copies. {remedy}"
        problems.append(Problem("stuck", message))
    return problems


def _draw(propose: Callable[[Array], PyTree], index: Array, key: Array) -> PyTree:
    return propose(jax.random.fold_in(key, index))


def from_proposal(
    key: Array,
    model: LogDensity,
    propose: Callable[[Array], PyTree] | None,
    log_proposal: LogDensity | None,
    data: PyTree,
    supports: PyTree,
    count: int,
) -> tuple[Path, PyTree]:
    """The path from the proposal, or else the prior, to the posterior, and `count` particles."""
    if log_proposal is None:
        if not isinstance(model, Model):
            raise TypeError(
                "smc needs a Model and a function that draws from its prior, or else a "
                "log-density with both propose and log_proposal."
            )
        log_proposal = model.log_prior
        # A generative model's prior follows its data, which may have changed since the user saw it.
        is_own = propose is None or isinstance(getattr(propose, "__self__", None), GenerativeModel)
        propose = model.draw_prior if is_own and isinstance(model, GenerativeModel) else propose
    if not callable(propose):
        raise TypeError(f"smc needs a function propose(key), but it got {propose!r:.60}.")
    index = np.arange(count, dtype=np.uint32)
    positions = batches.map_draws(Program(_draw, propose), index, typed_key(key))
    first = take(positions, 0)
    check_density(model, first, data)
    if isinstance(model, Model):
        supports = model.supports if supports is None else supports
    leaves, structure = jax.tree.flatten(mirror(first, supports))
    return Path(
        lambda position, data: log_proposal(position), model, structure, tuple(leaves)
    ), positions


@unpacks
@lists_early_problems
def smc(
    key: Array,
    model: Model | LogDensity,
    propose: Callable[[Array], PyTree] | None = None,
    log_proposal: LogDensity | None = None,
    *,
    data: PyTree = None,
    supports: PyTree = None,
    kernel: KernelLike | None = None,
    chains: int = 8,
    draws: int = 2000,
    steps: int | None = None,
    ess_fraction: float = 0.7,
    derived: Derived | None = None,
    dims: Dims | None = None,
    coords: Coords | None = None,
) -> Fit:
    """Temper from a distribution that is easy to draw from to the posterior.

    It finds the weights of modes that a chain would not move between. Returns a weighted `Fit`
    whose `estimates` are `log_evidence`, `log_evidence_error`, `temperatures` and `steps`.

    Args:
        key: the random key.
        model: a `Model`, or a log-density as `sample` takes it.
        propose: `propose(key)` draws one position: from the model's prior, or from `log_proposal`.
            A model by `from_numpyro` draws from its own prior.
        log_proposal: the normalised log-density of `propose`, if that is not the prior.
        data: passed to the model.
        supports: in place of the model's.
        kernel: moves the particles, and is tuned from them. The default is `hmc()`.
        chains: populations that are resampled separately.
        draws: particles in each of them.
        steps: of the kernel at each temperature. By default, until the particles have mixed.
        ess_fraction: the share of the effective sample size that each temperature keeps.
        derived: as in `sample`, and so are `dims` and `coords`.

    >>> model = Model(jax.scipy.stats.norm.logpdf, lambda mu, y: jax.scipy.stats.norm.logpdf(y, mu))
    >>> fit = smc(jax.random.key(0), model, jax.random.normal, data=[2.0])
    >>> round(fit.estimates["log_evidence"], 1)  # log N(2 | 0, √2)
    -2.3
    """
    kernel = as_kernel(hmc() if kernel is None else kernel, "smc")
    if not 0 < ess_fraction < 1:
        raise ValueError(f"ess_fraction must be between 0 and 1, but it is {ess_fraction}.")
    count = whole_number("chains", chains) * whole_number("draws", draws, 10)
    steps = None if steps is None else whole_number("steps", steps)
    model, data = bind(model, data)
    data = to_device(prepare_data(data))
    path, positions = from_proposal(key, model, propose, log_proposal, data, supports, count)
    kernel.validate(take(positions, 0), path((0.0, data)).supports)
    annotations = Annotations(model, take(positions, 0), data, derived, dims, coords)
    fit = temper(
        key,
        path,
        positions,
        data,
        kernel=kernel,
        chains=chains,
        steps=steps,
        ess_fraction=ess_fraction,
    )
    warn((fit := annotations.add_to(fit)).problems)
    return fit
