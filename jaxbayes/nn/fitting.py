"""`fit`: check the task, pick a method, run it, and check what comes back."""

import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxbayes.core.keys import key_words
from jaxbayes.core.problems import lists_early_problems, warn
from jaxbayes.core.storage import PathLike
from jaxbayes.nn import verdict
from jaxbayes.nn.distributions import LogLikelihood
from jaxbayes.nn.methods.base import BATCH_SIZE, Method, Runner, Solution
from jaxbayes.nn.methods.full_batch import MCLMC, NUTS
from jaxbayes.nn.methods.laplace import Laplace
from jaxbayes.nn.methods.online_newton import IVON
from jaxbayes.nn.methods.optimization import FULL_BATCH_WORK, MAP, Ensemble
from jaxbayes.nn.methods.stochastic import SGHMC, SGLD
from jaxbayes.nn.methods.variational import VI
from jaxbayes.nn.posterior import Posterior
from jaxbayes.nn.predictor import Predictor
from jaxbayes.nn.preparation import Needs, prepare
from jaxbayes.nn.priors import LogPrior, Prior
from jaxbayes.nn.task import Task

_METHODS = {
    m.__name__.lower(): m for m in (MCLMC, NUTS, SGHMC, SGLD, VI, IVON, Laplace, Ensemble, MAP)
}


@lists_early_problems
def fit(
    key: jax.Array,
    module: nnx.Module,
    x: Any,
    y: Any = None,
    likelihood: str | LogLikelihood = "gaussian",
    method: Method | str | None = None,
    *,
    bayesian: Any = None,
    prior: Prior | LogPrior | None = None,
    noise: Any = None,
    mask: Any = None,
    standardize: bool | None = None,
    progress: bool | None = None,
    checkpoint: PathLike | None = None,
    validation: tuple[Any, Any] | None = None,
    classes: Sequence[Any] | None = None,
    sample_weight: Any = None,
    class_weight: Any = None,
    rows: int | None = None,
) -> Posterior:
    """The posterior over a network's weights. `module` is left as it was.

    Args:
        key: A JAX random key.
        module: Any NNX module that maps a batch of inputs to one array. If the fit trains a
            `BatchNorm` that has seen no data, it takes its statistics from up to 1,024 rows.
        x: An array with a row for each observation; or a tuple or dict of them, which the module
            gets as positional or keyword arguments. With `rows`, an iterable of batches.
        y: Targets in their own units, class numbers from 0, or string labels.
        likelihood: "gaussian"; "categorical" for logits of classes; "bernoulli" for a logit for
            each of several labels; "poisson" for log rates; or `function(outputs, y)`, which
            returns each row's log-density.
        method: `MCLMC`, `NUTS`, `SGHMC`, `SGLD`, `VI`, `IVON`, `Laplace`, `Ensemble` or `MAP`, as
            an instance or by its name. None picks by size, and says which.
        bayesian: An NNX filter for the weights to infer; the rest stay fixed. By default, every
            `nnx.Param` but pretrained BERT's. If it names those, their prior is centred on their
            values, at a tenth of the usual scale.
        prior: A `Prior`, or a function from a dict of the weights, by path, to a log-density.
        noise: None learns one standard deviation for each output. A number fixes it. "per_input"
            reads it from the module, which then needs two outputs for each target: all the means,
            and then the noise levels, which pass through a softplus.
        mask: 1 for the targets that count. For targets at every step it defaults to x's mask.
        standardize: Whether the module sees inputs and targets with zero mean and unit variance.
            By default it does, except where trained or fixed weights expect the raw values. A
            module counts as trained if a bias is no longer constant or, when it has none, if it
            already predicts `y` well. Token ids and masks are always left alone.
        progress: Whether to show progress; by default, in a terminal or a notebook. False also
            stops `fit` from printing what it has decided.
        checkpoint: A folder. After an interruption, the same call continues from it.
        validation: Rows `(x, y)` that the module has not seen. `Laplace` tunes its prior on them,
            and a posterior is compared there with the trained module that it began from.
        classes: The label of each of the module's outputs. By default, strings are sorted, and a
            pandas categorical keeps its order.
        sample_weight: How many times each row counts.
        class_weight: The same for each class, as a list or a dict; or "balanced".
        rows: How many rows there are in all, when `x` is an iterable of batches `(x, y)` or
            `(x, y, sample_weight)`, or a function that returns one. It is read once an epoch, and
            may be endless. A bad row is found only when it is read, and a checkpoint knows the
            data by its first block of about 16 MB.

    >>> from jaxbayes import nn
    >>> x = np.linspace(0, 10, 50)
    >>> module = nn.MLP(1, [], 1, rngs=nnx.Rngs(0))
    >>> posterior = fit(jax.random.key(0), module, x, 3 * x + np.sin(9 * x), method="laplace")
    >>> posterior.predict([4.0]).mean.round()
    array([12.])
    """
    key_words(key)
    chosen = _named(method)

    def announce(decision: str) -> None:
        if progress is not False:
            print(decision, file=sys.stderr)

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
        classes=classes,
        sample_weight=sample_weight,
        class_weight=class_weight,
        rows=rows,
        validation=validation,
        needs=Needs(BATCH_SIZE) if chosen is None else chosen._needs,
        announce=announce,
    )
    if chosen is None:
        chosen = choose(task)
        sizes = f"{task.objective.size:,} Bayesian weights and {task.objective.rows:,} rows"
        announce(f"nn.fit picked {type(chosen).__name__} for {sizes}.")
    solution = chosen._solve(key, task, Runner(progress, checkpoint))
    problems = (*solution.problems, *verdict.problems(task, solution))
    warn(problems)
    stats = {name: np.asarray(value) for name, value in solution.stats.items()}
    return Posterior(_predictor(solution), repr(chosen), stats, list(problems))


def choose(task: Task) -> Method:
    """The most accurate method that takes minutes at most on a CPU."""
    forward, size = task.objective.forward, task.objective.size
    if not task.stream and task.data.size * forward.cost <= FULL_BATCH_WORK and size <= 20_000:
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
