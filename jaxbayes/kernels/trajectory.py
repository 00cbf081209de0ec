"""A NUTS trajectory as a state machine: `begin`, then `turn`, `leapfrog` and `merge`.

The sampler is multinomial NUTS (Hoffman and Gelman 2014; Betancourt 2017) in whitened coordinates.
`run` nests the pieces in loops, which is cheapest for one chain. `tick` strings them together
around exactly one gradient, so that under `vmap` no chain waits for another's longer tree. Given
the same `Noise`, both make the same draw.

The layout suits XLA's CPU code, where each value that a loop computes and carries is a kernel that
takes some 20 ms to compile. So a choice between states is a branch that only copies, and what
follows from the carry is a property. Vectors are not stacked, since a fused concatenation branches
at every element. Coin flips are made a step early and carried, since XLA would otherwise copy their
arithmetic into every kernel that uses them.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Float, Int, UInt32

from jaxbayes.adaptation.tuning import Tuning
from jaxbayes.core.noise import GOLDEN, Stream
from jaxbayes.core.trees import Array, row, select, set_row, varying_like

T = TypeVar("T")
ValueAndGradient = Callable[[Array], tuple[Array, Array]]

DIVERGENCE = 1000.0
"""The energy error that counts as a divergence."""
JITTER = 0.2
"""Each draw scales the step size by up to this share. That breaks resonance with a well
whitened posterior, and frees a chain from a stiff region sooner."""
_NO_U_TURN = np.int32(-1)


class Noise(NamedTuple):
    """All the randomness of one draw."""

    momentum: Float[Array, " size"]
    seed: UInt32[Array, "2"]
    """Two random uint32 words, from which the draw's coin flips follow."""


class Draw(NamedTuple):
    """A point that the chain may move to."""

    point: Float[Array, " size"]
    gradient: Float[Array, " size"]
    logdensity: Float[Array, ""]
    energy: Float[Array, ""]


class IntegratorState(NamedTuple):
    """One end of the trajectory."""

    point: Float[Array, " size"]
    logdensity_grad: Float[Array, " size"]
    """The whitened gradient."""
    momentum: Float[Array, " size"]
    """Pointing outwards."""
    momentum_sum: Float[Array, " size"]
    """The sum of the momenta from the start to here. The start's counts on one side only."""


class Checkpoints(NamedTuple):
    """A row for the first leaf of every unfinished subtree; row 0 is the whole trajectory's."""

    momentum: Float[Array, "depth size"]
    momentum_before: Float[Array, "depth size"]
    momentum_sum_before: Float[Array, "depth size"]


class Tree(NamedTuple):
    """The trajectory so far, and the subtree that is being added to it.

    To grow it backwards in time, `turn` mirrors it, so that it always grows to the right.
    """

    rightmost_state: IntegratorState
    leftmost_state: IntegratorState
    proposal: Draw
    subtree_proposal: Draw
    """The subtree's choice."""
    log_weight: Float[Array, ""]
    subtree_log_weight: Float[Array, ""]
    size: Int[Array, ""]
    """Leapfrog steps before this subtree, which takes size + 1 more."""
    added: Int[Array, ""]
    checkpoints: Checkpoints
    acceptance: Float[Array, ""]
    """Summed over leaves."""
    u_turn: Int[Array, ""]
    """The checkpoint of the smallest part that the last leaf made double back, or −1."""
    leaf_log_weight: Float[Array, ""]
    start_energy: Float[Array, ""]
    step_size: Float[Array, ""]
    seed: UInt32[Array, "2"]
    coin: Float[Array, ""]
    """A uniform for the next choice: of a direction, of a leaf, or of the subtree."""

    @property
    def diverging(self) -> Bool[Array, ""]:
        return self.leaf_log_weight < -DIVERGENCE

    @property
    def failed(self) -> Bool[Array, ""]:
        """The subtree has made a U-turn or diverged, and must be discarded."""
        return (self.u_turn > 0) | self.diverging

    @property
    def stopped(self) -> Bool[Array, ""]:
        """The subtree has failed, or the trajectory as a whole has made a U-turn."""
        return (self.u_turn >= 0) | self.diverging


