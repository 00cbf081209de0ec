"""Reading an encoder's settings and weights from the files that Hugging Face publishes."""

import json
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from jaxbayes.core.extras import require
from jaxbayes.target.inputs import whole_number

_PREFIX = re.compile(r"^.*?(?=embeddings\.|(encoder|transformer)\.layer\.)")
_SETTINGS = {
    "vocabulary_size": "vocab_size",
    "width": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "inner_width": "intermediate_size",
    "max_length": "max_position_embeddings",
}
_REQUIRED = {"hidden_act": "gelu", "position_embedding_type": "absolute", "is_decoder": False}
_DISTILBERT_SETTINGS = {
    "hidden_size": "dim",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
    "intermediate_size": "hidden_dim",
    "hidden_act": "activation",
}
_MODULES = {
    "words": "embeddings.word_embeddings",
    "positions": "embeddings.position_embeddings",
    "types": "embeddings.token_type_embeddings",
    "norm": "embeddings.LayerNorm",
    "query": "attention.self.query",
    "key": "attention.self.key",
    "value": "attention.self.value",
    "combine": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "expand": "intermediate.dense",
    "contract": "output.dense",
    "dense_norm": "output.LayerNorm",
}
_DISTILBERT_MODULES = _MODULES | {
    "query": "attention.q_lin",
    "key": "attention.k_lin",
    "value": "attention.v_lin",
    "combine": "attention.out_lin",
    "attention_norm": "sa_layer_norm",
    "expand": "ffn.lin1",
    "contract": "ffn.lin2",
    "dense_norm": "output_layer_norm",
}


class Source:
    """A local folder, or a model on the Hugging Face Hub."""

    def __init__(self, name_or_folder: str | os.PathLike[str], revision: str | None) -> None:
        self.name, self.revision = os.fspath(name_or_folder), revision
        self.folder = Path(self.name).expanduser()
        self.local = self.folder.is_dir()
        self._unreached: dict[str, Exception] = {}
        is_name = isinstance(name_or_folder, str) and re.fullmatch(
            r"\w[\w.-]*(/[\w.-]+)?", self.name
        )
        if not self.local and (self.folder.exists() or not is_name):
            raise FileNotFoundError(
                f"{self.name} is not a folder. Give the folder that holds config.json, or a name "
                'such as "google-bert/bert-base-uncased".'
            )

    def find(self, filename: str) -> Path | None:
        """None if the file is not to be had. Before taking it for absent, `confirm_absent`."""
        if self.local:
            return self.folder / filename if (self.folder / filename).is_file() else None
        hub = require("huggingface_hub", extra="bert")
        errors = require("huggingface_hub.errors", extra="bert")
        try:
            return Path(hub.hf_hub_download(self.name, filename, revision=self.revision))
        except errors.LocalEntryNotFoundError as error:
            # The Hub did not answer, but the cache may remember that there is no such file.
            if hub.try_to_load_from_cache(self.name, filename, revision=self.revision) is None:
                self._unreached[filename] = error
        except errors.EntryNotFoundError:
            pass
        except errors.HfHubHTTPError as error:
            raise self._not_given(filename) from error
        return None

    def confirm_absent(self, *filenames: str) -> None:
        """Raise if one of these files went unfound only because the Hub was out of reach."""
        for filename in filenames:
            if filename in self._unreached:
                raise self._not_given(filename) from self._unreached[filename]

    def _not_given(self, filename: str) -> OSError:
        return OSError(
            f'Could not get {filename} of "{self.name}": there is no such folder, and the '
            "Hugging Face Hub did not give it. Check the name, the connection and your access."
        )

    def read_json(self, filename: str) -> dict[str, Any] | None:
        if (path := self.find(filename)) is None:
            return None
        try:
            content = json.loads(path.read_bytes())  # bytes, so that any Unicode encoding works
            if not isinstance(content, dict):
                raise ValueError("it is not an object")
        except ValueError as error:
            raise ValueError(f"{path} is not valid JSON ({error}). Download it again.") from None
        return content


