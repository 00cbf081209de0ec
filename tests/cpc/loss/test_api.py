import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxcpc.loss import info_nce, info_nce_with_metrics

OPTIONAL = ["weights", "key_mask", "query_groups"]


@st.composite
def cases(draw):
    shape = draw(st.integers(1, 40)), draw(st.integers(1, 40)), draw(st.integers(1, 9))
    negatives = draw(st.sampled_from(["all", "same_group", "other_groups"]))
    left_out = draw(st.sets(st.sampled_from(OPTIONAL)))
    return (draw(st.integers(0, 999)), *shape, negatives), left_out, draw(st.integers(1, 48))


@pytest.mark.parametrize("examples", [2, pytest.param(60, marks=pytest.mark.slow)])
def test_matches_the_dense_loss_over_random_shapes_and_masks(
    examples, problem, fused, dense, agree
):
    @settings(max_examples=examples, deadline=None, derandomize=True, database=None)
    @given(cases())
    def check(case):
        description, left_out, block_size = case
        arguments = {k: v for k, v in problem(*description).items() if k not in left_out}
        agree(fused(**arguments, block_size=block_size), dense(**arguments))

    check()


def test_the_default_call_is_optax_cross_entropy_over_several_blocks():
    queries, keys = np.random.default_rng(0).normal(size=(2, 1100, 8)).astype(np.float32)

    def plain(queries, keys):
        labels = jnp.arange(len(queries))
        return optax.softmax_cross_entropy_with_integer_labels(queries @ keys.T, labels).mean()

    ours, theirs = (
        jax.jit(jax.value_and_grad(f, (0, 1)))(queries, keys) for f in (info_nce, plain)
    )
    chex.assert_trees_all_close(ours, theirs, rtol=1e-5, atol=1e-7)
    assert info_nce(queries, keys) == pytest.approx(float(theirs[0]), rel=1e-6)


@pytest.mark.parametrize("shape", [(9, 14, 30), (300, 200, 6)], ids=["wide", "many scores"])
def test_masks_hold_in_the_sweep_that_a_shape_selects(shape, problem, fused, dense, agree):
    arguments = problem(0, *shape, "same_group")
    agree(fused(**arguments), dense(**arguments))


def test_the_comparison_catches_a_mask_that_is_ignored(problem, fused, dense, agree):
    arguments = problem(0, 16, 16, 4)
    with pytest.raises(AssertionError):
        agree(fused(**arguments | {"key_mask": np.ones(16, bool)}), dense(**arguments))


def test_float64_is_kept(x64, problem, fused, dense, agree):
    arguments = problem(0, 20, 30, 5, "other_groups")
    arguments |= {name: arguments[name].astype(float) for name in ("queries", "keys")}
    agree(fused(**arguments), dense(**arguments), tolerance=1e-13)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_accumulates_in_float32(dtype, fused, dense, agree):
    queries, keys = np.random.default_rng(0).normal(size=(2, 64, 512)).astype(dtype)
    result, expected = fused(queries, keys, None, 8.0), dense(queries, keys, None, 8.0)
    assert result["loss"].dtype == jnp.float32
    assert result["loss"] == pytest.approx(expected.loss, rel=2e-6)
    assert result["gradients"]["queries"].dtype == dtype
    agree(result, expected, tolerance=float(jnp.finfo(dtype).eps))


@pytest.mark.parametrize(("size", "temperature"), [(50, 1.0), (1, 0.001), (50, 0.001)])
@pytest.mark.parametrize("rows", [16, 200])
def test_extreme_scores_stay_right(rows, size, temperature, problem, fused, dense, agree):
    arguments = problem(1, rows, rows, 4) | {"temperature": temperature}
    arguments["queries"] *= size
    arguments["keys"] *= size
    agree(fused(**arguments), dense(**arguments), tolerance=1e-3)


@pytest.mark.parametrize("rows", [4, 200])
def test_a_loss_near_zero_keeps_its_digits(rows, fused):
    features, loss = np.eye(rows, dtype=np.float32), (rows - 1) * np.exp(-40)
    result = fused(features, features, None, 0.025)
    assert result["loss"] == pytest.approx(loss, rel=1e-4, abs=0)
    assert result["gradients"]["temperature"] == pytest.approx(1600 * loss, rel=1e-4, abs=0)


