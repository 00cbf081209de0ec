"""Checks on y, and on the masks and weights that say how much each target counts. All NumPy."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jaxbayes.nn import inputs as reading
from jaxbayes.nn.likelihoods import Likelihood

_MANY_ROWS = 37  # unlike any likely width


def read(
    likelihood: Likelihood,
    output_shape: tuple[int, ...],
    classes: list[Any] | None,
    block: reading.Block,
) -> tuple[np.ndarray, np.ndarray]:
    """The targets, and for each term of the likelihood whether it counts.

    Our likelihoods have a term for each target, and get zeros where it does not count.
    """
    y = reading.numbers("y", block.y if classes is None else _numbered(block.y, classes))
    rows, custom = len(jax.tree.leaves(block.x)[0]), likelihood.name == "custom"
    if len(y) != rows:
        raise ValueError(f"x has {rows} rows but y has {len(y)}. Give one target for each row.")
    if custom:
        shape = _term_shape(likelihood, output_shape, y)
    else:
        shape = likelihood.target_shape(output_shape)
        y = _reshaped(y, shape, likelihood)
    mask = block.mask
    if mask is None and (index := mask_input(likelihood, block.x, shape)) is not None:
        mask = jax.tree.leaves(block.x)[index]
    counts = np.ones((rows, *shape), bool)
    if mask is not None:
        mask = reading.numbers("mask", mask)
        if mask.shape != counts.shape[: mask.ndim] or not np.all((mask == 0) | (mask == 1)):
            raise ValueError(
                f"mask must be zeros and ones over the leading axes of y, {counts.shape}, "
                f"but its shape is {mask.shape} and its values run to {mask.max()}."
            )
        counts &= _leading(mask.astype(bool), counts.ndim)
        if not counts.any():
            raise ValueError("The mask is 0 everywhere. Use 1 for real targets and 0 for padding.")
    y = y if custom else np.where(counts, y, 0)
    reading.require_finite("y", y, block.row_numbers)
    if likelihood.name == "categorical":
        return read_labels(y, max((2, *output_shape[-1:])), block.row_numbers), counts
    if likelihood.name == "bernoulli":
        _refuse(
            (y != 0) & (y != 1), y, block.row_numbers, '"bernoulli" needs 0 or 1 for each label'
        )
        return y.astype(np.int32), counts
    if likelihood.name == "poisson":
        need = '"poisson" needs counts, which are whole numbers from 0'
        _refuse((y < 0) | (y != np.round(y)), y, block.row_numbers, need)
    return (y if custom else y.astype(np.float64)), counts


def _leading(array: np.ndarray, axes: int) -> np.ndarray:
    return array.reshape(array.shape + (1,) * (axes - array.ndim))


def _refuse(bad: np.ndarray, y: np.ndarray, index: Any, need: str, what: str = "target") -> None:
    if bad.any():
        first = tuple(np.argwhere(bad)[0])
        row = first[0] if index is None else index[first[0]]
        raise ValueError(f"Row {row} has the {what} {y[first]}, but {need}.")


def _reshaped(y: np.ndarray, shape: tuple[int, ...], likelihood: Likelihood) -> np.ndarray:
    if [n for n in y.shape[1:] if n != 1] == [n for n in shape if n != 1]:
        return y.reshape(len(y), *shape)
    advice = (
        'Give class numbers, not one-hot rows; for several labels a row, use "bernoulli".'
        if likelihood.name == "categorical"
        else 'Give it one output for each target, or pass likelihood="categorical" for classes.'
    )
    raise ValueError(
        f"y has shape {y.shape}, but the module predicts targets of shape {(len(y), *shape)}. "
        + advice
    )


def _term_shape(likelihood: Any, output_shape: tuple[int, ...], y: np.ndarray) -> tuple[int, ...]:
    """The shape of what a user's likelihood returns for one row."""
    shapes = []
    for rows in (_MANY_ROWS, 1):
        outputs = jax.ShapeDtypeStruct((rows, *output_shape), np.float32)
        targets = jax.ShapeDtypeStruct((rows, *y.shape[1:]), reading.working(y[:0]).dtype)
        shapes.append(jax.eval_shape(likelihood.function, outputs, targets).shape)
    if shapes[0] != (_MANY_ROWS, *shapes[1][1:]):
        raise ValueError(
            "The likelihood must return a log-density for each row, along the first axis. For "
            f"outputs of shape {(_MANY_ROWS, *output_shape)} and targets of shape "
            f"{(_MANY_ROWS, *y.shape[1:])} it returns shape {shapes[0]}. Do not sum over rows, and "
            "check that the outputs and the targets do not broadcast against each other."
        )
    return shapes[0][1:]


