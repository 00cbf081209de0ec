"""Ratings as users have them: in columns, or in a file."""

from typing import Any

import numpy as np

from jaxbayes.core.storage import PathLike
from jaxbayes.models.common import files, ids, matrix_market
from jaxbayes.models.common.tables import read_table

_ROLES = {
    "user": "user|u|uid|customer|reviewer|rater|member",
    "item": "item|i|iid|movie|film|product|book|isbn|asin",
    "rating": "rating|r|score|stars|overall|value",
}


def as_columns(users: Any, items: Any, ratings: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Checked ids and ratings."""
    users, items = ids.as_ids(users, "users"), ids.as_ids(items, "items")
    try:
        values = np.asarray(np.ma.filled(np.ma.asarray(ratings).astype(float), np.nan))
    except (TypeError, ValueError) as error:
        raise ValueError(f"ratings must be numbers, with none missing ({error}).") from None
    if not users.shape == items.shape == values.shape or values.ndim != 1:
        raise ValueError(
            "users, items and ratings must be columns of one length, but their shapes are "
            f"{users.shape}, {items.shape} and {values.shape}."
        )
    if not len(values):
        raise ValueError("There are no ratings.")
    if (bad := ~np.isfinite(values)).any():
        raise ValueError(
            f"ratings[{bad.argmax()}] is {values[bad.argmax()]}, and {bad.sum()} in all are not "
            "finite. Leave out the rows whose rating is missing."
        )
    return ids.checked(users, "users"), ids.checked(items, "items"), values


def read_ratings(
    path: PathLike,
    *,
    columns: tuple[str | int, str | int, str | int] | None = None,
    separator: str | None = None,
    header: bool | None = None,
    decimal: str | None = None,
    comments: str | None = None,
    encoding: str | None = None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The users, items and ratings of a delimited or Matrix Market file, plain or gzipped.

    Every option is detected; where the file is ambiguous, an error names the one to pass.

    Args:
        columns: The names or places (from 0) of the user, the item and the rating. By default,
            the columns with usual names such as `userId`, or else the first three.
        separator: `" "` stands for any run of spaces and tabs. A comma, semicolon, tab, bar,
            spaces and `::` are detected, with CSV quoting.
        header: Whether the first row names the columns. A title, repeated headers, and row names
            from R or pandas are skipped.
        decimal: `"."` or `","`.
        comments: The characters that start a comment line; by default `#` and `%`.
        encoding: By default Unicode, or else Windows-1252 with a warning.
    """
    matrix, lines = matrix_market.read(path, files.read_lines(path, encoding), "coordinate real")
    if matrix is not None:
        return as_columns(matrix.row + 1, matrix.col + 1, matrix.data)
    users, items, ratings = read_table(path, lines, _ROLES, columns, separator, header, comments)
    return users.ids(), items.ids(), ratings.numbers(decimal)
