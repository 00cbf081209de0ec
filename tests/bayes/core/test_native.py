"""XLA's internals are used where they are tested, and the plain path gives the same answers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbayes as jb
from jaxbayes.core import native
from jaxbayes.core.placement import Placement
from jaxbayes.models import lda

KEY = jax.random.key(0)
MARK = "xla_cpu_small_call"


@pytest.fixture(autouse=True)
def nothing_refused_or_reported_yet(monkeypatch):
    monkeypatch.delenv("JAXBAYES_NATIVE", raising=False)
    monkeypatch.setattr(native, "_refusals", [])
    native._report.cache_clear()


def is_marked(loop):
    return MARK in jax.jit(native.native(loop)).lower(np.ones(4, "f4")).as_text()


def doubled(x):
    return jax.lax.fori_loop(0, 3, lambda _, x: 2 * x, x)


def assert_samples_rightly():
    draws = jb.sample(KEY, lambda x: -((x - 3) ** 2) / 8, 0, devices=jax.devices()[:1]).draws
    assert (draws.mean(), draws.std()) == pytest.approx((3, 2), abs=0.2)


@pytest.mark.parametrize("kernel", [jb.nuts(), jb.cycle(jb.nuts(), jb.hmc(), jb.slice_sampler())])
def test_the_built_in_kernels_are_native(kernel, monkeypatch):
    def report(executable):
        raise InterruptedError(executable.is_native)

    def compile_set_up_only(executable, compile=native.Executable.compile):
        (report if executable._options["xla_backend_optimization_level"] else compile)(executable)

    monkeypatch.setattr(native.Executable, "compile", compile_set_up_only)
    with pytest.raises(InterruptedError, match="True"):
        jb.sample(KEY, lambda x: -x @ x, np.zeros(60), kernel=kernel, devices=jax.devices()[:1])


def test_the_installed_jax_is_a_tested_one():
    assert jax.__version__ in native.TESTED


def test_only_known_operations_go_into_a_native_function():
    def found(function, *shape):
        return native.survey(jax.jit(function).trace(np.ones(shape, "f4")).jaxpr)

    assert found(lambda x: jax.lax.scan(lambda c, y: (c + y, c), 0.0, x), 9).emitted
    assert not found(lambda x: jax.lax.map(jnp.linalg.cholesky, x), 2, 3, 3).emitted
    assert not found(lambda x: x @ x, 40, 40).emitted
    assert not found(jnp.sum, 10**6).small


def test_a_loop_with_an_unknown_operation_is_left_plain(caplog):
    assert is_marked(doubled)
    assert not caplog.records
    assert not is_marked(lambda x: jnp.sort(doubled(x)))
    assert "sort" in caplog.text


def test_the_switch_turns_everything_off_in_silence(monkeypatch, caplog):
    def topics():
        documents = [["cat", "dog"] * 9, ["bond", "stock"] * 9]
        return lda.fit(KEY, documents, num_topics=2, sweeps=20).topic_words

    expected, options, compile = topics(), [], jax.stages.Lowered.compile

    def record(lowered, chosen=None, **more):
        options.append((chosen, MARK in lowered.as_text()))
        return compile(lowered, chosen, **more)

    monkeypatch.setenv("JAXBAYES_NATIVE", "0")
    monkeypatch.setattr(jax.stages.Lowered, "compile", record)
    assert_samples_rightly()
    np.testing.assert_allclose(topics(), expected)
    assert options and all(used == ({}, False) for used in options)
    assert not caplog.records


def test_an_untested_jax_falls_back_and_says_so_once(monkeypatch, caplog):
    monkeypatch.setattr(native, "TESTED", ())
    assert not is_marked(doubled) and not is_marked(doubled)
    assert [f"untested on JAX {jax.__version__}" in line for line in caplog.messages] == [True]


def test_an_xla_that_refuses_the_options_falls_back_and_says_so_once(monkeypatch, caplog):
    monkeypatch.setattr(native, "_options", lambda *_, **__: {"xla_no_such_option": True})
    monkeypatch.setattr("jaxbayes.core.compile._CACHE", type(jb.core.compile._CACHE)())
    assert_samples_rightly()
    assert_samples_rightly()
    assert ["XLA refused" in line for line in caplog.messages] == [True]


@pytest.mark.parametrize("rows", [7, 30_000])
def test_a_native_function_computes_what_a_plain_one_does(rows):
    def density(x, data):
        mean = x[data["group"]] + data["matrix"] @ jnp.cumsum(x) + jax.nn.logsumexp(x)
        mean += 0 * closed_over[0].sum() + closed_over[1][:rows] / 100
        path = jax.lax.scan(lambda a, b: (jnp.tanh(a + b),) * 2, x[0], x.at[2].set(1.0))[1]
        extra = jax.lax.cond(x[0] > 0, jnp.sin, jnp.cos, path) + jax.scipy.special.gammaln(x**2)
        return jnp.mean(jax.nn.softplus(mean)) + extra.sum() + jax.scipy.stats.norm.logcdf(x).max()

    def descend(data, x):
        return jax.lax.fori_loop(
            0, data["steps"], lambda _, x: x - jax.grad(density)(x, data) / 50, x
        )

    generator = np.random.default_rng(0)
    closed_over = generator.integers(9, size=500), jnp.asarray(generator.normal(size=30_000))
    data = {"group": generator.integers(8, size=rows), "matrix": generator.normal(size=(rows, 8))}
    data, starts = data | {"steps": 3, "unused": 1.0}, np.linspace(0.5, 2, 8, dtype="f4")[None]
    where = Placement.choose(1, None, None)
    program = where.lower(descend, where.share(data), starts)
    result = where.call(program, where.share(data), starts, brief=False)
    assert program.is_native == (jax.__version__ != "0.11.2")  # That one emits no scatter.
    assert MARK in program._compiled.as_text() or not program.is_native
    np.testing.assert_allclose(result[0], jax.jit(descend)(data, starts[0]), rtol=1e-4)
