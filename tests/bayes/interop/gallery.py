"""Small models of the kinds in NumPyro's gallery. Each function returns a model and its data."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.experimental.ode import odeint
from numpyro import deterministic, factor, handlers, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer.reparam import LocScaleReparam
from numpyro.ops.indexing import Vindex


def eight_schools(rng):
    @handlers.reparam(config={"theta": LocScaleReparam(0)})
    def model(sigma, y):
        mu, tau = sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfCauchy(5))
        with plate("school", len(y)):
            sample("y", dist.Normal(sample("theta", dist.Normal(mu, tau)), sigma), obs=y)

    return model, {"sigma": rng.uniform(9, 18, 8), "y": rng.normal(8, 10, 8)}


def batting_averages(rng):
    def model(at_bats, hits):
        mean, kappa = sample("mean", dist.Uniform(0, 1)), sample("kappa", dist.Pareto(1, 1.5))
        with plate("player", len(hits)):
            skill = sample("skill", dist.Beta(mean * kappa, (1 - mean) * kappa))
            sample("hits", dist.Binomial(at_bats, skill), obs=hits)

    return model, {"at_bats": np.full(12, 200), "hits": rng.binomial(200, rng.beta(6, 14, 12))}


def correlated_slopes(rng):
    def model(group, x, y):
        groups = len(np.unique(group))
        scales = sample("scales", dist.HalfNormal(1).expand([2]).to_event())
        factor = scales[:, None] * sample("factor", dist.LKJCholesky(2, 2.0))
        with plate("group", groups):
            raw = sample("raw", dist.Normal().expand([2]).to_event())
            effects = deterministic("effects", raw @ factor.T)
        logits = effects[group, 0] + effects[group, 1] * x
        sample("y", dist.Bernoulli(logits=logits), obs=y)

    group, x = np.arange(150) % 6, rng.normal(size=150)
    return model, {"group": group, "x": x, "y": 1 * (rng.logistic(size=150) < group / 3 - 1 + x)}


def horseshoe(rng):
    def model(x, y):
        tau = sample("tau", dist.HalfNormal(0.3))
        with plate("column", x.shape[1]):
            local = sample("local", dist.HalfCauchy(1))
            width = (1 + (tau * local) ** -2) ** -0.5
            beta = deterministic("beta", width * sample("raw", dist.Normal()))
        sample("y", dist.Normal(x @ beta, sample("noise", dist.HalfNormal(2))), obs=y)

    x = rng.normal(size=(30, 5))
    return model, {"x": x, "y": x[:, 0] + rng.normal(0, 1.5, 30)}


def gaussian_process(rng):
    def model(x, y):
        height, length, noise = (sample(n, dist.LogNormal(0, 1)) for n in ("h", "l", "noise"))
        kernel = height * jnp.exp(-(((x[:, None] - x) / length) ** 2) / 2)
        covariance = kernel + (noise + 1e-3) * jnp.eye(len(x))
        sample("y", dist.MultivariateNormal(0.0, covariance_matrix=covariance), obs=y)

    x = np.linspace(-3, 3, 15)
    return model, {"x": x, "y": np.sin(x) + rng.normal(0, 0.3, 15)}


def neural_network(rng):
    def model(x, y):
        first = sample("first", dist.Normal().expand([2, 3]).to_event())
        second = sample("second", dist.Normal().expand([3]).to_event())
        mean = deterministic("mean", jnp.tanh(x @ first) @ second)
        sample("y", dist.Normal(mean, sample("precision", dist.Gamma(3, 1)) ** -0.5), obs=y)

    x = rng.normal(size=(10, 2))
    return model, {"x": x, "y": np.tanh(x[:, 0]) + rng.normal(0, 0.6, 10)}


def stochastic_volatility(rng):
    def model(returns):
        step, nu = sample("step", dist.LogNormal(-2, 0.3)), sample("nu", dist.Exponential(0.1))
        walk = sample("walk", dist.GaussianRandomWalk(step, len(returns)))
        sample("returns", dist.StudentT(nu, 0, jnp.exp(walk)), obs=returns)

    return model, {"returns": rng.standard_t(5, 30) * np.exp(np.linspace(0, 1, 30))}


def autoregression(rng):
    def model(y):
        a = sample("a", dist.Normal().expand([2]).to_event())
        noise = sample("noise", dist.HalfNormal(1))

        def step(last, observed):
            mean = deterministic("mean", a @ last)
            return jnp.stack([sample("y", dist.Normal(mean, noise), obs=observed), last[0]]), None

        scan(step, y[1::-1], y[2:])

    return model, {"y": np.convolve(rng.normal(size=40), [1, 0.7, 0.3], "valid")}


def growing_capacity(rng):
    """In a loop, one site with fixed bounds and one whose bound is the last step's value."""

    def model(y):
        def step(last, observed):
            level = sample("level", dist.TruncatedNormal(last + 1, 1.0, low=last))
            used = sample("used", dist.Beta(8.0, 2.0))
            sample("y", dist.Normal(level * used, 1.0), obs=observed)
            return level, None

        scan(step, 0.0, y)

    return model, {"y": np.arange(1, 7) + rng.normal(size=6)}


def gaussian_mixture(rng):
    def model(y):
        weights = sample("weights", dist.Dirichlet(jnp.ones(2)))
        ordered = dist.transforms.OrderedTransform()
        means = sample(
            "means", dist.TransformedDistribution(dist.Normal(0, 2).expand([2]), ordered)
        )
        with plate("row", len(y)):
            z = sample("z", dist.Categorical(weights), infer={"enumerate": "parallel"})
            sample("y", dist.Normal(means[z], 1), obs=y)

    return model, {"y": rng.normal(rng.choice([-2, 2], 60), 1)}


