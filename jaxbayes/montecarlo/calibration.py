"""Tests that a kernel, or a whole model, draws from the posterior that it claims to.

Both rest on one fact. If θ comes from the prior and the data from θ, then θ is an exact draw from
the posterior of those data, and a correct sampler's draws are indistinguishable from it.
"""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.core import batches, native
from jaxbayes.core.backend import on_cpu
from jaxbayes.core.keys import host_generator, typed_key
from jaxbayes.core.trees import Array, PyTree, element_names, named_leaves, take
from jaxbayes.kernels.contract import Kernel, KernelLike, as_kernel
from jaxbayes.kernels.states import as_position
from jaxbayes.results.problems import SamplingWarning, printable
from jaxbayes.run.sampling import sample
from jaxbayes.target import Model, Target
from jaxbayes.target.density import LogDensity
from jaxbayes.target.inputs import whole_number

_MOST_PAIRED = 12  # parameters whose products are tested


@dataclass(frozen=True, repr=False)
class Calibration:
    """The outcome of `check_kernel` or `check_model`. It is true if the test passed.

    Attributes:
        passed: whether `p_value` is above the false-alarm rate and nothing else was wrong.
        p_value: the smallest over all statistics, times their number.
        z_scores: each statistic's distance from its right value, in standard errors.
        problems: what else was seen.
        ranks: from `check_model`, each true value's place among its draws, in [0, 1].
    """

    passed: bool
    p_value: float
    z_scores: dict[str, float]
    problems: list[str] = field(default_factory=list)
    ranks: dict[str, np.ndarray] | None = None

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        worst = sorted(self.z_scores.items(), key=lambda item: -abs(item[1]))[:3]
        title = (
            f"Calibration {'passed' if self.passed else 'FAILED'}: p = {self.p_value:.2g} over "
            f"{len(self.z_scores)} statistics. Furthest off: "
            + ", ".join(f"{name} (z = {z:.1f})" for name, z in worst)
        )
        return "\n".join(map(printable, [title, *(f"! {problem}" for problem in self.problems)]))


def _p_value(z_scores: dict[str, float]) -> float:
    worst = max(map(abs, z_scores.values()), default=0.0)
    return min(1.0, max(1, len(z_scores)) * math.erfc(worst / math.sqrt(2)))


def _check_false_alarm(false_alarm: float) -> None:
    if not 0 < false_alarm < 1:
        raise ValueError(f"false_alarm must be between 0 and 1, but it is {false_alarm}.")


def _scalars(positions: PyTree, logdensities: np.ndarray) -> dict[str, np.ndarray]:
    """Each scalar's values along the leading axis."""
    named = {
        element: column
        for name, leaf in named_leaves(positions).items()
        for element, column in zip(
            element_names(name, leaf.shape[1:]), leaf.reshape(len(leaf), -1).T, strict=True
        )
    }
    return named | {"the log-density": logdensities}


def _target(logdensity: LogDensity, supports: PyTree, data: PyTree) -> Target:
    if supports is None and isinstance(logdensity, Model):
        supports = logdensity.supports
    return Target(logdensity, data, supports)


def _normal_scores(values: np.ndarray) -> np.ndarray:
    """Ranks on a normal scale, ties sharing theirs, so that no statistic has heavy tails."""
    _, inverse, counts = np.unique(values.ravel(), return_inverse=True, return_counts=True)
    levels = (np.cumsum(counts) - counts / 2) / values.size
    return np.array(list(map(NormalDist().inv_cdf, levels.tolist())))[inverse].reshape(values.shape)


