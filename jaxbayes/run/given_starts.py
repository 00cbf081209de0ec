"""The starts that a user gives: one point a chain, or a fit to take them from."""

import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxbayes.core import batches
from jaxbayes.core.trees import PyTree, count_of, named_leaves, stack, take
from jaxbayes.kernels.program import ChainProgram, Job
from jaxbayes.results.fit import Fit
from jaxbayes.run.starts import gradients
from jaxbayes.target.inputs import prepare_data, prepare_position


def _shapes(tree: PyTree, leading: int = 0) -> dict[str, tuple[int, ...]]:
    return {name: np.shape(leaf)[leading:] for name, leaf in named_leaves(tree).items()}


def _like_init(points: PyTree, job: Job) -> PyTree:
    leaves, wanted = named_leaves(points), _shapes(job.position)
    if _shapes(points, 1) != wanted or not all(np.ndim(leaf) for leaf in leaves.values()):
        raise ValueError(
            f"starts must hold one point a chain, so each shape of init, {wanted}, needs a leading "
            f"axis of {job.placement.chains}. It has {_shapes(points)}."
        )
    return jax.tree.unflatten(jax.tree.structure(job.position), [leaves[n] for n in wanted])


def _from_fit(fit: Fit, job: Job, words: list[int], groups: int) -> PyTree:
    """Random draws, by their weights. Chains of the fit take turns, to keep every mode it found."""
    draws = fit._parameters().require("starts").draws
    if _shapes(draws, 2) != _shapes(job.position):
        raise ValueError(
            f"starts is a fit of {_shapes(draws, 2)}, but init has {_shapes(job.position)}. "
            "Pass a fit of the same parameters."
        )
    shape = jax.tree.leaves(draws)[0].shape[:2]
    # Sorting by log weight plus Gumbel noise samples without replacement.
    scores = np.random.default_rng([*words, 1]).gumbel(size=shape)
    if fit.log_weights is None:
        scores = scores.argsort(1).argsort(1) - np.arange(shape[0])[:, None] / shape[0]
    else:
        scores += fit.log_weights
    scores[~np.isfinite(fit.stats.get("logdensity", scores))] = -np.inf
    points, chosen = _like_init(batches.pooled(draws), job), []
    order = np.argsort(-scores.ravel())[: max(1, np.isfinite(scores).sum())]
    for index in order[: 10 * groups + 100]:
        try:
            chosen.append(prepare_position(take(points, index), job.supports))
        except ValueError:  # Rounding can put a draw on the edge of its support.
            continue
        if len(chosen) == groups:
            break
    chosen = chosen or [take(points, order[0])]  # The caller then says what is wrong with it.
    each = job.placement.chains // groups
    return take(stack(chosen), np.repeat(np.arange(groups) % len(chosen), each))


def checked(starts: PyTree | Fit, job: Job, words: list[int], groups: int) -> PyTree:
    """A point for each chain, inside the supports. From a fit, `groups` runs of equal ones."""
    chains = job.placement.chains
    if isinstance(starts, Fit):
        starts = _from_fit(starts, job, words, groups)
    elif isinstance(starts, list) and starts and not isinstance(job.position, list):
        starts = [_named("starts", prepare_data, start, allow_nan=True) for start in starts]
        if others := [_shapes(x) for x in starts if _shapes(x) != _shapes(job.position)]:
            raise ValueError(f"starts holds {others[0]}, but init has {_shapes(job.position)}.")
        starts = stack(starts)
    points = _like_init(_named("starts", prepare_data, starts, allow_nan=True), job)
    if wrong := [len(leaf) for leaf in jax.tree.leaves(points) if len(leaf) != chains]:
        raise ValueError(
            f"starts holds {wrong[0]} points, but there are {chains} chains. Give one point a "
            f"chain, or pass chains={wrong[0]}."
        )
    points = jax.tree.map(np.asarray, points)
    return stack(
        [
            _named(f"the start of chain {c}", prepare_position, take(points, c), job.supports)
            for c in range(chains)
        ]
    )


def _named(what: str, prepare: Callable[..., PyTree], *args: Any, **options: Any) -> PyTree:
    """The checks of `init` and `data`, with errors that speak of `what` instead."""
    try:
        return prepare(*args, **options)
    except (TypeError, ValueError) as error:
        raise type(error)(re.sub(r"\b(init|data)\b(?!\")", what, str(error), count=1)) from None


def are_shared(points: PyTree, groups: int) -> bool:
    """Whether `groups` equal runs of chains each have one start, as nested R-hat assumes."""
    runs = [x.reshape(groups, len(x) // groups, x[0].size) for x in jax.tree.leaves(points)]
    return all((run == run[:, :1]).all() for run in runs)


def states(points: PyTree, program: ChainProgram) -> PyTree:
    """Each chain's first state. The density and its gradient must be finite there."""
    found = program.start(points)
    for chain in range(count_of(points)):
        value = program.evaluate(take(points, chain))
        steep = not all(np.isfinite(slope).all() for slope in gradients(take(found, chain)))
        if steep or not np.isfinite(value):
            fault = "has no finite gradient" if np.isfinite(value) else f"is {value}"
            raise ValueError(
                f"logdensity {fault} at the start of chain {chain}. Give starts where the density "
                "is positive and smooth, and declare every constraint in supports."
            )
    return found


def placeholders(chains: int, program: ChainProgram) -> PyTree:
    """States of the right shapes, for a run that takes its own from a fit."""
    return take(program.start(stack([program.job.position])), np.zeros(chains, int))
