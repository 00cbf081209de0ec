import re

import jax
import numpy as np
import pytest


def target(data):
    from jaxbayes.target import Target

    return Target(None, data)


def advance(kernel, key, data, position, steps):
    def step(state, key):
        return kernel.step(key, target(data), state)[0], None

    state = kernel.init(target(data), position)
    return jax.lax.scan(step, state, jax.random.split(key, steps))[0]


@pytest.fixture
def run_each():
    """Step one chain for each (data, position) along the leading axis; return the positions."""

    def run(kernel, data, positions, steps):
        keys = jax.random.split(jax.random.key(0), len(jax.tree.leaves(positions)[0]))

        def each(arguments):
            return advance(kernel, *arguments, steps).position

        return jax.device_get(jax.jit(lambda *x: jax.lax.map(each, x))(keys, data, positions))

    return run


@pytest.fixture
def largest_drift():
    """Geweke's joint test: if (position, data) come from the model, a sweep keeps their law.

    It returns the largest z-score of the change in bounded statistics. For up to 100 of them, a
    correct kernel exceeds 4.5 with a probability below 0.001.
    """

    def drift(before, after):
        change = np.concatenate(
            [np.reshape(b - a, (len(a), -1)) for a, b in zip(before, after, strict=True)], 1
        )
        assert (change.std(0) > 0).all(), "a statistic never moved"
        return abs(change.mean(0) / change.std(0)).max() * len(change) ** 0.5

    return drift


@pytest.fixture
def lower_for(accelerator, monkeypatch):
    """The text of two chains' sweeps, traced as on an accelerator and lowered for one."""

    def lower(kernel, data, position):
        keys = jax.random.split(jax.random.key(0), 2)
        chains = jax.vmap(lambda key, data: advance(kernel, key, data, position, 2), (0, None))
        with monkeypatch.context() as patch:
            patch.setattr(jax, "default_backend", lambda: accelerator.backend)
            text = accelerator.lower(chains, keys, data).mlir_module()
        assert "xla_cpu_small_call" not in text and "callback" not in text
        products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
        assert all("HIGHEST" in line for line in products)
        return text

    return lower


@pytest.fixture
def largest_copy_in_native_loops():
    """A table copied on each turn of a loop would make a sweep's cost quadratic."""

    def largest(kernel, data, position):
        program = jax.jit(lambda *arguments: advance(kernel, *arguments, 1))
        text = program.lower(jax.random.key(0), data, position).compile().as_text()
        bodies = dict(re.findall(r"^%(\S+) [^\n]*\{\n(.*?)^\}", text, re.M | re.S))

        def loops_in(name):
            for inner in re.findall(r"(?:body|to_apply)=%([\w.\-]+)", bodies[name]):
                yield inner
                yield from loops_in(inner)

        # Only our own mark has `inlineable`. XLA also marks short loops over whole arrays.
        marked = re.findall(r"to_apply=%([\w.\-]+), frontend_attributes=[^\n]*inlineable", text)
        assert marked, "no loop was compiled as one function"
        shapes = re.findall(
            r"\[([\d,]+)\]\S* copy\(", "".join(bodies[x] for m in marked for x in loops_in(m))
        )
        return max((np.prod(list(map(int, shape.split(",")))) for shape in shapes), default=0)

    return largest
