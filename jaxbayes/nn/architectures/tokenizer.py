"""A checkpoint's tokenizer, with padding and cutting under our control."""

import dataclasses
import functools
import json
from typing import Any

import numpy as np

from jaxbayes.core.extras import require
from jaxbayes.nn.architectures.checkpoints import Source

_PAD_TO = 8  # so that batches of similar length share a compiled program


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    """Only text is held, so that a module with a tokenizer can be copied, hashed and compared."""

    definition: str = dataclasses.field(repr=False)

    @classmethod
    def read(cls, source: Source) -> "Tokenizer | None":
        definition = source.read_json("tokenizer.json") or _from_vocabulary(source)
        if definition is None:
            return None
        # A file may pad, and cut in silence, at a length of its own.
        return cls(json.dumps(definition | {"padding": None, "truncation": None}))

    def __call__(self, texts: Any, limit: int, truncate: bool) -> tuple[np.ndarray, ...]:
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
        encoder = _encoder(self.definition, limit if truncate else None)
        encodings = encoder.encode_batch([tuple(t) if pairs else str(t) for t in texts])
        lengths = [len(encoding.ids) for encoding in encodings]
        if max(lengths) > limit:
            raise ValueError(
                f"Text {np.argmax(lengths)} has {max(lengths)} tokens, and the limit is {limit}. "
                "Split it, or pass truncate=True to keep only its start."
            )
        steps = min(limit, -(-max(lengths) // _PAD_TO) * _PAD_TO)
        ids, mask, types = np.zeros((3, len(texts), steps), np.int32)
        for row, (encoding, length) in enumerate(zip(encodings, lengths, strict=True)):
            ids[row, :length], types[row, :length] = encoding.ids, encoding.type_ids
            mask[row, :length] = 1
        return (ids, mask, types) if pairs else (ids, mask)


@functools.lru_cache(maxsize=4)
def _encoder(definition: str, cut_at: int | None) -> Any:
    """Settings go in through the JSON, which is the same in every version of `tokenizers`."""
    tokenizers = require("tokenizers", extra="bert")
    if cut_at is not None:
        rule = {"max_length": cut_at, "strategy": "LongestFirst", "direction": "Right", "stride": 0}
        definition = json.dumps(json.loads(definition) | {"truncation": rule})
    try:
        tokenizer = tokenizers.Tokenizer.from_str(definition)
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    except Exception as error:  # versions before 1.0 raise nothing narrower
        raise ValueError(f"The model's tokenizer is damaged ({error}). Fetch it again.") from None


def _from_vocabulary(source: Source) -> dict[str, Any] | None:
    """BERT's standard WordPiece tokenizer, for an older checkpoint with only `vocab.txt`."""
    if (path := source.find("vocab.txt")) is None:
        return None
    content = path.read_bytes()
    encoding = "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    try:
        lines = content.decode(encoding).replace("\r\n", "\n").replace("\r", "\n").split("\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Download it again.") from None
    vocabulary = {token.strip(" \t"): i for i, token in enumerate(lines) if token.strip(" \t")}
    if missing := {"[CLS]", "[SEP]", "[UNK]"} - set(vocabulary):
        raise ValueError(f"{path} lacks {sorted(missing)}, so it is not a BERT vocabulary.")
    config = source.read_json("tokenizer_config.json") or {}
    source.confirm_absent("tokenizer_config.json")  # The defaults would lowercase a cased model.
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    special = [t for t in ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]") if t in vocabulary]
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": vocabulary[token], "content": token, "special": True, **flags}
            for token in special
        ],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": config.get("tokenize_chinese_chars", True),
            "strip_accents": config.get("strip_accents"),
            "lowercase": config.get("do_lower_case", True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {
            "type": "BertProcessing",
            "cls": ["[CLS]", vocabulary["[CLS]"]],
            "sep": ["[SEP]", vocabulary["[SEP]"]],
        },
        "decoder": None,
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": vocabulary,
        },
    }
