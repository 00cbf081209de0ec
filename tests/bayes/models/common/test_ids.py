import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxbayes.models.common import ids


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.integers() | st.text(max_size=3), min_size=1))
def test_any_integers_and_strings_come_back_as_given(values):
    distinct, codes = ids.encode(ids.as_ids(values, "ids"))
    assert distinct[codes].tolist() == values
    assert len(distinct) == len(set(values))


@pytest.mark.parametrize(
    "column",
    [
        np.array([7, 3], np.uint8),
        np.array([7.0, 3.0]),
        [np.int64(7), 3.0],
        pd.Series([7, 3], dtype="Int64"),
        pd.Series([7, 3], dtype="category", index=[5, 0]),
    ],
)
def test_integer_columns_of_every_type_are_the_same_ids(column):
    found = ids.as_ids(column, "ids")
    assert found.dtype == np.int64 and found.tolist() == [7, 3]


@pytest.mark.parametrize(
    "column",
    [[1, None], [1, 2.5], np.array([1, np.nan]), np.array([1, 2.0**60]), pd.Series(["a", None])],
)
def test_missing_and_rounded_ids_are_refused_with_their_place(column):
    with pytest.raises(ValueError, match=r"users\[1\] is"):
        ids.as_ids(column, "users")


def test_an_id_of_the_wrong_type_does_not_pass_as_a_new_one():
    known = np.array([7, 3])
    assert ids.look_up(known, np.array([3, 9, 7]), "users").tolist() == [1, -1, 0]
    with pytest.raises(TypeError, match="knows that id as 7"):
        ids.look_up(known, ids.as_ids(["7"], "users"), "users")
