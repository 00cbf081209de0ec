"""Pretrained encoders and their tokens, against Transformers on PyTorch.

python -m benchmarks run nn_encoders --peer PYTHON

PYTHON is an interpreter that has torch and transformers. It runs this file too, without JAX.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

MODELS = ["distilbert/distilbert-base-uncased", "FacebookAI/roberta-base"]
TEXTS = [
    "Héllo, World! A naïve FILM about 电影 and COVID19 🙂.",
    " two  spaces,\ta tab\nand a line; covid19's [E1] [e1] Zyzzx<new>er",
    "Paris is the [MASK] of <mask> France [SEP] </s> <pad> [PAD].",
    "It rains. " * 30,
]
PAIRS = list(zip(TEXTS, TEXTS[::-1], strict=True))
CUT = 24


def variants(name: str, folder: Path) -> None:
    """Write the model's tokenizer in the ways that people save it, each in a folder."""
    from huggingface_hub import hf_hub_download
    from transformers import AutoTokenizer

    older = ["vocab.json", "merges.txt"] if "roberta" in name else ["vocab.txt"]
    size = len(AutoTokenizer.from_pretrained(name))
    added = {"added_tokens.json": {"covid19": size, "Zyzzx": size + 1, "[E1]": size + 2}}
    special = {"special_tokens_map.json": {"additional_special_tokens": ["[E1]"]}}
    listed = {
        str(size): {"content": "<new>", "lstrip": True, "normalized": False, "special": False}
    }
    cases: dict[str, tuple[list[str], dict[str, Any], dict[str, Any]]] = {
        "as published": (["tokenizer.json"], {}, {}),
        "vocabulary files only": (older, {}, {}),
        "added_tokens.json": (older, {}, added | special),
        "added_tokens.json beside tokenizer.json": (["tokenizer.json"], {}, added),
        "added_tokens_decoder": (older, {"added_tokens_decoder": listed}, {}),
        "a new special token": (["tokenizer.json"], {"additional_special_tokens": ["[E1]"]}, {}),
        "cased": (["tokenizer.json"], {"do_lower_case": False, "add_prefix_space": True}, {}),
        "accents kept": (["tokenizer.json"], {"strip_accents": False}, {}),
        "cut on the left": (["tokenizer.json"], {"truncation_side": "left"}, {}),
    }
    for case, (files, settings, others) in cases.items():
        (folder / case).mkdir(parents=True)
        for file in ("config.json", *files):
            shutil.copy(hf_hub_download(name, file), folder / case)
        for file, content in (others | {"tokenizer_config.json": settings}).items():
            (folder / case / file).write_text(json.dumps(content))
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.add_tokens(["covid19", "Zyzzx"])
    tokenizer.add_special_tokens({"additional_special_tokens": ["[E1]"]})
    tokenizer.save_pretrained(folder / "save_pretrained after add_tokens")
    shutil.copy(hf_hub_download(name, "config.json"), folder / "save_pretrained after add_tokens")


def peer(name: str, folder: Path) -> None:
    import torch
    from transformers import AutoModel, AutoTokenizer

    variants(name, folder)
    for case in folder.iterdir():
        tokenizer = AutoTokenizer.from_pretrained(case)
        cut = tokenizer(PAIRS, truncation=True, max_length=CUT)
        (case / "ids.json").write_text(json.dumps(tokenizer(TEXTS).input_ids + cut.input_ids))
    inputs = AutoTokenizer.from_pretrained(name)(PAIRS, padding=True, pad_to_multiple_of=8)
    inputs = {key: torch.tensor(inputs[key]) for key in ("input_ids", "attention_mask")}
    with torch.no_grad():
        # In float32 its own rounding is near the tolerance.
        states = AutoModel.from_pretrained(name).double()(**inputs).last_hidden_state
    np.save(folder / "states.npy", states.numpy())


def ours(name: str, folder: Path) -> bool:
    from flax import nnx

    from jaxbayes import nn
    from jaxbayes.nn.architectures.checkpoints import Source
    from jaxbayes.nn.architectures.tokenizer import Tokenizer

    bert = nn.Bert.from_pretrained(name)
    states = nnx.jit(nn.Bert.__call__)(bert, *bert.tokenize(PAIRS))
    error = abs(states - np.load(folder / "states.npy")).max()
    cases, wrong = [case for case in folder.iterdir() if case.is_dir()], []
    for case in cases:
        bert._tokenizer = Tokenizer.read(Source(case, None))
        batches = bert.tokenize(TEXTS), bert.tokenize(PAIRS, max_length=CUT, truncate=True)
        rows = [
            ids[mask > 0].tolist() for batch in batches for ids, mask in zip(*batch, strict=True)
        ]
        if rows != json.loads((case / "ids.json").read_text()):
            wrong.append(case.name)
    print(f"| {name} | {error:.1e} | {len(cases) - len(wrong)} of {len(cases)} {wrong or ''}|")
    return bool(error < 1e-4 and not wrong)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", help="a Python with torch and transformers")
    parser.add_argument("--as-peer", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--data", help=argparse.SUPPRESS)
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    if options.as_peer:
        return peer(options.as_peer[0], Path(options.as_peer[1]))
    if options.peer is None or options.quick:
        return print("Skipped: this needs --peer and downloads.")
    print("| model | largest error of a hidden state | tokenizers that match |\n|---|---|---|")
    passed = True
    for name in MODELS:
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run([options.peer, "-P", __file__, "--as-peer", name, folder], check=True)
            passed &= ours(name, Path(folder))
    sys.exit(not passed)


if __name__ == "__main__":
    main()
