"""A checkpoint's tokenizer, with padding and cutting under our control."""

import dataclasses
import functools
import json
from typing import Any

import numpy as np

from jaxbayes.core.extras import require
from jaxbayes.nn.architectures.checkpoints import Source
from jaxbayes.nn.architectures.tokenizer_files import UnsupportedTokenizerError, read_definition

NO_TOKENIZER = (
    "This model has no tokenizer. Read it with Bert.from_pretrained, from a source that has "
    "tokenizer.json, vocab.txt, or vocab.json and merges.txt. Offline, one must be in the cache."
)
_PAD_TO = 8  # so that batches of similar length share a compiled program


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    """Only text is held, so that a module with a tokenizer can be copied, hashed and compared."""

    definition: str = dataclasses.field(repr=False)
    cut_from: str = "Right"

    @classmethod
    def read(cls, source: Source) -> "Tokenizer | str":
        """The tokenizer, or why there is none. The model can still take ids from elsewhere."""
        try:
            found = read_definition(source)
        except UnsupportedTokenizerError as error:
            return str(error)
        if found is None:
            return NO_TOKENIZER
        definition, settings = found
        # A file may pad, and cut in silence, at a length of its own.
        text = json.dumps(definition | {"padding": None, "truncation": None})
        return cls(text, "Left" if settings.get("truncation_side") == "left" else "Right")

    def __call__(
        self, texts: Any, limit: int, truncate: bool, padding_id: int
    ) -> tuple[np.ndarray, ...]:
        if isinstance(texts, str) or not len(texts := list(texts)):
            raise ValueError("texts must be a list of one or more strings, such as [text].")
        pairs = isinstance(texts[0], tuple | list)
        for row, text in enumerate(texts):
            parts = text if pairs and isinstance(text, tuple | list) else [text]
            if len(parts) != 1 + pairs or not all(isinstance(part, str) for part in parts):
                raise ValueError(
                    f"texts must be all strings or all pairs of strings, but item {row} is "
                    f"{text!r:.60}. Drop the missing texts."
                )
        encoder = _encoder(self.definition, limit if truncate else None, self.cut_from)
        encodings = encoder.encode_batch([tuple(t) if pairs else str(t) for t in texts])
        lengths = [len(encoding.ids) for encoding in encodings]
        if max(lengths) > limit:
            raise ValueError(
                f"Text {np.argmax(lengths)} has {max(lengths)} tokens, and the limit is {limit}. "
                "Split it, or pass truncate=True to keep only its start."
            )
        steps = min(limit, -(-max(lengths) // _PAD_TO) * _PAD_TO)
        ids, mask, types = np.zeros((3, len(texts), steps), np.int32)
        ids += padding_id
        for row, (encoding, length) in enumerate(zip(encodings, lengths, strict=True)):
            ids[row, :length], types[row, :length] = encoding.ids, encoding.type_ids
            mask[row, :length] = 1
        return (ids, mask, types) if pairs else (ids, mask)


@functools.lru_cache(maxsize=4)
def _encoder(definition: str, cut_at: int | None, side: str) -> Any:
    """Settings go in through the JSON, which is the same in every version of `tokenizers`."""
    tokenizers = require("tokenizers", extra="bert")
    if cut_at is not None:
        rule = {"max_length": cut_at, "strategy": "LongestFirst", "direction": side, "stride": 0}
        definition = json.dumps(json.loads(definition) | {"truncation": rule})
    try:
        tokenizer = tokenizers.Tokenizer.from_str(definition)
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    except Exception as error:  # versions before 1.0 raise nothing narrower
        raise ValueError(f"The model's tokenizer is damaged ({error}). Fetch it again.") from None
