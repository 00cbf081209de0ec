import functools
import sys
import types

import jax
import numpy as np
import pytest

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
