"""The sweep of the mixed-membership blockmodel, as a kernel.

Each node has memberships π ~ Dirichlet(α). With m = π[p] · blocks · π[q], the chance of a link is

    bernoulli:  m,  where blocks[k, l] ~ Uniform(0, 1)
    poisson:    1 − exp(−degrees[p] degrees[q] m),  where blocks[k, l] ~ Gamma(shape, rate)

The first is Airoldi et al.'s. The second says that a link is one or more Poisson events, so a
non-link has no latent variable at all (Zhou 2015). The rate is learned, apart for the diagonal
and for the rest; degrees are Gamma(s, s) with s learned, or all 1.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import gammaln, xlogy

from jaxbayes.core.noise import Stream, stream
from jaxbayes.kernels import Kernel
from jaxbayes.models.common.blocks import data_of, names_in, restrict, whole_of
from jaxbayes.models.mmsb import events, nodes
from jaxbayes.models.mmsb.network import ABSENT, HIDDEN, LINKED, Form, Network

WITHIN_SHAPE, BETWEEN_SHAPE = 1.0, 0.5
DEGREE_SHAPE_SPREAD = 1.5
"""The prior sd of log s."""
_NEAR_ONE = 1 - 2e-6


class State(NamedTuple):
    position: Any


class Info(NamedTuple):
    log_likelihood: Array
    """Of the observed pairs, at the position where the sweep began."""
    acceptance: Array
    """The share of nodes whose memberships moved."""


class _Cells:
    """The block matrix's free parameters, and their prior."""

    def __init__(self, form: Form, blocks: Array) -> None:
        self.index = form.cells(len(blocks))
        self.first = np.unique(self.index, return_index=True)[1]
        self.between = (np.arange(len(self.first)) >= len(blocks)).astype(np.int32)
        self.shapes = np.where(self.between, BETWEEN_SHAPE, WITHIN_SHAPE).astype(blocks.dtype)
        self.rate_shapes = (1 + np.bincount(self.between, self.shapes, 2)).astype(blocks.dtype)
        self.values = blocks.ravel()[self.first]

    def pool(self, matrix: Array) -> Array:
        sums = jax.ops.segment_sum(matrix.ravel(), self.index.ravel(), len(self.first))
        return sums.astype(self.values.dtype)

    def rate_rates(self, density: Array) -> Array:
        """Each class's rate has the prior Gamma(1, density), and the conditional Gamma(·, this)."""
        return density + jax.ops.segment_sum(self.values, self.between, 2)


def _degrees(position: dict[str, Array], form: Form) -> Array:
    memberships = position["memberships"]
    return position.get("degrees", jnp.ones((len(memberships), form.sides), memberships.dtype))


def _rates(position: dict[str, Array], data: Network) -> Array:
    """Each listed pair's m, times its degrees."""
    memberships, degrees = position["memberships"], _degrees(position, data.form)
    sent = jnp.matmul(memberships * degrees[:, :1], position["blocks"], precision="highest")
    received = memberships * degrees[:, -1:]
    return lax.map(
        lambda pair: (sent[pair[0]] * received[pair[1]]).sum(),
        (data.sources, data.targets),
        batch_size=min(len(data.status), 2**16),
    )


def _exposure(memberships: Array, degrees: Array, form: Form) -> Array:
    """The sum over all pairs of the factor of each block's rate."""
    sent, received = memberships * degrees[:, :1], memberships * degrees[:, -1:]
    own = jnp.matmul(sent.T, received, precision="highest")
    return jnp.maximum(jnp.outer(sent.sum(0), received.sum(0)) - own, 0) * (form.sides / 2)