@pytest.mark.parametrize("nothing", [{"key_mask": np.zeros(16, bool)}, {"weights": np.zeros(16)}])
def test_a_batch_of_padding_gives_zeros(nothing, problem, fused):
    result = fused(**problem(0, 16, 16, 4) | nothing)
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(result))


def test_what_padding_holds_does_not_matter(problem, fused, dense, agree):
    arguments = problem(2, 16, 16, 4)
    expected = dense(**arguments)
    arguments["keys"][~arguments["key_mask"]] = np.nan
    arguments["queries"][arguments["weights"] == 0] = np.inf
    arguments["positives"][arguments["weights"] == 0] = -1
    agree(fused(**arguments), expected)
    assert info_nce(**arguments) == pytest.approx(expected.loss)


@pytest.mark.parametrize("rows", [9, 200])
def test_scores_too_close_for_the_exponential_to_part_still_give_hits(rows):
    features = np.eye(rows, dtype=np.float32) * 1e-6
    assert info_nce_with_metrics(features, features)[1].hits.all()


@pytest.mark.parametrize("rows", [9, 200])
def test_collapsed_features_score_no_hits_and_no_information(rows):
    loss, metrics = info_nce_with_metrics(np.full((rows, 33), 0.3), np.full((rows, 33), 0.7))
    assert loss == pytest.approx(np.log(rows))
    assert metrics.accuracy == 0
    assert metrics.bound == pytest.approx(0, abs=1e-6)


def test_vmap_gives_each_problem_its_own_loss(problem, fused, dense, agree):
    problems = [problem(seed, 7, 9, 3) | {"temperature": 1 + seed / 2} for seed in range(3)]
    stacked = {k: np.stack([p[k] for p in problems]) for k in problems[0] if k != "negatives"}
    results = jax.device_get(jax.vmap(lambda arrays: fused(**arrays, block_size=4))(stacked))
    for i, arguments in enumerate(problems):
        agree(jax.tree.map(lambda leaf, i=i: leaf[i], results), dense(**arguments))


@pytest.mark.parametrize(
    ("rows", "size", "block_size"),
    [(6, 1, 4), (6, 1e-9, None), pytest.param(300, 1, 100, marks=pytest.mark.slow)],
)
def test_second_derivatives_and_those_in_the_weights_are_right(rows, size, block_size, problem):
    arguments = problem(0, rows, rows, 3)
    point = size * arguments["queries"], arguments["keys"], np.linspace(1, 2, rows), 0.7

    def ours(queries, keys, weights, temperature):
        return info_nce(queries, keys, None, temperature, weights=weights, block_size=block_size)

    def plain(queries, keys, weights, temperature):
        losses = -jnp.diag(jax.nn.log_softmax(queries @ keys.T / temperature))
        return jnp.average(losses, weights=weights)

    def curvature(loss):
        return jax.jit(lambda *p: jax.jvp(jax.grad(loss, range(4)), p, (p[1], *p[1:])))(*point)

    chex.assert_trees_all_close(curvature(ours), curvature(plain), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("shape", [(8, 4), (64, 4)], ids=["whole", "in blocks"])
def test_gradients_take_three_products_and_a_value_takes_one(shape):
    def products(function):
        rows = np.ones(shape)
        return jax.jit(function).lower(rows, rows).as_text().count("dot_general")

    assert products(info_nce) == 1
    assert products(jax.value_and_grad(info_nce, (0, 1))) == 3


def test_the_scores_never_exist_at_once():
    rows = jax.ShapeDtypeStruct((16384, 128), jnp.float32)
    compiled = jax.jit(jax.value_and_grad(info_nce, (0, 1))).lower(rows, rows).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 16384**2 * 4 / 10


@pytest.mark.parametrize("negatives", ["all", "other_groups"])
def test_only_one_block_of_scores_exists_at_a_time(negatives):
    def loss(queries, keys):
        groups = None if negatives == "all" else np.arange(16384) // 64
        return info_nce_with_metrics(queries, keys, key_groups=groups, negatives=negatives)

    rows = jax.ShapeDtypeStruct((16384, 16), jnp.float32)
    compiled = jax.jit(jax.value_and_grad(loss, (0, 1), has_aux=True)).lower(rows, rows).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1.5 * 256 * 16384 * 4
