"""Monte Carlo averages with their errors, in memory that does not grow with the draws."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.core import batches
from jaxbayes.core.backend import float_dtype
from jaxbayes.core.compile import Program
from jaxbayes.core.keys import typed_key
from jaxbayes.core.trees import Array, PyTree, take, to_device
from jaxbayes.core.weights import normalise
from jaxbayes.results.fit import Fit
from jaxbayes.target import prepare_data
from jaxbayes.target.checks import check_inputs
from jaxbayes.target.inputs import whole_number

_INDEPENDENT = ("importance", "rejection", "laplace", "variational", "pathfinder")


class Expectation(NamedTuple):
    """Each field has the structure and shapes of the function's result."""

    mean: PyTree
    std: PyTree
    """The spread of the function over the draws."""
    standard_error: PyTree
    """The Monte Carlo error of `mean`."""


def _call(function: Callable[..., PyTree], plain: tuple[Any, ...], *args: Any) -> PyTree:
    *leading, arrays = args
    return function(*leading, *(p if a is None else a for p, a in zip(plain, arrays, strict=True)))


def bind(function: Callable[..., PyTree], args: tuple[Any, ...]) -> tuple[Any, list[PyTree]]:
    """A jitted `function(*leading, *args)`, to be called as `program(*leading, arrays)`.

    Whole numbers, text and functions among `args` stay as they are, so they can set shapes.
    """
    if not callable(function):
        raise TypeError(f"The first argument must be a function, but it is {function!r:.60}.")
    fixed = [isinstance(arg, int | str) or callable(arg) for arg in args]
    plain = tuple(arg if stays else None for arg, stays in zip(args, fixed, strict=True))
    arrays = [None if stays else prepare_data(arg) for arg, stays in zip(args, fixed, strict=True)]
    return Program(_call, function, plain), arrays


def _batch_sums(program: Any, batch: PyTree, weights: Array, *args: Any) -> list[tuple[Array, ...]]:
    """For each leaf a centre c, and the sums of w·d, w·d², w²·d and w²·d², where d = f − c."""

    def sums(values: Array) -> tuple[Array, ...]:
        w = weights.reshape(-1, *[1] * (values.ndim - 1))
        values = values.astype(w.dtype)
        centre = values[jnp.argmax(weights)]
        centre = jnp.where(jnp.isfinite(centre), centre, 0)
        d = jnp.where(w > 0, values - centre[None], 0)
        terms = w * d, w * d * d, w * w * d, (w * d) ** 2
        return centre, *(batches.fold(jnp.add, jnp.sum, term) for term in terms)

    values = jax.vmap(lambda item: program(item, *args))(batch)
    return [sums(leaf) for leaf in jax.tree.leaves(values)]


class _Sums:
    """Running float64 sums for one leaf, about a fixed centre so that nothing cancels.

    The error of a weighted mean comes from the sums S = Σ w (f − centre) and W = Σ w of groups
    that are independent: its square is Σ (S − W (mean − centre))² over the groups.
    """

    def __init__(self) -> None:
        self.centre: Any = None
        self.first: Any = 0.0
        self.second: Any = 0.0
        self.cross: Any = 0.0
        self.squares: Any = 0.0

    def add(self, sums: tuple[Array, ...], weights: np.ndarray, scale: float, alone: bool) -> None:
        centre, wd, wdd, wwd, wwdd = (np.asarray(part, np.float64) for part in sums)
        if self.centre is None:
            self.centre = centre
        gap, w, ww = centre - self.centre, weights.sum(), weights @ weights
        self.first = self.first + scale * (wd + w * gap)
        self.second = self.second + scale * (wdd + gap * (2 * wd + w * gap))
        if alone:
            self.cross = self.cross + scale**2 * (wwd + ww * gap)
            self.squares = self.squares + scale**2 * (wwdd + gap * (2 * wwd + ww * gap))

    def close_group(self, first_before: Any, weight: float) -> None:
        total = self.first - first_before
        self.cross, self.squares = self.cross + weight * total, self.squares + total**2