def check_kernel(
    key: Array,
    kernel: KernelLike | Callable[[PyTree], KernelLike],
    logdensity: Model | LogDensity,
    draw_prior: Callable[[Array], PyTree],
    simulator: Callable[[Array, PyTree], PyTree],
    *,
    supports: PyTree = None,
    chains: int = 10_000,
    rounds: int = 10,
    steps: int = 3,
    false_alarm: float = 1e-3,
) -> Calibration:
    """Geweke's (2004) joint test that a kernel leaves the posterior invariant.

    Each chain starts at a draw from the prior. In each round it simulates data from its position
    and takes `steps` steps under their posterior. A correct kernel keeps the joint distribution,
    however slowly it mixes, and since the chains are independent the errors are exact.

    The kernel is not tuned, so give it a step size that suits the model. Use few observations: a
    narrow posterior lets the chains move little, and hides a fault.

    Args:
        key: the random key.
        kernel: a kernel, or a function from the data to a kernel, as `exact` needs.
        logdensity: a `Model`, or `logdensity(params, data)`.
        draw_prior: `draw_prior(key)` gives parameters.
        simulator: `simulator(key, params)` gives data.
        supports: in place of the model's.
        chains: four times as many show a fault half as large.
        rounds: how often the data are simulated anew. A fault builds up over rounds.
        steps: of the kernel in each round.
        false_alarm: the chance that a correct kernel fails.

    >>> from jaxbayes import random_walk
    >>> model = Model(lambda mu: -mu**2 / 2, lambda mu, y: -(y - mu) ** 2 / 2)
    >>> simulator = lambda key, mu: mu + jax.random.normal(key, (2,))
    >>> check_kernel(jax.random.key(0), random_walk(), model, jax.random.normal, simulator).passed
    True
    """
    chains, rounds = whole_number("chains", chains, 100), whole_number("rounds", rounds)
    steps = whole_number("steps", steps)
    _check_false_alarm(false_alarm)

    def kernel_for(data: PyTree) -> Kernel:
        from_data = callable(kernel) and not isinstance(kernel, KernelLike)
        return as_kernel(kernel(data) if from_data else kernel, "check_kernel")  # type: ignore[operator]

    def run_round(position: PyTree, key: Array) -> tuple[PyTree, Any]:
        keys = jax.random.split(key, steps + 1)
        data = simulator(keys[0], position)
        made, target = kernel_for(data), _target(logdensity, supports, data)
        state, _ = jax.lax.scan(
            lambda state, key: (made.step(key, target, state)[0], None),
            made.init(target, position),
            keys[1:],
        )
        both = jax.tree.map(lambda a, b: jnp.stack([a, b]), position, state.position)
        return state.position, (both, jax.vmap(target)(both))

    def run_chain(key: Array) -> Any:
        keys = jax.random.split(key, rounds + 1)
        path = jax.lax.scan(run_round, as_position(draw_prior(keys[0])), keys[1:])[1]
        return jax.tree.map(lambda x: jnp.stack([x[0, 0], x[-1, 1]]), path[0]), path[1]

    def run(key: Array) -> Any:
        return jax.vmap(run_chain)(jax.random.split(key, chains))

    key = typed_key(key)
    ends, densities = jax.device_get(
        native.or_plain(lambda: native.lower(run, (key,), cpu=on_cpu(), once=True)(key))
    )
    if not np.isfinite(densities[:, 0, 0]).mean() > 0.99:
        raise ValueError(
            "logdensity is not finite at parameters from draw_prior and data from simulator. "
            "The three, and the supports, must describe one model."
        )
    return _compare_ends(ends, densities, false_alarm)


def _compare_ends(ends: PyTree, densities: np.ndarray, false_alarm: float) -> Calibration:
    """Paired tests of first against last positions; `densities` are before and after each round."""
    named = _scalars(batches.pooled(ends), densities)
    scores = {name: _normal_scores(values) for name, values in named.items()}
    # Within a round the data stay, so the density is compared there, and summed over rounds.
    density = scores.pop("the log-density")
    scores = {name: values.reshape(-1, 2) for name, values in scores.items()}
    statistics = {
        "the log-density": density.sum(1),
        "spread of the log-density": (density**2).sum(1),
    }
    for number, (name, values) in enumerate(scores.items()):
        statistics |= {f"mean of {name}": values, f"spread of {name}": values**2}
        for other in list(scores)[:number] if number < _MOST_PAIRED else []:
            statistics[f"{other} × {name}"] = values * scores[other]
    changes = {name: values[:, 1] - values[:, 0] for name, values in statistics.items()}
    z_scores = {
        name: float(change.sum() / np.sqrt(change @ change))
        for name, change in changes.items()
        if change.any()
    }
    problems = [
        f'"{name}" never moved, so nothing was tested for it.'
        for name, leaf in named_leaves(ends).items()
        if leaf.size and (leaf[:, 0] == leaf[:, 1]).all()
    ]
    if (
        lost := np.isfinite(densities[:, 0, 0]) & ~np.isfinite(densities).all((1, 2))
    ).mean() > 0.005:
        problems.append(f"{lost.sum()} chains reached a position where the density is zero or NaN.")
    p_value = _p_value(z_scores)
    return Calibration(p_value > false_alarm and not problems, p_value, z_scores, problems)


