"""A NUTS trajectory as a state machine: `begin`, then `turn`, `leapfrog` and `merge`.

The sampler is multinomial NUTS (Hoffman and Gelman 2014; Betancourt 2017) in whitened coordinates.
`run` nests the pieces in loops, which is cheapest for one chain. `tick` strings them together
around exactly one gradient, so that under `vmap` no chain waits for another's longer tree. Given
the same `Noise`, both make the same draw.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbayes.kernels.continuous import Tuning
from jaxbayes.target.trees import Array

ValueAndGradient = Callable[[Array], tuple[Array, Array]]
T = TypeVar("T")

DIVERGENCE = 1000.0
"""The energy error that counts as a divergence."""
JITTER = 0.2
"""Each draw scales the step size by up to this share. On a whitened Gaussian a fixed step can
make every trajectory a whole period long, so that no U-turn is ever seen."""


class Noise(NamedTuple):
    """All the randomness of one draw."""

    momentum: Array
    seed: Array
    """Two random uint32 words, from which the draw's coin flips follow."""


class Draw(NamedTuple):
    """A point that the chain may move to."""

    point: Array
    gradient: Array
    logdensity: Array
    energy: Array


class End(NamedTuple):
    """One end of the trajectory. Its momentum points outwards."""

    point: Array
    momentum: Array
    slope: Array
    """The whitened gradient."""
    travel: Array
    """The whitened distance from the start, in steps."""


class Tree(NamedTuple):
    """The trajectory so far, and the subtree that is being added at its front."""

    front: End
    back: End
    chosen: Draw
    candidate: Draw
    """The subtree's choice."""
    log_weight: Array
    subtree_log_weight: Array
    size: Array
    """Leapfrog steps before this subtree, which takes size + 1 more."""
    added: Array
    starts: Array
    """(max depth, 2, d): travel and momentum at the first leaf of every unfinished subtree."""
    acceptance: Array
    """Summed over leaves."""
    turned: Array
    diverging: Array
    start_energy: Array
    step_size: Array
    seed: Array


def select(condition: Array, yes: T, no: T) -> T:
    """`yes` or `no`, leaf by leaf."""
    return jax.tree.map(lambda a, b: a if a is b else lax.select(condition, a, b), yes, no)


def _uniform(seed: Array, counter: Array | int, dtype: np.dtype) -> Array:
    """A counter-based uniform: a few integer operations, where Threefry would triple a tick."""
    x = seed[0] + lax.convert_element_type(counter, np.uint32) * np.uint32(0x9E3779B9)
    for shift, multiplier in ((16, 0x21F0AAAD), (15, 0x735A2D97)):
        x = (x ^ (x >> np.uint32(shift))) * np.uint32(multiplier)
        x = x + seed[1] if shift == 16 else x ^ (x >> np.uint32(15))
    return (x >> np.uint32(8)).astype(dtype) * 2.0**-24


def begin(draw: Draw, noise: Noise, tuning: Tuning) -> Tree:
    """A trajectory of one point."""
    point, momentum, dtype = draw.point, noise.momentum, draw.point.dtype
    zero, none = np.zeros((), dtype), np.zeros((), np.int32)
    draw = draw._replace(energy=0.5 * (momentum * momentum).sum() - draw.logdensity)
    front = End(point, momentum, tuning.metric.whiten(draw.gradient), jnp.zeros_like(point))
    jitter = 1 + JITTER * (2 * _uniform(noise.seed, 0, dtype) - 1)
    return Tree(
        front=front,
        back=front._replace(momentum=-momentum),
        chosen=draw,
        candidate=draw,
        log_weight=zero,
        subtree_log_weight=zero,
        size=none,
        added=none,
        starts=jnp.zeros((tuning.policy.max_depth or 1, 2, len(point)), dtype),
        acceptance=zero,
        turned=np.False_,
        diverging=np.False_,
        start_energy=draw.energy,
        step_size=tuning.step_size * jitter,
        seed=noise.seed,
    )


def turn(tree: Tree) -> Tree:
    """Start a subtree, at an end picked by a fair coin."""
    flip = _uniform(tree.seed, 3 * tree.size + 1, tree.log_weight.dtype) < 0.5
    front, back = select(flip, (tree.back, tree.front), (tree.front, tree.back))
    empty = np.asarray(-np.inf, tree.log_weight.dtype)
    return tree._replace(front=front, back=back, subtree_log_weight=empty)


def _turned(travel: Array, first: Array, last: Array) -> Array:
    """Whether a stretch, `travel` long, doubles back at its first or last momentum."""
    # Adding half of each end makes this the sum of the stretch's momenta, as in Stan.
    total = travel + 0.5 * (first + last)
    return lax.min((total * first).sum(-1), (total * last).sum(-1)) < 0


