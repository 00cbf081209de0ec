"""One feature vector for each file or example, or for each of its frames."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from jaxcpc.data.batches import Batch, empty_batch, fill, prefetch
from jaxcpc.data.source import Damaged, Reading, Source, describe_damage, printable
from jaxcpc.data.streams import OnDemand
from jaxcpc.models.cpc import CPC
from jaxcpc.training.inputs import open_data
from jaxcpc.training.programs import compiled
from jaxcpc.training.progress import progress_bar
from jaxcpc.training.run import new_figure

LONGEST = 1024
"""Latents in one piece. A longer example is cut into equal pieces, whose features are averaged."""


class Embeddings(NamedTuple):
    """The result of `embed`."""

    features: Any
    """One float32 row for each name. With `frames`, a list of one (time, width) array for each."""
    names: list[str]
    """Paths relative to the folder, sorted; or for arrays, row numbers."""
    damaged: dict[str, str]
    """The files that have no row, and why."""

    def plot(self, labels: Sequence[Any] | np.ndarray | None = None) -> Any:
        """A Matplotlib figure of the first two principal components, coloured by label."""
        if isinstance(self.features, list):
            raise ValueError("The plot needs one vector an example. Embed without `frames`.")
        if labels is not None and len(labels) != len(self.features):
            raise ValueError(f"There are {len(labels)} labels for {len(self.features)} rows.")
        figure = new_figure(6.4, 5)
        axes = figure.subplots()
        shown = np.random.default_rng(0).permutation(len(self.features))[:5000]
        centred = self.features[shown] - self.features[shown].mean(0)
        left, scales, _ = np.linalg.svd(centred, full_matrices=False)
        points = np.pad(left * scales, ((0, 0), (0, 1)))[:, :2]
        kinds = np.zeros(len(shown)) if labels is None else np.asarray(labels)[shown]
        classes = np.unique(kinds)
        dots = [
            axes.scatter(*points[kinds == kind].T, s=9, marker="o^s"[n // 10 % 3], linewidths=0)
            for n, kind in enumerate(classes)
        ]
        axes.set(xlabel="first principal component", ylabel="second principal component")
        if labels is not None and len(classes) <= 20:
            legend = figure.legend(
                dots, ["x"] * len(dots), loc="outside right upper", markerscale=2
            )
            for text, kind in zip(legend.get_texts(), classes, strict=True):
                text.set(text=printable(kind), parse_math=False)
        return figure


class _Piece(NamedTuple):
    example: int
    start: int
    length: int


def embed(
    model: CPC,
    data: Any,
    *,
    progress: bool | None = None,
    frames: bool = False,
    encoding: str | None = None,
) -> Embeddings:
    """The model's `features` of each file or example, whatever else is embedded with it.

    `data` and `encoding` are as for `train`. A file that cannot be read gets a warning and no row.
    With `frames`, each example gets all its contexts, or for an image the latents of its patches.

    >>> from jaxcpc import SequenceCPC
    >>> model = SequenceCPC(3, rngs=nnx.Rngs(0))
    >>> embed(model, [np.ones((20, 3)), np.ones((31, 3))]).features.shape
    (2, 256)
    """
    source = open_data(model, data, reading=Reading(encoding))
    frozen = nnx.clone(model)
    frozen.eval()
    run = (_frames if frames else _pooled)(frozen)
    if isinstance(source, OnDemand):
        rows = [row for part in source.parts() for row in run(part, False)]
        names = list(map(str, range(len(rows))))
    else:
        rows, names = run(source, progress), source.names
    kept = [index for index, name in enumerate(names) if name not in source.damaged]
    if not kept:
        raise ValueError(describe_damage(source.damaged))
    source.warn_of_damage()
    for index in kept:
        if not np.isfinite(rows[index]).all():
            raise FloatingPointError(
                f"The features of {printable(names[index])} are NaN or infinite. "
                "Check the model's weights and the scale of the data."
            )
    features = [rows[index] for index in kept]
    names = [names[index] for index in kept]
    return Embeddings(features if frames else np.array(features), names, source.damaged)


def _pooled(model: CPC) -> Callable[[Source, bool | None], Any]:
    """A function that gives the features of each of a source's names."""
    program = compiled(type(model).features, model)

    def run(source: Source, progress: bool | None) -> np.ndarray:
        stride = getattr(model.encoder, "stride", None) if source.timed else None
        plan = list(_plan(source, stride, LONGEST * (stride or 256)))
        totals, features = np.bincount(source.owners, source.sizes), None
        for pieces, batch in _read(source, plan, stride, progress):
            rows = np.asarray(program(batch.inputs, batch.lengths))
            if features is None:
                features = np.zeros((len(source.names), rows.shape[1]), np.float32)
            for piece, row in zip(pieces, rows, strict=False):
                owner = source.owners[piece.example]
                features[owner] += row * np.float32(piece.length / totals[owner])
        assert features is not None
        return features

    return run


