import jax
import numpy as np
import pytest

from jaxcpc.loss import info_nce

ROWS = np.eye(4, dtype=np.float32)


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
    ],
)
def test_a_known_bad_value_is_refused_by_name_even_inside_jit(change, message):
    with pytest.raises(ValueError, match=message):
        jax.jit(lambda: info_nce(**{"queries": ROWS, "keys": ROWS} | change))()


@pytest.mark.parametrize(
    "change", [{"positives": [0.0, 1, 2, 3]}, {"key_groups": list("aabb")}, {"queries": ROWS * 1j}]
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
    assert all(np.isnan(gradient).any() for gradient in result["gradients"])


def test_lists_and_integers_just_work():
    assert info_nce([[1, 0], [0, 1]], [[1, 0], [0, 1]], [0, 1], 1) == pytest.approx(
        np.log1p(1 / np.e)
    )
