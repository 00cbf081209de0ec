"""Stand-ins for posteriordb's data, of the same shapes and about the same geometry."""

import numpy as np
from scipy.signal import lfilter

from benchmarks.bayes.posteriors import Tree


def _eight_schools(rng: np.random.Generator) -> Tree:
    sigma = rng.uniform(9, 18, 8)
    return {"sigma": sigma, "y": rng.normal(rng.normal(7, 4, 8), sigma)}


def _autoregression(rng: np.random.Generator) -> Tree:
    return {"K": 5, "y": lfilter([1], [1, -0.7, -0.45, -0.1, 0.05, 0.3], rng.normal(0, 0.15, 200))}


def _diamonds(rng: np.random.Generator) -> Tree:
    scales = np.concatenate([[1.8], np.linspace(0.55, 0.1, 18), np.geomspace(0.03, 0.0025, 5)])
    x = rng.normal(0, scales, (5000, 24)) @ np.linalg.qr(rng.normal(size=(24, 24)))[0]
    y = rng.normal(7.8 + x @ rng.normal(size=24), 0.12)
    return {"X": np.column_stack([np.ones(5000), x]), "Y": y}


def _kid_scores(rng: np.random.Generator) -> Tree:
    school = (rng.uniform(size=434) < 0.8).astype(float)
    iq = rng.normal(92 + 10 * school, 14)
    score = rng.normal(-11 + 51 * school + iq - 0.5 * school * iq, 18)
    return {"mom_hs": school, "mom_iq": iq, "kid_score": score}


def _earnings(rng: np.random.Generator) -> Tree:
    height = rng.normal(67, 3.9, 1192)
    return {"height": height, "earn": rng.normal(-61_000 + 1260 * height, 19_000)}


def _mixture(rng: np.random.Generator) -> Tree:
    return {"y": rng.normal(np.where(rng.uniform(size=1000) < 0.6, -2.75, 2.75))}


def _garch(rng: np.random.Generator) -> Tree:
    y, variance = np.empty(200), 0.25
    for t in range(200):
        y[t] = rng.normal(5, np.sqrt(variance))
        variance = 1.5 + 0.55 * (y[t] - 5) ** 2 + 0.3 * variance
    return {"y": y, "sigma1": 0.5}


def _gp_regression(rng: np.random.Generator) -> Tree:
    x = np.linspace(-10, 10, 11)
    cov = 6 * np.exp(-(((x[:, None] - x) / 7) ** 2) / 2) + 1.8 * np.eye(11)
    return {"x": x, "y": np.linalg.cholesky(cov) @ rng.normal(size=11)}


SIMULATORS = {
    "eight_schools": _eight_schools,
    "autoregression": _autoregression,
    "diamonds": _diamonds,
    "kid_scores": _kid_scores,
    "earnings": _earnings,
    "mixture": _mixture,
    "garch": _garch,
    "gp_regression": _gp_regression,
}
