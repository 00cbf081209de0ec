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
from jaxbayes.target.trees import Array, namespace

ValueAndGradient = Callable[[Array], tuple[Array, Array]]
T = TypeVar("T")

DIVERGENCE = 1000.0
"""The energy error that counts as a divergence."""
JITTER = 0.2
"""Each draw scales the step size by up to this share. That breaks resonance with a well
whitened posterior, and frees a chain from a stiff region sooner."""
_REVERSE = np.array([[1], [-1], [1], [1]])


class Noise(NamedTuple):
    """All the randomness of one draw."""

    momentum: Array
    seed: Array
    """Two random uint32 words, from which the draw's coin flips follow."""


class Draw(NamedTuple):
    """A point that the chain may move to. One vector is one select, which compiles faster."""

    packed: Array

    @classmethod
    def of(cls, point: Array, gradient: Array, logdensity: Array, energy: Array) -> "Draw":
        parts = [point, gradient, logdensity[..., None], energy[..., None]]
        return cls(namespace(*parts).concatenate(parts, -1))

    @property
    def point(self) -> Array:
        return self.packed[..., : self.packed.shape[-1] // 2 - 1]

    @property
    def gradient(self) -> Array:
        return self.packed[..., self.packed.shape[-1] // 2 - 1 : -2]

    @property
    def logdensity(self) -> Array:
        return self.packed[..., -2]

    @property
    def energy(self) -> Array:
        return self.packed[..., -1]


class Tree(NamedTuple):
    """The trajectory so far, and the subtree that is being added at its front."""

    front: Array
    """(4, d): the whitened distance from the start in steps ("travel"), the momentum pointing
    outwards, the point, and the whitened gradient."""
    back: Array
    chosen: Draw
    candidate: Draw
    """The subtree's choice."""
    log_weight: Array
    subtree_log_weight: Array
    size: Array
    """Leapfrog steps before this subtree, which takes size + 1 more."""
    added: Array
    starts: Array
    """(max depth + 1, 4, d): travel and momentum at the first leaf of every unfinished subtree,
    and at the leaf before it. The whole trajectory counts as the outermost of these."""
    acceptance: Array
    """Summed over leaves."""
    turned: Array
    """The trajectory as a whole has made a U-turn."""
    failed: Array
    """The subtree has made a U-turn or diverged, and must be discarded."""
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
    gradient, logdensity = draw.gradient, draw.logdensity
    energy = 0.5 * (momentum * momentum).sum() - logdensity
    draw = Draw.of(point, gradient, logdensity, energy)
    front = jnp.stack([jnp.zeros_like(point), momentum, point, tuning.metric.whiten(gradient)])
    jitter = 1 + JITTER * (2 * _uniform(noise.seed, 0, dtype) - 1)
    return Tree(
        front=front,
        back=front * _REVERSE.astype(dtype),
        chosen=draw,
        candidate=draw,
        log_weight=zero,
        subtree_log_weight=zero,
        size=none,
        added=none,
        starts=jnp.zeros(((tuning.policy.max_depth or 0) + 1, 4, len(point)), dtype),
        acceptance=zero,
        turned=np.False_,
        failed=np.False_,
        diverging=np.False_,
        start_energy=energy,
        step_size=tuning.step_size * jitter,
        seed=noise.seed,
    )


def turn(tree: Tree) -> Tree:
    """Start a subtree, at an end picked by a fair coin."""
    flip = _uniform(tree.seed, 3 * tree.size + 1, tree.log_weight.dtype) < 0.5
    front, back = select(flip, (tree.back, tree.front), (tree.front, tree.back))
    empty = np.asarray(-np.inf, tree.log_weight.dtype)
    starts = lax.dynamic_update_slice(
        tree.starts, (back * _REVERSE.astype(back.dtype))[None], (0, 0, 0)
    )
    return tree._replace(front=front, back=back, subtree_log_weight=empty, starts=starts)


def _turned(left: Array, right: Array, last: Array) -> Array:
    """Whether a subtree doubles back, given its halves' rows of `starts` and its last leaf's.

    As in Stan, each half with the nearest leaf of the other is tested too. Without that, a subtree
    about one period long is missed, which is common once a posterior is well whitened.
    """
    begins = jnp.stack([left[:2], left[:2], right[2:]])
    ends = jnp.stack([last[:2], right[:2], last[:2]])
    # Travel plus half of each end's momentum is the sum of the momenta from end to end.
    total = ends[:, 0] - begins[:, 0] + 0.5 * (begins[:, 1] + ends[:, 1])
    return lax.min((total * begins[:, 1]).sum(-1), (total * ends[:, 1]).sum(-1)).min() < 0


def leapfrog(
    tree: Tree, tuning: Tuning, value_and_gradient: ValueAndGradient, *, batched: bool = False
) -> Tree:
    """Add one leaf to the subtree: the only place where the gradient is taken."""
    half = 0.5 * tree.step_size
    travel, momentum, point, slope = tree.front
    momentum = momentum + half * slope
    travel = travel + momentum
    point = point + tree.step_size * tuning.metric.spread(momentum)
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
    leaf = tree.size + 1 + tree.added
    slot, lowest = lax.population_count(leaf), lax.population_count(leaf & (leaf + 1))
    front = jnp.stack([travel, momentum, point, slope])
    last = lax.concatenate([front[:2], tree.front[:2]], 0)
    starts = lax.dynamic_update_index_in_dim(
        tree.starts, last, slot, 0, allow_negative_indices=False
    )
    if batched:  # Checking every slot costs less than a loop that all chains must share.
        slots = np.arange(len(starts) - 1, dtype=np.int32)
        turns = jax.vmap(_turned, (0, 0, None))(starts[:-1], starts[1:], last)
        innermost = jnp.where(turns & (slots >= lowest) & (slots < slot), slots, -1).max()
    else:

        def check(index: Array, innermost: Array) -> Array:
            left, right = lax.dynamic_slice_in_dim(starts, index, 2, allow_negative_indices=False)
            return lax.select(_turned(left, right, last), index, innermost)

        innermost = lax.fori_loop(lowest, slot, check, np.int32(-1))
    diverging = log_weight < -DIVERGENCE
    return tree._replace(
        front=front,
        candidate=select(take, Draw.of(point, gradient, logdensity, energy), tree.candidate),
        subtree_log_weight=total,
        added=tree.added + 1,
        starts=starts,
        acceptance=tree.acceptance + lax.exp(lax.min(log_weight, np.zeros((), energy.dtype))),
        turned=innermost == 0,
        failed=(innermost > 0) | diverging,
        diverging=diverging,
    )


def _log_add(a: Array, b: Array) -> Array:
    """log(exp(a) + exp(b)). It is NaN if both are -inf, which only a discarded subtree sees."""
    return lax.max(a, b) + lax.log(1 + lax.exp(-lax.abs(a - b)))


def subtree_done(tree: Tree) -> Array:
    """Whether the subtree is full, or has failed."""
    return (tree.added > tree.size) | tree.failed


def merge(tree: Tree) -> Tree:
    """Join a finished subtree, favouring its candidate, or discard one that failed."""
    uniform = _uniform(tree.seed, 3 * tree.size + 3, tree.log_weight.dtype)
    take = uniform < lax.exp(tree.subtree_log_weight - tree.log_weight)
    return tree._replace(
        chosen=select(take & ~tree.failed, tree.candidate, tree.chosen),
        log_weight=_log_add(tree.log_weight, tree.subtree_log_weight),
        size=tree.size + tree.added,
        added=np.zeros((), np.int32),
    )


def done(tree: Tree, tuning: Tuning) -> Array:
    """Whether a merged trajectory has ended."""
    return tree.turned | tree.failed | ((tree.size + 1) >> tuning.length > 0)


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
