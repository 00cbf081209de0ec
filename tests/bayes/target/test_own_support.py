"""A user's own support, sampled beside the matrix and vector supports of the library."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbayes as jb
from jaxbayes.target import prepare_position, support, supports

KEY = jax.random.key(0)


class Above(jb.Support):
    def __init__(self, low):
        self.low = low

    def constrain(self, free):
        return self.low + jnp.exp(free), free

    def unconstrain(self, value):
        return jnp.log(value - self.low)


SCALE = np.array([[1e4, 0.5], [0.5, 1e-4]])
INIT = {"own": 4.0, "cov": np.eye(2), "gaps": np.ones(2), "zero": np.zeros(3), "lkj": np.eye(2)}
SUPPORTS = {"own": Above(3.0), "cov": jb.covariance, "gaps": jb.positive_ordered}
SUPPORTS |= {"zero": jb.sum_to_zero, "lkj": jb.correlation_cholesky}


def logdensity(params):
    (a, b), (_, d) = params["cov"]
    wishart = 1.5 * jnp.log(a * d - b**2) - jnp.sum(np.linalg.inv(SCALE) * params["cov"]) / 2
    rest = -params["own"] - params["gaps"].sum() - jnp.sum((params["zero"] - np.arange(3)) ** 2) / 2
    return wishart + rest + jb.lkj_logpdf(params["lkj"], 2.0)


@pytest.fixture(scope="module")
def fit():
    return jb.sample(KEY, logdensity, INIT, SUPPORTS)


def test_each_support_gives_its_known_means(fit):
    """To 5 Monte Carlo errors. A dropped Jacobian would move each by far more."""
    known = {"own": 4, "cov": 6 * SCALE, "gaps": [0.5, 1.5], "zero": [-1, 0, 1], "lkj": 0.2}
    rows = jb.Fit(fit.draws | {"lkj": fit.draws["lkj"][..., 1, 0] ** 2}).summary().values()
    for row, mean in zip(rows, np.hstack([np.ravel(known[n]) for n in sorted(known)]), strict=True):
        assert abs(row["mean"] - mean) < 5 * row["mcse"]


def test_a_saved_fit_gets_its_supports_back_and_continues(fit, tmp_path):
    fit.save(tmp_path / "fit")
    loaded = jb.load(tmp_path / "fit")
    assert loaded.supports == SUPPORTS != SUPPORTS | {"own": Above(2.0)}
    longer = jb.extend(loaded, logdensity, draws=10)
    assert longer.draws["own"].shape == (4, 1010)
    assert longer.draws["own"].min() > 3


def test_a_program_without_the_class_reads_the_draws_and_says_what_is_missing(
    fit, tmp_path, monkeypatch
):
    fit.save(tmp_path / "fit")
    with monkeypatch.context() as patch:
        patch.setattr(support, "_CLASSES", {})
        loaded = jb.load(tmp_path / "fit")
        assert loaded.summary()["own"] == fit.summary()["own"]
        with pytest.raises(ValueError, match=r"Above\(low=3.0\), which is missing. Define"):
            jb.extend(loaded, logdensity, draws=10)
    loaded.save(tmp_path / "again")
    assert jb.load(tmp_path / "again").supports == SUPPORTS


def test_a_support_that_holds_code_continues_once_it_is_passed_again(fit, tmp_path):
    own = Above(3.0)
    own.helper = lambda x: x
    jb.sample(KEY, logdensity, INIT, SUPPORTS | {"own": own}).save(tmp_path / "fit")
    loaded = jb.load(tmp_path / "fit")
    with pytest.raises(ValueError, match="It holds code"):
        jb.extend(loaded, logdensity, draws=10)
    longer = jb.extend(loaded, jb.with_supports(logdensity, {"own": own}), draws=10)
    np.testing.assert_array_equal(longer.draws["own"][:, :1000], fit.draws["own"])


def test_attributes_may_be_arrays_and_other_supports(tmp_path):
    @dataclasses.dataclass(frozen=True, eq=False)
    class Nested(jb.Support):
        shift: np.ndarray
        parts: tuple

    own = Nested(np.arange(2.0), (jb.interval(0, 2), Above(1.0), "text"))
    jb.Fit(np.zeros((1, 4)), supports=own).save(tmp_path / "fit")
    assert jb.load(tmp_path / "fit").supports == own == supports.decode(supports.encode(own))


class NoJacobian(Above):
    def constrain(self, free):
        return self.low + jnp.exp(free), None


class WrongInverse(Above):
    def unconstrain(self, value):
        return jnp.log(value)


class SumsTheStack(Above):
    def constrain(self, free):
        return self.low + jnp.exp(free), free.sum()


@pytest.mark.parametrize(
    ("kind", "fault"),
    [(NoJacobian, "log Jacobian of 0"), (WrongInverse, "not the inverse"), (SumsTheStack, "stack")],
)
def test_a_faulty_support_is_refused(kind, fault):
    with pytest.raises(ValueError, match=f'of "x" is faulty: .*{fault}'):
        prepare_position({"x": [5.0, 6.0]}, {"x": kind(3.0)})
