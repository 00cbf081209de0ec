"""NUTS, `hmc`, `loo` and `evidence` on the device, against answers found by quadrature."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import jaxbayes as jb
from benchmarks.accelerator.parts import Result, Scope
from benchmarks.bayes import exact
from benchmarks.bayes.posteriors import scalars
from benchmarks.bayes.sampling import accuracy
from benchmarks.bayes.sampling.run_jax import sample

_STANDARD_ERRORS = 5
_SLACK = 0.02  # in sds or in nats: what float32 and the methods' own small biases may add


def _check_sampler(name: str, **options: Any) -> Result:
    """Chains must mix, and every mean and sd be within five Monte Carlo standard errors."""
    posterior = exact.BUILDERS[name]()
    fit, seconds = sample(jax.random.key(0), posterior, **options)
    record = accuracy.summarise(scalars(posterior, fit.draws), posterior.reference)
    (means, sds), (true_means, true_sds) = np.array(record["moments"]), record["reference"]
    errors = np.abs([(means - true_means) / true_sds, sds / true_sds - 1])
    allowed = np.maximum(_STANDARD_ERRORS * np.array(record["noise"]), _SLACK)
    return {
        "case": f"{name}, {options['chains']} chains",
        "passed": bool((errors <= allowed).all()) and not accuracy.objection(record, []),
        "worst error in sds": float(errors.max()),
        "least ESS": record["ess"],
        "R-hat": record["rhat"],
        "first call s": seconds,
    }


def check_nuts(scope: Scope) -> Iterator[Result]:
    """The default four chains, and then many."""
    yield _check_sampler("strong_signal", chains=4)
    if chains := scope.pick(smoke=0, cpu=64, full=256):
        yield _check_sampler("eight_schools", chains=chains, draws=250)


def check_hmc(scope: Scope) -> Iterator[Result]:
    """Many short chains, which share their tuning."""
    chains = scope.pick(smoke=64, cpu=64, full=1024)
    for name in ["strong_signal", "eight_schools"][: scope.pick(smoke=1, cpu=2, full=2)]:
        yield _check_sampler(name, kernel=jb.hmc(), chains=chains, draws=200)


def _exact_fit(solved: exact.Integrated) -> jb.Fit:
    """Independent draws, so that the checks of `loo` and `evidence` do not rest on a sampler."""
    rng = np.random.default_rng(0)
    chosen = rng.choice(len(solved.weights), (4, 2000), p=solved.weights)
    noise = np.linalg.cholesky(solved.covariances[chosen]) @ rng.normal(size=(*chosen.shape, 3, 1))
    within_cell = np.exp(exact.SPACING * rng.uniform(-0.5, 0.5, chosen.shape))
    draws = {
        "beta": solved.means[chosen] + noise[..., 0],
        "sigma": exact.SCALES[chosen] * within_cell,
    }
    return jb.Fit(jax.tree.map(np.float32, draws))


def check_loo(_: Scope) -> Iterator[Result]:
    """Each point's exact value is the log evidence with it, less that without it."""
    posterior, solve = exact.strong_signal(), exact.solve_strong_signal
    x, y = posterior.data["x"], posterior.data["y"]
    without = [solve(np.delete(x, i, 0), np.delete(y, i)).log_evidence for i in range(len(y))]
    solved = solve(x, y)
    wanted = solved.log_evidence - np.array(without)
    found = jb.loo(posterior.logdensity, _exact_fit(solved), data=posterior.data)
    worst = float(np.abs(found.pointwise - wanted).max())
    yield {
        "case": "strong_signal",
        "passed": worst < 0.1 and bool(abs(found.elpd - wanted.sum()) < 0.2),
        "elpd": float(found.elpd),
        "exact": float(wanted.sum()),
        "worst point's error": worst,
    }


def check_evidence(_: Scope) -> Iterator[Result]:
    """Bridge sampling, within five of its own standard errors."""
    posterior = exact.strong_signal()
    solved = exact.solve_strong_signal(**posterior.data)
    fit, wanted = _exact_fit(solved), float(solved.log_evidence)
    found = jb.evidence(jax.random.key(0), posterior.logdensity, fit, data=posterior.data)
    error = float(found.log_value - wanted)
    yield {
        "case": "strong_signal",
        "passed": bool(abs(error) < max(_STANDARD_ERRORS * found.standard_error, _SLACK)),
        "exact": wanted,
        "error": error,
        "standard error": float(found.standard_error),
    }
