import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbayes as jb

pytestmark = pytest.mark.filterwarnings("ignore::jaxbayes.SamplingWarning")
INIT, SUPPORTS = {"x": 100.0, "s": 1.0}, {"s": jb.positive}
POINTS = {"x": [-50.0, 50.0, 50.0, -50.0], "s": [1.0, 2.0, 3.0, 4.0]}


def two_modes(p):
    return jnp.where(abs(p["x"]) > 60, -jnp.inf, -((abs(p["x"]) - 50) ** 2) / 2) - p["s"]


def sample(starts, **options):
    options = {"draws": 20, "warmup": 0, "kernel": jb.random_walk()} | options
    return jb.sample(jax.random.key(0), two_modes, INIT, SUPPORTS, starts=starts, **options)


def sides(fit):
    return np.sign(fit.draws["x"]).mean(1).tolist()


def test_each_chain_starts_at_its_own_point_wherever_init_is():
    fit = sample(POINTS)
    assert sides(fit) == [-1, 1, 1, -1]
    listed = sample([{"x": x, "s": s} for x, s in zip(*POINTS.values(), strict=True)])
    np.testing.assert_equal(listed.draws, fit.draws)
    assert sides(jb.extend(fit, two_modes, draws=5, kernel=jb.random_walk())) == [-1, 1, 1, -1]


def test_a_fit_gives_starts_from_all_its_chains_or_by_its_weights():
    fit = sample(POINTS, keep=lambda p: {"both": p, "x": -p["x"]})
    assert sides(sample(fit)) == [-1, 1, 1, -1]
    x = np.linspace(-55, 55, 100)[None]
    weighted = jb.Fit({"x": x, "s": (x > -45) * 0.0 + (x < -50)}, log_weights=-10 * x)
    assert sides(sample(weighted)) == [-1] * 4
    with pytest.raises(ValueError, match='keep= dropped or changed "s"'):
        sample(sample(POINTS, keep="x"))


def test_r_hat_is_nested_only_where_groups_share_their_starts():
    x = 50 + np.linspace(0, 1, 64)
    apart = sample({"x": x, "s": x}, chains=64)
    assert apart.superchains is None
    assert jb.extend(apart, two_modes, draws=5, kernel=jb.random_walk()).superchains is None
    assert sample({"x": np.repeat(x[:4], 16), "s": np.ones(64)}, chains=64).superchains == 4
    grouped = sample(sample(POINTS), chains=64)
    assert (grouped.superchains, sides(grouped)) == (4, np.repeat([-1, 1, 1, -1], 16).tolist())


def test_a_checkpoint_knows_its_starts(tmp_path):
    fit = sample(POINTS, checkpoint=tmp_path)
    np.testing.assert_equal(sample(POINTS, checkpoint=tmp_path).draws, fit.draws)
    with pytest.raises(ValueError, match="another starts"):
        sample(POINTS | {"x": [50.0] * 4}, checkpoint=tmp_path)


@pytest.mark.parametrize(
    ("starts", "message"),
    [
        ({"x": [50.0] * 3, "s": [1.0] * 3}, "3 points, but there are 4 chains"),
        ([INIT] * 2, "2 points, but there are 4 chains"),
        (INIT, "needs a leading axis of 4"),
        ({"x": POINTS["x"]}, "needs a leading axis of 4"),
        (POINTS | {"s": [1, 1, -1, 1]}, "in the start of chain 2, outside its support"),
        (POINTS | {"x": [50, 70, 50, 50]}, "-inf at the start of chain 1"),
        (jb.Fit({"y": np.ones((1, 9))}), "a fit of the same parameters"),
    ],
)
def test_bad_starts_are_refused(starts, message):
    with pytest.raises(ValueError, match=message):
        sample(starts)
