"""From a checkpoint's files to one definition for `tokenizers`, as Transformers combines them."""

import re
from typing import Any

from jaxbayes.nn.architectures.checkpoints import Source

_WORDPIECE = ["Bert", "DistilBert", "Electra", "MobileBert", "SqueezeBert", "ConvBert"]
_AS_STORED = ["PreTrained", "Tokenizers", "XLMRoberta"]  # whose tokenizer.json says it all
_ROLES = ["bos", "eos", "unk", "sep", "pad", "cls", "mask"]
_WORDPIECE_TOKENS = {role: f"[{role.upper()}]" for role in _ROLES[2:]}
_BYTE_TOKENS = dict(
    zip(_ROLES, ["<s>", "</s>", "<unk>", "</s>", "<pad>", "<s>", "<mask>"], strict=True)
)


class UnsupportedTokenizerError(ValueError):
    """The files ask for a tokenizer whose code is not in `tokenizers`."""


def read_definition(source: Source) -> tuple[dict[str, Any], dict[str, Any]] | None:
    """The definition and the tokenizer's settings, or None if the source has no tokenizer."""
    model, settings = (
        source.read_json("config.json") or {},
        source.read_json("tokenizer_config.json"),
    )
    default = "Roberta" if model.get("model_type") == "roberta" else "Bert"
    name = (settings or {}).get("tokenizer_class") or model.get("tokenizer_class") or default
    family = re.sub(r"(Tokenizer(Fast)?|Backend)$", "", str(name))
    if family not in (*_WORDPIECE, *_AS_STORED, "Roberta"):
        raise UnsupportedTokenizerError(
            f"{source.name} needs a {name}, which jaxbayes does not implement. Tokenize with "
            "transformers, and pass its input_ids and attention_mask."
        )
    definition = source.read_json("tokenizer.json")
    if definition is None and family not in _AS_STORED:
        definition = _byte_pairs(source) if family == "Roberta" else _wordpiece(source)
        if definition is not None:
            source.confirm_absent("tokenizer_config.json")  # The defaults would lowercase any text.
    if definition is None:
        return None
    try:
        usual = _override(definition, family, settings)
        settings = settings or {}
        if "added_tokens_decoder" not in settings:
            mapped = source.read_json("special_tokens_map.json") or {}
            # Transformers 5 normalises these like ordinary words if added_tokens.json has them.
            older = source.read_json("added_tokens.json") or {}
            extra = mapped.pop("additional_special_tokens", None) or []
            if extra := [token for token in extra if _content(token) not in older]:
                mapped["additional_special_tokens"] = extra
            settings |= mapped
        settings = {f"{role}_token": token for role, token in usual.items()} | settings
        definition["added_tokens"] = _added_tokens(source, definition, settings)
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(
            f"The tokenizer's files in {source.name} are damaged ({error!r}). Download it again."
        ) from None
    return definition, settings


def _override(definition: dict[str, Any], family: str, settings: Any) -> dict[str, str]:
    """Let the settings override the definition, and return the class's usual special tokens."""
    normalizer, splitter = (definition.get(part) or {} for part in ("normalizer", "pre_tokenizer"))
    if family in _WORDPIECE and normalizer.get("type") == "BertNormalizer":
        if settings is not None:
            normalizer["lowercase"] = settings.get("do_lower_case", True)
            normalizer["strip_accents"] = settings.get("strip_accents")
            normalizer["handle_chinese_chars"] = settings.get("tokenize_chinese_chars", True)
        return _WORDPIECE_TOKENS
    if family == "Roberta" and splitter.get("type") == "ByteLevel":
        splitter["add_prefix_space"] = (settings or {}).get("add_prefix_space", False)
        return _BYTE_TOKENS
    return {}


def _added_tokens(source: Source, definition: Any, settings: Any) -> list[dict[str, Any]]:
    """Tokens that are matched whole, before the text is split. Four files may list them."""
    vocabulary = definition["model"]["vocab"]
    if not isinstance(vocabulary, dict):  # A unigram model lists its tokens with their scores.
        vocabulary = {token: number for number, (token, _) in enumerate(vocabulary)}
    extra = [settings.get(f"{kind}_special_tokens") or [] for kind in ("additional", "extra")]
    named = [settings.get(f"{role}_token") for role in _ROLES]
    named += [
        token for each in extra for token in (each.values() if isinstance(each, dict) else each)
    ]
    special = {_content(token): token for token in named if token}

    def entry(token: Any, number: int) -> dict[str, Any]:
        token = token if isinstance(token, dict) else {"content": token}
        is_special = token.get("special", token["content"] in special)
        flags: dict[str, Any] = dict.fromkeys(("single_word", "lstrip", "rstrip"), False)
        flags |= {"normalized": not is_special, "special": is_special, "content": None}
        return {flag: token.get(flag, default) for flag, default in flags.items()} | {"id": number}

    listed = settings.get("added_tokens_decoder")
    older = source.read_json("added_tokens.json") or {} if listed is None else {}
    entries = [entry(token, number) for token, number in older.items()]
    entries += definition.get("added_tokens") or []
    entries += [entry(token, int(number)) for number, token in (listed or {}).items()]
    added = {token["content"]: token for token in entries}
    for content, token in special.items():
        if content not in added:
            last = max([len(vocabulary) - 1, *(token["id"] for token in added.values())])
            added[content] = entry(token, vocabulary.get(content, last + 1))
    return sorted(added.values(), key=lambda token: token["id"])


def _content(token: Any) -> str:
    return str(token["content"] if isinstance(token, dict) else token)


def _lines(source: Source, filename: str) -> list[str] | None:
    if (path := source.find(filename)) is None:
        return None
    content = path.read_bytes()
    encoding = "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    try:
        return re.split("\r\n|\r|\n", content.decode(encoding))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Download it again.") from None


def _require(source: Source, vocabulary: dict[str, int], *tokens: str) -> None:
    if missing := set(tokens) - set(vocabulary):
        raise ValueError(f"The vocabulary of {source.name} lacks {sorted(missing)}.")


def _wordpiece(source: Source) -> dict[str, Any] | None:
    """BERT's standard tokenizer, for a checkpoint with only `vocab.txt`."""
    if (lines := _lines(source, "vocab.txt")) is None:
        return None
    vocabulary = {token.strip(" \t"): i for i, token in enumerate(lines) if token.strip(" \t")}
    _require(source, vocabulary, "[CLS]", "[SEP]", "[UNK]")
    return {
        "version": "1.0",
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "strip_accents": None,
            "lowercase": True,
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


def _byte_pairs(source: Source) -> dict[str, Any] | None:
    """RoBERTa's standard tokenizer, for a checkpoint with only `vocab.json` and `merges.txt`."""
    vocabulary, lines = source.read_json("vocab.json"), _lines(source, "merges.txt")
    if vocabulary is None or lines is None:
        return None
    _require(source, vocabulary, "<s>", "</s>")
    options = {"add_prefix_space": False, "trim_offsets": True}
    ends = {"cls": ["<s>", vocabulary["<s>"]], "sep": ["</s>", vocabulary["</s>"]]}
    merges = [line.split(" ") for line in lines if line and not line.startswith("#version")]
    return {
        "version": "1.0",
        "normalizer": None,
        "pre_tokenizer": {"type": "ByteLevel", **options},
        "post_processor": {"type": "RobertaProcessing", **ends, **options},
        "decoder": None,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
    }
