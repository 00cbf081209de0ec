"""Text: files, strings, or arrays of word ids."""

import itertools
import os
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from flax import nnx

from jaxcpc.data.arrays import Arrays
from jaxcpc.data.source import DataWarning, Reading, Source
from jaxcpc.data.streams import has_index
from jaxcpc.data.text import Sentences, TextFiles, Texts
from jaxcpc.models.text import TextCPC
from jaxcpc.training.kind import Kind, is_path


class Text(Kind):
    model, presets = TextCPC, ("small", "v1")

    def open(self, model: TextCPC, data: Any, reading: Reading, *, adapt: bool) -> Source:
        data = TextFiles(data, reading) if is_path(data) else data
        if not isinstance(data, Sentences) and not _is_document(next(iter(data), None)):
            ids = Arrays(data)
            if ids.lowest < 0 or ids.highest >= model.vocabulary_size:
                raise ValueError(
                    f"Word ids must lie between 0 and {model.vocabulary_size - 1}, and these run "
                    f"from {ids.lowest} to {ids.highest}. Raise the model's vocabulary_size."
                )
            return ids
        source = data if isinstance(data, Sentences) else Texts(list(data), reading)
        if model.words is None and adapt:
            model._set_words(source.vocabulary(model.vocabulary_size))
        if model.words is None:
            raise ValueError("This TextCPC has no words yet. Train it on text, or give it `words`.")
        source.number(model.words)
        return source

    def gather(self, data: Any) -> Any:
        """The vocabulary needs all the text, so only word ids can be read on demand."""
        first = list(itertools.islice(data, 1))
        data = itertools.chain(first, data) if isinstance(data, Iterator) else data
        if not first or not _is_document(first[0]):
            return data
        documents = [data[index] for index in range(len(data))] if has_index(data) else list(data)
        if has_index(data) and any(data[n] != each for n, each in enumerate(documents[:20])):
            warnings.warn(
                "This data set gives other text each time, but strings are read only once. To "
                "keep its augmentation, let it give arrays of word ids.",
                DataWarning,
                stacklevel=4,
            )
        return documents

    def for_files(
        self, path: str | os.PathLike, preset: str | None, reading: Reading, rngs: nnx.Rngs
    ) -> tuple[TextCPC, Source]:
        texts, preset = TextFiles(path, reading), preset or "small"
        size = min(len(texts.counts), 8_000 if preset == "small" else 20_000) + 2
        return TextCPC(size, preset, rngs=rngs), texts

    def batch_type(self, model: TextCPC) -> tuple[str, type, list[str]]:
        return "batch, sentences, words", np.int32, []


def _is_document(item: Any) -> bool:
    if isinstance(item, Sequence) and not isinstance(item, str):
        item = next(iter(item), "")
    return isinstance(item, str)


KIND = Text()
