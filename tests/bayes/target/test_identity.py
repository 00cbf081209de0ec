import argparse
import functools
import sys
import types
from typing import NamedTuple

import jax
import numpy as np
import pytest
from flax import nnx

from jaxbayes.target.identity import ProgramCache

SHIFT = np.zeros(2)


def reused(cache, watched):
    with cache.entry(watched) as programs:
        found = bool(programs)
        programs["program"] = 1
    return found


class Holder:
    def __init__(self):
        self.values = {"shift": np.zeros(2)}

    def density(self, x):
        return x + self.values["shift"]


def helper(x):
    return x + SHIFT


@pytest.mark.parametrize("wrap", [lambda f: f, functools.partial, jax.jit])
def test_a_reassigned_global_is_noticed_through_other_functions(wrap, monkeypatch):
    cache, function = ProgramCache(), wrap(lambda x: helper(x) ** 2)
    assert [reused(cache, function), reused(cache, function)] == [False, True]
    monkeypatch.setitem(globals(), "SHIFT", np.ones(2))
    assert not reused(cache, function)


def test_changes_in_place_are_noticed():
    cache, holder, options = ProgramCache(), Holder(), types.SimpleNamespace(scale=1.0)

    def function(x):
        return holder.density(x) * options.scale

    assert [reused(cache, function), reused(cache, function)] == [False, True]
    holder.values["shift"][1] = 3
    assert [reused(cache, function), reused(cache, function)] == [False, True]
    options.scale = 2.0
    assert not reused(cache, function)


class Base:
    def inherited(self):
        return SHIFT


class Heir(Base):
    pass


class Properties:
    shift = property(lambda _: SHIFT)


class Indexed:
    def __getitem__(self, index):
        return SHIFT[index]


class Named(NamedTuple):
    def shift(self):
        return SHIFT


@pytest.mark.parametrize("kind", [Heir, Properties, Indexed, Named])
def test_a_global_is_noticed_through_any_kind_of_method(kind, monkeypatch):
    cache, instance = ProgramCache(), kind()
    assert [reused(cache, instance), reused(cache, instance)] == [False, True]
    monkeypatch.setitem(globals(), "SHIFT", np.ones(2))
    assert not reused(cache, instance)


class Slotted:
    __slots__ = ("scale",)


def test_layers_slots_options_and_submodules_are_watched():
    layer, slotted, options = nnx.Linear(1, 1, rngs=nnx.Rngs(0)), Slotted(), argparse.Namespace()
    package, inner = types.ModuleType("own"), types.ModuleType("own.inner")
    package.inner, inner.package = inner, package
    cache, function = ProgramCache(), lambda: (layer, slotted, options, package.inner.package.scale)

    def train():
        layer.kernel[...] += 1

    changes = [functools.partial(setattr, x, "scale", 2) for x in (slotted, options, package)]
    assert not reused(cache, function)
    for change in (train, *changes):
        assert reused(cache, function)
        change()
        assert not reused(cache, function)


def test_only_the_most_recent_entries_are_kept():
    cache, functions = ProgramCache(2), [lambda: 0, lambda: 1, lambda: 2]
    assert not any(reused(cache, function) for function in functions)
    assert reused(cache, functions[2])
    assert not reused(cache, functions[0])


def test_a_package_installed_outside_the_environment_is_not_searched(monkeypatch):
    package = types.ModuleType("elsewhere")
    package.__file__, package.calls = "/opt/other/site-packages/elsewhere.py", 0
    monkeypatch.setitem(sys.modules, "elsewhere", package)
    cache, function = ProgramCache(), lambda: package.calls
    assert not reused(cache, function)
    package.calls += 1
    assert reused(cache, function)