def hidden_markov(rng):
    def model(y):
        with plate("state", 2):
            moves = sample("moves", dist.Dirichlet(jnp.ones(2) + jnp.eye(2)))
            rates = sample("rates", dist.LogNormal(jnp.array([0.0, 2.0]), 0.3))

        def step(last, observed):
            state = sample("z", dist.Categorical(moves[last]), infer={"enumerate": "parallel"})
            sample("y", dist.Poisson(rates[state]), obs=observed)
            return state, None

        scan(step, 0, y)

    return model, {"y": rng.poisson(np.repeat([1, 8, 1, 8], 4))}


def annotators(rng):
    def model(labels):
        share = sample("share", dist.Beta(2, 2))
        with plate("annotator", labels.shape[1], dim=-1), plate("truth", 2, dim=-2):
            says_yes = sample(
                "says_yes", dist.Beta(jnp.array([[2.0], [12]]), jnp.array([[12.0], [2]]))
            )
        with plate("item", len(labels), dim=-2):
            truth = sample("z", dist.Bernoulli(share), infer={"enumerate": "parallel"})
            with plate("annotator", labels.shape[1], dim=-1) as who:
                sample("labels", dist.Bernoulli(Vindex(says_yes)[truth, who]), obs=labels)

    return model, {"labels": rng.binomial(1, rng.choice([0.15, 0.85], (30, 1)), (30, 3))}


def ordinal_regression(rng):
    def model(x, y):
        cuts = sample("cuts", dist.ImproperUniform(dist.constraints.ordered_vector, (), (2,)))
        sample("y", dist.OrderedLogistic(sample("b", dist.Normal(0, 5)) * x, cuts), obs=y)

    x = rng.normal(size=60)
    return model, {"x": x, "y": np.digitize(x + rng.logistic(size=60), [-1, 1])}


def zero_inflated_counts(rng):
    def model(x, y):
        gate, b = sample("gate", dist.Beta(1, 1)), sample("b", dist.Normal().expand([2]))
        sample("y", dist.ZeroInflatedPoisson(gate, jnp.exp(b[0] + b[1] * x)), obs=y)

    x = rng.normal(size=80)
    return model, {"x": x, "y": rng.poisson(np.exp(1 + x / 2)) * rng.binomial(1, 0.7, 80)}


def imputation(rng):
    def model(x, y):
        missing, mean = np.flatnonzero(np.isnan(x)), sample("mean", dist.Normal(0, 2))
        filled = sample("filled", dist.Normal(mean, 1).expand([len(missing)]).mask(False))
        x = sample("x", dist.Normal(mean, 1), obs=jnp.asarray(x).at[missing].set(filled))
        sample("y", dist.Normal(sample("b", dist.Normal(0, 2)) * x, 1), obs=y)

    x = rng.normal(size=30)
    return model, {"x": np.where(np.arange(30) < 4, np.nan, x), "y": x + rng.normal(size=30)}


def censored_survival(rng):
    def model(events, censored):
        scale, shape = sample("scale", dist.LogNormal()), sample("shape", dist.Gamma(2, 1))
        sample("events", dist.Weibull(scale, shape), obs=events)
        factor("censored", -((censored / scale) ** shape))

    times = 2 * rng.weibull(1.5, 40)
    return model, {"events": times[times < 2], "censored": np.full((times >= 2).sum(), 2.0)}


def zero_sum_anova(rng):
    def model(y):
        mean = sample("mean", dist.Normal(0, 5))
        rows = sample("rows", dist.ZeroSumNormal(2.0, y.shape[:1]))
        cells = sample("cells", dist.ZeroSumNormal(0.5, y.shape))
        sample("y", dist.Normal(mean + rows[:, None] + cells, 1), obs=y)

    return model, {"y": rng.normal(np.arange(3)[:, None], 1, (3, 4))}


def precision_matrix(rng):
    def model(y):
        precision = sample("precision", dist.Wishart(4.0, jnp.eye(2)))
        sample("y", dist.MultivariateNormal(0.0, precision_matrix=precision), obs=y)

    return model, {"y": rng.normal(size=(20, 2)) @ np.array([[1, 0.7], [0, 0.7]])}


def wind_directions(rng):
    def model(angles):
        mean, kappa = sample("mean", dist.VonMises(0, 0.5)), sample("kappa", dist.Gamma(2, 0.5))
        sample("angles", dist.VonMises(mean, kappa), obs=angles)

    return model, {"angles": rng.vonmises(0.7, 3, 30)}


def epidemic(rng):
    def model(cases):
        rates = sample("rates", dist.TruncatedNormal(jnp.array([1.5, 0.5]), 0.2, low=0.0))

        def change(state, time, rates):
            infections = rates[0] * state[0] * state[1]
            return jnp.stack([-infections, infections - rates[1] * state[1]])

        times = jnp.arange(len(cases), dtype=float)
        path = odeint(change, jnp.array([0.95, 0.05]), times, rates, rtol=1e-4, atol=1e-5)
        sample("cases", dist.Poisson(100 * jax.nn.relu(path[:, 1]) + 0.1), obs=cases)

    return model, {"cases": rng.poisson([5, 12, 23, 31, 30, 24])}


ALL = [value for value in dict(vars()).values() if getattr(value, "__module__", "") == __name__]
