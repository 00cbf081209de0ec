import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbayes as jb
from jaxbayes.kernels import trajectory


def banana(x):
    return -(x[0] ** 2) / 2 - (x[1] - x[0] ** 2 / 2) ** 2 / 2 - x[2] ** 2 / 8


def exact_draws(count):
    a, b, c = np.random.default_rng(0).normal(size=(3, count)).astype("f4")
    return np.stack([a, b + a**2 / 2, 2 * c], 1)


def one_step(algorithm, starts):
    def step(key, start):
        state, info = algorithm.step(key, algorithm.init(start))
        return state.position, info

    return jax.jit(jax.vmap(step))(jax.random.split(jax.random.key(0), len(starts)), starts)


@pytest.mark.slow
def test_one_step_behaves_like_blackjax():
    starts = exact_draws(20_000)
    ours, info = one_step(jb.to_blackjax(jb.nuts(step_size=0.4), banana), starts)
    theirs, peer = one_step(blackjax.nuts(banana, 0.4, jnp.ones(3)), starts)
    for power in (1, 2):  # Within 4 standard errors: a false alarm once in 2,500 seeds.
        difference = np.asarray(ours**power - theirs**power)
        assert (abs(difference.mean(0)) < 4 * difference.std(0) / len(starts) ** 0.5).all()
    # The U-turn rules differ a little, so these agree in size, not in distribution.
    assert abs(info.acceptance.mean() - peer.acceptance_rate.mean()) < 0.02
    assert 0.7 < info.gradients.mean() / peer.num_integration_steps.mean() < 1.4
    jumps = [np.mean((np.asarray(end) - starts) ** 2) for end in (ours, theirs)]
    assert jumps[0] / info.gradients.mean() > 0.8 * jumps[1] / peer.num_integration_steps.mean()


def test_a_whitened_gaussian_never_gets_a_tree_of_several_periods():
    starts = np.random.default_rng(0).normal(size=(500, 50)).astype("f4")
    kernel = jb.to_blackjax(jb.nuts(step_size=0.8), lambda x: -x @ x / 2)
    assert one_step(kernel, starts)[1].gradients.max() <= 7


def test_ticks_and_nested_loops_make_the_same_draw(x64):
    tuning = jb.nuts(step_size=0.2, max_depth=5).first_tuning(3, np.float64)
    value_and_gradient = jax.value_and_grad(banana)

    def both(point, noise):
        value, gradient = value_and_gradient(point)
        draw, starts = (
            trajectory.Draw(point, gradient, value, value),
            trajectory.no_checkpoints(point, tuning),
        )
        tree = trajectory.begin(draw, noise, tuning, starts)
        ticked, _ = jax.lax.while_loop(
            lambda carry: ~carry[1],
            lambda carry: trajectory.tick(carry[0], tuning, value_and_gradient),
            (tree, False),
        )
        return ticked, trajectory.run(tree, tuning, value_and_gradient)

    generator = np.random.default_rng(1)
    noise = trajectory.Noise(
        generator.normal(size=(300, 3)), generator.integers(2**32, size=(300, 2), dtype="u4")
    )
    ticked, nested = jax.jit(jax.vmap(both))(exact_draws(300).astype(float), noise)
    np.testing.assert_array_equal(ticked.size, nested.size)
    np.testing.assert_allclose(ticked.proposal.point, nested.proposal.point, atol=1e-9)
    assert len(np.unique(nested.size)) > 5
    assert nested.size.max() == 31


def test_coin_flips_are_uniform_and_uncorrelated():
    seeds = np.random.default_rng(0).integers(2**32, size=(50_000, 2), dtype="u4")
    uniforms = jax.vmap(jax.vmap(trajectory._uniform, (None, 0)), (0, None))
    flips = np.asarray(uniforms(seeds, np.arange(-8, 16)), float)
    limit = 5 / 50_000**0.5  # Five standard errors, over 300 comparisons.
    assert abs(flips.mean(0) - 0.5).max() < limit * 12**-0.5
    assert abs(np.corrcoef(flips.T) - np.eye(24)).max() < limit


def test_a_tree_of_one_step_moves_as_often_as_it_accepts():
    starts = exact_draws(4000)
    ends, info = one_step(jb.to_blackjax(jb.nuts(step_size=0.7, max_depth=1), banana), starts)
    moved = (ends != starts).any(1)
    assert abs(moved.mean() - info.acceptance.mean()) < 4 * 0.5 / 4000**0.5