def _log_likelihood(position: dict[str, Array], data: Network, rates: Array) -> Array:
    linked, tiny = data.status == LINKED, jnp.finfo(rates.dtype).tiny
    if data.form.link == "bernoulli":
        chances = jnp.where(linked, rates, jnp.where(data.status == HIDDEN, 1, 1 - rates))
        return jnp.log(jnp.maximum(chances, tiny)).sum()
    exposure = _exposure(position["memberships"], _degrees(position, data.form), data.form)
    links = jnp.where(linked, jnp.log(-jnp.expm1(-jnp.maximum(rates, tiny))), 0)
    return (links + rates * (data.status != ABSENT)).sum() - (exposure * position["blocks"]).sum()


def _log_degree_prior(log_shape: Array, gap: Array, count: int) -> Array:
    """The terms in s of log p(degrees, log s), given the mean of d − 1 − log d."""
    shape = jnp.exp(log_shape)
    stirling = (log_shape - np.log(2 * np.pi).item()) / 2 - 1 / (12 * shape) + 1 / (360 * shape**3)
    each = jnp.where(shape > 8, stirling, shape * log_shape - shape - gammaln(shape))
    return count * (each - shape * gap) - (log_shape / DEGREE_SHAPE_SPREAD) ** 2 / 2


def _draw_degree_shape(noise: Stream, shape: Array, degrees: Array) -> Array:
    gap, steps = (degrees - 1 - jnp.log(degrees)).mean(), 8

    def metropolis(old: Array, variates: tuple[Array, Array]) -> tuple[Array, None]:
        both = jnp.stack([old + 3 * variates[0] / degrees.size**0.5, old])
        density = _log_degree_prior(both, gap, degrees.size)
        return jnp.where(density[0] - density[1] > -variates[1], both[0], old), None

    variates = (
        noise.fork(0).normal((steps,), gap.dtype),
        noise.fork(1).exponential((steps,), gap.dtype),
    )
    return jnp.exp(lax.scan(metropolis, jnp.log(shape), variates)[0])


def _gammas(noise: Stream, *shapes: Any) -> list[Array]:
    """Logs of gamma draws for several arrays at once, since each call is a loop to compile."""
    flat = noise.log_gamma(jnp.concatenate([shape.ravel() for shape in shapes]))
    parts = jnp.split(flat, np.cumsum([shape.size for shape in shapes[:-1]]))
    return [part.reshape(shape.shape) for part, shape in zip(parts, shapes, strict=True)]


def _variates(noise: Stream, concentration: Array, log_gammas: Array) -> nodes.Variates:
    gammas = jnp.exp(log_gammas - log_gammas.max(1, keepdims=True))
    return nodes.Variates(concentration, gammas, noise.exponential((len(gammas),), gammas.dtype))


def _poisson_sweep(
    noise: Stream, position: dict[str, Array], data: Network, rates: Array
) -> tuple[dict[str, Array], Array]:
    form, memberships, blocks = data.form, position["memberships"], position["blocks"]
    cells, degrees = _Cells(form, blocks), _degrees(position, form)
    # A hidden pair's events are imputed, which leaves its link unobserved.
    counts = events.poisson_counts(
        noise.fork(0), rates * (data.status != ABSENT), data.status == LINKED
    )
    tally = events.assign(noise.fork(1), data.sources, data.targets, counts, memberships, blocks)
    concentration = data.alpha + tally.by_node
    shapes = [concentration, cells.shapes + cells.pool(tally.by_block), cells.rate_shapes]
    if form.degree_corrected:
        shape = _draw_degree_shape(noise.fork(2), position["degree_shape"], degrees)
        ends = jnp.zeros(degrees.shape, jnp.int32).at[data.sources, 0].add(counts)
        shapes.append(shape + ends.at[data.targets, -1].add(counts))
    logs = _gammas(noise.fork(3), *shapes)
    memberships, degrees, accepted = nodes.poisson_pass(
        _variates(noise.fork(4), concentration, logs[0]),
        memberships,
        degrees,
        blocks,
        (shape, jnp.exp(logs[3])) if form.degree_corrected else None,
        form.assortative,
    )
    prior_rates = (jnp.exp(logs[2]) / cells.rate_rates(data.density))[cells.between]
    values = jnp.exp(logs[1]) / (prior_rates + cells.pool(_exposure(memberships, degrees, form)))
    moved = {"memberships": memberships, "blocks": jnp.maximum(values, 1e-25)[cells.index]}
    if form.degree_corrected:
        moved |= {"degrees": degrees, "degree_shape": shape}
    return moved, accepted


