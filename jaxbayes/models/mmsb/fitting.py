"""From links to groups."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxbayes.core.backend import float_dtype
from jaxbayes.core.keys import host_generator
from jaxbayes.core.storage import PathLike
from jaxbayes.models.common import labels, running
from jaxbayes.models.mmsb.network import MOST_GROUPS, Form, Network, build, index_pairs
from jaxbayes.models.mmsb.result import Fit
from jaxbayes.models.mmsb.start import start
from jaxbayes.models.mmsb.sweep import State, gibbs
from jaxbayes.results.problems import Problem, warn
from jaxbayes.target.inputs import whole_number


def fit(
    key: jax.Array,
    edges: Any,
    num_groups: int = 12,
    directed: bool = False,
    held_out: Any = None,
    *,
    nodes: Any = None,
    assortative: bool = False,
    degree_corrected: bool | None = None,
    link: str = "poisson",
    alpha: float | None = None,
    sweeps: int = 1000,
    chains: int = 1,
    warmup: int | None = None,
    draws: int | None = None,
    progress: bool | None = None,
    checkpoint: PathLike | None = None,
) -> Fit:
    """Find overlapping groups in a network.

    Args:
        edges: Pairs of ids. Self-links are dropped, and a repeated link counts once.
        held_out: Pairs to treat as unobserved, whether or not they are also in `edges`.
        nodes: Further ids, for nodes that have no link.
        assortative: Share one rate among all pairs of different groups.
        degree_corrected: Give each node its own propensity to link, so that groups do not
            merely sort nodes by degree. It is on by default, and needs the Poisson link.
        link: `"poisson"`, whose cost follows the links, or `"bernoulli"`, the original model,
            whose cost follows the pairs.
        alpha: The Dirichlet prior of a node's memberships; by default 1 / `num_groups`.
        sweeps: Passes over the network, warm-up included.
        chains: Link probabilities pool all chains. Memberships and blocks come from the chain
            of highest likelihood, and `agreement` says how well the others match it.
        warmup: Sweeps before the first draw; by default a third of them.
        draws: Draws stored for each chain, evenly spaced; by default up to 200, or 512 MB.
        progress, checkpoint: As in `jaxbayes.sample`.

    >>> cliques = [(a, b) for team in ("abcdef", "uvwxyz") for a in team for b in team]
    >>> groups = fit(jax.random.key(0), cliques, num_groups=2, sweeps=200)
    >>> groups.link_probability([("a", "b"), ("a", "z")]).round().tolist()
    [1.0, 0.0]
    """
    form = _form(directed, assortative, degree_corrected, link)
    names, links, hidden = index_pairs(edges, held_out, nodes, form.directed)
    data = build(len(names), links, hidden, _alpha(alpha, num_groups), form)
    chains, generator = whole_number("chains", chains), host_generator(key)
    size = chains * (len(names) + num_groups) * (num_groups + 2) * float_dtype().itemsize
    plan = running.plan(sweeps, warmup, draws, share=1 / 3, most=200, draw_bytes=size)
    run, problems = running.run_sweeps(
        key,
        gibbs(),
        [start(generator, len(names), links, num_groups, form) for _ in range(chains)],
        _keep,
        data=data,
        progress=progress,
        checkpoint=checkpoint,
        label="MMSB",
        settings=dataclasses.asdict(form),
        **plan,
    )
    kept, log_likelihood = jax.tree.map(_writable, run.draws), run.stats["log_likelihood"]
    best = int(log_likelihood.mean(1).argmax())
    agreement = _relabel(kept["memberships"], kept["blocks"], best)
    problems += _problems(log_likelihood)
    warn(problems)
    return Fit(names, links, form.directed, form.link, kept, log_likelihood, agreement, problems)


def prepare(
    key: jax.Array,
    edges: Any,
    *,
    num_groups: int = 12,
    directed: bool = False,
    held_out: Any = None,
    nodes: Any = None,
    assortative: bool = False,
    degree_corrected: bool | None = None,
    link: str = "poisson",
    alpha: float | None = None,
) -> tuple[Network, dict[str, np.ndarray]]:
    """The data and a start, for running `gibbs` under `jaxbayes.sample`. The options are `fit`'s.

    The position holds `memberships` (a row for each sorted id) and `blocks`, and if it is
    degree-corrected, `degrees` and `degree_shape`.
    """
    form = _form(directed, assortative, degree_corrected, link)
    names, links, hidden = index_pairs(edges, held_out, nodes, form.directed)
    data = build(len(names), links, hidden, _alpha(alpha, num_groups), form)
    return data, start(host_generator(key), len(names), links, num_groups, form)


def _form(directed: bool, assortative: bool, degree_corrected: bool | None, link: str) -> Form:
    if link not in ("poisson", "bernoulli"):
        raise ValueError(f'link must be "poisson" or "bernoulli", but it is {link!r}.')
    if degree_corrected and link == "bernoulli":
        raise ValueError('Degrees could take a probability above 1, so they need link="poisson".')
    corrected = link == "poisson" if degree_corrected is None else bool(degree_corrected)
    return Form(bool(directed), bool(assortative), corrected, link)


def _alpha(alpha: Any, num_groups: int) -> np.ndarray:
    default = 1 / whole_number("num_groups", num_groups)
    if num_groups > MOST_GROUPS:
        raise ValueError(f"num_groups is {num_groups}, and the limit is {MOST_GROUPS}.")
    if np.ndim(alpha):
        raise ValueError(f"alpha must be one number, but its shape is {np.shape(alpha)}.")
    value = running.positive_number("alpha", default if alpha is None else alpha, 1e-4, 1e3)
    return value.astype(float_dtype())


def _keep(state: State) -> dict[str, jax.Array]:
    return state.position


def _writable(array: np.ndarray) -> np.ndarray:
    return np.require(array, requirements="W")


def _relabel(memberships: np.ndarray, blocks: np.ndarray, best: int) -> np.ndarray | None:
    """Give all draws the best chain's labels, in order of size, and say how the chains agree."""

    def apply(chain: int, orders: np.ndarray) -> None:
        for draw, order in enumerate(orders):
            memberships[chain, draw] = labels.reorder(memberships[chain, draw], order)
            blocks[chain, draw] = blocks[chain, draw][np.ix_(order, order)]

    chains, draws = memberships.shape[:2]
    for chain in range(chains):
        apply(chain, labels.align(memberships[chain].__getitem__, draws))
    means = memberships.mean(1)
    reference = means[best][:, np.argsort(-means[best].sum(0), kind="stable")]
    matches = [labels.match(reference, mean) for mean in means]
    for chain, (order, _) in enumerate(matches):
        apply(chain, np.tile(order, (draws, 1)))
    others = [cosines for chain, (_, cosines) in enumerate(matches) if chain != best]
    return np.mean(others, 0) if others else None


def _problems(log_likelihood: np.ndarray) -> Iterator[Problem]:
    if not np.isfinite(log_likelihood).all():
        raise FloatingPointError(
            'The sampler overflowed. Call jax.config.update("jax_enable_x64", True) first.'
        )
    if (quarter := log_likelihood.shape[1] // 4) < 4:
        return
    early, late = log_likelihood[:, :quarter], log_likelihood[:, -quarter:]
    rise = (late.mean(1) - early.mean(1)).max()
    if rise > max(5 * late.std(1).mean(), 0.01 * abs(late.mean())):
        yield Problem(
            "unsettled",
            f"The log-likelihood rose by {rise / abs(late.mean()):.1%} between early and late "
            "draws, so the groups were still forming. Raise sweeps.",
        )
