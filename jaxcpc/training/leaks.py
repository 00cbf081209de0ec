"""Find out, before training, whether a context sees what it must predict.

Such a model reaches a high accuracy on pure noise. A prediction's gradient shows which inputs its
context sees, and drawing those inputs afresh shows which latents depend on them.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxcpc.models.cpc import CPC
from jaxcpc.training.identity import task
from jaxcpc.training.programs import compiled

ROUNDING = 1e-5
"""A smaller share of the largest effect is taken for rounding, as an FFT or Winograd leaves it."""
CHECKED = 4
"""How many predictions are checked. Evenly spaced, they cover an image's four directions."""
MOST_TRIALS = 1024
"""The longest window that is checked without gradients, by one forward pass a time step."""


def find_leaks(model: CPC, noise: np.ndarray, ahead: np.ndarray, *, timed: bool) -> list[str]:
    """The problems of a model, given two examples of noise and the `ahead` of its `Pairs`."""
    model = _awake(model)
    forward = compiled(task, model)
    _, keys, positives = jax.device_get(forward(noise))
    nearest = np.flatnonzero((ahead == ahead.min()) & (positives >= 0))
    chosen = np.unique(nearest[(2 * np.arange(CHECKED) + 1) * len(nearest) // (2 * CHECKED)])
    masks = _by_gradient(model, noise, chosen)
    if masks is None and timed and noise.shape[1] <= MOST_TRIALS:
        masks = _by_trial(forward, noise, chosen)
    if masks is None:
        return []
    other_example, reach, unbounded = False, [0], []
    for query, seen in zip(chosen, masks, strict=True):
        other_example |= seen[1].any()
        seen[1] = False
        changed = _changed(keys, forward(np.where(seen, noise[::-1], noise))[1])
        if timed:
            last = np.flatnonzero(changed).max(initial=-1)
            reach.append(last + 1 - positives[query])
            unbounded.append(last == len(changed) - 1)
        else:
            reach.append(int(changed[positives[query]]))
    problems = []
    if other_example:
        problems.append(
            "A context sees other examples of its batch, which tells it about its negatives, so "
            "the loss can fall without any learning. Replace batch norm by layer norm."
        )
    if max(reach) > model._overlaps_by_design():
        skip = int(ahead.min()) - 1 + max(reach)
        problems.append(
            "A context sees the input of a latent that it must predict, so even noise would seem "
            "predictable. " + _remedy(skip, timed=timed, unbounded=all(unbounded))
        )
    return problems


def _remedy(skip: int, *, timed: bool, unbounded: bool) -> str:
    if not timed:
        return "Let the encoder see one patch at a time, and the context no row below its own."
    if unbounded:
        return (
            "They share inputs up to the window's end, so no skip cures it. Make the context "
            "causal, and give the encoder a receptive field that is shorter than the window."
        )
    return (
        f"Pass skip={skip} to the Predictor, or let a latent see fewer inputs. "
        'Flax pads with "SAME" by default, which looks ahead.'
    )


def _awake(model: CPC) -> CPC:
    """A copy without all-zero weights, which would hide a path that training then opens."""
    generator, copy = np.random.default_rng(0), nnx.clone(model)

    def wake(weights: Array) -> Array:
        if np.asarray(weights).any():
            return weights
        return jnp.asarray(generator.normal(0, 0.1, weights.shape).astype(weights.dtype))

    nnx.update(copy, jax.tree.map(wake, nnx.state(copy, nnx.Param)))
    return copy


def _by_gradient(model: CPC, noise: np.ndarray, chosen: np.ndarray) -> list[np.ndarray] | None:
    """The inputs that each chosen prediction sees, or None if no gradient reaches them."""

    def gradient(model: CPC, inputs: Array, query: Array) -> Array:
        def projection(inputs: Array) -> Array:
            prediction = task(nnx.clone(model), inputs)[0][0, query]
            return jnp.sum(prediction * np.cos(np.arange(len(prediction), dtype=np.float32)))

        return jax.grad(projection)(inputs)

    program, inputs = compiled(gradient, model), noise.astype(np.float32)
    try:
        gradients = [np.asarray(program(inputs, np.int32(query))) for query in chosen]
    except (TypeError, ValueError, NotImplementedError):  # It takes word ids, or calls the host.
        return None
    # Channels may come in very different units.
    spread = inputs.std((0, 1), keepdims=True) if inputs.ndim > 2 else 1
    effects = [np.nan_to_num(abs(each) * spread) for each in gradients]
    return [each > ROUNDING * each.max() for each in effects] if np.any(effects) else None


def _by_trial(forward: Callable, noise: np.ndarray, chosen: np.ndarray) -> list[np.ndarray]:
    """The same, from changing one time step after another, and then the other example."""
    queries = np.asarray(forward(noise)[0])
    masks = [np.zeros(noise.shape, bool) for _ in chosen]
    for place in [*((0, time) for time in range(noise.shape[1])), (1,)]:
        inputs = noise.copy()
        inputs[place] = np.where(noise[place] == noise.max(), noise.min(), noise.max())
        for mask, changed in zip(masks, _changed(queries, forward(inputs)[0])[chosen], strict=True):
            mask[place] = changed
    return masks


def _changed(before: np.ndarray, after: Array) -> np.ndarray:
    """Which vectors of the first example differ."""
    return abs(np.asarray(after)[0] - before[0]).max(-1) > ROUNDING * abs(before[0]).max()
