import itertools
from typing import NamedTuple

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxbayes as jb

KEY = jax.random.key(0)


def normal(p):
    return -sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(p)) / 2


def test_discrete_and_continuous_blocks_match_enumeration():
    generator = np.random.default_rng(0)
    x = generator.normal(size=(12, 3))
    y = x @ [0.8, 0.0, 0.3] + generator.normal(size=12)

    def logdensity(p, data):
        residual = data["y"] - data["x"] @ (p["z"] * p["beta"])
        return -(p["beta"] @ p["beta"] + residual @ residual) / 2

    subsets = np.array(list(itertools.product((0, 1), repeat=3)))
    covariances = [np.eye(12) + (x * z) @ (x * z).T for z in subsets]
    weights = np.array([stats.multivariate_normal(cov=c).pdf(y) for c in covariances])
    means = [z * (x.T @ np.linalg.solve(c, y)) for z, c in zip(subsets, covariances, strict=True)]
    kernel = jb.gibbs({"beta": jb.nuts(), "z": jb.categorical(2)})
    init, data = {"beta": [0, 0, 0], "z": [0, 1, 0]}, {"x": x, "y": y}
    fit = jb.sample(KEY, logdensity, init, {"z": jb.discrete}, data=data, kernel=kernel, draws=5000)
    for name, exact in (("z", weights @ subsets), ("beta", weights @ means)):
        for index, value in enumerate(exact / weights.sum()):
            row = fit.summary()[f"{name}[{index}]"]
            assert abs(row["mean"] - value) < 4 * row["mcse"]  # a false alarm in 2,500 seeds
    assert fit.draws["z"].dtype.kind == "i"
    np.testing.assert_array_equal(fit.stats["gradients"], fit.stats["beta.gradients"])
    last = jax.tree.map(lambda leaf: leaf[0, -1], fit.draws)
    assert fit.stats["logdensity"][0, -1] == pytest.approx(logdensity(last, data), rel=1e-5)


def test_each_block_tunes_itself_and_is_then_frozen():
    def logdensity(p):
        return normal([p["a"] / 1e-3, p["b"] / 1e3, p["c"] - 50, p["d"] / 30])

    inner = jb.cycle(jb.mala(), jb.slice_sampler())
    blocks = {"a": jb.repeat(jb.random_walk(), 3), ("b", "c"): inner, "d": jb.hmc()}
    fit = jb.sample(KEY, logdensity, dict.fromkeys("abcd", 0), kernel=jb.gibbs(blocks))
    assert [fit.summary()[name]["sd"] for name in "abcd"] == pytest.approx(
        [1e-3, 1e3, 1, 30], rel=0.1
    )
    assert fit.stats["a.acceptance"].mean() == pytest.approx(0.3, abs=0.07)
    assert fit.stats["b+c.0.acceptance"].mean() == pytest.approx(0.574, abs=0.07)
    assert np.ptp(fit.stats["b+c.0.step_size"]) == np.ptp(fit.stats["d.step_size"]) == 0


class WalkState(NamedTuple):
    position: jax.Array
    logdensity: jax.Array
    spare: jax.Array


class Walk:
    """A user's kernel, with nothing but init and step."""

    def init(self, logdensity, position):
        return WalkState(position, logdensity(position), jax.random.key(3))

    def step(self, key, logdensity, state):
        move, accept = jax.random.split(key)
        to = state.position + 2 * jax.random.normal(move, state.position.shape)
        value = logdensity(to)
        ok = jnp.log(jax.random.uniform(accept)) < value - state.logdensity
        position, value = jnp.where(ok, to, state.position), jnp.where(ok, value, state.logdensity)
        return WalkState(position, value, state.spare), {"accepted": ok}


def test_a_users_kernel_works_in_a_block_with_a_support():
    def logdensity(p):
        return 2 * jnp.log(p["rate"]) - p["rate"] - (p["x"] - p["rate"]) ** 2 / 2

    kernel = jb.gibbs(
        {"rate": Walk(), "x": jb.exact(lambda key, p: p["rate"] + jax.random.normal(key))}
    )
    fit = jb.sample(
        KEY, logdensity, {"rate": 1, "x": 0}, {"rate": jb.positive}, kernel=kernel, draws=8000
    )
    row = fit.summary()["rate"]
    assert abs(row["mean"] - 3) < 4 * row["mcse"]
    assert 0 < fit.stats["rate.accepted"].mean() < 1
    assert not fit.stats["diverging"].any()