def leapfrog(
    tree: Tree, tuning: Tuning, value_and_gradient: ValueAndGradient, *, batched: bool = False
) -> Tree:
    """Add one leaf to the subtree: the only place where the gradient is taken."""
    half = 0.5 * tree.step_size
    momentum = tree.front.momentum + half * tree.front.slope
    travel = tree.front.travel + momentum
    point = tree.front.point + tree.step_size * tuning.metric.spread(momentum)
    logdensity, gradient = value_and_gradient(point)
    slope = tuning.metric.whiten(gradient)
    momentum = momentum + half * slope
    energy = 0.5 * (momentum * momentum).sum() - logdensity

    # A NaN or infinite density, or a NaN gradient, gets no weight and ends the trajectory.
    log_weight = tree.start_energy - energy
    log_weight = lax.select(log_weight < np.inf, log_weight, np.asarray(-np.inf, energy.dtype))
    total = _log_add(tree.subtree_log_weight, log_weight)
    uniform = _uniform(tree.seed, 3 * (tree.size + tree.added) + 2, energy.dtype)
    take = uniform < lax.exp(log_weight - total)

    # Leaf i closes one balanced subtree for each trailing 1 bit of i. Storing each leaf at the
    # slot that its number of 1 bits names leaves those subtrees' first leaves just below it.
    slot = lax.population_count(tree.added)
    lowest = lax.population_count(tree.added & (tree.added + 1))
    starts = lax.dynamic_update_index_in_dim(
        tree.starts, jnp.stack([travel, momentum]), slot, 0, allow_negative_indices=False
    )
    if batched:  # Checking every slot costs less than a loop that all chains must share.
        slots = np.arange(len(starts), dtype=np.int32)
        turns = _turned(travel[None] - starts[:, 0], starts[:, 1], momentum[None])
        turned = (turns & (slots >= lowest) & (slots < slot)).any()
    else:

        def check(index: Array, turned: Array) -> Array:
            start = lax.dynamic_index_in_dim(starts, index, 0, False, allow_negative_indices=False)
            return turned | _turned(travel - start[0], start[1], momentum)

        turned = lax.fori_loop(lowest, slot, check, np.False_)
    return tree._replace(
        front=End(point, momentum, slope, travel),
        candidate=select(take, Draw(point, gradient, logdensity, energy), tree.candidate),
        subtree_log_weight=total,
        added=tree.added + 1,
        starts=starts,
        acceptance=tree.acceptance + lax.exp(lax.min(log_weight, np.zeros((), energy.dtype))),
        turned=turned,
        diverging=log_weight < -DIVERGENCE,
    )


def _log_add(a: Array, b: Array) -> Array:
    """log(exp(a) + exp(b)). It is NaN if both are -inf, which only a discarded subtree sees."""
    return lax.max(a, b) + lax.log(1 + lax.exp(-lax.abs(a - b)))


def subtree_done(tree: Tree) -> Array:
    """Whether the subtree is full, or has failed."""
    return (tree.added > tree.size) | tree.turned | tree.diverging


def merge(tree: Tree) -> Tree:
    """Join a finished subtree, favouring its candidate, or discard one that failed."""
    uniform = _uniform(tree.seed, 3 * tree.size + 3, tree.log_weight.dtype)
    take = uniform < lax.exp(tree.subtree_log_weight - tree.log_weight)
    front, back = tree.front, tree.back
    return tree._replace(
        chosen=select(take & ~(tree.turned | tree.diverging), tree.candidate, tree.chosen),
        log_weight=_log_add(tree.log_weight, tree.subtree_log_weight),
        size=tree.size + tree.added,
        added=np.zeros((), np.int32),
        turned=tree.turned | _turned(front.travel - back.travel, -back.momentum, front.momentum),
    )


def done(tree: Tree, tuning: Tuning) -> Array:
    """Whether a merged trajectory has ended."""
    return tree.turned | tree.diverging | ((tree.size + 1) >> tuning.length > 0)


def run(tree: Tree, tuning: Tuning, value_and_gradient: ValueAndGradient) -> Tree:
    """Grow a trajectory to its end."""

    def double(tree: Tree) -> Tree:
        return merge(
            lax.while_loop(
                lambda tree: ~subtree_done(tree),
                lambda tree: leapfrog(tree, tuning, value_and_gradient),
                turn(tree),
            )
        )

    return lax.while_loop(lambda tree: ~done(tree, tuning), double, tree)


def tick(tree: Tree, tuning: Tuning, value_and_gradient: ValueAndGradient) -> tuple[Tree, Array]:
    """Take one gradient, with no branch, and say whether the trajectory has ended."""
    tree = select(tree.added == 0, turn(tree), tree)
    tree = leapfrog(tree, tuning, value_and_gradient, batched=True)
    merging = subtree_done(tree)
    tree = select(merging, merge(tree), tree)
    return tree, merging & done(tree, tuning)
