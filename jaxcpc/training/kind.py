"""What ties a model to its readers, to the command and to `export`."""

import importlib
import os
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from flax import nnx
from jax import Array

from jaxcpc.data.source import Reading, Source
from jaxcpc.models.cpc import CPC
from jaxcpc.training import kinds


class Kind:
    """A kind of data. The subclasses are in `kinds/`."""

    model: ClassVar[type[CPC]]
    presets: ClassVar[Sequence[str]]
    options: ClassVar[Sequence[str]] = ()
    """The command's options that `for_files` takes as further keywords."""

    def open(self, model: Any, data: Any, reading: Reading, *, adapt: bool) -> Source:
        """A checked source for a path, an array or a list of examples, or for a reader.

        With `adapt`, a fresh model takes its vocabulary or its scales from the data.
        """
        raise NotImplementedError

    def for_files(
        self, path: str | os.PathLike, preset: str | None, reading: Reading, rngs: nnx.Rngs
    ) -> tuple[CPC, Source]:
        """A fresh model that suits the files, and their reader. Without a preset, it chooses."""
        raise NotImplementedError

    def batch_type(self, model: Any) -> tuple[str, type, Sequence[str]]:
        """An exported program's input: a symbolic shape, a type, and bounds on the sizes."""
        raise NotImplementedError

    def axes(self, model: Any) -> int | None:
        """The most axes of one example, if that tells it from a batch."""
        return None

    def gather(self, data: Any) -> Any:
        """Data that are made on demand, read whole if this kind cannot take them piecemeal."""
        return data

    def prepare(self, batch: Array) -> Array:
        """What this kind's readers do to an array, for an exported program to do instead."""
        return batch

    def noise(self, model: Any, batch: np.ndarray) -> np.ndarray:
        """Two examples on the scale of a batch, for checks that must store none of the data."""
        generator, shape = np.random.default_rng(0), (2, *batch.shape[1:])
        if batch.dtype.kind != "f":
            values = generator.integers(int(batch.min()), int(batch.max()) + 1, shape)
            return values.astype(batch.dtype)
        rows = np.ma.masked_invalid(batch.reshape(-1, batch.shape[-1] if batch.ndim > 2 else 1))
        low, high = rows.min(0).filled(0), rows.max(0).filled(0)
        width = np.where(high > low, high.astype(np.float64) - low, 1)
        return (low + width * generator.random(shape)).astype(np.float32)


def kind_named(name: str) -> Kind:
    return importlib.import_module(f"{kinds.__name__}.{name}").KIND


def all_kinds() -> list[Kind]:
    return [kind_named(name) for name in kinds.NAMES]


def kind_of(model: CPC) -> Kind:
    """That of the model's nearest class. A plain `CPC` takes sequences."""
    if not isinstance(model, CPC):
        raise TypeError(
            f"model must be a jaxcpc.CPC, not {type(model).__name__}. "
            "Wrap your modules as CPC(encoder, context, predictor)."
        )
    known: dict[type, Kind] = {kind.model: kind for kind in all_kinds()}
    known[CPC] = kind_named("sequence")
    return next(known[base] for base in type(model).__mro__ if base in known)


def is_path(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)
