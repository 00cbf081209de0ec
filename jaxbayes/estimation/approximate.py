"""Gaussian approximations to a posterior, made in unconstrained coordinates and then checked."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.core import weights
from jaxbayes.core.compile import Program
from jaxbayes.core.keys import host_generator, typed_key
from jaxbayes.core.problems import lists_early_problems
from jaxbayes.core.trees import Array, PyTree, to_device
from jaxbayes.estimation.elbo import negative_elbo, spread
from jaxbayes.estimation.gaussian import Gaussian, approximate_fit, evaluator
from jaxbayes.estimation.large_data import LargeData
from jaxbayes.estimation.minibatch import split_into_minibatches
from jaxbayes.estimation.problem import FlatDensity, flatten_problem
from jaxbayes.estimation.search import LARGEST_HESSIAN, Search, default_tolerance, find_mode
from jaxbayes.results.derived import Annotations, Derived
from jaxbayes.results.fit import Fit
from jaxbayes.results.labels import Coords, Dims
from jaxbayes.results.problems import Problem, warn
from jaxbayes.target import Model
from jaxbayes.target.density import LogDensity
from jaxbayes.target.inputs import whole_number

_LARGEST_DENSE = 5000
_STAGE = 250  # steps between two changes of coordinates
_DRAWS_A_STEP = 16


def _require_dense_size(size: int) -> None:
    if size > _LARGEST_DENSE:
        raise ValueError(
            f"A full covariance of {size} parameters is too large: the limit is {_LARGEST_DENSE}. "
            'Use variational(family="mean_field"), or sample.'
        )


def annotations_for(density: FlatDensity, start: Array, data: PyTree, *options: Any) -> Annotations:
    """`derived`, `dims` and `coords`, checked against a flat problem."""
    return Annotations(density.logdensity, density.layout.unflatten(start)[0], data, *options)


def fit_at_mode(key: Array, density: FlatDensity, start: Array, data: PyTree, draws: int) -> Fit:
    """The Laplace approximation of a flat density, without warning of its problems."""
    generator = host_generator(key)
    _require_dense_size(start.size)
    search = Search(density, default_tolerance(start.dtype), method="laplace")
    estimate, optimum = find_mode(search, start, data)
    if optimum.irregular.any() or not optimum.distance < 1 or optimum.root is None:
        raise ValueError(
            f"The Laplace approximation needs a mode. {' '.join(estimate.problems)} "
            "A posterior without a mode may still be explored by sample."
        )
    gaussian = Gaussian(optimum.point.position.astype(float), optimum.root.astype(float))
    posterior = density.layout, evaluator(density, data)
    fit = approximate_fit(generator, gaussian, *posterior, draws=draws, method="laplace")
    fit.problems += estimate.problems
    value = float(estimate.logdensity) + gaussian.log_volume
    # The formula's error is a bias, which importance sampling measures.
    corrected, noise = weights.log_mean(fit.stats["log_ratio"])
    rounding = 4 * np.finfo(start.dtype).eps * abs(float(estimate.logdensity))
    error = math.hypot(value - corrected, noise, rounding)
    fit.estimates |= {"log_evidence": value, "log_evidence_error": error}
    return fit


@lists_early_problems
def laplace(
    key: Array,
    model: Model | LogDensity,
    init: PyTree,
    supports: PyTree = None,
    *,
    data: PyTree = None,
    draws: int = 4000,
    derived: Derived | None = None,
    dims: Dims | None = None,
    coords: Coords | None = None,
) -> Fit:
    """Draws from the Gaussian that matches the posterior's mode and curvature.

    The Gaussian lives in unconstrained coordinates, Jacobian included, so draws respect the
    supports. It warns when weighing the draws against the posterior shows that they are poor, and
    raises `ValueError` when there is no mode. `estimates` has `pareto_k`, `ess`, `elbo`,
    `log_evidence` and `log_evidence_error`. `derived`, `dims` and `coords` are those of `sample`.

    >>> model = Model(lambda mu: -mu**2 / 2, lambda mu, y: -(y - mu) ** 2 / 2)
    >>> fit = laplace(jax.random.key(0), model, 0.0, data=[1.0, 2.0, 5.0])
    >>> f"{fit.draws.mean():.1f} ± {fit.draws.std():.1f}", fit.problems
    ('2.0 ± 0.5', [])
    """
    problem = flatten_problem(model, init, data, supports, jacobian=True, caller="laplace")
    annotations = annotations_for(*problem, derived, dims, coords)
    fit = annotations.add_to(fit_at_mode(key, *problem, whole_number("draws", draws, 100)))
    warn(fit.problems)
    return fit


def _stage(
    density: Callable[..., Array],
    gaussian: Gaussian,
    basis: Array,
    noise: Array,
    data: PyTree,
    *batches: Array,
) -> tuple[Gaussian, Array]:
    """Adam on the ELBO, in coordinates where `gaussian` is standard and the mean moves in `basis`.

    Also returns the share of draws with no finite gradient. `density` takes the data and then, in
    each step, one row of each array of `batches`.
    """
    import optax

    size, dense = len(gaussian.mean), gaussian.root.ndim == 2

    def factor(log_root: Array) -> Array:
        if not dense:
            return jnp.exp(log_root)
        return jnp.tril(log_root, -1) / math.sqrt(size) + jnp.diag(jnp.exp(jnp.diag(log_root)))

    def standard_mean(shift: Array) -> Array:
        return shift if dense else spread(basis, shift[None])[0] / gaussian.root

    def loss(values: tuple[Array, Array], noise: Array, *batch: Array) -> tuple[Array, Array]:
        mean, root = standard_mean(values[0]), factor(values[1])
        points = gaussian.mean[None] + spread(gaussian.root, mean[None] + spread(root, noise))
        slopes = jax.vmap(lambda x: jax.grad(density)(x, data, *batch))(
            jax.lax.stop_gradient(points)
        )
        finite = jnp.isfinite(slopes).all(1)
        slopes = spread(gaussian.root.T, jnp.where(finite[:, None], slopes, 0))
        # Only the gradient counts, so the density's tangent planes serve, and can be left out.
        terms = negative_elbo(lambda draws: (draws * slopes).sum(1), mean, root, noise)
        return jnp.mean(terms * finite), ~finite

    optimizer = optax.chain(
        optax.clip(10.0), optax.adam(optax.cosine_decay_schedule(0.05, _STAGE), b2=0.99)
    )

    def step(state: tuple[Any, Any], inputs: Any) -> tuple[tuple[Any, Any], Array]:
        (values, optimizer_state), (noise, *batch) = state, inputs
        gradient, lost = jax.grad(loss, has_aux=True)(
            values, jnp.concatenate([noise, -noise]), *batch
        )
        update, optimizer_state = optimizer.update(gradient, optimizer_state)
        return (optax.apply_updates(values, update), optimizer_state), lost

    values = jnp.zeros_like(gaussian.mean), jnp.zeros_like(gaussian.root)
    with jax.default_matmul_precision("highest"):
        ((shift, log_root), _), lost = jax.lax.scan(
            step, (values, optimizer.init(values)), (noise, *batches)
        )
        root = gaussian.root @ factor(log_root) if dense else gaussian.root * factor(log_root)
        return Gaussian(gaussian.mean + spread(basis, shift[None])[0], root), lost.mean()


def _first_guess(
    density: FlatDensity, start: Array, data: PyTree, dense: bool
) -> tuple[Gaussian, np.ndarray | None]:
    """The Laplace approximation and its root, if there is one; or else a ball at `start`."""
    hessian = dense or start.size <= LARGEST_HESSIAN
    search = Search(density, 0.02, method="variational", max_steps=1000, hessian=hessian)
    _, optimum = find_mode(search, start, data)
    mode, root = optimum.point.position, optimum.root
    regular = optimum.distance < 1 and not optimum.irregular.any()
    if regular and root is not None:
        # For a Gaussian posterior the best mean-field sd is the conditional one.
        conditional = 1 / np.linalg.norm(np.linalg.inv(root.astype(float)), axis=0)
        return Gaussian(mode, root if dense else conditional.astype(root.dtype)), root
    small = np.full_like(start, 0.1)
    return Gaussian(mode if regular else start, np.diag(small) if dense else small), None


@lists_early_problems
def variational(
    key: Array,
    model: Model | LogDensity,
    init: PyTree,
    supports: PyTree = None,
    *,
    data: PyTree = None,
    family: Literal["full_rank", "mean_field"] = "full_rank",
    draws: int = 4000,
    max_steps: int = 5000,
    batch_size: int | None = None,
    derived: Derived | None = None,
    dims: Dims | None = None,
    coords: Coords | None = None,
) -> Fit:
    """Draws from the Gaussian, in unconstrained coordinates, that maximises the ELBO.

    It starts from the Laplace approximation where there is one, and rescales as it goes, so there
    is no learning rate to set. It is checked as `laplace` is. `estimates` has `elbo`, `pareto_k`
    and `ess`. `derived`, `dims` and `coords` are those of `sample`.

    With `batch_size`, each step reads only that many random rows of a `Model`'s data, and a few
    passes over all rows keep the answer as accurate as without. Where rows × draws exceeds 2³⁰,
    the check uses only some of the draws, and `ess` counts only those.

    >>> fit = variational(jax.random.key(0), lambda x: -(x - 3) ** 2 / 8, 0.0)
    >>> f"{fit.draws.mean():.0f} ± {fit.draws.std():.0f}"
    '3 ± 2'
    """
    if family not in ("full_rank", "mean_field"):
        raise ValueError(f'family must be "full_rank" or "mean_field", but it is {family!r}.')
    generator, draws = host_generator(key), whole_number("draws", draws, 100)
    stages = -(-whole_number("max_steps", max_steps) // _STAGE)
    density, start, data = flatten_problem(
        model, init, data, supports, jacobian=True, caller="variational"
    )
    if dense := family == "full_rank":
        _require_dense_size(start.size)
    data = to_device(data)
    annotations = annotations_for(density, start, data, derived, dims, coords)
    guess, large = functools.partial(_first_guess, dense=dense), None
    if batch_size is not None:
        size = whole_number("batch_size", batch_size)
        large = LargeData(split_into_minibatches(density, start, data, size), start, data)
    gaussian, laplace_root = (
        large.first_guess(typed_key(key), generator, guess)
        if large
        else guess(density, start, data)
    )
    run_stage = Program(_stage, large.estimate if large else density)
    for _ in range(stages):
        noise = generator.standard_normal((_STAGE, _DRAWS_A_STEP // 2, start.size), start.dtype)
        basis = gaussian.root if dense or laplace_root is None else laplace_root
        before = gaussian
        inputs: tuple[Any, ...] = (data,)
        if large:
            inputs = large.anchored_at(before.mean), *large.draw_batches(generator, before, _STAGE)
        gaussian, lost = jax.device_get(run_stage(before, basis, noise, *inputs))
        change = abs(gaussian.mean - before.mean) / gaussian.sd + abs(gaussian.sd / before.sd - 1)
        # Among many coordinates the largest change is noise; a drift would show in the rest.
        if settled := np.quantile(change, 0.99) < 0.15:
            break
    posterior = density.layout, large.logdensities if large else evaluator(density, data)
    fit = approximate_fit(generator, gaussian, *posterior, draws=draws, method="variational")
    if not settled:
        message = (
            f'After {stages * _STAGE} steps the variational fit of "'
            f'{density.layout.names[np.argmax(change)]}" was still moving. Raise max_steps'
            f"{' or batch_size' if large else ''}, or check that the posterior is proper."
        )
        fit.problems.append(Problem("unfinished", message))
    if lost > 0.01:
        message = (
            f"The gradient was not finite at {lost:.0%} of the variational draws, which were left "
            "out. Declare every constraint in supports."
        )
        fit.problems.append(Problem("not_finite", message))
    warn((fit := annotations.add_to(fit)).problems)
    return fit
