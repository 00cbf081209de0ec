"""What the recent steps of some chains say: which have arrived, and whether they agree."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxbayes.adaptation.contract import Window
from jaxbayes.adaptation.geometry import Rows, whitened
from jaxbayes.adaptation.metric import Metric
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
    """For each chain and step: the density has by then reached the level of the best chains."""
    xp, length = namespace(*window.seen), window.recorded.sum()
    values, (level, margin) = precise(window.seen.logdensity), typical_level(window)
    arrived = xp.cumsum((values >= level - margin) & window.recorded, 1) > 0
    return arrived & (arrived.sum(1, keepdims=True) >= xp.minimum(_LEAST_STEPS, length))


def typical_level(window: Window) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """The log-density of the best chains, and how far from it a draw of theirs could be.

    That margin is several times the sd of a Gaussian's log-density, plus that of these chains'.
    """
    xp, values, length = namespace(*window.seen), window.seen.logdensity, window.recorded.sum()
    values, recent = precise(values), window.last(xp.maximum(_LEAST_STEPS, length // 3))
    levels = mean(values, recent)
    spreads = mean((values - levels[:, None]) ** 2, recent) ** 0.5
    best = xp.argsort(-levels)[: max(1, len(values) // 4)]
    margin = 10 + 3 * window.seen.point.shape[-1] ** 0.5 + 4 * spreads[best].mean()
    return levels[best].mean(), margin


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


def deficits(seen: History, metrics: Metric, lagging: Bool[Array, " chains"]) -> np.ndarray:
    """For each lagging chain that has stopped climbing, how much less mass is around it, at least.

    The log of a region's mass is its mean log-density plus its entropy. In any linear coordinates
    the entropy is at most that of independent normals with the draws' sds, and at least that of
    ones with the inverse of the gradients' (Stam's inequality). So a lagging chain's upper bound
    is set against the others' lower bound, each under its own metric, where they are tight.
    """
    (chains, length, _), found = seen.point.shape, np.zeros(len(lagging))
    if lagging.all() or (third := length // 3) < _LEAST_STEPS or seen.gradient is None:
        return found
    values = precise(seen.logdensity)
    level, before = values[:, -third:].mean(1), values[:, -2 * third : -third].mean(1)

    def log_mass(chain: int, bound: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> float:
        own = take(seen, (slice(chain, chain + 1), slice(-2 * third, None)))
        metric = take(metrics, chain)
        white = whitened(metric, rows(own, np.ones((1, 2 * third), bool)))
        sds = bound(
            white.mean_square(white.draws) ** 0.5, white.mean_square(white.gradients) ** -0.5
        )
        return level[chain] + metric.log_determinant() + np.log(sds).sum()

    def upper(spread: np.ndarray, flatness: np.ndarray) -> np.ndarray:
        """A chain that has not moved says nothing of the mass, and is of no use where it is."""
        return np.where(spread > 0, np.maximum(spread, flatness), 0)

    leaders = np.flatnonzero(~lagging)[:MOST_OWN_METRICS].tolist()
    least = np.median([log_mass(chain, np.fmin) for chain in leaders])
    has_stopped = level - before < 0.2 * (np.median(level[~lagging]) - level)
    for chain in np.arange(chains)[lagging & has_stopped].tolist():
        found[chain] = least - log_mass(chain, upper)
    return np.nan_to_num(found, posinf=np.inf)
