"""Convergence diagnostics of Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021).

These are vectorised over parameters and need only NumPy. arviz-stats, which the tests hold them
to, loops over parameters in Python and takes longer to import than a small model takes to sample.
Arrays have shape (chains, draws, parameters); a parameter that never varies gets NaN.
"""

import functools
import os
from concurrent.futures import ThreadPoolExecutor
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

_BLOCK = 2**16  # values worked on at once: they stay in cache, and memory is bounded
_NONSTATIONARY = 0.2 / 400  # nested R-hat's τ: a fifth of a mean's variance at the least good ESS


class Convergence(NamedTuple):
    """One value a parameter."""

    rhat: np.ndarray
    ess_bulk: np.ndarray
    ess_tail: np.ndarray


def blocks(draws: np.ndarray) -> list[np.ndarray]:
    """Views of `draws` with a few parameters each."""
    width = max(1, _BLOCK // max(1, draws.shape[0] * draws.shape[1]))
    return [draws[..., start : start + width] for start in range(0, draws.shape[-1] or 1, width)]


def convergence(draws: np.ndarray, *, superchains: int | None = None) -> Convergence:
    """Rank-normalised split R-hat, and bulk and tail ESS.

    With `superchains`, R-hat is the nested one of Margossian et al. (2024), for many short chains:
    consecutive chains form groups that shared a start.
    """
    pieces = blocks(draws)
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:  # NumPy lets go of the GIL.
        each = pool.map if len(pieces) > 2 else map
        parts = list(each(lambda block: _convergence(_by_parameter(block), superchains), pieces))
    return Convergence(*(np.concatenate(column) for column in zip(*parts, strict=True)))


def ess_mean(draws: np.ndarray, superchains: int | None = None) -> np.ndarray:
    """The effective sample size of each parameter's mean.

    Chains that shared a start may share an error, so with `superchains` it is at most what the
    spread of the groups' means implies.
    """
    sizes = np.concatenate([_ess(_split(_by_parameter(block))) for block in blocks(draws)])
    if superchains is None:
        return sizes
    means = draws.mean(1, dtype=float).reshape(superchains, len(draws) // superchains, -1)
    with np.errstate(all="ignore"):
        # The chains' own means give a steady floor, under which the few groups fall by chance.
        error = np.fmax(means.mean(1).var(0, ddof=1), means.var(1, ddof=1).mean(0) / len(means[0]))
        return np.minimum(sizes, superchains * draws.var((0, 1), dtype=float) / error)


def groupings(chains: int) -> list[int]:
    """The numbers of groups with a shared start that would serve nested R-hat, the best first."""
    options = [k for k in range(4, 33) if chains % k == 0 and chains // k >= 16]
    return sorted(options, key=lambda k: abs(k - 12))


def nested_limit(draws: np.ndarray, superchains: int, chance: float) -> np.ndarray:
    """For each parameter, the nested R-hat that a converged run passes with this `chance`.

    Margossian et al. take √(1 + 1/M + τ) for one draw from each of M chains in a group. 1/M is the
    variance that a group's mean keeps once converged, and τ is the tolerance for what its start
    leaves. Here the chains' means give that variance for any length, and a quantile of the F
    distribution allows for the few groups.
    """
    chains, length, count = draws.shape
    if not count:
        return np.empty(0)
    # The draws that a long run is screened on, with clipping in place of the costly ranks.
    values = _by_parameter(draws[:, :: max(1, min(chains * length // 2**15, length // 16))])
    few = values[..., :: -(-values.shape[-1] // 4)].reshape(count, -1)
    low, median, high = np.quantile(few, [0.005, 0.5, 0.995], 1)[..., None, None]
    values, shares = values.clip(low, high) - median, []
    with np.errstate(all="ignore"):
        for each in (values, abs(values)):
            groups = each.reshape(count, superchains, chains // superchains, -1)
            between = groups.mean(-1).var(-1, ddof=1).mean(-1)
            shares.append(between / groups.reshape(count, superchains, -1).var(-1).mean(-1))
    share = np.nan_to_num(np.fmax(*shares), nan=1) * superchains / chains
    margin = _f_quantile(1 - chance / 2, superchains - 1, chains - superchains)
    return np.sqrt(1 + margin * share + _NONSTATIONARY)


def _f_quantile(level: float, above: int, below: int) -> float:
    """By Paulson's approximation, since SciPy's functions are slow to import."""
    z, a, b = NormalDist().inv_cdf(level), 2 / (9 * above), 2 / (9 * below)
    root = z * (a * (1 - b) ** 2 + b * (1 - a) ** 2 - a * b * z**2) ** 0.5
    return (((1 - a) * (1 - b) + root) / ((1 - b) ** 2 - b * z**2)) ** 3


def bfmi(energy: np.ndarray, momenta: int | None = None) -> np.ndarray:
    """Each chain's energy Bayesian fraction of missing information, from (chains, draws).

    NaN, which a part of a mixture reports where it did not run, is passed over. Thinned energies
    hide the jump from one step to the next, so pass the number of `momenta`: drawing them anew
    changes the energy by a variance of exactly that.
    """
    energy, ran = energy.astype(np.float64), ~np.isnan(energy)
    with np.errstate(all="ignore"):
        centred = np.where(
            ran, energy - np.nansum(energy, -1, keepdims=True) / ran.sum(-1, keepdims=True), 0
        )
        pairs = ran[:, 1:] & ran[:, :-1]
        jumps = np.sum(np.diff(centred) ** 2, -1, where=pairs) / pairs.sum(-1)
        jumps = np.fmin(jumps, momenta or np.inf)
        return jumps * (ran.sum(-1) - 1) / np.sum(centred**2, -1)


def _by_parameter(draws: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(np.moveaxis(draws, -1, 0), np.float64)


def _split(values: np.ndarray) -> np.ndarray:
    half = values.shape[-1] // 2
    return np.concatenate([values[..., :half], values[..., values.shape[-1] - half :]], 1)


def _convergence(values: np.ndarray, superchains: int | None) -> Convergence:
    if values.shape[-1] < 4 or not len(values):
        return Convergence(*np.full((3, len(values)), np.nan))
    with np.errstate(all="ignore"):
        halves = _split(values)
        ordered = np.sort(values.reshape(len(values), -1))
        low, high = (_quantile(ordered, level)[:, None, None] for level in (0.05, 0.95))
        median = _quantile(ordered, 0.5)[:, None, None]
        scores = [_normal_scores(halves), _normal_scores(abs(halves - median))]
        if superchains is None:
            rhat = np.fmax(*map(_rhat, scores))
        else:
            rhat = np.fmax(*(_nested_rhat(score, superchains) for score in scores))
        tail = np.fmin(*(_ess((halves <= edge).astype(np.float32)) for edge in (low, high)))
        return Convergence(rhat, _ess(scores[0]), tail)


def _quantile(ordered: np.ndarray, level: float) -> np.ndarray:
    index, fraction = divmod(level * (ordered.shape[1] - 1), 1)
    below, above = ordered[:, int(index)], ordered[:, int(index) + 1]
    return below + fraction * (above - below)


@functools.lru_cache(maxsize=2)
def _score_table(count: int) -> np.ndarray:
    """The normal score of every whole and half rank, from 1 to `count`."""
    levels = (np.arange(2, count + 2) / 2 - 0.375) / (count + 0.25)
    if count > 100_000:  # Only now is SciPy worth its import.
        from scipy.special import ndtri

        lower = ndtri(levels)
    else:
        lower = np.array(list(map(NormalDist().inv_cdf, levels.tolist())))
    return np.concatenate([lower, -lower[-2::-1]]).astype(np.float32)


def _normal_scores(values: np.ndarray) -> np.ndarray:
    flat = values.reshape(len(values), -1)
    count = flat.shape[1]
    order = (np.argsort(flat) + count * np.arange(len(flat))[:, None]).ravel()
    ordered, table = flat.ravel().take(order), _score_table(count)
    by_rank = np.tile(table[::2], len(flat))
    # Tied values share the mean of the first and the last place in their run.
    same = np.zeros(len(order) + 1, bool)
    np.equal(ordered[1:], ordered[:-1], out=same[1:-1])
    same[::count] = False
    first, last = np.flatnonzero(same[1:] != same[:-1]).reshape(-1, 2).T
    by_rank[same[1:] | same[:-1]] = np.repeat(table[first % count + last % count], last - first + 1)
    scores = np.empty(len(order), np.float32)
    scores[order] = by_rank
    return scores.reshape(values.shape)


def _rhat(values: np.ndarray) -> np.ndarray:
    length = values.shape[-1]
    within = values.var(-1, ddof=1).mean(-1, dtype=float)
    between = values.mean(-1).var(-1, ddof=1, dtype=float)
    return np.where(np.ptp(values, (1, 2)) > 0, np.sqrt(between / within + 1 - 1 / length), np.nan)


def _nested_rhat(halves: np.ndarray, superchains: int) -> np.ndarray:
    whole = np.concatenate(np.split(halves, 2, 1), -1)
    groups = whole.reshape(len(whole), superchains, -1, whole.shape[-1])
    means = groups.mean(-1)
    within = (means.var(-1, ddof=1) + groups.var(-1, ddof=1).mean(-1)).mean(-1)
    nested = np.sqrt(1 + means.mean(-1).var(-1, ddof=1) / within)
    return np.where(np.ptp(halves, (1, 2)) > 0, nested, np.nan)


def _autocovariance(centred: np.ndarray, lags: int) -> np.ndarray:
    """Averaged over chains, at the first `lags` lags. A few cost less without a transform."""
    count, chains, length = centred.shape
    if lags < length:
        gaps = np.zeros((count, chains, lags), centred.dtype)  # so that no lag spans two chains
        flat = np.concatenate([centred, gaps], -1).reshape(count, -1)
        sums = [np.vecdot(flat[:, lag : lag - lags], flat[:, :-lags]) for lag in range(lags)]
        return np.stack(sums, 1).astype(float) / (chains * length)
    padded = 1 << (2 * length - 1).bit_length()
    spectrum = np.fft.rfft(centred, padded)
    power = (spectrum.real**2 + spectrum.imag**2).mean(1)
    return np.fft.irfft(power.astype(float), padded)[:, :length] / length


def _ess(values: np.ndarray, lags: int = 17) -> np.ndarray:
    """Geyer's initial monotone sequence estimator, over all chains.

    The sequence mostly ends within `lags` lags. Where it does not, all are computed.
    """
    count, chains, length = values.shape
    if length < 2 or not count:
        return np.full(count, np.nan)
    # One long float32 sum would lose digits.
    lags = min(lags, length) if chains * length <= _BLOCK else length
    with np.errstate(all="ignore"):
        means = values.mean(-1, keepdims=True)
        covariance = _autocovariance(values - means, lags)
        variance = covariance[:, :1] + means.var(1, ddof=1)
        correlation = 1 - (covariance[:, :1] * length / (length - 1) - covariance) / variance
        correlation[:, 0] = 1
        pairs = max(1, (lags - 1) // 2)
        even = correlation[:, 0 : 2 * pairs : 2]
        sums = even + correlation[:, 1 : 2 * pairs : 2]
        kept = np.logical_and.accumulate(sums > 0, 1)
        unfinished = kept[:, -1] & (lags < length)
        kept[:, -1] = False
        total = np.where(kept, np.minimum.accumulate(sums, 1), 0).sum(1)
        # The first even lag left out lowers the variance of the estimate for antithetic chains.
        rest = np.maximum(even[np.arange(count), kept.sum(1)], 0)
        time = np.maximum(2 * total - 1 + rest, 1 / np.log10(chains * length))
        ess = np.where(np.ptp(values, (1, 2)) > 0, chains * length / time, np.nan)
    if unfinished.any():
        ess[unfinished] = _ess(values[unfinished], length)
    return ess
