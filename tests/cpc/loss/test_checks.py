import jax
import numpy as np
import pytest

from jaxcpc.loss import info_nce

ROWS = np.eye(4, dtype=np.float32)
GROUPED = {"positives": "same_group", "key_groups": [0, 0, 1, 1]}
UNEQUAL = GROUPED | {"symmetric": True, "queries": ROWS[:2], "query_groups": [0, 1]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"queries": np.ones(4)}, r"queries must have shape \(rows, features\)"),
        ({"keys": np.ones((2, 4, 4))}, "keys must have shape.*vmap"),
        ({"queries": np.ones((0, 4))}, "at least one of each"),
        ({"keys": np.ones((4, 3))}, "same number of features"),
        ({"keys": ROWS[:3]}, "4 queries and only 3 keys"),
        ({"positives": [0, 1]}, r"positives must have shape \(4,\)"),
        ({"positives": [0, 1, 2, 4]}, r"positives\[3\] is 4.*range 0 to 3"),
        ({"positives": [0, -1, 2, 3]}, r"positives\[1\] is -1"),
        ({"positives": [0, 2**32, 2, 3]}, r"positives\[1\] is 4294967296"),
        ({"temperature": 0}, "temperature must be positive"),
        ({"temperature": np.nan}, "temperature must be positive"),
        ({"temperature": [1, 2]}, "temperature must be a scalar"),
        ({"weights": [1, -1, 1, 1]}, r"weights\[1\] is -1"),
        ({"key_mask": [0, -np.inf, 0, 0]}, r"key_mask\[1\] is -inf"),
        ({"negatives": 5}, "num_negatives=n"),
        ({"negatives": "same_group"}, "needs key_groups"),
        ({"key_groups": [0, 2**32, 0, 0]}, "beyond 32 bits"),
        ({"num_negatives": 2}, "pass key="),
        ({"num_negatives": 0}, "at least 1"),
        ({"block_size": 0}, "block_size must be"),
        ({"implementation": "triton"}, "implementation must be one of"),
        ({"positives": "labels"}, "rows of keys or 'same_group', not 'labels'"),
        ({"positives": "same_group"}, "positives='same_group' needs key_groups"),
        (GROUPED | {"negatives": "same_group"}, "leave no key to be a negative"),
        (GROUPED | {"queries": np.ones((5, 4))}, "Pass query_groups"),
        ({"exclude_self": True}, "by default that is its positive"),
        ({"exclude_self": True, "positives": [1, 0, 2, 0]}, r"positives\[2\] is 2.*exclude_self"),
        ({"exclude_self": True, "positives": [1, 0, 0, 0], "keys": ROWS[:2]}, "query i is key i"),
        ({"symmetric": True, "positives": [1, 0, 3, 2]}, "cannot take an array of positives"),
        ({"symmetric": True, "queries": ROWS[:3]}, "3 queries and 4 keys.*shared_keys"),
        (UNEQUAL | {"weights": [1, 2]}, "weights applies to row i of both sides"),
        (UNEQUAL | {"exclude_self": True}, "exclude_self applies to row i of both sides"),
        ({"shared_keys": np.ones((4, 2, 4))}, r"shared_keys must have shape \(rows, 4\)"),
        ({"hard_negatives": ROWS}, r"hard_negatives must have shape \(4, negatives, 4\)"),
        ({"label_smoothing": 1.1}, "label_smoothing must be between 0 and 1"),
        ({"label_smoothing": [0.1]}, "label_smoothing must be a scalar"),
        ({"num_negatives": 2, "symmetric": True}, "cannot be combined with symmetric=True"),
        ({"num_negatives": 2, "label_smoothing": 0.1}, "cannot be combined with label_smoothing"),
        ({"implementation": "pallas", "shared_keys": ROWS}, "kernels do not offer shared_keys"),
    ],
)
def test_a_known_bad_value_is_refused_by_name_even_inside_jit(change, message):
    with pytest.raises(ValueError, match=message):
        jax.jit(lambda: info_nce(**{"queries": ROWS, "keys": ROWS} | change))()


@pytest.mark.parametrize(
    "change",
    [
        {"positives": [0.0, 1, 2, 3]},
        {"key_groups": list("aabb")},
        {"queries": ROWS * 1j},
        {"symmetric": "no"},
    ],
)
def test_a_wrong_type_is_refused_by_name(change):
    with pytest.raises(TypeError, match=next(iter(change))):
        info_nce(**{"queries": ROWS, "keys": ROWS} | change)


@pytest.mark.parametrize(
    "change",
    [
        {"positives": np.array([0, 1, 2, 4])},
        {"positives": np.array([0, 1, 2, -1])},
        {"temperature": 0.0},
        {"temperature": -1.0},
        {"temperature": np.inf},
        {"weights": np.array([1.0, -1, 1, 1])},
        {"weights": np.array([1.0, np.inf, 1, 1])},
        {"keys": np.where(ROWS[:, :1], np.nan, ROWS)},
    ],
)
def test_a_traced_bad_value_gives_nan_not_a_plausible_loss(change, fused):
    good = {"keys": ROWS, "positives": np.arange(4), "temperature": 1.0, "weights": np.ones(4)}
    result = fused(ROWS, **good | change)
    assert np.isnan([result["loss"], result["bound"], result["accuracy"]]).all()
    assert all(np.isnan(gradient).any() for gradient in result["gradients"].values())


def test_a_traced_positive_that_is_the_query_itself_gives_nan():
    loss = jax.jit(lambda positives: info_nce(ROWS, ROWS, positives, exclude_self=True))
    assert loss(np.array([1, 0, 3, 2])) == pytest.approx(np.log(3))
    assert np.isnan(loss(np.array([1, 0, 2, 2])))


@pytest.mark.parametrize("name", ["key_groups", "query_groups"])
def test_groups_that_nothing_uses_warn(name):
    with pytest.warns(UserWarning, match=f"Nothing uses {name}.*other_groups"):
        info_nce(ROWS, ROWS, **{name: [0, 0, 1, 1]})


def test_an_empty_queue_and_no_hard_negatives_change_nothing():
    extras = {"shared_keys": np.ones((0, 4)), "hard_negatives": np.ones((4, 0, 4))}
    assert info_nce(ROWS, ROWS, **extras) == info_nce(ROWS, ROWS)


def test_lists_and_integers_just_work():
    assert info_nce([[1, 0], [0, 1]], [[1, 0], [0, 1]], [0, 1], 1) == pytest.approx(
        np.log1p(1 / np.e)
    )