@jax.jit
def _uniform(seed: UInt32[Array, "2"], counter: Int[Array, ""]) -> Float[Array, ""]:
    """A few integer operations, where Threefry would triple a tick."""
    stream = Stream(*(lax.index_in_dim(seed, word, keepdims=False) for word in range(2)))
    bits = stream.bits_at(lax.mul(lax.convert_element_type(counter, np.uint32), GOLDEN))
    top = lax.convert_element_type(lax.shift_right_logical(bits, np.uint32(8)), np.float32)
    return lax.mul(top, np.float32(2**-24))


def no_checkpoints(point: Array, tuning: Tuning) -> Checkpoints:
    """Room for them. No row is read before it is written, so one serves many trajectories."""
    rows = lax.full(((tuning.policy.max_depth or 0) + 1, len(point)), 0, point.dtype)
    return Checkpoints(rows, rows, rows)


def begin(draw: Draw, noise: Noise, tuning: Tuning, checkpoints: Checkpoints) -> Tree:
    """A trajectory of one point."""
    momentum, zero, none = noise.momentum, np.zeros((), draw.point.dtype), np.zeros((), np.int32)
    draw = draw._replace(energy=_kinetic(momentum) - draw.logdensity)
    right = IntegratorState(draw.point, tuning.metric.whiten(draw.gradient), momentum, momentum)
    jitter = 1 - JITTER + 2 * JITTER * _uniform(noise.seed, none)
    tree = Tree(
        rightmost_state=right,
        leftmost_state=right._replace(
            momentum=lax.neg(momentum), momentum_sum=np.zeros(momentum.shape, zero.dtype)
        ),
        proposal=draw,
        subtree_proposal=draw,
        log_weight=zero,
        subtree_log_weight=zero,
        size=none,
        added=none,
        checkpoints=checkpoints,
        acceptance=zero,
        u_turn=_NO_U_TURN,
        leaf_log_weight=zero,
        start_energy=draw.energy,
        step_size=tuning.step_size * jitter,
        seed=noise.seed,
        coin=np.float32(0.5),  # Forwards, since the momentum's sign is random already.
    )
    return varying_like(tree, draw, noise)


def _kinetic(momentum: Array) -> Array:
    return 0.5 * lax.reduce_sum(lax.mul(momentum, momentum), [0])


def _either(condition: Array, yes: T, no: T) -> T:
    """`select`, as a branch."""
    return lax.cond(condition, lambda yes, _: yes, lambda _, no: no, yes, no)


def turn(tree: Tree) -> Tree:
    """Start a subtree, at an end picked by a fair coin."""
    right, left = _either(
        tree.coin < 0.5,
        (tree.leftmost_state, tree.rightmost_state),
        (tree.rightmost_state, tree.leftmost_state),
    )
    checkpoints = tree.checkpoints._replace(
        momentum=set_row(tree.checkpoints.momentum, 0, lax.neg(left.momentum)),
        momentum_sum_before=set_row(tree.checkpoints.momentum_sum_before, 0, left.momentum_sum),
    )
    empty = np.asarray(-np.inf, tree.log_weight.dtype)
    # The first leaf is always taken, whatever the coin.
    return tree._replace(
        rightmost_state=right,
        leftmost_state=left,
        subtree_log_weight=varying_like(empty, tree.size),
        checkpoints=checkpoints,
    )


def _turned(left: Checkpoints, right: Checkpoints, last: IntegratorState) -> Array:
    """Whether a subtree doubles back, given the starts of its halves and its last leaf.

    As in Stan, each half with the nearest leaf of the other is tested too. Without that, a subtree
    about one period long is missed, which is common once a posterior is well whitened.
    """
    spans = [
        (left.momentum_sum_before, last.momentum_sum, left.momentum, last.momentum),
        (
            left.momentum_sum_before,
            right.momentum_sum_before + right.momentum,
            left.momentum,
            right.momentum,
        ),
        (
            right.momentum_sum_before - right.momentum_before,
            last.momentum_sum,
            right.momentum_before,
            last.momentum,
        ),
    ]
    terms = []
    for before, after, *momenta in spans:
        total = lax.sub(after, before)
        terms += [lax.mul(total, momentum) for momentum in momenta]
    zeros = [np.zeros((), last.momentum_sum.dtype)] * len(terms)
    sums = lax.reduce(terms, zeros, lambda a, b: list(map(lax.add, a, b)), [0])  # in one pass
    return functools.reduce(lax.min, sums) < 0


