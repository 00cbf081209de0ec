import json
import shutil
from pathlib import Path
from unittest import mock

import huggingface_hub.errors
import jax
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from jaxbayes import nn
from jaxbayes.nn.architectures import checkpoints
from tests.bayes.nn.modules import filled

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
# The ids of "Héllo, World!" with its padding, and each token's first hidden unit, from
# Transformers 5.27.1 on PyTorch.
FROM_TRANSFORMERS = {
    "distilbert/distilbert-base-uncased": (
        [101, 7592, 1010, 2088, 999, 102, 0, 0],
        [-0.19373, -0.09179, -0.34248, 0.22871, -0.24625, 0.93518, -0.04282, -0.053],
    ),
    "FacebookAI/roberta-base": (
        [0, 725, 1140, 9905, 6, 623, 328, 2],
        [-0.05856, -0.06759, 0.06394, -0.03278, 0.07287, 0.12046, -0.05566, -0.05162],
    ),
}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "good", "bad", "film", "##s", "a"]
CONFIG = {
    "model_type": "bert",
    "vocab_size": len(WORDS),
    "hidden_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 16,
    "max_position_embeddings": 12,
    "type_vocab_size": 2,
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A tiny model, and a folder that holds it as Hugging Face would."""
    sizes = {"width": 8, "layers": 2, "heads": 2, "inner_width": 16, "max_length": 12}
    # Some random encoders this small give every text nearly the same states, but not this one.
    bert = filled(lambda rngs: nn.Bert(len(WORDS), **sizes, rngs=rngs), seed=2)
    folder = tmp_path_factory.mktemp("bert")
    weights = {
        checkpoints.stored_name(path): np.ascontiguousarray(
            variable[...].T if path[-1] == "kernel" else variable[...]
        )
        for path, variable in nnx.to_flat_state(nnx.state(bert))
    }
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "vocab.txt").write_text("\n".join(WORDS) + "\n")
    return bert, folder


@pytest.fixture(scope="module")
def tiny(original):
    return nn.Bert.from_pretrained(original[1])


@pytest.fixture
def folder(original, tmp_path):
    return Path(shutil.copytree(original[1], tmp_path / "my [model]"))


def download(name, filename):
    """Skip only if the Hub is out of reach and the file is not in the cache."""
    try:
        return huggingface_hub.hf_hub_download(name, filename)
    except huggingface_hub.errors.LocalEntryNotFoundError:
        pytest.skip(f"needs {name} from the Hugging Face Hub, which is out of reach")


@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        (huggingface_hub.errors.LocalEntryNotFoundError, pytest.skip.Exception),
        (huggingface_hub.errors.EntryNotFoundError, huggingface_hub.errors.EntryNotFoundError),
        (TypeError, TypeError),
    ],
)
def test_a_download_skips_when_offline_and_otherwise_fails(error, outcome, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", mock.Mock(side_effect=error("no")))
    with pytest.raises((Exception, pytest.skip.Exception)) as raised:
        download(MINILM, "model.safetensors")
    assert raised.type is outcome


def assert_same_weights(a, b):
    for x, y in zip(*(jax.tree.leaves(nnx.state(m)) for m in (a, b)), strict=True):
        np.testing.assert_array_equal(x, y)


@pytest.mark.slow
def test_minilm_matches_onnx_runtime():
    onnxruntime = pytest.importorskip("onnxruntime")
    session = onnxruntime.InferenceSession(download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    download(MINILM, "model.safetensors")
    bert = nn.Bert.from_pretrained(MINILM)
    pairs = [("Héllo, world!", "A naïve film 电影."), ("It rains. " * 50, "Does it?")]
    inputs = bert.tokenize(pairs)
    assert inputs[0][0, :6].tolist() == [101, 7592, 1010, 2088, 999, 102]
    assert inputs[1][1].sum() == 156  # the file's own limit of 128 does not cut it
    names = ("input_ids", "attention_mask", "token_type_ids")
    feed = {name: array.astype(np.int64) for name, array in zip(names, inputs, strict=True)}
    ours = nnx.jit(lambda bert: bert(*inputs))(bert)
    np.testing.assert_allclose(ours, session.run(None, feed)[0], atol=1e-4, rtol=0)


@pytest.mark.slow
def test_bert_base_loads_and_fills_a_blank():
    name = "google-bert/bert-base-uncased"
    stored = load_file(download(name, "model.safetensors"))
    bert = nn.Bert.from_pretrained(name)
    state = np.asarray(bert(*bert.tokenize(["The capital of France is [MASK]."])))[0, 6]
    head = {k.removeprefix("cls.predictions."): v for k, v in stored.items()}
    state = jax.nn.gelu(head["transform.dense.weight"] @ state + head["transform.dense.bias"])
    state = jax.nn.standardize(state) * head["transform.LayerNorm.gamma"]
    state += head["transform.LayerNorm.beta"]
    logits = bert.words.embedding[...] @ state + head["bias"]
    assert logits.argmax() == bert.tokenize(["paris"])[0][0, 1]


@pytest.mark.parametrize("model_type", ["distilbert", "roberta"])
def test_other_encoders_compute_as_the_bert_that_they_equal(original, folder, model_type):
    """DistilBERT has no token types, and RoBERTa skips the positions up to its padding id."""
    weights = load_file(folder / "model.safetensors")
    places, types = (f"embeddings.{name}_embeddings.weight" for name in ("position", "token_type"))
    if model_type == "roberta":
        weights[places] = np.pad(weights[places], [(2, 0), (0, 0)])
        weights[types] = weights[types][:1]
        config = CONFIG | {"max_position_embeddings": 14, "type_vocab_size": 1}
    else:
        weights[places] += weights.pop(types)[0]
        paths = [
            path for path, _ in nnx.to_flat_state(nnx.state(original[0])) if path[0] != "types"
        ]
        names = {checkpoints.stored_name(p): checkpoints.stored_name(p, model_type) for p in paths}
        weights = {names[name]: array for name, array in weights.items()}
        config = {"vocab_size": len(WORDS), "max_position_embeddings": 12}
        config |= {"dim": 8, "n_layers": 2, "n_heads": 2, "hidden_dim": 16}
    save_file({f"{model_type}.{k}": v for k, v in weights.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"model_type": model_type}))
    ids, run = np.array([[2, 4, 6, 3, 0]]), nnx.jit(lambda bert, ids: bert(ids, ids > 0)[:, :4])
    bert = nn.Bert.from_pretrained(folder)
    assert bert.max_length == 12
    np.testing.assert_allclose(run(bert, ids), run(original[0], ids), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", FROM_TRANSFORMERS)
def test_published_encoders_match_transformers(name):
    download(name, "model.safetensors")
    bert, (ids, states) = nn.Bert.from_pretrained(name), FROM_TRANSFORMERS[name]
    inputs = bert.tokenize(["Héllo, World!"])
    assert inputs[0][0].tolist() == ids
    ours = nnx.jit(nn.Bert.__call__)(bert, *inputs)
    np.testing.assert_allclose(ours[0, :, 0], states, atol=1e-4, rtol=0)


def ids_with(folder, text, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    ids, mask = nn.Bert.from_pretrained(folder).tokenize([text])
    return ids[mask > 0][1:-1].tolist()


def test_added_tokens_are_matched_whole(folder):
    files = {"added_tokens": {"Noir": 9, "[E1]": 10}}
    files["special_tokens_map"] = {"additional_special_tokens": ["[E1]"]}
    assert ids_with(folder, "[E1] [e1]", **files) == [10, 10]
    files["tokenizer_config"] = files["special_tokens_map"]
    assert ids_with(folder, "a NOIR[E1] film [e1]", **files) == [8, 9, 10, 6, 1, 1, 1]
    listed = {"added_tokens_decoder": {"9": {"content": "Gem", "normalized": False}}}
    assert ids_with(folder, "Gem gem", tokenizer_config=listed) == [9, 1]


def test_the_settings_override_tokenizer_json(tiny, folder):
    stored = json.loads(tiny._tokenizer.definition)
    assert ids_with(folder, "Good good", tokenizer=stored) == [4, 4]
    assert ids_with(folder, "Good good", tokenizer_config={"do_lower_case": False}) == [1, 4]


def test_byte_pairs_are_read_from_their_two_files(folder):
    tokens = ["<s>", "<pad>", "</s>", "<unk>", "a", "b", "Ġ", "ab", "Ġab", "<mask>"]
    (folder / "merges.txt").write_text("#version: 0.2\na b\nĠ ab\n", "utf-8")
    files = {"vocab": {token: number for number, token in enumerate(tokens)}}
    files["tokenizer_config"] = {"tokenizer_class": "RobertaTokenizer"}
    assert ids_with(folder, "ab ab b", **files) == [7, 8, 6, 5]


def test_a_tokenizer_that_we_lack_is_refused(folder):
    with pytest.raises(ValueError, match="needs a BertJapaneseTokenizer"):
        ids_with(folder, "good", tokenizer_config={"tokenizer_class": "BertJapaneseTokenizer"})


def test_prefixes_old_names_shards_and_task_heads_are_read(original, folder):
    weights = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    old = {"cls.predictions.bias": np.zeros(3, np.float32)}
    for name, array in weights.items():
        name = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
        old[f"bert.{name}"] = array
    files = {name: f"part{i % 2}.safetensors" for i, name in enumerate(old)}
    for file in set(files.values()):
        save_file({name: old[name] for name in old if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert_same_weights(nn.Bert.from_pretrained(folder), original[0])


@pytest.mark.parametrize("dtype", [np.float16, jax.numpy.bfloat16])
def test_half_precision_is_widened(original, folder, dtype):
    file = folder / "model.safetensors"
    save_file({name: array.astype(dtype) for name, array in load_file(file).items()}, file)
    table = nn.Bert.from_pretrained(folder).words.embedding[...]
    assert table.dtype == np.float32
    np.testing.assert_allclose(table, original[0].words.embedding[...], rtol=1e-2)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_read_the_same(folder, encoding):
    for name in ("config.json", "vocab.txt"):
        (folder / name).write_text((folder / name).read_text(), encoding, newline="\r\n")
    ids, mask = nn.Bert.from_pretrained(folder).tokenize(["A GOOD films", "what"])
    assert ids[:, :6].tolist() == [[2, 8, 4, 6, 7, 3], [2, 1, 3, 0, 0, 0]]
    assert mask.sum(1).tolist() == [6, 3]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "mpnet"}, '"mpnet" model'),
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"num_hidden_layers": 3}, "lacks 16 of"),
        ({"num_hidden_layers": 1}, "has no place for"),
        ({"intermediate_size": 32}, "as config.json says"),
        ({"hidden_size": None}, "hidden_size"),
    ],
)
def test_another_architecture_is_refused(folder, change, message):
    (folder / "config.json").write_text(json.dumps(CONFIG | change))
    with pytest.raises(ValueError, match=message):
        nn.Bert.from_pretrained(folder)


def test_missing_files_are_named(folder):
    (folder / "model.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="Only safetensors"):
        nn.Bert.from_pretrained(folder)
    with pytest.raises(FileNotFoundError, match="is not a folder"):
        nn.Bert.from_pretrained(folder / "absent")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer_config.json"])
def test_a_file_out_of_reach_is_not_taken_for_absent(folder, tmp_path, monkeypatch, name):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    cache, commit = tmp_path / "models--my--bert", "0" * 40
    (folder / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    snapshot = shutil.copytree(folder, cache / "snapshots" / commit)
    assert nn.Bert.from_pretrained("my/bert", revision=commit).tokenize(["A"])[0][0, 1] == 1
    (snapshot / name).unlink()
    with pytest.raises(OSError, match=f"Could not get {name}"):
        nn.Bert.from_pretrained("my/bert", revision=commit)
    if name == "tokenizer_config.json":
        (cache / ".no_exist" / commit).mkdir(parents=True)
        (cache / ".no_exist" / commit / name).touch()
        assert nn.Bert.from_pretrained("my/bert", revision=commit).tokenize(["A"])[0][0, 1] == 8


@settings(max_examples=10, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(["model.safetensors", "config.json"]), st.floats(0, 0.99))
def test_a_truncated_file_is_refused(original, tmp_path_factory, name, share):
    folder = Path(shutil.copytree(original[1], tmp_path_factory.mktemp("cut") / "bert"))
    content = (folder / name).read_bytes()
    (folder / name).write_bytes(content[: int(share * len(content))])
    with pytest.raises(ValueError, match="Download it again"):
        nn.Bert.from_pretrained(folder)


def test_long_text_is_cut_only_on_request(tiny):
    with pytest.raises(ValueError, match="Text 1 has 22 tokens, and the limit is 12"):
        tiny.tokenize(["good", "good " * 20])
    assert tiny.tokenize(["good " * 20], truncate=True)[0].tolist() == [[2, *[4] * 10, 3]]
    for texts in ("good", [], ["good", float("nan")]):
        with pytest.raises(ValueError, match="texts must be"):
            tiny.tokenize(texts)


@pytest.mark.slow
def test_adapters_and_head_are_bayesian_and_the_encoder_is_not(tiny, original, tmp_path):
    x, y = tiny.tokenize(["a good film", "bad films"] * 20), [1, 0] * 20
    module = nn.BertClassifier(tiny, 2, adapter_rank=2, adapter_layers=1, rngs=nnx.Rngs(0))
    method = nn.VI(steps=300, draws=20)
    posterior = nn.fit(jax.random.key(0), module, x, y, "categorical", method)
    adapters = {f"bert.layers.1.{a}.lora_{b}" for a in ("query", "value") for b in "ab"}
    assert set(posterior.draws) == adapters | {"head.bias", "head.kernel"}
    assert all(draws.std(1).min() > 0 for draws in posterior.draws.values())
    assert posterior.evaluate(x, y)["accuracy"] == 1
    assert_same_weights(tiny, original[0])
    posterior.save(tmp_path / "bert.nn")
    loaded = nn.load(tmp_path / "bert.nn", module)
    np.testing.assert_array_equal(loaded.predict_draws(x), posterior.predict_draws(x))