def _bernoulli_sweep(
    noise: Stream, position: dict[str, Array], data: Network, _: Array
) -> tuple[dict[str, Array], Array]:
    memberships, blocks = position["memberships"], position["blocks"]
    cells, pairs = _Cells(data.form, blocks), (data.sources, data.targets)
    linked, absent = ((data.status == status).astype(jnp.int32) for status in (LINKED, ABSENT))
    links = events.assign(noise.fork(0), *pairs, linked, memberships, blocks)
    # Non-links' groups are summed out here: as counts, they would pin the memberships in place.
    concentration = data.alpha + links.by_node
    variates = _variates(noise.fork(1), concentration, noise.fork(2).log_gamma(concentration))
    marks = jnp.zeros((len(memberships),) * 2, bool).at[pairs].set(absent > 0)
    sides = [marks, marks.T] if data.form.directed else [marks | marks.T]
    memberships, accepted = nodes.bernoulli_pass(variates, memberships, sides, blocks)
    gaps = events.assign(noise.fork(3), *pairs, absent, memberships, 1 - blocks)
    yes, no = _gammas(noise.fork(4), *(1 + cells.pool(x.by_block) for x in (links, gaps)))
    blocks = jnp.minimum(jax.nn.sigmoid(yes - no), _NEAR_ONE)[cells.index]
    return {"memberships": memberships, "blocks": blocks}, accepted


@dataclass(frozen=True)
class Gibbs(Kernel):
    def init(self, logdensity: Any, position: Any) -> State:
        needed = {"memberships", "blocks"}
        if data_of(logdensity, Network, "mmsb").form.degree_corrected:
            needed |= {"degrees", "degree_shape"}
        if not needed <= set(names_in(logdensity, position)):
            raise ValueError(f"mmsb.gibbs() moves {sorted(needed)} together, so give it them all.")
        return State(position)

    def step(self, key: Array, logdensity: Any, state: State) -> tuple[State, Info]:
        data, whole = data_of(logdensity, Network, "mmsb"), whole_of(logdensity, state.position)
        rates = _rates(whole, data)
        sweep = _poisson_sweep if data.form.link == "poisson" else _bernoulli_sweep
        moved, accepted = sweep(stream(key), whole, data, rates)
        info = Info(_log_likelihood(whole, data, rates), accepted / len(whole["memberships"]))
        return State(restrict(logdensity, state.position, whole | moved)), info


def gibbs() -> Gibbs:
    """A kernel that redraws the memberships, the degrees and the block matrix. It is exact.

    It needs the data and the position that `prepare` returns.
    """
    return Gibbs()


def logdensity(position: dict[str, Array], data: Network) -> Array:
    """The log posterior density, up to a constant. Tied blocks count once."""
    position, data = jax.tree.map(jnp.asarray, (position, data))
    memberships = position["memberships"]
    value = _log_likelihood(position, data, _rates(position, data))
    value += xlogy(
        data.alpha - 1, jnp.maximum(memberships, jnp.finfo(memberships.dtype).tiny)
    ).sum()
    if data.form.link == "poisson":
        cells = _Cells(data.form, position["blocks"])
        value += xlogy(cells.shapes - 1, cells.values).sum()
        value -= (cells.rate_shapes * jnp.log(cells.rate_rates(data.density))).sum()
    if data.form.degree_corrected:
        degrees, log_shape = position["degrees"], jnp.log(position["degree_shape"])
        gap = (degrees - 1 - jnp.log(degrees)).mean()
        value += (
            _log_degree_prior(log_shape, gap, degrees.size) - jnp.log(degrees).sum() - log_shape
        )
    return value
