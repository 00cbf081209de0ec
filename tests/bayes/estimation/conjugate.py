"""Models whose posterior, predictive and evidence have closed forms."""

import jax.numpy as jnp
import numpy as np
from jax.scipy import stats as jstats
from jax.scipy.special import gammaln
from scipy import special, stats

import jaxbayes as jb

SHAPE, RATE = 3.0, 2.0


def _regression_prior(p):
    variance = jstats.gamma.logpdf(1 / p["variance"], SHAPE, scale=1 / RATE)
    variance -= 2 * jnp.log(p["variance"])
    return variance + jstats.norm.logpdf(p["beta"], 0, jnp.sqrt(p["variance"])).sum()


class Regression:
    """y ~ N(xβ, v), β ~ N(0, v), v ~ InverseGamma(SHAPE, RATE)."""

    model = jb.Model(
        _regression_prior,
        lambda p, d: jstats.norm.logpdf(d["y"], d["x"] @ p["beta"], jnp.sqrt(p["variance"])),
        {"variance": jb.positive},
    )

    def __init__(self, data):
        self.data, x, y = data, data["x"], data["y"]
        self.init = {"beta": np.zeros(x.shape[1]), "variance": 1.0}
        self.covariance = np.linalg.inv(np.eye(x.shape[1]) + x.T @ x)
        self.mean = self.covariance @ x.T @ y
        self.shape, self.rate = SHAPE + len(y) / 2, RATE + y @ (y - x @ self.mean) / 2
        scale = RATE / SHAPE * (np.eye(len(y)) + x @ x.T)
        self.log_evidence = stats.multivariate_t(0 * y, scale, 2 * SHAPE).logpdf(y)

    @classmethod
    def simulated(cls, rows=30, columns=3):
        rng = np.random.default_rng(0)
        x = rng.normal(size=(rows, columns)) + rng.normal(size=(rows, 1))
        return cls({"x": x, "y": x @ rng.normal(size=columns) + rng.normal(size=rows)})

    def fit(self, seed=0):
        rng = np.random.default_rng(seed)
        variance = self.rate / rng.gamma(self.shape, size=(4, 1000))
        noise = rng.multivariate_normal(0 * self.mean, self.covariance, (4, 1000))
        draws = {"beta": self.mean + np.sqrt(variance)[..., None] * noise, "variance": variance}
        return jb.Fit({k: v.astype(np.float32) for k, v in draws.items()})

    def log_predictive(self, x, y):
        spread = self.rate / self.shape * (1 + np.sum(x @ self.covariance * x, -1))
        return stats.t.logpdf(y, 2 * self.shape, x @ self.mean, np.sqrt(spread))


def _counts_prior(p):
    shares = gammaln(8.0) + jnp.log(p["shares"]).sum()
    return jstats.gamma.logpdf(p["rate"], 2).sum() + jstats.beta.logpdf(p["p"], 2, 2).sum() + shares


def _counts_likelihood(p, d):
    counts = jstats.poisson.logpmf(d["counts"], p["rate"])
    flips = jstats.bernoulli.logpmf(d["flips"], p["p"])
    return jnp.concatenate([counts, flips, jnp.log(p["shares"])[d["labels"]]])


class Counts:
    """Skewed and constrained: gamma rates, beta probabilities and one Dirichlet of four shares."""

    model = jb.Model(
        _counts_prior,
        _counts_likelihood,
        {"rate": jb.positive, "p": jb.unit_interval, "shares": jb.simplex},
    )

    def __init__(self, rates, probabilities):
        rng = np.random.default_rng(0)
        self.data = {
            "counts": rng.poisson(2, rates),
            "flips": rng.integers(2, size=probabilities),
            "labels": np.array([0, 0, 0, 1, 2, 0]),
        }
        self.init = {"rate": np.ones(rates), "p": np.full(probabilities, 0.5), "shares": [0.25] * 4}
        self.concentration = 2 + np.bincount(self.data["labels"], minlength=4)
        labels = special.gammaln(self.concentration).sum() + special.gammaln([8, 14]) @ [1, -1]
        counts = stats.nbinom.logpmf(self.data["counts"], 2, 0.5).sum()
        self.log_evidence = counts + probabilities * np.log(0.5) + labels

    def fit(self, seed=0):
        rng, counts, flips = np.random.default_rng(seed), self.data["counts"], self.data["flips"]
        draws = {
            "rate": rng.gamma(2 + counts, 0.5, (4, 1000, len(counts))),
            "p": rng.beta(2 + flips, 3 - flips, (4, 1000, len(flips))),
            "shares": rng.dirichlet(self.concentration, (4, 1000)),
        }
        return jb.Fit({k: v.astype(np.float32) for k, v in draws.items()})