def test_a_wrapped_kernel_keeps_its_tuning_inside_gibbs():
    class Wrapper:
        init, step = jb.mala().init, jb.mala().step

    kernel = jb.gibbs({"x": Wrapper()})
    fit = jb.sample(KEY, lambda p: normal(p["x"] / 100), {"x": 0}, kernel=kernel, draws=2000)
    assert fit.summary()["x"]["sd"] == pytest.approx(100, rel=0.1)


def test_a_mixture_follows_its_weights_and_blanks_the_rest():
    kernel = jb.mixture([jb.random_walk(), jb.random_walk(), jb.random_walk()], [3, 0, 1])
    state = kernel.init(normal, {"x": 0})
    _, info = jax.jit(jax.vmap(lambda key: kernel.step(key, normal, state)))(
        jax.random.split(KEY, 4000)
    )
    assert np.bincount(info.chosen) / 4000 == pytest.approx([0.75, 0, 0.25], abs=0.03)
    np.testing.assert_array_equal(np.isnan(info.parts["2"].acceptance), info.chosen != 2)


def test_elliptical_slice_takes_its_prior_from_other_blocks_and_survives_rounding():
    def logdensity(p):
        return normal([p["centre"], p["f"] - p["centre"]]) - 1e5

    ellipse = jb.elliptical_slice(lambda p: jnp.full(2, p["centre"]), lambda p: jnp.eye(2))
    kernel = jb.gibbs({"centre": jb.slice_sampler(), "f": ellipse})
    fit = jb.sample(KEY, logdensity, {"centre": 0, "f": [0, 0]}, kernel=kernel, draws=3000)
    assert fit.summary()["f[1]"]["sd"] == pytest.approx(2**0.5, rel=0.06)


def test_our_kernel_runs_in_blackjax_and_theirs_in_sample():
    algorithm = jb.to_blackjax(jb.mala(step_size=0.8), normal)
    _, (states, _) = blackjax.util.run_inference_algorithm(
        KEY, algorithm, 4000, initial_position=0.0
    )
    assert states.position.std() == pytest.approx(1, abs=0.08)
    theirs = jb.from_blackjax(
        blackjax.hmc, step_size=0.4, inverse_mass_matrix=jnp.ones(1), num_integration_steps=3
    )
    fit = jb.sample(KEY, lambda x: 2 * jnp.log(x) - x, 1, jb.positive, kernel=theirs)
    assert abs(fit.summary()["params"]["mean"] - 3) < 4 * fit.summary()["params"]["mcse"]
    assert (fit.stats["gradients"] == 3).all()


def sample_with(kernel, z=0):
    return jb.sample(KEY, normal, {"a": [0.0, 0.0], "z": z}, {"z": jb.discrete}, kernel=kernel)


def with_z(kernel):
    return jb.gibbs({"a": kernel, "z": jb.categorical(2)})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sample_with(jb.gibbs({"a": jb.nuts()})), '"z" is in no block'),
        (lambda: sample_with(jb.cycle(jb.gibbs({"a": jb.nuts()}))), '"z" is in no block'),
        (lambda: sample_with(jb.gibbs({("a", "z", "b"): jb.nuts()})), 'a block for "b"'),
        (lambda: sample_with(jb.gibbs({"a": jb.nuts(), "z": jb.mala()})), '"z" is discrete'),
        (lambda: sample_with(None), '"z" is discrete'),
        (lambda: sample_with(with_z(jb.categorical(2))), '"a" is continuous'),
        (lambda: sample_with(with_z(jb.nuts()), z=2), '"z" is 2 in init'),
        (
            lambda: sample_with(with_z(jb.metropolis_hastings(lambda k, a: a[0]))),
            "propose returned",
        ),
        (lambda: sample_with(with_z(jb.exact(lambda k, p: p))), "draw returned shapes"),
        (lambda: sample_with(with_z(jb.nuts(inverse_mass=np.ones(3)))), "inverse_mass has shape"),
        (lambda: sample_with(with_z(jb.elliptical_slice(np.zeros(3), np.eye(3)))), "has 2 values"),
        (lambda: with_z(jb.nuts), "forget to call"),
        (lambda: jb.mixture([jb.nuts(), jb.mala()], [2, -1]), "not negative"),
        (lambda: jb.mixture([jb.nuts()], [1, 1]), "1 kernels"),
        (lambda: jb.repeat(jb.nuts(), 0), "times"),
        (lambda: jb.nuts(target_acceptance=1), "between 0 and 1"),
        (lambda: jb.mala(step_size=-1), "positive"),
        (lambda: jb.elliptical_slice(0, np.ones((2, 2))), "positive definite"),
        (lambda: jb.gibbs({"a": jb.nuts()}).init(normal, {"a": 0, "b": 0}), '"b" is in no block'),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
