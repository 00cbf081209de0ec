"""`warm_up`, `run_chains` and `diagnose`. Each use compiles for seconds, so most cases are slow."""

import functools

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxbayes as jb
from examples.own_kernel import Barker

pytestmark = pytest.mark.long
KEY = jax.random.key(0)
COVARIANCE = np.array([[400, 1.9], [1.9, 0.01]], "f4")
PRECISION = np.linalg.inv(COVARIANCE)


def correlated(x):
    return -x @ PRECISION @ x / 2


def location(p, y):
    """mu is N(y, I), and rate is Gamma(3, 1)."""
    return -jnp.sum((p["mu"] - y) ** 2) / 2 + 2 * jnp.log(p["rate"]) - p["rate"]


INIT, SUPPORTS = {"mu": [0, 0], "rate": 1}, {"rate": jb.positive}
KERNELS = {
    "nuts": jb.nuts(),
    "hmc": jb.hmc(),
    "mala": jb.mala(),
    "random_walk": jb.repeat(jb.random_walk(), 4),
    "slice": jb.slice_sampler(),
    "cycle": jb.cycle(jb.nuts(), jb.from_blackjax(blackjax.barker, step_size=0.5)),
    "mixture": jb.mixture([jb.hmc(), jb.mala()]),
    "gibbs": jb.gibbs(
        {"mu": jb.elliptical_slice(0, 25.0), "rate": jb.exact(lambda k, _: jax.random.gamma(k, 3))}
    ),
    "blocks": jb.gibbs(
        {"mu": Barker(), "rate": jb.metropolis_hastings(lambda k, x: x + 3 * jax.random.normal(k))}
    ),
}


def cases(*quick):
    return [pytest.param(n, marks=() if n in quick else pytest.mark.slow) for n in KERNELS]


def assert_right(draws, statistics, y):
    """Within 4.5 standard errors and 12%: a false alarm about once in 10,000 calls."""
    rows = jb.diagnose(draws, statistics).summary()
    for name, mean, sd in [("mu[0]", y, 1), ("mu[1]", y, 1), ("rate", 3, 3**0.5)]:
        assert abs(rows[name]["mean"] - mean) < 4.5 * rows[name]["mcse"]
        assert rows[name]["sd"] == pytest.approx(sd, rel=0.12)


def fit(name, key, y):
    return jb.run_chains(key, location, INIT, SUPPORTS, data=y, kernel=KERNELS[name], draws=3000)


@pytest.mark.parametrize("name", cases("nuts"))
def test_each_data_set_gets_its_own_posterior_under_jit_and_vmap(name):
    ys = jnp.array([-4.0, 0.0, 7.0])
    results = jax.jit(jax.vmap(functools.partial(fit, name)))(jax.random.split(KEY, 3), ys)
    for number, y in enumerate(ys):
        assert_right(*jax.tree.map(lambda x, number=number: x[number], results), y)
    with pytest.raises(ValueError, match="one at a time"):
        jb.diagnose(*results)


@pytest.mark.parametrize("name", cases())
def test_each_data_set_gets_its_own_posterior_under_scan_and_shard_map(name, four_devices):
    """The key and the start are the same on every device, and only the data differ."""
    mesh, ys = jax.make_mesh((2,), ("sets",)), jnp.array([-4.0, 0.0, 7.0, 2.0])

    @jax.shard_map(mesh=mesh, in_specs=jax.P("sets"), out_specs=jax.P("sets"))
    def run(ys):
        return jax.lax.map(functools.partial(fit, name, KEY), ys)

    results = jax.device_get(
        jax.jit(run)(jax.device_put(ys, jax.NamedSharding(mesh, jax.P("sets"))))
    )
    for number, y in enumerate(ys):
        assert_right(*jax.tree.map(lambda x, number=number: x[number], results), y)


@pytest.mark.parametrize("name", cases("nuts"))
def test_every_kernel_lowers_without_callbacks(name, accelerator, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: accelerator.backend)
    text = accelerator.lower(
        jax.vmap(functools.partial(fit, name, KEY)), jnp.zeros(2)
    ).mlir_module()
    assert "callback" not in text and "xla_cpu" not in text


def test_chains_on_a_mesh_pool_their_metric_and_the_state_is_frozen(four_devices):
    mesh, kernel = jax.make_mesh((4,), ("chains",)), jb.nuts()

    @jax.shard_map(mesh=mesh, in_specs=jax.P("chains"), out_specs=jax.P("chains"))
    def run(keys):
        state = jb.warm_up(keys[0], kernel, correlated, [30.0, -2.0], 100, axis_name="chains")

        def step(state, key):
            state, info = kernel.step(key, correlated, state)
            return state, (state.position, info)

        results = state.tuning, jax.lax.scan(step, state, jax.random.split(keys[0], 1000))[1]
        return jax.tree.map(lambda x: x[None], results)

    keys = jax.device_put(jax.random.split(KEY, 4), jax.NamedSharding(mesh, jax.P("chains")))
    tuning, (draws, info) = jax.device_get(jax.jit(run)(keys))
    for chain in range(4):
        metric = jax.tree.map(lambda x, chain=chain: x[chain], tuning.metric)
        np.testing.assert_allclose(metric.inverse_mass(), COVARIANCE, rtol=0.02)
    assert np.ptp(info.step_size) == 0
    assert info.gradients.mean() < 5
    assert stats.kstest(draws[:, ::5, 0].ravel(), stats.norm(0, 20).cdf).pvalue > 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("size", [70, 300])
def test_a_large_posterior_gets_its_stiff_direction(size):
    scales = np.geomspace(0.01, 100, size, dtype="f4")

    def logdensity(x):
        return -((x / scales) @ (x / scales) + 400 * (x / scales).sum() ** 2 / size) / 2

    draws, statistics = jb.run_chains(KEY, logdensity, np.zeros(size))
    assert not jb.diagnose(draws, statistics).problems
    np.testing.assert_allclose(draws.std((0, 1)) / scales, 1, rtol=0.1)
    assert statistics["gradients"].mean() < 32


def test_a_start_where_the_density_is_not_finite_is_reported():
    kernel = jb.random_walk(adapt=False, step_size=0.01)
    result = jb.run_chains(KEY, jnp.log, -50, kernel=kernel, warmup=0, draws=10)
    with pytest.warns(jb.SamplingWarning):
        assert "not_finite" in {problem.kind for problem in jb.diagnose(*result).problems}


@pytest.mark.parametrize(
    "call",
    [
        lambda x: jb.sample(jax.random.key(x.astype(int)), correlated, [0, 0]),
        lambda x: jb.sample(KEY, correlated, jnp.stack([x, x])),
        lambda x: jb.sample(KEY, location, INIT, SUPPORTS, data=x),
        lambda x: jb.sample(KEY, lambda p: location(p, x), INIT, SUPPORTS),
    ],
    ids=["key", "init", "data", "closure"],
)
def test_sample_under_vmap_points_to_run_chains(call):
    with pytest.raises(TypeError, match=r"jaxbayes\.run_chains"):
        jax.vmap(call)(jnp.ones(2))
