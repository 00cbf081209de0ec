"""What is traced or compiled for one module is reused only while it computes the same function."""

import sys

import jax
import numpy as np
import pytest
from flax import nnx

from jaxbayes import nn
from jaxbayes.core.compile import Program
from jaxbayes.nn.objective import LogPosterior
from jaxbayes.nn.preparation import prepare

GAIN, UNUSED = 1.0, 0
X = np.linspace(-1, 1, 16)[:, None]


class Base(nnx.Module):
    def __call__(self, x):
        gain, _ = GAIN, UNUSED
        return self.head(gain * x)


class Scaled(Base):
    def __init__(self):
        self.head = nnx.Linear(1, 1, rngs=nnx.Rngs(0))


def test_a_fit_follows_a_changed_global_and_an_earlier_posterior_refuses_it(monkeypatch, tmp_path):
    def fit():
        options = {"method": nn.Laplace(steps=200, draws=4), "noise": 0.01, "standardize": False}
        return nn.fit(jax.random.key(0), Scaled(), X, 2 * X[:, 0], **options)

    first = fit()
    monkeypatch.setattr(sys.modules[__name__], "UNUSED", 1)
    assert first.predict([[1.0]]).mean == pytest.approx(2, abs=0.05)
    monkeypatch.setattr(sys.modules[__name__], "GAIN", 4.0)
    second = fit()
    assert second.draws["head.kernel"].mean() == pytest.approx(0.5, abs=0.02)
    assert second.predict([[1.0]]).mean == pytest.approx(2, abs=0.05)
    for use in (lambda: first.predict([[1.0]]), lambda: first.save(tmp_path / "first")):
        with pytest.raises(ValueError, match="no longer computes the function that was fitted"):
            use()


def test_a_prior_follows_its_closure():
    def prior(_):
        return level

    def log_prior():
        task = prepare(Scaled(), X, X[:, 0], prior=prior, noise=1.0)
        return Program(LogPosterior.log_prior, task.objective)(task.start, task.data)

    for level in (1.0, 2.0):
        assert log_prior() == level


@pytest.mark.parametrize("build", [Scaled, lambda: nn.MLP(1, [3], 1, rngs=nnx.Rngs(0))])
def test_modules_of_one_architecture_share_a_program(build):
    tasks = [prepare(build(), X, X[:, 0]) for _ in range(2)]
    first, second = (Program(task.objective).trace(task.start, task.data) for task in tasks)
    assert first.computation is second.computation
