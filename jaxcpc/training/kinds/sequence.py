"""Sequences of readings: CSV and NPY files, data frames, or arrays."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from flax import nnx

from jaxcpc.data import statistics
from jaxcpc.data.arrays import Arrays
from jaxcpc.data.columns import is_frame
from jaxcpc.data.sequences import Frames, SequenceFiles, signals
from jaxcpc.data.source import Reading, Source
from jaxcpc.models.cpc import CPC
from jaxcpc.models.sequence import STRIDES, SequenceCPC
from jaxcpc.training.kind import Kind, is_path


class Sequences(Kind):
    model, presets = SequenceCPC, ("base", "small")
    options = "columns", "ignore", "stride"

    def open(self, model: CPC, data: Any, reading: Reading, *, adapt: bool) -> Source:
        if not isinstance(model, SequenceCPC):
            source = _source(data, reading, plain=lambda array: True)
            if isinstance(source, SequenceFiles | Frames):
                source.select(signals(source), missing=False)
            return source
        features, missing = model.sizes[0], model._is_multiscale()

        def plain(array: np.ndarray) -> bool:
            return not (missing or model.columns) and (array.shape[1:] or (1,)) == (features,)

        source, columns = _source(data, reading, plain, missing), model.columns
        if isinstance(source, SequenceFiles | Frames):
            columns = columns or tuple(_columns(source, features))
            source.select(columns, missing=missing)
        if (source.frame or (1,)) != (features,):
            raise ValueError(
                f"The data must have shape (examples, time, {features}), and one example has "
                f"{(int(source.sizes[0]), *source.frame)}. For one long recording, pass data[None]."
            )
        if adapt and model._is_fresh():
            sample = statistics.sample(source)
            stride = _stride(source, sample) if model._chooses_stride else None
            model._adopt({"columns": columns, "stride": stride})
            model._adapt(*statistics.moments(source), sample)
        return source

    def for_files(
        self,
        path: str | os.PathLike,
        preset: str | None,
        reading: Reading,
        rngs: nnx.Rngs,
        columns: Sequence[str] = (),
        ignore: Sequence[str] = (),
        stride: int | None = None,
    ) -> tuple[SequenceCPC, Source]:
        files, preset = SequenceFiles(path, reading), preset or "base"
        titles = {title: None for layout in files.layouts for title in layout.roles}
        if unknown := [title for title in (*columns, *ignore) if title not in titles]:
            raise ValueError(f"No file has a column {unknown[0]!r}, only {list(titles)!s:.300}.")
        columns = [title for title in columns or signals(files) if title not in ignore]
        files.select(columns, missing=preset != "small")
        return SequenceCPC(len(columns), preset, stride=stride, columns=columns, rngs=rngs), files

    def axes(self, model: CPC) -> int | None:
        return 2 if isinstance(model, SequenceCPC) else None

    def batch_type(self, model: SequenceCPC) -> tuple[str, type, list[str]]:
        return f"batch, time, {model.sizes[0]}", np.float32, [f"time >= {model.encoder.stride}"]


def _source(data: Any, reading: Reading, plain: Callable, missing: bool = False) -> Source:
    """Frames of numbers stay arrays if an example is `plain`, as jaxcpc 0.1 read them."""
    if is_path(data):
        return SequenceFiles(data, reading)
    if isinstance(data, SequenceFiles):
        return data
    frames = data if isinstance(data, list | tuple) else [data]
    if frames and all(map(is_frame, frames)) and len(frames[0]):
        first = np.asarray(data[0]) if frames is data else np.asarray(data)[0]
        if not (first.dtype.kind in "biuf" and plain(first)):
            return Frames(frames)
    return Arrays(data, missing=missing)


def _stride(source: Source, sample: np.ndarray) -> int:
    """As long as the signals' time scale allows, while a typical example keeps 32 latents."""
    longest = min(statistics.time_scale(sample), int(np.median(source.sizes)) // 32)
    return max(stride for stride in STRIDES if stride <= max(longest, 1))


def _columns(source: SequenceFiles | Frames, features: int) -> list[str]:
    first = source.layouts[0]
    numeric = [title for title, role in first.roles.items() if role != "text"]
    if not first.titled and len(numeric) == features:  # Its first signal only looked like time.
        return numeric
    if len(found := signals(source)) != features:
        raise ValueError(
            f"The model takes {features} signal(s), and the data have {len(found)}: "
            f"{found!s:.300}. Build it for that many, or name its `columns`."
        )
    return found


KIND = Sequences()
