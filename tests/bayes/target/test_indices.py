import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy.stats import norm

import jaxbayes as jb
from jaxbayes.core import primitives
from jaxbayes.target.checks import check_inputs
from jaxbayes.target.indices import Reader, Value

KEY = jax.random.key(0)
EFFECTS = np.zeros(3, np.float32)
GROUPS = np.array([1, 3, 2, 1], np.int32)
REAL = np.array([True, False, True, True])


@pytest.fixture(autouse=True)
def every_jaxpr_is_read(monkeypatch):
    monkeypatch.setattr("jaxbayes.target.checks._UNREADABLE", ())


def scanned(step, xs, carry=0.0, **options):
    return lax.scan(step, carry, xs, **options)


READS = {
    "plain": lambda a, g: a[g],
    "scalar": lambda a, g: a[g[1]],
    "take": lambda a, g: jnp.take(a, g),
    "along": lambda a, g: jnp.take_along_axis(jnp.tile(a, (4, 1)), g[:, None], 1),
    "column": lambda a, g: jnp.outer(jnp.ones(9), a)[:, g],
    "pair": lambda a, g: jnp.outer(jnp.ones(9), a)[jnp.arange(4), g],
    "from floats": lambda a, g: a[g.astype(float).astype(int)],
    "look-up": lambda a, g: a[g[jnp.array([1, 0])]],
    "jit": jax.jit(lambda a, g: a[g]),
    "checkpoint": jax.checkpoint(lambda a, g: a[g]),
    "vmap": lambda a, g: jax.vmap(lambda i: a[i])(g),
    "scan": lambda a, g: scanned(lambda c, i: (c + a[i], None), g)[0],
    "map": lambda a, g: lax.map(lambda row: lax.map(lambda i: a[i], row), g.reshape(2, 2)),
    "fori": lambda a, g: lax.fori_loop(0, 4, lambda t, c: c + a[g[t]], 0.0),
    "while": lambda a, g: lax.while_loop(lambda c: c < 1, lambda c: c + a[g].sum(), 0.0),
    "cond": lambda a, g: lax.cond(a[0] > 0, lambda: a[g], lambda: jnp.zeros(4)),
    "density": lambda a, g: jax.scipy.stats.gamma.logpdf(1.0, jax.nn.softplus(a[g])).sum(),
    "wrong mask": lambda a, g: jnp.where(~REAL, a[g], 0).sum(),
    "wrong weights": lambda a, g: a[g] @ np.array([0.0, 1, 0, 0]),
    "segment_sum": lambda a, g: jax.ops.segment_sum(jnp.ones(4), g, 3) * a,
    "one_hot": lambda a, g: jax.nn.one_hot(g, 3) @ a,
}


@pytest.mark.parametrize("name", READS)
def test_codes_that_count_from_one_are_refused_however_they_are_read(name):
    with pytest.raises(ValueError, match=r"it is 3, but .* size 3.* from data, .* from 1 to 3"):
        check_inputs(READS[name], EFFECTS, GROUPS)
    check_inputs(READS[name], EFFECTS, GROUPS - 1)


def ragged(a, g):
    """The state runs on through the padding, and is masked afterwards."""
    return scanned(lambda c, i: (c + a[i], c), g)[1][:2]


