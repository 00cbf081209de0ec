"""A function is known by what it computes, however Python changed it."""

import functools
import importlib
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from flax import nnx
from sklearn.preprocessing import StandardScaler

import jaxbayes as jb
from jaxbayes.core import compile
from jaxbayes.core.compile import Program, trace


def a_global():
    space = {"SHIFT": 0.0}
    exec("def helper(): return SHIFT", space)
    return functools.partial(space["helper"]), lambda: space.update(SHIFT=5.0)


def an_array_in_place(dtype, size):
    array = np.zeros(size, dtype)
    return lambda: jnp.mean(array), lambda: np.add(array, 5, array)


def a_series_with_another_index():
    series = pd.Series({"mu": 0.0, "other": 5.0})
    return lambda: series["mu"], lambda: setattr(series, "index", ["other", "mu"])


def a_refitted_scaler():
    scaler = StandardScaler().fit([[-1.0], [1]])
    return lambda: scaler.mean_[0], lambda: scaler.fit([[4.0], [6]])


def a_trained_layer():
    layer = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    return lambda: layer(jnp.zeros(1))[0], lambda: layer.bias.set_value(jnp.full(1, 5.0))


def code_replaced_as_autoreload_does():
    def helper():
        return 0.0

    return helper, lambda: setattr(helper, "__code__", (lambda: 5.0).__code__)


def an_attribute_of_a_library():
    module = types.ModuleType("elsewhere")
    module.__file__, module.shift = "/site-packages/elsewhere.py", 0.0
    return lambda: module.shift, lambda: setattr(module, "shift", 5.0)


def a_constant_inside_a_loop():
    held = [0.0]
    total = lambda: jax.lax.fori_loop(0, 5, lambda _, x: x + held[0], 0.0)  # noqa: E731
    return total, lambda: held.insert(0, 1.0)


CHANGES = [
    a_global,
    *(functools.partial(an_array_in_place, t, n) for t in ("f8", "f4", "i8") for n in (3, 300)),
    a_series_with_another_index,
    a_refitted_scaler,
    a_trained_layer,
    code_replaced_as_autoreload_does,
    an_attribute_of_a_library,
    a_constant_inside_a_loop,
]


@pytest.mark.parametrize("make", CHANGES)
def test_a_change_is_noticed(make):
    read, change = make()

    def function(x):
        return x + read()

    assert Program(function)(1.0) == 1
    change()
    assert Program(function)(1.0) == 6


@pytest.mark.parametrize(
    "estimate",
    [
        lambda f: jb.sample(jax.random.key(0), f, 0.0).draws.mean(),
        lambda f: jb.sample(jax.random.key(0), f, 0.0, kernel=jb.mala(), draws=2000).draws.mean(),
        lambda f: jb.map_estimate(f, 1.0).params,
    ],
    ids=["nuts", "stepper", "map"],
)
def test_an_array_changed_in_place_is_noticed_and_compiles_nothing(estimate, compilations):
    y = np.zeros(100)

    def logdensity(mu):
        return jax.scipy.stats.norm.logpdf(y, mu).sum()

    assert estimate(logdensity) == pytest.approx(0, abs=0.02)
    before = compilations()
    y += 5
    assert estimate(logdensity) == pytest.approx(5, abs=0.02)
    assert compilations() == before


def test_a_reloaded_module_is_noticed(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "edited_model.py").write_text("def centre(): return 1.0")
    module = importlib.import_module("edited_model")

    def logdensity(x):
        return -((x - module.centre()) ** 2)

    assert jb.map_estimate(logdensity, 0.0).params == pytest.approx(1)
    (tmp_path / "edited_model.py").write_text("def centre(): return 25.0")
    importlib.reload(module)
    assert jb.map_estimate(logdensity, 0.0).params == pytest.approx(25)


def with_jvp(slope):
    function = jax.custom_jvp(lambda x: 2 * x)
    function.defjvp(lambda primals, tangents: (function(*primals), slope * tangents[0]))
    return function


def with_vjp(slope):
    function = jax.custom_vjp(lambda x: 2 * x)
    function.defvjp(lambda x: (function(x), None), lambda _, cotangent: (slope * cotangent,))
    return function


@pytest.mark.parametrize("make", [with_jvp, with_vjp])
def test_a_function_is_also_known_by_its_custom_derivative(make):
    first, again, other = (trace(make(slope), 1.0) for slope in (2.0, 2.0, 3.0))
    assert first.computation is again.computation
    assert [jax.grad(traced)(1.0) for traced in (first, other)] == [2, 3]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jax.nn.softplus(x).sum() + jax.nn.relu(x).max() + jax.nn.softmax(x)[0],
        lambda x: jnp.linalg.solve(jnp.diag(x), x) @ jnp.sort(x) + jnp.cumsum(x).argmax(),
        lambda x: jax.lax.scan(lambda c, y: (c * y, c), 1.0, x.at[jnp.array([1])].add(2))[0],
        lambda x: jax.checkpoint(lambda x: jax.random.gamma(jax.random.key(0), x))(x),
        lambda x: jax.lax.cond(x[0] > 0, lambda: jax.scipy.special.xlogy(x, x), lambda: x),
    ],
)
def test_the_same_function_is_recognised(function):
    first, second = (trace(function, np.ones(3, "f4")) for _ in range(2))
    assert first.computation is second.computation


def test_only_the_most_recent_entries_are_kept(monkeypatch):
    monkeypatch.setattr(compile, "MOST_KEPT", 2)
    monkeypatch.setattr(compile, "_CACHE", type(compile._CACHE)())
    values = [compile.cached(key, object) for key in "abac"]
    assert compile.cached("a", object) is values[0] is values[2]
    assert compile.cached("b", object) is not values[1]
