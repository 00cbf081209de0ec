"""`fit`: check the task, pick a method, run it, and check what comes back."""

import math
import sys
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxbayes.core.compile import Program
from jaxbayes.core.keys import key_words
from jaxbayes.core.storage import PathLike
from jaxbayes.nn import tracing
from jaxbayes.nn.methods.base import Method, Runner, Solution
from jaxbayes.nn.methods.full_batch import MCLMC, NUTS
from jaxbayes.nn.methods.laplace import Laplace
from jaxbayes.nn.methods.optimization import FULL_BATCH_WORK, MAP, Ensemble
from jaxbayes.nn.methods.stochastic import SGHMC, SGLD
from jaxbayes.nn.methods.variational import VI
from jaxbayes.nn.objective import LogPosterior
from jaxbayes.nn.posterior import Posterior
from jaxbayes.nn.predictor import Predictor
from jaxbayes.nn.priors import LogPrior, Prior
from jaxbayes.nn.task import Task, prepare, working
from jaxbayes.results.problems import Problem, warn

_METHODS = {m.__name__.lower(): m for m in (MCLMC, NUTS, SGHMC, SGLD, VI, Laplace, Ensemble, MAP)}


def fit(
    key: jax.Array,
    module: nnx.Module,
    x: Any,
    y: Any,
    likelihood: str = "gaussian",
    method: Method | str | None = None,
    *,
    bayesian: Any = None,
    prior: Prior | LogPrior | None = None,
    noise: Any = None,
    mask: Any = None,
    standardize: bool | None = None,
    progress: bool | None = None,
    checkpoint: PathLike | None = None,
) -> Posterior:
    """The posterior over a network's weights. `module` is left as it was.

    Args:
        key: A JAX random key.
        module: Any NNX module that maps a batch of inputs to one array.
        x: An array with a row for each observation; or a tuple or dict of them, which the module
            gets as positional or keyword arguments.
        y: Targets in their own units, or class numbers from 0.
        likelihood: "gaussian", or "categorical" for a module that returns logits.
        method: `MCLMC`, `NUTS`, `SGHMC`, `SGLD`, `VI`, `Laplace`, `Ensemble` or `MAP`, as an
            instance or by its name. None picks by size, and says which.
        bayesian: An NNX filter for the weights to infer; the rest stay fixed. By default, every
            `nnx.Param` but pretrained BERT's.
        prior: A `Prior`, or a function from a dict of the weights, by path, to a log-density.
        noise: None learns one standard deviation for each output. A number fixes it. "per_input"
            reads it from the module, which then needs two outputs for each target.
        mask: 1 for the targets that count. For targets at every step it defaults to x's mask.
        standardize: Whether the module sees inputs and targets with zero mean and unit variance.
            By default it does, except where trained or fixed weights expect the raw values.
        progress: Whether to show progress; by default, in a terminal or a notebook.
        checkpoint: A folder. After an interruption, the same call continues from it.

    >>> from jaxbayes import nn
    >>> x = np.linspace(0, 10, 50)
    >>> module = nn.MLP(1, [], 1, rngs=nnx.Rngs(0))
    >>> posterior = fit(jax.random.key(0), module, x, 3 * x + np.sin(9 * x), method="laplace")
    >>> posterior.predict([4.0]).mean.round()
    array([12.])
    """
    key_words(key)
    chosen = _named(method)
    task = prepare(
        module,
        x,
        y,
        likelihood=likelihood,
        bayesian=bayesian,
        prior=prior,
        noise=noise,
        mask=mask,
        standardize=standardize,
    )
    if chosen is None:
        chosen = choose(task)
        if progress is not False:
            sizes = f"{task.objective.size:,} Bayesian weights and {task.data.size:,} rows"
            print(f"nn.fit picked {type(chosen).__name__} for {sizes}.", file=sys.stderr)
    solution = chosen._solve(key, task, Runner(progress, checkpoint))
    problems = (*solution.problems, *_poor_fit(solution))
    warn(problems)
    stats = {name: np.asarray(value) for name, value in solution.stats.items()}
    return Posterior(_predictor(solution), repr(chosen), stats, list(problems))


def choose(task: Task) -> Method:
    """The most accurate method that takes minutes at most on a CPU."""
    forward, size = task.objective.forward, task.objective.size
    if task.data.size * forward.cost <= FULL_BATCH_WORK and size <= 20_000:
        return NUTS() if forward.network.is_one_layer and size <= 50 else MCLMC()
    if size <= 10**6 and forward.cost <= 5e6:
        return SGHMC()
    # A small share of a large network, such as adapters, was chosen in order to be Bayesian.
    few = 10 * size < sum(leaf.size for leaf in forward.network.leaves)
    return VI() if few or task.objective.custom_prior else Laplace()


def _named(method: Any) -> Method | None:
    if method is None or isinstance(method, Method):
        return method
    name = getattr(method, "__name__", method)
    if not isinstance(name, str) or name.lower() not in _METHODS:
        raise ValueError(
            f"method must be one of {', '.join(_METHODS)}, or an instance such as "
            f"nn.SGHMC(draws=50), but it is {method!r:.60}."
        )
    return _METHODS[name.lower()]()


def _predictor(solution: Solution) -> Predictor:
    task, positions = solution.task, solution.positions
    objective, data = task.objective, task.data
    weights = positions[..., : objective.size] * data.prior_scale
    weights += data.prior_mean
    log_noise = np.broadcast_to(data.log_unit, (*positions.shape[:2], data.log_unit.size))
    if objective.likelihood.noise == "learned":
        log_noise = log_noise + positions[..., objective.size :]
    center = None if solution.center is None else objective.weights(solution.center, data)
    network, family = objective.forward.network, objective.likelihood
    return Predictor(
        task.module, network, family, task.coding, data.fixed, weights, log_noise, center
    )


def _poor_fit(solution: Solution) -> list[Problem]:
    """Compare each chain's last draw, on some training rows, with knowing nothing of x."""
    objective, data = solution.task.objective, solution.task.data
    size = min(tracing.rows_at_once(objective.forward.widest(), data.size), data.size)
    rows = jax.tree.map(lambda a: a[:size], data.rows)
    program = Program(LogPosterior.log_likelihood, objective)
    ends = solution.positions[:, -1] if solution.center is None else solution.center[None]
    scores = np.array([program(working(end), data._replace(rows=None), rows) for end in ends])
    if not (np.isfinite(scores).all() and np.isfinite(solution.positions).all()):
        raise FloatingPointError(
            "The fit diverged: its predictions are not finite. Lower the method's step_size or "
            "learning_rate, and check that the module's gradients are finite."
        )
    if objective.likelihood.name == "categorical":
        blind = np.full(
            rows.counts.shape, -math.log(max((2, *objective.forward.output_shape[-1:])))
        )
    else:
        std = np.exp(data.log_unit)
        mean = np.average(data.rows.targets, weights=data.rows.counts)
        blind = -0.5 * ((rows.targets - mean) / std) ** 2 - np.log(std * math.sqrt(2 * math.pi))
    # The margin leaves room for chance: a draw may fit a few rows badly.
    worse = scores < np.sum(blind * rows.counts) - 0.5 * rows.counts.sum() - 20
    if not worse.any():
        return []
    message = (
        f"{worse.sum()} of {len(worse)} chains fit the training data far worse than a constant "
        "would, so they have probably diverged. Lower the method's step_size or learning_rate, "
        "and check the prior's scale and the units of x and y."
    )
    return [Problem("poor_fit", message)]