def mask_input(likelihood: Likelihood, inputs: Any, shape: tuple[int, ...]) -> int | None:
    """Which input is the padding mask of targets that come at every step, if one is."""
    arrays = jax.tree.leaves(inputs)
    per_step = len(shape) > (0 if likelihood.name in ("categorical", "custom") else 1)
    mask = reading.padding_mask(inputs, (len(arrays[0]), shape[0])) if per_step else None
    return next((i for i, array in enumerate(arrays) if array is mask), None)


def read_labels(labels: np.ndarray, classes: int, index: Any = None) -> np.ndarray:
    need = (
        f"there are {classes} classes, so labels must be whole numbers from 0 to {classes - 1}. "
        "Renumber the labels, or give the module one output for each class"
    )
    bad = (labels < 0) | (labels >= classes) | (labels != np.round(labels))
    _refuse(bad, labels, index, need, "label")
    return labels.astype(np.int32)


def class_names(given: Any, y: Any, ys: Iterable[Any], outputs: int) -> list[Any] | None:
    """The label of each output: as `given`, or a pandas categorical's, or the strings in order."""
    if given is None and not reading.has_strings(y):
        return None
    given = getattr(getattr(y, "dtype", None), "categories", None) if given is None else given
    found = {name for y in ys for name in np.asarray(y, object).flat} if given is None else given
    names = [name.item() if isinstance(name, np.generic) else name for name in found]
    if given is None:
        if missing := [name for name in names if not isinstance(name, str | bytes)]:
            raise ValueError(f"y has {missing[0]!r} among its strings. Drop rows with no label.")
        numeric = all(name.isdigit() for name in names)
        names.sort(key=int if numeric else None)
    if len(names) != outputs or len(set(names)) != outputs:
        raise ValueError(
            f"The module tells {outputs} classes apart, but the labels are these {len(names)}: "
            f"{names!r:.200}. Give it one output for each, or pass classes= with the label of "
            "each output, in order."
        )
    return [name.decode() if isinstance(name, bytes) else name for name in names]


def _numbered(y: Any, classes: list[Any]) -> np.ndarray:
    numbers = {name: number for number, name in enumerate(classes)}
    numbers |= {name.encode(): n for name, n in numbers.items() if isinstance(name, str)}
    try:
        return np.vectorize(numbers.__getitem__, [np.int32])(np.asarray(y, object))
    except KeyError as error:
        raise ValueError(
            f"y has the label {error}, which is not among the classes {classes!r:.200}."
        ) from None


def class_weights(
    given: Any, classes: list[Any] | None, count: int | None, each_label: bool, pieces: Any
) -> np.ndarray | None:
    """A weight for each class, or for `each_label` and class. `pieces` are what `read` gives."""
    if given is None:
        return None
    if count is None:
        raise ValueError("class_weight needs classes. For other targets, pass sample_weight.")
    if isinstance(given, str) and given == "balanced":
        sizes: Any = 0
        for y, counts in pieces:
            axes = tuple(range(y.ndim - each_label))
            sizes += np.stack([((y == value) * counts).sum(axes) for value in range(count)], -1)
        return sizes.sum(-1, keepdims=True) / np.maximum(sizes, 1) / (sizes > 0).sum(-1)[..., None]
    names = classes or list(range(count))
    if isinstance(given, Mapping) and set(given) <= set(names):
        return _weights("class_weight", [given.get(name, 1.0) for name in names])
    if isinstance(given, str | Mapping) or np.shape(given) != (count,):
        raise ValueError(
            f'class_weight must be "balanced", or a list or a dict with weights for the classes '
            f"{names!r:.200}, but it is {given!r:.100}."
        )
    return _weights("class_weight", given)


def _weights(name: str, values: Any) -> np.ndarray:
    weights = reading.numbers(name, values).astype(np.float64)
    if not (np.isfinite(weights).all() and weights.min() >= 0):
        raise ValueError(
            f"{name} must be finite and not negative, but it runs from {weights.min()}."
        )
    return weights


def weighted(counts: np.ndarray, targets: np.ndarray, by_row: Any, by_class: Any) -> np.ndarray:
    """How much each term of the likelihood counts."""
    weights = counts.astype(np.float64)
    if by_row is not None:
        by_row = _weights("sample_weight", by_row)
        if by_row.shape != counts.shape[: by_row.ndim]:
            raise ValueError(
                f"sample_weight has shape {by_row.shape}, but y has {len(counts)} rows. Give one "
                "weight for each row."
            )
        weights *= _leading(by_row, counts.ndim)
    if by_class is not None:
        table = np.broadcast_to(by_class, (*targets.shape, by_class.shape[-1]))
        weights *= np.take_along_axis(table, targets[..., None], -1)[..., 0]
    return weights