def _frames(model: CPC) -> Callable[[Source, bool | None], Any]:
    """A function that gives the frames of each of a source's names."""
    whole, stream = compiled(type(model)._frames, model), compiled(type(model).stream, model)

    def run(source: Source, progress: bool | None) -> list[Any]:
        stride = getattr(model.encoder, "stride", None) if source.timed else None
        plan = list(_plan(source, stride, int(source.sizes.max())))
        found: list[dict[int, np.ndarray]] = [{} for _ in source.names]
        for pieces, batch in _read(source, plan, stride, progress):
            if stride and batch.inputs.shape[1] > LONGEST * stride and model._streams():
                parts, state = [], None
                for start in range(0, batch.lengths.max(), LONGEST * stride):
                    part, state = stream(batch.inputs[:, start : start + LONGEST * stride], state)
                    parts.append(np.asarray(part, np.float32))
                rows = np.concatenate(parts, axis=1)
            else:
                rows = np.asarray(whole(batch.inputs), np.float32)
            for piece, row in zip(pieces, rows, strict=False):
                real = row[: max(piece.length // stride, 1)] if stride else row
                found[source.owners[piece.example]][piece.example] = real.copy()
        return [np.concatenate([each[example] for example in sorted(each)]) for each in found]

    return run


def _read(
    source: Source, plan: list, stride: int | None, progress: bool | None
) -> Iterator[tuple[list[_Piece], Batch]]:
    def read(task: tuple[int, int, list[_Piece]]) -> tuple[list[_Piece], Batch]:
        rows, window, pieces = task
        batch = empty_batch(source, rows, window)
        for row, piece in enumerate(pieces):
            try:
                fill(batch, row, source.read(*piece), source.timed)
            except Damaged as error:
                source.note_damage(piece.example, error)
        # An example shorter than one latent is completed with zeros.
        return pieces, batch._replace(lengths=np.maximum(batch.lengths, stride or 1))

    with (
        contextlib.closing(prefetch(read, plan)) as batches,
        progress_bar(progress, len(plan)) as update,
    ):
        for done, batch in enumerate(batches, start=1):
            yield batch
            update(done, "embedding" if done == 1 else None)


def _plan(
    source: Source, stride: int | None, longest: int
) -> Iterator[tuple[int, int, list[_Piece]]]:
    """Batches of pieces. A piece's padded length and batch size depend on that piece alone."""
    buckets = collections.defaultdict(list)
    for example, size in enumerate(source.sizes.tolist()):
        count = -(-size // longest)
        for index in range(count):
            start, end = size * index // count, size * (index + 1) // count
            window = end - start
            if stride:
                # Powers of two keep the number of compiled programs small.
                window = stride << (-(-window // stride) - 1).bit_length()
                window = max(window, stride * (1 if source.dtype.kind == "i" else 32))
            buckets[window].append(_Piece(example, start, end - start))
    for window, pieces in sorted(buckets.items()):
        values = window * int(np.prod(source.frame))
        rows = min(max(2**17 // values, 1), 128)
        for first in range(0, len(pieces), rows):
            yield rows, window, pieces[first : first + rows]