MASKED = {
    "where": lambda a, g: jnp.where(REAL, norm.logpdf(1.0, a[g]), 0).sum(),
    "by the index": lambda a, g: jnp.where(g < 3, a[g], 0),
    "weights": lambda a, g: (REAL * norm.logpdf(1.0, a[g])).sum(),
    "product": lambda a, g: REAL.astype(float) @ (jnp.outer(a, a)[g] @ a),
    "sum": lambda a, g: jnp.sum(a[g], where=REAL),
    "selected": lambda a, g: a[g][REAL],
    "sliced": lambda a, g: jnp.concatenate([a[g], a])[2:],
    "overwritten": lambda a, g: a[g].at[1].set(0),
    "dropped": lambda a, g: jax.ops.segment_sum(a[g], jnp.where(REAL, g, -1), 3),
    "mask without a rule": lambda a, g: jnp.where(jnp.isin(g, jnp.sort(g)[:3]), a[g], 0),
    "cond": lambda a, g: lax.map(lambda i: lax.cond(i < 3, lambda: a[i], lambda: a[0]), g),
    "scan": lambda a, g: scanned(lambda c, i: (jnp.where(i < 3, c + a[i], c), None), g)[0],
    "ragged": ragged,
    "read ahead": lambda a, g: scanned(lambda c, t: (a[t + 1], c), jnp.arange(3), a[0])[1],
    "clip": lambda a, g: (a.at[g].get(mode="clip"), jnp.take(a, g, mode="clip")),
    "scalar clip": lambda a, g: jax.vmap(lambda i: a.at[i].get(mode="clip"))(g),
    "clipped": lambda a, g: a[jnp.clip(g, 0, 2)] + a[g % 3] + a[g // 2] + a[-g],
    "fill": lambda a, g: (a.at[g].get(mode="fill"), jnp.take(a, g, fill_value=0)),
    "nan_to_num": lambda a, g: jnp.nan_to_num(jnp.take(a, g)),
    "window": lambda a, g: lax.dynamic_slice(a, (g[1],), (2,)),
    "unused": lambda a, g: (a[g], a)[1],
    "JAX's own": lambda a, g: (
        jnp.interp(g, jnp.arange(3.0), a),
        jnp.repeat(a, g[:3], total_repeat_length=7),
        a[jnp.nonzero(g < 3, size=3)[0] % 3],
        jnp.roll(a, g[1]),
        jnp.median(g),
        jnp.unique(g, size=3),
        jnp.diag(a)[jnp.tril_indices(3)],
    ),
}


@pytest.mark.parametrize("name", MASKED)
def test_an_index_that_is_masked_or_clipped_on_purpose_passes(name):
    check_inputs(MASKED[name], EFFECTS, GROUPS)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda p, d: p["a"][GROUPS], r'"a" has size 3.*closed-over.*\n.*line \d+: .*GROUPS'),
        (lambda p, d: p["a"][-2 * d["g"]], r'it is -[46], .*data\["g"\]'),
        (lambda p, d: p["a"][3], "it is 3"),
        (lambda p, d: p["a"][p["z"]], 'it is 7.*from "z"'),
        (lambda p, d: d["g"][d["g"] + 1] * p["a"][0], r'it is 4.*data\["g"\] has size 4'),
        (lambda p, d: lax.fori_loop(1, 4, lambda t, c: c + p["a"][t], 0.0), "it is 3"),
        (lambda p, d: jnp.where(d["g"] < 9, p["a"][d["g"] * d["g"]], 0), "it is 4"),
        (lambda p, d: scanned(lambda c, i: (p["a"][i], c), d["g"], reverse=True)[1][0], "it is 3"),
    ],
)
def test_the_error_names_the_arrays_and_the_value(function, message):
    with pytest.raises(ValueError, match=message):
        check_inputs(function, {"a": EFFECTS, "z": np.int32(7)}, {"g": GROUPS})


