from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import stats

import jaxbayes as jb
from jaxbayes.core.jaxprs import equations
from jaxbayes.core.vectorize import vectorized
from jaxbayes.target import Layout, Target

ROWS = np.random.default_rng(0).normal(size=(18, 3))


def scalars(vector):
    return [x.reshape(()) for x in jnp.split(vector, len(vector))]


@jax.custom_jvp
def steep(x):
    return x


steep.defjvp(lambda x, dx: (x[0], 3 * dx[0]))


@jax.custom_jvp
def flat(x):
    return x


flat.defjvp(lambda x, dx: (x[0], 0 * dx[0]))


def unequal_pieces(vector):
    pieces = jnp.split(vector, np.cumsum([1, 2, 3] * 2 + [1] * 5))
    return sum(jnp.sin(x).sum() * n for n, x in enumerate(pieces))


def joined(vector):
    blocks = [jnp.outer(x * ROWS[n, :2], ROWS[n]) for n, x in enumerate(scalars(vector))][::-1]
    wide, deep = jnp.concatenate([*blocks, np.ones((2, 3))], 1), jnp.stack(blocks, 2)
    return sum(jnp.sin(np.arange(x.size)) @ x.ravel() for x in (wide, deep))


def root_if_positive(x):
    return lax.cond(x > 0, jnp.sqrt, jnp.negative, x)


FUNCTIONS = {
    "own constants": lambda v: sum(
        stats.cauchy.logpdf(x, n / 9, 3 + n) for n, x in enumerate(scalars(v))
    ),
    "shared operand": lambda v: sum(stats.norm.logpdf(x, v[0], jnp.exp(v[1])) for x in scalars(v)),
    "own data": lambda v: sum(jax.nn.softplus(x * ROWS[n]).sum() for n, x in enumerate(scalars(v))),
    "neighbours": lambda v: sum((a - b) ** 2 * a for a, b in pairwise(scalars(v)[::-1])),
    "custom rules": lambda v: sum((steep, flat)[n % 2](x) ** 2 for n, x in enumerate(scalars(v))),
    "unused NaNs": lambda v: sum((jnp.sqrt(x * x), jnp.sqrt(x * -1.0))[0] for x in scalars(v)),
    "branches": lambda v: sum(map(root_if_positive, scalars(v))),
    "one long call": jax.jit(lambda v: sum(jnp.where(x > 0, x**2, -x) for x in scalars(v))),
    "unequal pieces": unequal_pieces,
    "joined": joined,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_value_and_gradient_are_unchanged(x64, name):
    vector, function = np.random.default_rng(1).normal(size=18), FUNCTIONS[name]
    found = jax.jit(jax.value_and_grad(lambda x: vectorized(function, x)))(vector)
    for ours, plain in zip(found, jax.value_and_grad(function)(vector), strict=True):
        assert np.isfinite(ours).all()
        np.testing.assert_allclose(ours, plain, rtol=1e-11, atol=1e-12)


def many_scalars(count):
    def logdensity(p):
        return sum(
            stats.norm.logpdf(p[f"mean{n}"], n, 1 + n) + stats.gamma.logpdf(p[f"rate{n}"], 5 + n)
            for n in range(count)
        )

    init = {f"{name}{n}": 1.0 for n in range(count) for name in ("mean", "rate")}
    return logdensity, init, {f"rate{n}": jb.positive for n in range(count)}


def test_only_the_users_own_additions_grow_with_the_number_of_scalars():
    def operations(count):
        logdensity, init, supports = many_scalars(count)
        gradient = jax.grad(Target(logdensity).unconstrained(Layout.of(init, supports)))
        traced = jax.make_jaxpr(gradient)(np.zeros(2 * count))
        return sum(x.primitive.name != "add" for x in equations(traced.jaxpr))

    assert operations(60) <= operations(20) + 10


def test_many_scalars_give_the_exact_posterior_and_mode():
    logdensity, init, supports = many_scalars(15)
    fit = jb.sample(jax.random.key(0), logdensity, init, supports=supports)
    for n in range(15):
        assert abs(fit.draws[f"mean{n}"].mean() - n) < 0.1 * (1 + n)
        assert abs(fit.draws[f"rate{n}"].mean() - (5 + n)) < 0.1 * np.sqrt(5 + n)
    mode = jb.map_estimate(logdensity, init, supports=supports).params
    np.testing.assert_allclose([mode[f"rate{n}"] for n in range(15)], 4 + np.arange(15), rtol=1e-2)
