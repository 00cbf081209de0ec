"""Undoing label switching: topics and groups are matched before anything is averaged."""

from collections.abc import Callable

import numpy as np


def match(reference: np.ndarray, other: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The order of `other`'s columns that best fits `reference`, and each pair's cosine."""
    products = reference.T @ other
    order = products.argmax(1)
    if len(np.unique(order)) < len(order):  # Only a contest is worth most of a second's import.
        from scipy.optimize import linear_sum_assignment

        order = linear_sum_assignment(products, maximize=True)[1]
    norms = np.sqrt(np.einsum("nk,nk->k", reference, reference))
    norms *= np.sqrt(np.einsum("nk,nk->k", other, other))[order]
    return order, products[np.arange(len(order)), order] / np.maximum(norms, 1e-30)


def align(draw: Callable[[int], np.ndarray], draws: int) -> np.ndarray:
    """For each draw, the order of its columns that fits the sum of those aligned before it.

    It works backwards, because the last draw has had the longest to settle.
    """
    total = np.array(draw(draws - 1))
    orders = [np.arange(total.shape[1])]
    for index in reversed(range(draws - 1)):
        value = draw(index)
        orders.append(match(total, value)[0])
        total += reorder(value, orders[-1])
    return np.stack(orders[::-1])


def reorder(values: np.ndarray, order: np.ndarray) -> np.ndarray:
    """`values[..., order]`, without a copy in the usual case that no label has switched."""
    return values if (np.diff(order) == 1).all() else values[..., order]
