import jax
import numpy as np
import pytest
from scipy.special import logsumexp

from jaxcpc.loss.negatives import Rows, Rule, sample_negatives

pytestmark = pytest.mark.usefixtures("quick_compiles")


def sampler(arguments, size):
    def sample(key, arrays):
        rule = Rule(arrays["key_mask"], arrays.get("key_groups"), arguments["negatives"])
        rows = Rows(arrays["positives"], arrays.get("query_groups"))
        return sample_negatives(key, rule, rows, len(rule.mask), size)

    arrays = {name: value for name, value in arguments.items() if name != "negatives"}
    return lambda keys: np.asarray(jax.jit(jax.vmap(sample, (0, None)))(keys, arrays))


@pytest.mark.parametrize(
    "negatives", [pytest.param("all", marks=pytest.mark.slow), "same_group", "other_groups"]
)
def test_sampled_negatives_are_allowed_distinct_and_equally_likely(negatives, problem, dense):
    arguments, size, repeats = problem(0, 12, 20, 2, negatives), 4, 2000
    allowed = dense(**arguments).is_negative
    drawn = sampler(arguments, size)(jax.random.split(jax.random.key(0), repeats))
    times = (drawn[..., None] == np.arange(20)).sum(axis=2)
    assert times.max() == 1
    assert (times.sum(axis=2) == np.minimum(allowed.sum(axis=1), size)).all()
    chance = allowed * np.minimum(size / np.maximum(allowed.sum(axis=1, keepdims=True), 1), 1)
    # 4.5 standard errors in each of 240 cells: a false alarm once in 600 seeds.
    margin = 4.5 * np.sqrt(chance * (1 - chance) / repeats)
    assert (np.abs(times.mean(axis=0) - chance) <= margin).all()


def test_the_sampled_loss_is_the_softmax_over_the_sample(problem, fused):
    arguments, key = problem(1, 12, 20, 3, "other_groups"), jax.random.key(3)
    result = fused(**arguments, num_negatives=5, key=key, block_size=5)
    listed = np.column_stack([arguments["positives"], sampler(arguments, 5)(key[None])[0]])
    scores = np.take_along_axis(arguments["queries"] @ arguments["keys"].T / 0.7, listed, axis=1)
    counted = result["weights"] > 0
    np.testing.assert_allclose(
        result["losses"], counted * (logsumexp(scores, axis=1) - scores[:, 0]), rtol=1e-5
    )
    assert (result["candidates"] == 6 * counted).all()


@pytest.mark.slow
def test_asking_for_more_negatives_than_a_group_has_takes_them_all(problem, fused, dense, agree):
    arguments = problem(2, 25, 30, 3, "same_group")
    result = fused(**arguments, num_negatives=20, key=jax.random.key(0), block_size=8)
    agree(result, dense(**arguments))