def test_a_closed_over_index_can_be_corrected_in_place():
    groups = np.array([1, 2, 3])
    with pytest.raises(ValueError, match="out of range") as held:
        check_inputs(lambda a, _: a[groups], EFFECTS, None)
    groups -= 1
    assert check_inputs(lambda a, _: a[groups], EFFECTS, None).shape == (3,) and held


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x - 7) // 3 + (x - 7) % 4 + lax.div(x - 7, 2) + abs(-x).clip(2, 9),
        lambda x: jnp.stack([x.T[::-1, 1::2].ravel(), *jnp.split(x.ravel(), 3)]),
        lambda x: x[:, jnp.array([[2], [0]]), jnp.array([1, 3, 9])] + x[x[0, 0, 1], 1, 1:].sum(),
        lambda x: jnp.take_along_axis(x, x[::-1] % 3, 1).cumsum(2).max(0),
        lambda x: jnp.take(x, x[0, 0] * 2, 2, fill_value=-1).sum(1),
        lambda x: lax.map(lambda y: lax.map(lambda z: z[z[0] % 4] + y[1], y), x),
    ],
)
def test_numpy_computes_what_jax_does(function):
    x = np.arange(24, dtype=np.int32).reshape(2, 3, 4)
    (result,) = Reader({}).run(jax.make_jaxpr(function)(x), [Value.of(x)])
    np.testing.assert_array_equal(result.known[0], jax.jit(function)(x))


def test_a_product_has_the_axes_of_jax():
    left, right = np.arange(24.0).reshape(2, 3, 4), np.arange(40.0).reshape(4, 5, 2)
    numbers = ((2,), (0,)), ((0,), (2,))
    jaxpr = jax.make_jaxpr(lambda a, b: lax.dot_general(a, b, numbers))(left, right)
    found = primitives.contract(jaxpr.eqns[-1], left[None], right[None])
    np.testing.assert_allclose(found[0], np.einsum("bik,kjb->bij", left, right))


MODEL = jb.Model(lambda a: norm.logpdf(a).sum(), lambda a, g: norm.logpdf(a[g]))
FIT = jb.Fit(np.random.default_rng(0).normal(size=(2, 100, 3)).astype(np.float32))


def propose(key):
    return jax.random.normal(key, (3,))


ENTRY_POINTS = {
    "sample": lambda m: jb.sample(KEY, m, EFFECTS, data=GROUPS),
    "run_chains": lambda m: jb.run_chains(KEY, m, EFFECTS, data=GROUPS),
    "warm_up": lambda m: jb.warm_up(KEY, jb.nuts(), lambda a: m(a, GROUPS), EFFECTS),
    "map_estimate": lambda m: jb.map_estimate(m, EFFECTS, data=GROUPS),
    "laplace": lambda m: jb.laplace(KEY, m, EFFECTS, data=GROUPS),
    "variational": lambda m: jb.variational(KEY, m, EFFECTS, data=GROUPS),
    "smc": lambda m: jb.smc(KEY, m, propose, MODEL.log_prior, data=GROUPS),
    "importance": lambda m: jb.importance(KEY, m, propose, MODEL.log_prior, data=GROUPS),
    "evidence": lambda m: jb.evidence(KEY, m, FIT, data=GROUPS),
    "pathfinder": lambda m: jb.pathfinder(KEY, m, EFFECTS, data=GROUPS),
    "derived": lambda m: jb.sample(
        KEY, m, EFFECTS, data=GROUPS - 1, derived=lambda a, g: {"b": a[g + 1]}
    ),
    "mle": lambda m: jb.mle(MODEL, EFFECTS, data=GROUPS),
    "loo": lambda m: jb.loo(MODEL, FIT, data=GROUPS),
    "log_predictive": lambda m: jb.log_predictive(MODEL, FIT, GROUPS),
    "predict": lambda m: jb.predict(m, FIT, GROUPS),
    "predict one": lambda m: jb.predict(m, FIT, 3),
    "expectation": lambda m: jb.expectation(m, FIT, GROUPS),
    "simulate": lambda m: jb.simulate(KEY, lambda key, a, g: m(a, g), FIT, GROUPS),
    "simulate a prior": lambda m: jb.simulate(KEY, lambda key, a, g: m(a, g), propose, GROUPS),
}


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_every_entry_point_refuses_it(name):
    for model in (MODEL, lambda a, g: MODEL(a, g)):
        with pytest.raises(ValueError, match=r"^An index is out of range: it is 3"):
            ENTRY_POINTS[name](model)
