"""What the recent steps of some chains say: which have arrived, and whether they agree."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxbayes.adaptation.contract import Window
from jaxbayes.adaptation.geometry import Rows
from jaxbayes.adaptation.tuning import MOST_OWN_METRICS
from jaxbayes.core.trees import Array, namespace, take

_MOST_ROWS = 4000  # many chains give more rows than any metric needs
_LEAST_STEPS = 3  # from which a chain's level and spread are taken


class History(NamedTuple):
    """What a kernel's state held after each recent step."""

    point: Float[Array, "chains length size"]
    gradient: Float[Array, "chains length size"] | None
    logdensity: Float[Array, "chains length"]
    step_size: Float[Array, "chains length"]


def precise(values: Array) -> Array:
    """In float64 on the host, where that costs little."""
    return np.asarray(values, float) if namespace(values) is np else values


def mean(values: Array, used: Array) -> Array:
    """Over the last axis, of the used values. NumPy's own `where=` takes several times as long."""
    return namespace(values, used).where(used, values, 0).sum(-1) / used.sum(-1)


def median(values: Float[Array, " chains"], used: Bool[Array, " chains"]) -> Float[Array, ""]:
    """Likewise."""
    xp, count = namespace(values, used), used.sum()
    ordered = xp.sort(xp.where(used, values, np.inf))
    return (ordered[(count - 1) // 2] + ordered[count // 2]) / 2


def arrivals(window: Window) -> Bool[Array, "chains length"]:
    """For each chain and step: the density has by then reached the level of the best chains.

    The margin is several times the sd of a Gaussian's log-density, plus that of these chains'.
    """
    xp, values, length = namespace(*window.seen), window.seen.logdensity, window.recorded.sum()
    values, recent = precise(values), window.last(xp.maximum(_LEAST_STEPS, length // 3))
    levels = mean(values, recent)
    spreads = mean((values - levels[:, None]) ** 2, recent) ** 0.5
    best = xp.argsort(-levels)[: max(1, len(values) // 4)]
    margin = 10 + 3 * window.seen.point.shape[-1] ** 0.5 + 4 * spreads[best].mean()
    arrived = xp.cumsum((values >= levels[best].mean() - margin) & window.recorded, 1) > 0
    return arrived & (arrived.sum(1, keepdims=True) >= xp.minimum(_LEAST_STEPS, length))


def rows(seen: History, used: Bool[Array, "chains length"], *, pooled: bool = False) -> Rows:
    """The used rows, each centred on its own chain, so that distance between modes is not width.

    If `pooled`, only the draws, centred on their common mean.
    """
    xp, (chains, length) = namespace(*seen), used.shape
    apart = -(-chains * length // max(_MOST_ROWS, MOST_OWN_METRICS * length))
    used, (point, gradient) = used[::apart], take(seen[:2], slice(None, None, apart))
    if pooled:
        used, point, gradient = used.reshape(1, -1), point.reshape(1, used.size, -1), None
    counts = used.sum(1)

    def centred(values: Array) -> Array:
        if xp is np:
            chosen, some = precise(values[used]), counts[counts > 0]
            means = np.add.reduceat(chosen, some.cumsum() - some) / some[:, None]
            return chosen - np.repeat(means, some, 0)
        mask = used[..., None]
        means = xp.where(mask, values, 0).sum(1, keepdims=True) / counts[:, None, None]
        return xp.where(mask, values - means, 0).reshape(-1, values.shape[-1])

    counted = np.ones(counts.sum(), bool) if xp is np else used.ravel()
    return Rows(centred(point), None if gradient is None else centred(gradient), counted)


def stationary(seen: History) -> bool:
    """Whether the halves of all chains agree, in the density and in every coordinate."""
    half, apart = seen.point.shape[1] // 2, 1 + len(seen.point) // 256
    for values in (seen.logdensity[..., None], seen.point[::apart]):
        halves = np.concatenate([values[:, :half], values[:, -half:]])
        between = halves.mean(1, dtype=float).var(0, ddof=1)
        if not (between <= 0.5 * halves.var(1, dtype=float, ddof=1).mean(0)).all():
            return False
    return True


def stranded(seen: History, lagging: Bool[Array, " chains"]) -> Bool[Array, " chains"]:
    """The lagging chains that have stopped climbing, in a region of negligible mass.

    Low density alone is not enough, since a wide mode can hold much mass. A chain's log mass is
    about its mean log-density plus its entropy, and the margin allows for the entropy's error.
    """
    third, size = seen.point.shape[1] // 3, seen.point.shape[2]
    if not lagging.any() or lagging.all() or third < _LEAST_STEPS:
        return np.zeros_like(lagging)
    values = precise(seen.logdensity)
    level, before = values[:, -third:].mean(1), values[:, -2 * third : -third].mean(1)
    mass = level + np.log(seen.point[:, -2 * third :].std(1, dtype=float)).sum(-1)
    gap = np.median(level[~lagging]) - level
    return lagging & (mass < np.median(mass[~lagging]) - 20 - size) & (level - before < 0.2 * gap)