def leapfrog(
    tree: Tree, tuning: Tuning, value_and_gradient: ValueAndGradient, *, batched: bool = False
) -> Tree:
    """Add one leaf to the subtree: the only place where the gradient is taken."""
    half, before = 0.5 * tree.step_size, tree.rightmost_state
    momentum = before.momentum + half * before.logdensity_grad
    point = before.point + tree.step_size * tuning.metric.spread(momentum)
    logdensity, gradient = value_and_gradient(point)
    logdensity_grad = tuning.metric.whiten(gradient)
    momentum = momentum + half * logdensity_grad
    right = IntegratorState(point, logdensity_grad, momentum, before.momentum_sum + momentum)
    energy = _kinetic(momentum) - logdensity

    # A NaN or infinite density, or a NaN gradient, gets no weight and ends the trajectory.
    log_weight = tree.start_energy - energy
    log_weight = lax.select(log_weight < np.inf, log_weight, np.asarray(-np.inf, energy.dtype))
    total = _log_add(tree.subtree_log_weight, log_weight)
    take = _below(tree.coin, log_weight - total)

    # Leaf i closes one balanced subtree for each trailing 1 bit of i. Storing each leaf at the
    # slot that its number of 1 bits names leaves those subtrees' first leaves just below it.
    added = tree.added + 1
    leaf = tree.size + added
    slot, lowest = lax.population_count(leaf), lax.population_count(lax.bitwise_and(leaf, leaf + 1))
    start = Checkpoints(momentum, before.momentum, before.momentum_sum)
    checkpoints = jax.tree.map(lambda rows, new: set_row(rows, slot, new), tree.checkpoints, start)
    if batched:  # Checking every slot costs less than a loop that all chains must share.
        slots = np.arange(len(checkpoints.momentum) - 1, dtype=np.int32)
        lefts, rights = (
            Checkpoints(*(rows[part] for rows in checkpoints)) for part in np.s_[:-1, 1:]
        )
        turns = jax.vmap(_turned, (0, 0, None))(lefts, rights, right)
        innermost = jnp.where(turns & (slots >= lowest) & (slots < slot), slots, _NO_U_TURN).max()
    else:

        def check(index: Array, innermost: Array) -> Array:
            first, second = (
                Checkpoints(*(row(rows, at) for rows in checkpoints)) for at in (index, index + 1)
            )
            return lax.select(_turned(first, second, right), index, innermost)

        innermost = lax.fori_loop(lowest, slot, check, varying_like(_NO_U_TURN, slot))
    return tree._replace(
        rightmost_state=right,
        subtree_proposal=_either(
            take, Draw(point, gradient, logdensity, energy), tree.subtree_proposal
        ),
        subtree_log_weight=total,
        added=added,
        checkpoints=checkpoints,
        acceptance=tree.acceptance + lax.exp(lax.min(log_weight, np.zeros((), energy.dtype))),
        u_turn=innermost,
        leaf_log_weight=log_weight,
        coin=_uniform(tree.seed, leaf),
    )


def _below(coin: Array, log_chance: Array) -> Array:
    return lax.lt(lax.convert_element_type(coin, log_chance.dtype), lax.exp(log_chance))


def _log_add(a: Array, b: Array) -> Array:
    """log(exp(a) + exp(b)). It is NaN if both are -inf, which only a discarded subtree sees."""
    return lax.max(a, b) + lax.log(1 + lax.exp(-lax.abs(a - b)))


def subtree_done(tree: Tree) -> Array:
    """Whether the subtree is full, or has failed."""
    return (tree.added > tree.size) | tree.failed


def merge(tree: Tree) -> Tree:
    """Join a finished subtree, favouring its candidate, or discard one that failed."""
    take = _below(tree.coin, tree.subtree_log_weight - tree.log_weight)
    size = tree.size + tree.added
    return tree._replace(
        proposal=_either(take & ~tree.failed, tree.subtree_proposal, tree.proposal),
        log_weight=_log_add(tree.log_weight, tree.subtree_log_weight),
        size=size,
        added=varying_like(np.zeros((), np.int32), size),
        coin=_uniform(tree.seed, lax.neg(size)),
    )


def done(tree: Tree, tuning: Tuning) -> Array:
    """Whether a merged trajectory has ended."""
    return tree.stopped | ((tree.size + 1) >> tuning.length > 0)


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
