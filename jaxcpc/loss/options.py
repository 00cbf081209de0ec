"""The arguments of `info_nce` that choose a program, and which of them go together."""

import warnings
from collections.abc import Hashable
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from jaxcpc.loss.checks import Inputs, check_count
from jaxcpc.loss.negatives import Negatives

Implementation = Literal["xla", "pallas"]


class Options(NamedTuple):
    """A static argument, so equal options share a program."""

    axis_name: Hashable | None
    several_positives: bool
    symmetric: bool
    exclude_self: bool
    negatives: Negatives
    num_negatives: int | None
    implementation: Implementation
    block_size: int | None

    @property
    def uses_groups(self) -> bool:
        return self.several_positives or self.negatives != "all"


def forms_in_use(inputs: Inputs, options: Options) -> list[str]:
    """The arguments, as a user writes them, that only a sweep over all keys in XLA can serve."""
    forms = {
        "symmetric=True": options.symmetric,
        "positives='same_group'": options.several_positives,
        "exclude_self=True": options.exclude_self,
        "shared_keys": inputs.shared_keys is not None,
    }
    return [name for name, used in forms.items() if used]


def combined(inputs: Inputs, options: Options, key: Any) -> Options:
    """Return the options, or raise an error that names those which do not fit together."""
    _check_groups(inputs, options)
    _check_rows(inputs, options)
    if options.symmetric:
        _check_symmetric(inputs, options)
    if options.num_negatives is not None:
        _check_sampling(inputs, options, key)
    # The positives always count, so with them the other groups are all keys.
    return options._replace(negatives="all") if options.several_positives else options


def check_each(options: Options) -> None:
    """Check what can be told of each option alone."""
    if not isinstance(options.negatives, str) or options.negatives not in get_args(Negatives):
        raise ValueError(
            f"negatives must be one of {get_args(Negatives)}, not {options.negatives!r}. "
            "To sample n of them, pass num_negatives=n and key=."
        )
    if options.implementation not in get_args(Implementation):
        raise ValueError(
            f"implementation must be one of {get_args(Implementation)}, "
            f"not {options.implementation!r}."
        )
    for name in ("symmetric", "exclude_self"):
        if not isinstance(value := getattr(options, name), bool | np.bool_):
            raise TypeError(f"{name} must be True or False (static under jit), not {value!r}.")
    for name in ("num_negatives", "block_size"):
        if getattr(options, name) is not None:
            check_count(name, getattr(options, name))


def _check_groups(inputs: Inputs, options: Options) -> None:
    if options.several_positives and options.negatives == "same_group":
        raise ValueError(
            "positives='same_group' and negatives='same_group' leave no key to be a negative. "
            "Drop one of them."
        )
    if options.uses_groups and inputs.key_groups is None:
        user = (
            "positives='same_group'"
            if options.several_positives
            else f"negatives={options.negatives!r}"
        )
        raise ValueError(f"{user} needs key_groups: one integer id for each key.")
    given = [name for name in ("key_groups", "query_groups") if getattr(inputs, name) is not None]
    if given and not options.uses_groups:
        warnings.warn(
            f"Nothing uses {' or '.join(given)}, so the keys of a query's own group count as its "
            "negatives. Pass negatives='other_groups' to leave them out, or "
            "positives='same_group' to make them positives.",
            stacklevel=5,
        )


def _check_rows(inputs: Inputs, options: Options) -> None:
    """Check what pairs query i with key i."""
    diagonal = inputs.positives is None and not options.several_positives
    if options.exclude_self and diagonal:
        raise ValueError(
            "exclude_self=True leaves key i out for query i, but by default that is its positive. "
            "Pass positives: the row of each query's other view, or 'same_group'."
        )
    counts = len(inputs.queries), len(inputs.keys)
    if counts[0] <= counts[1]:
        return
    if diagonal:
        rule, fix = "By default query i picks key i", "Pass positives: the row of keys for each"
    elif options.exclude_self:
        rule, fix = "With exclude_self=True query i is key i", "Pass keys that start with every"
    elif options.several_positives and inputs.query_groups is None:
        rule, fix = "By default query i is in the group of key i", "Pass query_groups: an id a"
    else:
        return
    raise ValueError(
        f"{rule}, but there are {counts[0]} queries and only {counts[1]} keys. {fix} query."
    )


def _check_symmetric(inputs: Inputs, options: Options) -> None:
    if inputs.positives is not None:
        raise ValueError(
            "symmetric=True cannot take an array of positives, which does not say what each key "
            "must pick. Put pairs in the same rows, as keys[positives] does, or pass "
            "positives='same_group'."
        )
    counts = len(inputs.queries), len(inputs.keys)
    if counts[0] == counts[1]:
        return
    sizes = f"there are {counts[0]} queries and {counts[1]} keys"
    if not options.several_positives or inputs.query_groups is None:
        raise ValueError(
            f"symmetric=True pairs query i with key i, but {sizes}. Pass extra negatives as "
            "shared_keys, or match rows with positives='same_group', query_groups and key_groups."
        )
    by_pair = [name for name in ("weights", "key_mask") if getattr(inputs, name) is not None]
    if by_pair := by_pair + ["exclude_self"] * options.exclude_self:
        raise ValueError(
            f"With symmetric=True, {by_pair[0]} applies to row i of both sides, but {sizes}. "
            "Average two one-way losses instead."
        )


def _check_sampling(inputs: Inputs, options: Options, key: Any) -> None:
    smoothing = [] if inputs.label_smoothing is None else ["label_smoothing"]
    if forms := forms_in_use(inputs, options) + smoothing:
        raise ValueError(
            f"num_negatives cannot be combined with {' or '.join(forms)}, for which every "
            "allowed key is scored. Drop num_negatives."
        )
    if key is None:
        raise ValueError("num_negatives draws at random: pass key=jax.random.key(seed) too.")
