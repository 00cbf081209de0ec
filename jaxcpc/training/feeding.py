"""From a source to the batches of a run: groups, held-out examples, and the `augment` hook."""

import contextlib
from collections.abc import Callable, Generator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcpc.data.arrays import as_labels
from jaxcpc.data.batches import Batch, Batches, hold_out
from jaxcpc.data.source import Source
from jaxcpc.data.streams import Lazy, Stream, StreamBatches
from jaxcpc.training.settings import Settings


def group_ids(source: Source, groups: Any, negatives: str | int) -> np.ndarray | None:
    if (groups is None) == (negatives == "same_group"):
        raise ValueError(
            'negatives="same_group" and `groups`, one label an example, go together. '
            "Pass both or neither."
        )
    if groups is None:
        return None
    if isinstance(source, Stream):
        raise ValueError(
            "An iterable of batches has no rows for `groups` to label. Let each batch come from "
            'one group, and pass negatives="batch".'
        )
    labels = as_labels(groups, "groups")
    everything = sorted({*source.names, *source.damaged}) if source.damaged else source.names
    if labels.shape == (len(everything),):
        places = {name: index for index, name in enumerate(everything)}
        labels = labels[[places[name] for name in source.names]]
    if labels.shape != (len(source.names),):
        raise ValueError(
            f"groups must hold one label for each of {len(everything)} examples, "
            f"not shape {labels.shape}."
        )
    return np.unique(labels, return_inverse=True)[1].astype(np.int32)[source.owners]


def split_batches(
    source: Source, validation: Source | float, ids: Any, seed: int, settings: Settings
) -> tuple[Batches | StreamBatches, Batches | None]:
    """The training batches, and the validation batches if there are any."""
    options: dict[str, Any] = {"seed": seed, "size": settings.batch_size, "window": settings.window}
    kept, held_out = np.arange(len(source.sizes)), None
    if isinstance(validation, Source):
        other = validation.head if isinstance(validation, Stream) else validation
        held_out = Batches(other, np.arange(len(other.sizes)), **options)
    elif not 0 <= validation < 1:
        raise ValueError(f"validation must be a share from 0 up to 1, not {validation}.")
    elif not isinstance(source, Stream):
        kept, held = hold_out(source, validation, **options)
        held_out = Batches(source, held, groups=ids, **options) if len(held) else None
    if isinstance(source, Stream):
        return StreamBatches(source, **options), held_out
    # A user's data set may not be safe to read from two threads.
    threads = 1 if isinstance(source, Lazy) else 2
    return Batches(source, kept, groups=ids, threads=threads, **options), held_out


def augmented(
    key: Array,
    augment: Callable[[Array, Array], Any],
    batches: Generator[Batch, None, None],
    first: int,
    size: int,
) -> Generator[Batch, None, None]:
    """`augment` on each batch's first `size` rows.

    It is not compiled, since `jit` would freeze any random numbers that do not come from the key.
    """
    with contextlib.closing(batches):
        for step, batch in enumerate(batches, start=first):
            given = jnp.array(batch.inputs[:size])
            result = np.asarray(augment(jax.random.fold_in(key, step), given))
            if result.shape != given.shape or result.dtype.kind != given.dtype.kind:
                raise ValueError(
                    f"augment must return a batch like the one that it gets, {given.dtype}"
                    f"{list(given.shape)}, and returned {result.dtype}{list(result.shape)}."
                )
            batch.inputs[:size] = result
            yield batch
