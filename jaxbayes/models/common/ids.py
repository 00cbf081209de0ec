"""Users' ids, which are any integers or strings, and the row numbers that stand for them."""

import numbers
import re
from collections.abc import Collection
from typing import Any

import numpy as np

MISSING = {"", "-", "NA", "N/A", "n/a", "<NA>", "NULL", "null", "NaN", "nan", "inf", "None", r"\N"}
CELL_ERROR = re.compile(r"#(DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!)")
"""What a spreadsheet writes for a failed formula. It starts like a comment, but is none."""


def as_ids(values: Any, name: str) -> np.ndarray:
    """`values` as int64 where they all fit, and otherwise as Python ints and strings."""
    if np.ma.is_masked(values):
        raise ValueError(f"{name} has masked values. Drop the rows with a missing id.")
    # NumPy would turn [1, "a"] into two strings, and [-1, 2**63] into two floats.
    array = np.asarray(values) if hasattr(values, "__array__") else np.array(values, object)
    kind = array.dtype.kind
    if kind == "i" or (kind == "u" and array.max(initial=0) < 2**63):
        return array.astype(np.int64, copy=False)
    if kind == "f":
        exact = 2.0 ** (np.finfo(array.dtype).nmant + 1)
        if ((array == np.rint(array)) & (abs(array) < exact)).all():
            return array.astype(np.int64)
    elif kind not in "uOUST":
        raise TypeError(f"{name} must hold integers or strings, but its type is {array.dtype}.")
    items = array.ravel().tolist() if kind != "f" else list(array.ravel())
    if not set(map(type, items)) <= {int, str}:
        items = [_plain(item, name, index, array.shape) for index, item in enumerate(items)]
    result = np.array(items, object).reshape(array.shape)
    if str not in set(map(type, items)) and all(-(2**63) <= item < 2**63 for item in items):
        return result.astype(np.int64)
    return result


def _plain(item: Any, name: str, index: int, shape: tuple[int, ...]) -> int | str:
    if isinstance(item, str):
        return str(item)
    if isinstance(item, bytes):
        return item.decode()
    if isinstance(item, numbers.Integral) or getattr(item, "shape", None) == ():
        item = item if isinstance(item, int) else np.asarray(item)[()]
    if isinstance(item, numbers.Integral) and not isinstance(item, bool):
        return int(item)
    is_float = isinstance(item, float | np.floating)
    if is_float and float(item).is_integer() and np.spacing(abs(item)) <= 1:
        return int(item)
    where = "".join(f"[{i}]" for i in np.unravel_index(index, shape))
    raise ValueError(
        f"{name}{where} is {item!s:.60}, but an id is an integer or a string. Drop rows with a "
        "missing id, and do not hold long ids as floats."
    )


def first_damaged(distinct: Collection[int | str]) -> tuple[str, str] | None:
    """An id that stands for none, with the cause. Among names, "NA" and "null" are names."""
    words = [id for id in distinct if isinstance(id, str) and not re.fullmatch(r"-?[\d.,]*\d", id)]
    for word in words:
        is_missing = word in MISSING and len(words) <= len(distinct) / 2
        if not word or is_missing or CELL_ERROR.fullmatch(word):
            return word, "is missing. Fill it in, or delete the row."
        if re.fullmatch(r"[0-9]([.,][0-9]+)?E\+[0-9]+", word):
            return word, "was shortened by a spreadsheet. Export the column as text."
    return None


def checked(ids: np.ndarray, name: str) -> np.ndarray:
    """The ids of an array, after the check that those of a file get."""
    if ids.dtype == object and (damaged := first_damaged(dict.fromkeys(ids.flat))):
        raise ValueError(f"In {name}, the id {damaged[0]!r} {damaged[1]}")
    return ids


def encode(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct ids, sorted with integers first, and each id's place among them."""
    if ids.dtype.kind == "i":
        distinct, codes = np.unique(ids, return_inverse=True)
        return distinct, codes.reshape(ids.shape).astype(np.int32)
    distinct = np.array(sorted(set(ids.flat), key=lambda id: (isinstance(id, str), id)), object)
    return distinct, look_up(distinct, ids, "ids")


def look_up(known: np.ndarray, ids: np.ndarray, name: str) -> np.ndarray:
    """Each id's place in `known`, or -1. Refuses "7" for 7, which would pass as a new id."""
    if known.dtype.kind == ids.dtype.kind == "i":
        order = np.argsort(known, kind="stable")
        places = order[np.minimum(np.searchsorted(known, ids, sorter=order), len(known) - 1)]
        return np.where(known[places] == ids, places, -1).astype(np.int32)
    place = {id: index for index, id in enumerate(known.tolist())}
    items = ids.ravel().tolist()
    codes = np.fromiter((place.get(id, -1) for id in items), np.int32, len(items))
    if (codes < 0).any():
        spelled = {str(id): id for id in place}
        for index in np.flatnonzero(codes < 0):
            if (twin := spelled.get(str(items[index]))) is not None:
                raise TypeError(
                    f"{name} holds {items[index]!r}, but the fit knows that id as {twin!r}. "
                    "Give ids the type that they had in fit."
                )
    return codes.reshape(ids.shape)


def join(*parts: np.ndarray) -> np.ndarray:
    """Concatenate ids, keeping integers as integers beside strings."""
    if len({part.dtype for part in parts}) > 1:
        parts = tuple(part.astype(object) for part in parts)
    return np.concatenate(parts)
