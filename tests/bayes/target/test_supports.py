import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxbayes as jb
from jaxbayes.target import Layout, prepare_position, supports


def every(value):
    return value.ravel()


# Each support with a shape, and the entries that its densities are written over.
CASES = {
    "positive": (jb.positive, (3,), every),
    "unit": (jb.unit_interval, (), every),
    "interval": (jb.interval([-2, 0, 5], 7), (2, 3), every),
    "above": (jb.interval(3, np.inf), (2,), every),
    "below": (jb.interval(-np.inf, -1), (2,), every),
    "simplex": (jb.simplex, (2, 4), lambda value: value[..., :-1].ravel()),
    "ordered": (jb.ordered, (2, 3), every),
    "positive_ordered": (jb.positive_ordered, (2, 3), every),
    "covariance": (jb.covariance, (2, 3, 3), lambda v: v[:, *np.tril_indices(3)].ravel()),
    "variance": (jb.covariance, (1, 1), every),
    "cholesky": (
        jb.correlation_cholesky,
        (2, 4, 4),
        lambda v: v[:, *np.tril_indices(4, -1)].ravel(),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_round_trip_and_jacobian_match_automatic_differentiation(case, x64):
    support, shape, free_entries = CASES[case]
    layout = Layout.of(np.zeros(shape), support)
    on_device = jax.jit(layout.unflatten)
    jacobian = jax.jit(jax.jacfwd(lambda vector: free_entries(layout.unflatten(vector)[0])))

    @settings(max_examples=25, derandomize=True, deadline=None, database=None)
    @given(st.lists(st.floats(-3, 3), min_size=layout.size, max_size=layout.size))
    def check(vector):
        vector = np.array(vector)
        value, log_jacobian = layout.unflatten(vector)
        assert np.all(support.contains(value))
        np.testing.assert_allclose(layout.flatten(value), vector, atol=1e-8)
        np.testing.assert_allclose(on_device(vector)[0], value, atol=1e-12)
        np.testing.assert_allclose(log_jacobian, np.linalg.slogdet(jacobian(vector))[1], atol=1e-7)

    check()


@pytest.mark.parametrize("case", CASES)
def test_leading_axes_act_like_a_loop(case):
    support, shape, _ = CASES[case]
    layout = Layout.of({"a": 0.0, "b": np.zeros(shape)}, {"b": support})
    vectors = np.random.default_rng(0).normal(size=(2, 3, layout.size))
    positions, log_jacobians = layout.unflatten(vectors)
    one, log_jacobian = layout.unflatten(vectors[1, 2])
    np.testing.assert_allclose(positions["b"][1, 2], one["b"])
    np.testing.assert_allclose(log_jacobians[1, 2], log_jacobian)
    np.testing.assert_allclose(layout.flatten(positions), vectors, atol=1e-9)
    assert supports.decode(supports.encode(support)) == support


def test_a_support_on_a_subtree_covers_its_leaves():
    position = {"a": 0.0, "scales": {"x": 1.0, "y": (1.0, 2.0)}}
    assert supports.resolve(position, {"scales": jb.positive}) == (
        supports.real,
        *[jb.positive] * 3,
    )


def test_a_density_with_supports_is_zero_outside_them():
    density = jb.with_supports(lambda p: -p["w"].sum(), {"w": jb.simplex})
    assert density({"w": jnp.array([0.3, 0.7])}) == -1
    assert density({"w": jnp.array([0.3, 0.8])}) == -np.inf


@pytest.mark.parametrize("bounds", [(1, 1), (2, 1), (np.nan, 1), ([0, -np.inf], 1)])
def test_impossible_intervals_are_refused(bounds):
    with pytest.raises(ValueError, match="interval"):
        jb.interval(*bounds)


def test_sum_to_zero_keeps_lengths_so_its_density_is_over_the_planes_area():
    basis, terms = jb.sum_to_zero.constrain(np.eye(4))
    np.testing.assert_allclose(basis @ basis.T, np.eye(4), atol=1e-12)
    np.testing.assert_allclose(jb.sum_to_zero.unconstrain(basis), np.eye(4), atol=1e-12)
    assert terms is None
    assert jb.sum_to_zero.contains(basis).all()


@pytest.mark.parametrize(
    ("support", "start"),
    [
        (jb.covariance, [[1, 2], [2, 1]]),
        (jb.covariance, [[1, 0.5], [0, 1]]),
        (jb.covariance, [1, 1]),
        (jb.positive_ordered, [0, 1]),
        (jb.positive_ordered, [2, 1]),
        (jb.sum_to_zero, [1, 1]),
        (jb.sum_to_zero, 0),
        (jb.unit_vector, [0, 0]),
        (jb.circular, 4),
    ],
)
def test_a_start_outside_its_support_is_refused(support, start):
    with pytest.raises(ValueError, match=f'(?s)"x".* {support}'):
        prepare_position({"x": start}, {"x": support})


@pytest.mark.parametrize("support", [jb.ordered, jb.positive_ordered])
def test_a_start_with_ties_is_spread(support):
    assert np.all(support.contains(prepare_position(np.ones((2, 3)), support)))


@pytest.mark.parametrize("size", [2, 5])
def test_the_lkj_density_is_numpyros(size):
    from numpyro.distributions import LKJCholesky

    layout, concentrations = Layout.of(np.eye(size), jb.correlation_cholesky), np.array([0.5, 1, 7])
    factors = layout.unflatten(np.random.default_rng(0).normal(size=(3, layout.size)) / 2)[0]
    with jax.numpy_rank_promotion("allow"):
        theirs = jax.jit(lambda c, x: LKJCholesky(size, c).log_prob(x))(concentrations, factors)
    ours = jax.jit(jb.lkj_logpdf)(factors, concentrations)
    np.testing.assert_allclose(ours, theirs, atol=1e-3)
    with pytest.raises(ValueError, match="concentration must be positive"):
        jb.lkj_logpdf(factors, 0)