def _average(
    program: Any,
    items: Callable[[np.ndarray], PyTree],
    args: tuple[Any, ...],
    count: int,
    weights: np.ndarray | None,
    groups: int | None,
) -> Expectation:
    """Average over `count` items, which are independent or form `groups` independent runs."""
    args = to_device(args)
    example = take(items(np.zeros(1, int)), 0)
    shapes, structure = jax.tree.flatten(program.eval_shape(example, *args))
    edges = np.linspace(0, count, (groups or 1) + 1).round().astype(int)
    most = min(2**16, batches.batch_size(program, example, *args))
    size = batches.even_size(int(np.diff(edges).max()), most)
    batch_sums = Program(_batch_sums, program)
    totals, concentration = [_Sums() for _ in shapes], 0.0
    with np.errstate(invalid="ignore", divide="ignore"):
        for start, stop in itertools.pairwise(edges):
            before, group_weight = [total.first for total in totals], 0.0
            for index, real in batches.padded_ranges(start, stop, size):
                w = np.full(size, 1 / count) if weights is None else weights[index]
                w[real:] = 0
                if not (scale := w.max()):
                    continue
                sums = batch_sums(items(index), (w / scale).astype(float_dtype()), *args)
                for total, leaf in zip(totals, sums, strict=True):
                    total.add(leaf, w / scale, scale, alone=groups is None)
                group_weight += w.sum()
                concentration += 0 if groups else w @ w
            if groups:
                concentration += group_weight**2
                for total, first in zip(totals, before, strict=True):
                    total.close_group(first, group_weight)

        def finish(total: _Sums) -> tuple[np.ndarray, ...]:
            shift = total.first
            error = total.squares - 2 * shift * total.cross + shift**2 * concentration
            variances = total.second - shift**2, error / np.float64(1 - concentration)
            return total.centre + shift, *(np.sqrt(np.maximum(v, 0)) for v in variances)

        fields = zip(*map(finish, totals), strict=True)
        return Expectation(*(jax.tree.unflatten(structure, field) for field in fields))


def _at_random(function: Callable[..., PyTree], draw: Callable[..., PyTree], *args: Any) -> PyTree:
    index, key = args
    return function(draw(jax.random.fold_in(key, index)))


def monte_carlo(
    key: Array, function: Callable[..., PyTree], draw: Callable[..., PyTree], *, draws: int = 10_000
) -> Expectation:
    """Average `function(draw(key))` over independent draws.

    >>> result = monte_carlo(jax.random.key(0), lambda x: x**2, jax.random.normal)
    >>> bool(abs(result.mean - 1) < 4 * result.standard_error)
    True
    """
    if whole_number("draws", draws, 2) > 2**32:
        raise ValueError(f"draws is {draws}, and one key gives at most 2**32. Use several keys.")
    program = Program(_at_random, function, draw)
    args = (typed_key(key),)
    return _average(program, lambda index: index.astype(np.uint32), args, draws, None, None)


def _weighted(program: Any, item: tuple[PyTree, Array], arrays: PyTree) -> PyTree:
    params, weight = item
    return jax.tree.map(lambda x: jnp.where(weight > 0, weight * x, 0), program(params, arrays))


def expectation(
    function: Callable[..., PyTree], fit: Fit, *args: Any, normalize: bool = True
) -> Expectation:
    """Average `function(params, *args)` over a fit's draws, with their weights if they have any.

    The draws' values are never held at once, so the result may be as large as the data. The
    standard error allows for autocorrelation by batch means.

    With `normalize=False` this is plain importance sampling: the mean of weight × function, which
    estimates ∫ function × density and is unbiased if the weights were not smoothed.

    >>> fit = Fit({"mu": np.array([[1.0, 2.0, 3.0, 6.0]])})
    >>> float(expectation(lambda p, x: p["mu"] * x, fit, 2.0).mean)
    6.0
    """
    if not isinstance(fit, Fit):
        raise TypeError(f"expectation needs a Fit, but it got {type(fit).__name__}.")
    program, arrays = bind(function, args)
    chains, length = jax.tree.leaves(fit.draws)[0].shape[:2]
    draws = batches.pooled(fit.draws)
    check_inputs(program, take(draws, 0), arrays)
    weights = None if fit.log_weights is None else normalise(fit.log_weights)
    if not normalize:
        if fit.method != "importance" or fit.log_weights is None:
            raise ValueError(f"normalize=False needs a fit by importance, not by {fit.method}.")
        # The weights' scale may be beyond float32, so it is put back on the host.
        peak = fit.log_weights.max()
        draws = draws, np.exp(fit.log_weights.ravel() - peak).astype(float_dtype())
        program, weights = Program(_weighted, program), None
    if fit.method in _INDEPENDENT:
        groups = None
    elif fit.method == "smc":
        groups = chains
    else:
        groups = fit.superchains or chains * min(length, -(-32 // chains))
    result = _average(
        program, lambda i: take(draws, i), (arrays,), chains * length, weights, groups
    )
    return result if normalize else jax.tree.map(lambda x: x * np.exp(peak), result)