def read_settings(source: Source) -> tuple[str, dict[str, Any]]:
    """The model's type, and the arguments of `Bert`."""
    config = source.read_json("config.json")
    if config is None:
        source.confirm_absent("config.json")
        raise FileNotFoundError(f"{source.name} has no config.json. Give the model's own folder.")
    model_type = config.get("model_type", "bert")
    if model_type not in ("bert", "distilbert", "roberta"):
        raise ValueError(
            f'{source.name} is a "{model_type}" model, and Bert reads only the "bert", '
            '"distilbert" and "roberta" architectures.'
        )
    renamed = _DISTILBERT_SETTINGS if model_type == "distilbert" else {}
    for usual, value in _REQUIRED.items():
        if config.get(name := renamed.get(usual, usual), value) != value:
            raise ValueError(
                f"{source.name} has {name}={config[name]!r}, and Bert supports only {value!r}."
            )

    def number(usual: str, least: int = 1, default: int | None = None) -> int:
        name = renamed.get(usual, usual)
        where = f'"{name}" in the config.json of {source.name}'
        return whole_number(where, config.get(name, default), least)

    settings: dict[str, Any] = {ours: number(theirs) for ours, theirs in _SETTINGS.items()}
    settings["token_types"] = 0 if model_type == "distilbert" else number("type_vocab_size")
    if model_type == "roberta":
        settings["padding_id"] = number("pad_token_id", least=0, default=1)
        settings["max_length"] -= settings["padding_id"] + 1
    return model_type, settings | {"epsilon": float(config.get("layer_norm_eps", 1e-12))}


def stored_name(path: tuple[Any, ...], model_type: str = "bert") -> str:
    """The name in a checkpoint of the weight at `path` in a `Bert`."""
    distilled = model_type == "distilbert"
    stack, modules = ("transformer", _DISTILBERT_MODULES) if distilled else ("encoder", _MODULES)
    prefix = f"{stack}.layer.{path[1]}." if path[0] == "layers" else ""
    return f"{prefix}{modules[path[-2]]}.{'bias' if path[-1] == 'bias' else 'weight'}"


def read_weights(
    source: Source, model_type: str, shapes: dict[Any, tuple[int, ...]]
) -> dict[Any, np.ndarray]:
    """A float32 array for each path of `shapes`. Task heads in the file are ignored."""
    paths = {stored_name(path, model_type): path for path in shapes}
    safetensors = require("safetensors", extra="bert")
    weights = {}
    for file in _weight_files(source):
        try:
            with safetensors.safe_open(file, framework="numpy") as tensors:
                for stored in tensors.keys():  # noqa: SIM118 (not a mapping)
                    name = _PREFIX.sub("", stored, count=1)
                    name = re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name))
                    if name in paths:
                        array = tensors.get_tensor(stored).astype(np.float32, copy=False)
                        weights[paths[name]] = array.T if paths[name][-1] == "kernel" else array
                    elif name.startswith(("encoder.layer.", "transformer.layer.")):
                        raise ValueError(
                            f"{file} holds {stored}, which config.json has no place for. "
                            "Use the config.json that came with these weights."
                        )
        except safetensors.SafetensorError as error:
            raise ValueError(
                f"{file} is truncated or is not a safetensors file ({error}). Download it again; "
                "in a git clone, run `git lfs pull`."
            ) from None
    if missing := [name for name, path in paths.items() if path not in weights]:
        raise ValueError(
            f"{source.name} lacks {len(missing)} of the model's {len(paths)} weights, such as "
            f"{missing[0]}. It is incomplete, or of another architecture."
        )
    for path, array in weights.items():
        if array.shape != shapes[path] or not np.isfinite(array).all():
            raise ValueError(
                f"{stored_name(path, model_type)} in {source.name} should be {shapes[path]} finite "
                f"numbers, as config.json says, but it has shape {array.shape} or holds NaN."
            )
    return weights


def _weight_files(source: Source) -> list[Path]:
    if (single := source.find("model.safetensors")) is not None:
        return [single]
    index = source.read_json("model.safetensors.index.json") or {}
    shards = sorted(set(index.get("weight_map", {}).values())) or ["model.safetensors"]
    files = {name: source.find(Path(name).name) for name in shards}
    if missing := [name for name, file in files.items() if file is None]:
        source.confirm_absent(*missing, "model.safetensors.index.json")
        raise FileNotFoundError(
            f"{source.name} has no {missing[0]}. Only safetensors weights are read, because a "
            "pytorch_model.bin can run code; convert it with save_pretrained in transformers."
        )
    return [file for file in files.values() if file is not None]