def check_model(
    key: Array,
    model: Model | LogDensity,
    draw_prior: Callable[[Array], PyTree],
    simulator: Callable[[Array, PyTree], PyTree],
    *,
    supports: PyTree = None,
    kernel: Kernel | None = None,
    simulations: int = 200,
    draws: int = 100,
    false_alarm: float = 1e-3,
) -> Calibration:
    """Simulation-based calibration (Talts et al., 2018) of a model together with `sample`.

    For each simulated data set it runs `sample`, which compiles once for them all, and ranks the
    true parameters and their log-density among the draws. The ranks are uniform if the density
    agrees with `draw_prior` and `simulator`, and the sampler explores it. The arguments are those
    of `check_kernel`, and `draws` is the length of each of two chains. They should be worth about
    a hundred independent draws together, so give a slow kernel more.
    """
    simulations, key = whole_number("simulations", simulations, 20), typed_key(key)
    _check_false_alarm(false_alarm)

    def make(key: Array) -> Any:
        truth_key, data_key, init_key, run_key = jax.random.split(key, 4)
        truth = draw_prior(truth_key)
        return truth, simulator(data_key, truth), draw_prior(init_key), jax.random.key_data(run_key)

    cases = jax.device_get(jax.jit(lambda k: jax.vmap(make)(jax.random.split(k, simulations)))(key))
    density = jax.jit(jax.vmap(lambda p, data: _target(model, supports, data)(p), (0, None)))
    generator, ranks, troubled = host_generator(key), [], 0
    for number in range(simulations):
        truth, data, init, run_key = take(cases, number)
        # A start at the truth would flatter a sampler that is stuck, so it is the last resort.
        if not np.isfinite(density(batches.one_chain(init), data)).all():
            init = truth
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", SamplingWarning)
            run_key = jax.random.wrap_key_data(run_key, dtype=key.dtype)
            options = {"supports": supports, "kernel": kernel, "progress": False}
            fit = sample(run_key, model, init, data=data, chains=2, draws=draws, **options)
        troubled += any(problem.kind in ("divergences", "stuck") for problem in fit.problems)
        together = jax.tree.map(
            lambda a, b: np.concatenate([np.asarray(a, b.dtype)[None], b]),
            truth,
            batches.pooled(fit.draws),
        )
        named = _scalars(together, np.asarray(density(together, data)))
        values = np.stack(list(named.values()))
        below, tied = ((values[:, 1:] < values[:, :1]).sum(1), (values == values[:, :1]).sum(1))
        ranks.append((below + generator.random(len(values)) * tied) / values.shape[1])

    by_name, z_scores = dict(zip(named, np.transpose(ranks), strict=True)), {}
    for name, rank in by_name.items():
        # The first two Legendre polynomials: a tilt is a bias, and a bowl too narrow a posterior.
        centred, root = 2 * rank - 1, math.sqrt(simulations)
        z_scores[f"mean of {name}"] = float(math.sqrt(3) * centred.mean() * root)
        z_scores[f"spread of {name}"] = float(math.sqrt(5) * np.mean(1.5 * centred**2 - 0.5) * root)
    problems = [f"{troubled} of {simulations} runs diverged or stuck."] * bool(troubled)
    p_value = _p_value(z_scores)
    return Calibration(p_value > false_alarm, p_value, z_scores, problems, by_name)
