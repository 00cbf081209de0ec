"""Which keys are a query's negatives, without a queries × keys mask.

The rule is kept as one id a query and one a key, and is expanded a block at a time. Sampling
sorts the keys by group, which makes each query's negatives one cyclic run.
"""

import dataclasses
import functools
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

Negatives = Literal["all", "same_group", "other_groups"]


class Rows(NamedTuple):
    """What the rule needs to know of each query."""

    positives: Array
    """The row of its positive. Of several, any one."""
    groups: Array | None = None
    itself: Array | None = None
    """The row of a key that is left out, as it is the query itself."""
    mask: Array | None = None
    """False for padding, where queries are candidates too: in the symmetric loss."""
    sampled: Array | None = None
    """The rows of its negatives, where they were sampled."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rule:
    """What the rule needs to know of each key. The groups are None when nothing uses them."""

    mask: Array | None
    groups: Array | None
    negatives: Negatives = dataclasses.field(metadata={"static": True})
    several_positives: bool = dataclasses.field(default=False, metadata={"static": True})


def is_row(rows: Array, num_keys: int) -> Array:
    """One True a query. A scatter would stop XLA from writing the odds over the scores."""
    return jnp.arange(num_keys)[None, :] == rows[:, None]


def is_same_group(rule: Rule, rows: Rows) -> Array:
    assert rule.groups is not None and rows.groups is not None
    return rule.groups[None, :] == rows.groups[:, None]


def is_allowed(rule: Rule, rows: Rows, num_keys: int) -> Array | None:
    """Expand the rule for a block of queries, without regard to positives. None allows all."""
    conditions = []
    if rule.mask is not None:
        conditions.append(rule.mask[None, :])
    if rows.mask is not None:
        conditions.append(rows.mask[:, None])
    if rows.itself is not None:
        conditions.append(~is_row(rows.itself, num_keys))
    if rule.negatives != "all":
        same = is_same_group(rule, rows)
        conditions.append(same if rule.negatives == "same_group" else ~same)
    return functools.reduce(jnp.logical_and, conditions) if conditions else None


class _Runs(NamedTuple):
    """Query i may use `order[(start[i] + r) % real]` for r below `length[i]`."""

    order: Array
    real: Array
    start: Array
    length: Array
    holds_positive: Array


def _runs(rule: Rule, rows: Rows, num_keys: int, shuffle: Array) -> _Runs:
    """Sort the keys by group, the masked ones last, and within a group by `shuffle`."""
    mask = jnp.ones(num_keys, bool) if rule.mask is None else rule.mask
    real, holds_positive = mask.sum(), mask[rows.positives]
    by = [column for column in (~mask, rule.groups, shuffle) if column is not None]
    *sorted_by, order = jax.lax.sort([*by, jnp.arange(num_keys)], num_keys=len(by))
    if rule.groups is None or rows.groups is None:
        start = jnp.zeros_like(rows.positives)
        return _Runs(order, real, start, start + real, holds_positive)

    groups = jnp.where(sorted_by[0], jnp.iinfo(rule.groups.dtype).max, sorted_by[1])
    first, end = (
        jnp.minimum(jnp.searchsorted(groups, rows.groups, side), real) for side in ("left", "right")
    )
    same = rule.groups[rows.positives] == rows.groups
    if rule.negatives == "same_group":
        return _Runs(order, real, first, end - first, holds_positive & same)
    return _Runs(order, real, end, real - (end - first), holds_positive & ~same)


def sample_negatives(
    key: Array, rule: Rule, rows: Rows, num_keys: int, size: int, device: Any = 0, devices: int = 1
) -> Int[Array, "rows size"]:
    """Draw `size` distinct negatives a query, each with the same chance; -1 fills a short row.

    This is systematic sampling from shuffled keys: evenly spaced places in the query's run, from
    a random start. It costs one random number a query, and it never repeats a negative, which
    would make log N − loss overstate the information. Every device draws the numbers of all
    devices, so the sample does not depend on how the queries are spread.
    """
    bits = jax.random.bits(key, (num_keys + devices * len(rows.positives),), jnp.uint32)
    starts = (bits[num_keys:].reshape(devices, -1)[device] >> 1).astype(jnp.int32)
    runs = _runs(rule, rows, num_keys, shuffle=bits[:num_keys])
    count = runs.length - runs.holds_positive
    cycle, real = jnp.maximum(count, 1), jnp.maximum(runs.real, 1)

    slots = jnp.arange(size)[None, :]
    stride, spare = jnp.divmod(jnp.maximum(count, size)[:, None], size)
    places = slots * stride + jnp.minimum(slots, spare)
    places = (places + (starts % cycle)[:, None]) % cycle[:, None]
    ranks = jnp.zeros_like(runs.order).at[runs.order].set(jnp.arange(num_keys))
    positive_place = (ranks[rows.positives] - runs.start) % real
    places += runs.holds_positive[:, None] & (places >= positive_place[:, None])
    return jnp.where(slots < count[:, None], runs.order[(runs.start[:, None] + places) % real], -1)
