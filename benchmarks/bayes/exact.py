"""Posteriors with exact answers, which need no data folder.

Most are linear and Gaussian given one scale, so quadrature over that scale gives their moments
and their evidence.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from scipy import special, stats

import jaxbayes as jb
from benchmarks.bayes.posteriors import Posterior, Tree, normal
from benchmarks.bayes.sampling import sources

SPACING = 0.01
SCALES = np.exp(np.arange(-9, 14, SPACING))
_FLAT = 1e12  # as a prior's standard deviation


class Integrated(NamedTuple):
    """The posterior weight of each of `SCALES`, and the coefficients' Gaussian given it."""

    weights: np.ndarray
    means: np.ndarray
    covariances: np.ndarray
    log_evidence: float

    def moments(self) -> tuple[list[Tree], Tree]:
        """The mean and the sd of each coefficient, and of the scale."""
        means = np.column_stack([self.means, SCALES])
        variances = np.column_stack([np.diagonal(self.covariances, 0, 1, 2), 0 * SCALES])
        mean = self.weights @ means
        sd = np.sqrt(self.weights @ (variances + (means - mean) ** 2))
        *coefficients, scale = ({"mean": m, "sd": s} for m, s in zip(mean, sd, strict=True))
        return coefficients, scale


def integrate(
    x: np.ndarray, y: np.ndarray, noise_sd: Any, prior_sd: Any, log_prior: np.ndarray
) -> Integrated:
    """Solve y ~ N(x b, noise_sd) and b ~ N(0, prior_sd), where `log_prior` is that of `SCALES`.

    Either sd may depend on the scale, by having a row for each.
    """
    noise_sd = np.broadcast_to(noise_sd, (len(SCALES), len(y)))
    prior_sd = np.broadcast_to(prior_sd, (len(SCALES), x.shape[1]))
    precisions = np.tensordot(noise_sd**-2, x[:, :, None] * x[:, None], 1)
    covariances = np.linalg.inv(precisions + np.eye(x.shape[1]) / prior_sd[:, None] ** 2)
    means = np.einsum("sij,sj->si", covariances, y / noise_sd**2 @ x)
    # p(y | scale) = p(y | b) p(b) / p(b | y) at any b, here the mean.
    log_joint = stats.norm.logpdf(y, means @ x.T, noise_sd).sum(1)
    log_joint += stats.norm.logpdf(means, 0, prior_sd).sum(1)
    log_joint += np.linalg.slogdet(2 * np.pi * covariances)[1] / 2
    log_joint += log_prior + np.log(SPACING * SCALES)
    return Integrated(special.softmax(log_joint), means, covariances, special.logsumexp(log_joint))


def _numbered(name: str, moments: list[Tree]) -> Tree:
    return {f"{name}[{i + 1}]": each for i, each in enumerate(moments)}


def _eight_schools() -> Posterior:
    posterior = sources.load("eight_schools", None)
    data, x = posterior.data, np.column_stack([np.ones(8), np.eye(8)])
    prior_sd = np.column_stack([np.full_like(SCALES, 5), *[SCALES] * 8])
    solved = integrate(x, data["y"], data["sigma"], prior_sd, stats.halfcauchy.logpdf(SCALES, 0, 5))
    (mu, *_), tau = solved.moments()
    theta = solved._replace(means=solved.means @ x.T, covariances=x @ solved.covariances @ x.T)
    reference = {"mu": mu, "tau": tau} | _numbered("theta", theta.moments()[0])
    return posterior._replace(reference=reference)


def _autoregression() -> Posterior:
    posterior = sources.load("autoregression", None)
    y, log_prior = posterior.data["y"], stats.halfcauchy.logpdf(SCALES, 0, 2.5)
    x = np.column_stack([np.ones_like(y), posterior.data["x"]])
    (alpha, *beta), sigma = integrate(x, y, SCALES[:, None], 10.0, log_prior).moments()
    return posterior._replace(reference={"alpha": alpha, "sigma": sigma} | _numbered("beta", beta))


def _flat_regression(name: str, log_prior: np.ndarray) -> Posterior:
    posterior = sources.load(name, None)
    x, y = posterior.data["x"], posterior.data["y"]
    beta, sigma = integrate(x, y, SCALES[:, None], _FLAT, log_prior).moments()
    return posterior._replace(reference={"sigma": sigma} | _numbered("beta", beta))


def _log_prior(p: Tree) -> jax.Array:
    log_sigma = jnp.log(p["sigma"])
    return normal(p["beta"], 0, 1000) + normal(log_sigma, 0, 1) - log_sigma


def _log_likelihood(p: Tree, data: Tree) -> jax.Array:
    return norm.logpdf(data["y"], data["x"] @ p["beta"], p["sigma"])


def solve_strong_signal(x: np.ndarray, y: np.ndarray) -> Integrated:
    """The model of `strong_signal`, on any rows."""
    return integrate(x, y, SCALES[:, None], 1000.0, stats.lognorm.logpdf(SCALES, 1))


def strong_signal() -> Posterior:
    """A regression whose signal is a thousand times its noise, so that TF32 products spoil it.

    Its density is a `Model` with normalised priors, which `loo` and `evidence` can use.
    """
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 3))
    data, supports = {"x": x, "y": rng.normal(x @ [900, -700, 400])}, {"sigma": jb.positive}
    beta, sigma = solve_strong_signal(**data).moments()
    model, init = (
        jb.Model(_log_prior, _log_likelihood, supports),
        {"beta": np.zeros(3), "sigma": 1.0},
    )
    return Posterior(
        model, init, supports, data, reference={"sigma": sigma} | _numbered("beta", beta)
    )


def _constrained() -> Posterior:
    """Two standard normal values in order, a Beta(2, 5) share and a Gamma(3) rate."""

    def logdensity(p: Tree, d: Tree) -> jax.Array:
        share = jnp.log(p["share"]) + 4 * jnp.log1p(-p["share"])
        return normal(p["pair"], 0, 1) + share + (d["shape"] - 1) * jnp.log(p["rate"]) - p["rate"]

    pair = [{"mean": sign / np.sqrt(np.pi), "sd": np.sqrt(1 - 1 / np.pi)} for sign in (-1, 1)]
    laws = {"share": stats.beta(2, 5), "rate": stats.gamma(3)}
    reference = {name: {"mean": law.mean(), "sd": law.std()} for name, law in laws.items()}
    return Posterior(
        logdensity,
        {"pair": np.array([-0.5, 0.5]), "share": 0.5, "rate": 1.0},
        {"pair": jb.ordered, "share": jb.unit_interval, "rate": jb.positive},
        {"shape": np.array(3.0)},
        reference=reference | _numbered("pair", pair),
    )


BUILDERS: dict[str, Callable[[], Posterior]] = {
    "eight_schools": _eight_schools,
    "autoregression": _autoregression,
    "kid_scores": lambda: _flat_regression("kid_scores", stats.halfcauchy.logpdf(SCALES, 0, 2.5)),
    "earnings": lambda: _flat_regression("earnings", 0 * SCALES),
    "ill_conditioned": lambda: sources.load("ill_conditioned", None),
    "strong_signal": strong_signal,
    "constrained": _constrained,
}
"""The first four are posteriordb's models, on simulated data."""
