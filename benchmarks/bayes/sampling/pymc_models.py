"""The posteriors in PyMC, with the parameter names and the data of the JAX densities."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt

Data = dict[str, np.ndarray]


def model(name: str, data: Data) -> pm.Model:
    """The PyMC model of the posterior `name`."""
    with pm.Model() as built:
        globals()[f"_{name}"](data)
    return built


def _eight_schools(d: Data) -> None:
    theta = pm.Normal("mu", 0, 5) + pm.HalfCauchy("tau", 5) * pm.Normal("z", shape=8)
    pm.Normal("y", theta, d["sigma"], observed=d["y"])


def _regression(d: Data, intercept: Any, slopes: Any, sigma: Any) -> None:
    pm.Normal("y", intercept + pt.dot(d["x"], slopes), sigma, observed=d["y"])


def _autoregression(d: Data) -> None:
    beta = pm.Normal("beta", 0, 10, shape=d["x"].shape[1])
    _regression(d, pm.Normal("alpha", 0, 10), beta, pm.HalfCauchy("sigma", 2.5))


def _diamonds(d: Data) -> None:
    intercept = pm.StudentT("Intercept", nu=3, mu=8, sigma=10)
    sigma = pm.HalfStudentT("sigma", nu=3, sigma=10)
    _regression(d, intercept, pm.Normal("b", shape=d["x"].shape[1]), sigma)


def _kid_scores(d: Data) -> None:
    _regression(d, 0, pm.Flat("beta", shape=4), pm.HalfCauchy("sigma", 2.5))


def _earnings(d: Data) -> None:
    _regression(d, 0, pm.Flat("beta", shape=2), pm.HalfFlat("sigma"))


def _mixture(d: Data) -> None:
    ordered = pm.distributions.transforms.ordered
    mu = pm.Normal("mu", 0, 2, shape=2, transform=ordered, initval=np.array([-0.5, 0.5]))
    sigma, theta = pm.HalfNormal("sigma", 2, shape=2), pm.Beta("theta", 5, 5)
    first, second = (pm.logp(pm.Normal.dist(mu[k], sigma[k]), d["y"]) for k in (0, 1))
    pm.Potential("y", pt.logaddexp(pt.log(theta) + first, pt.log1p(-theta) + second).sum())


def _garch(d: Data) -> None:
    mu, alpha0, alpha1 = pm.Flat("mu"), pm.HalfFlat("alpha0"), pm.Uniform("alpha1")
    first = pt.as_tensor(np.float64(d["sigma1"] ** 2))
    later = pytensor.scan(
        lambda shock, variance, beta1: shock + beta1 * variance,
        sequences=alpha0 + alpha1 * (d["y"][:-1] - mu) ** 2,
        outputs_info=first,
        non_sequences=pm.Uniform("share") * (1 - alpha1),
        return_updates=False,
    )
    pm.Potential("jacobian", pt.log1p(-alpha1))
    pm.Normal("y", mu, pt.sqrt(pt.concatenate([first[None], later])), observed=d["y"])


def _gp_regression(d: Data) -> None:
    distances = (d["x"][:, None] - d["x"]) / pm.Gamma("rho", 25, 4)
    cov = pm.HalfNormal("alpha", 2) ** 2 * pt.exp(-(distances**2) / 2)
    cov += pm.HalfNormal("sigma", 1) * np.eye(len(d["x"]))
    pm.MvNormal("y", np.zeros(len(d["x"])), cov=cov, observed=d["y"])


def _small_regression(d: Data) -> None:
    beta = pm.Normal("beta", 0, 2, shape=d["x"].shape[1])
    _regression(d, pm.Normal("alpha", 0, 5), beta, pm.HalfNormal("sigma", 2))


def _hierarchical(d: Data) -> None:
    mu, tau = pm.Normal("mu", 0, 5, shape=2), pm.HalfNormal("tau", 2, shape=2)
    a, b = (mu[k] + tau[k] * pm.Normal(name, shape=500) for k, name in enumerate(("za", "zb")))
    mean = a[d["group"]] + b[d["group"]] * d["x"]
    pm.Normal("y", mean, pm.HalfNormal("sigma", 2), observed=d["y"])


def _volatility(d: Data) -> None:
    walk = pm.HalfNormal("step", 0.5, initval=0.1) * pm.Normal("z", shape=len(d["y"])).cumsum()
    log_scale = pm.Normal("start", 0, 2) + walk
    pm.Potential("y", -pt.sum(log_scale + d["y"] ** 2 * pt.exp(-2 * log_scale) / 2))


def _sparse_logistic(d: Data) -> None:
    size = d["x"].shape[1]
    beta = (
        pm.Normal("z", shape=size) * pm.HalfNormal("local", shape=size) * pm.HalfNormal("overall")
    )
    logits = pm.Normal("alpha", 0, 2) + pt.dot(d["x"], beta)
    pm.Potential("y", pt.sum(d["y"] * logits - pt.softplus(logits)))


def _ill_conditioned(d: Data) -> None:
    whitened = pt.dot(d["whitener"], pm.Flat("x", shape=len(d["whitener"])))
    pm.Potential("density", -pt.sum(whitened**2) / 2)


def _funnel(d: Data) -> None:
    pm.Normal("x", 0, pt.exp(pm.Normal("v", 0, d["spread"]) / 2), shape=9)


def _funnel_10(d: Data, size: int = 10) -> None:
    """This and the hierarchies below are non-centred: an effect's name is that of its z."""
    pm.Normal("v", 0, d["spread"])
    pm.Normal("x", shape=size - 1)


def _funnel_100(d: Data) -> None:
    _funnel_10(d, 100)


def _schools(d: Data) -> None:
    theta = pm.Normal("mu", 0, 5) + pm.HalfCauchy("tau", 5) * pm.Normal("theta", shape=8)
    pm.Normal("y", theta, d["sigma"], observed=d["y"])


def _radon(d: Data) -> None:
    a, b = (
        pm.Normal(f"mu_{name}", 0, 10) + pm.HalfNormal(f"s_{name}") * pm.Normal(name, shape=85)
        for name in "ab"
    )
    mean = a[d["county"]] + b[d["county"]] * d["x"]
    pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=d["y"])


def _binomial(d: Data, logits: Any) -> None:
    pm.Potential("y", pt.sum(d["successes"] * logits - d["trials"] * pt.softplus(logits)))


def _seeds(d: Data) -> None:
    b = pm.Normal("b", shape=21) / pt.sqrt(pm.Gamma("tau", 0.001, 0.001, initval=1.0))
    _binomial(d, pt.dot(d["x"], pm.Normal("alpha", 0, 1000, shape=4)) + b)


def _election(d: Data) -> None:
    logits = pt.dot(d["x"], pm.Normal("beta", 0, 100, shape=5))
    for name, size in {"age": 4, "edu": 4, "age_edu": 16, "state": 51, "region_full": 5}.items():
        scale = pm.Uniform(f"s_{name}", 0, 100, initval=1.0)
        logits += (scale * pm.Normal(name, shape=size))[d[name]]
    _binomial(d, logits)


def _horseshoe(d: Data) -> None:
    scales = pm.HalfCauchy("tau", 1) * pm.HalfCauchy("local", 1, shape=20)
    _regression(d, 0, scales * pm.Normal("beta", shape=20), pm.HalfNormal("sigma", 2))
