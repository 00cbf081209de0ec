"""BERT (Devlin et al., 2019) and its kin, with a head and low-rank adapters to make Bayesian."""

import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxbayes.nn.architectures import checkpoints, sequences
from jaxbayes.nn.architectures.tokenizer import NO_TOKENIZER, Tokenizer
from jaxbayes.nn.network import Pretrained
from jaxbayes.target.inputs import whole_number


class _Layer(nnx.Module):
    def __init__(self, width: int, heads: int, inner: int, epsilon: float, rngs: nnx.Rngs) -> None:
        self.heads = heads
        self.query: Any = nnx.Linear(width, width, rngs=rngs)
        self.key = nnx.Linear(width, width, rngs=rngs)
        self.value: Any = nnx.Linear(width, width, rngs=rngs)
        self.combine = nnx.Linear(width, width, rngs=rngs)
        self.attention_norm = _norm(width, epsilon, rngs)
        self.expand = nnx.Linear(width, inner, rngs=rngs)
        self.contract = nnx.Linear(inner, width, rngs=rngs)
        self.dense_norm = _norm(width, epsilon, rngs)

    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        mixed = sequences.attend(self.query(x), self.key(x), self.value(x), mask, heads=self.heads)
        x = self.attention_norm(x + self.combine(mixed))
        return self.dense_norm(x + self.contract(jax.nn.gelu(self.expand(x), approximate=False)))


def _norm(width: int, epsilon: float, rngs: nnx.Rngs) -> nnx.LayerNorm:
    return nnx.LayerNorm(width, epsilon=epsilon, use_fast_variance=False, rngs=rngs)


class Bert(nnx.Module):
    """The BERT encoder. The defaults are those of BERT-base. It has no dropout and no pooler.

    DistilBERT has `token_types=0`. RoBERTa has a `padding_id`, after which it counts positions.

    >>> ids, mask = jnp.array([[1, 5, 2, 0]]), jnp.array([[1, 1, 1, 0]])
    >>> jax.eval_shape(lambda: Bert(layers=1, rngs=nnx.Rngs(0))(ids, mask)).shape
    (1, 4, 768)
    """

    def __init__(
        self,
        vocabulary_size: int = 30522,
        *,
        width: int = 768,
        layers: int = 12,
        heads: int = 12,
        inner_width: int = 3072,
        max_length: int = 512,
        token_types: int = 2,
        epsilon: float = 1e-12,
        padding_id: int | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        if whole_number("width", width) % whole_number("heads", heads):
            raise ValueError(f"width must be a multiple of heads, but they are {width}, {heads}.")
        self.vocabulary_size, self.width, self.max_length = vocabulary_size, width, max_length
        self.words = nnx.Embed(vocabulary_size, width, rngs=rngs)
        self.padding_id, self.token_types = padding_id, token_types
        reserved = 0 if padding_id is None else padding_id + 1
        self.positions = nnx.Embed(reserved + max_length, width, rngs=rngs)
        if token_types:
            self.types = nnx.Embed(token_types, width, rngs=rngs)
        self.norm = _norm(width, epsilon, rngs)
        self.layers = nnx.List(
            [_Layer(width, heads, inner_width, epsilon, rngs) for _ in range(layers)]
        )
        self._tokenizer: Tokenizer | str = NO_TOKENIZER

    @classmethod
    def from_pretrained(
        cls, name_or_folder: str | os.PathLike[str], *, revision: str | None = None
    ) -> "Bert":
        """Read a BERT, DistilBERT or RoBERTa model from the Hugging Face Hub, or from a folder
        with `config.json` and safetensors weights.

        `nn.fit` keeps these weights fixed unless `bayesian` names them.
        """
        source = checkpoints.Source(name_or_folder, revision)
        model_type, settings = checkpoints.read_settings(source)
        graph, state = nnx.split(nnx.eval_shape(lambda: cls(**settings, rngs=nnx.Rngs(0))))
        shapes = {path: variable.shape for path, variable in nnx.to_flat_state(state)}
        weights = checkpoints.read_weights(source, model_type, shapes)
        flat = [(path, Pretrained(jnp.asarray(weights.pop(path)))) for path in shapes]
        bert = nnx.merge(graph, nnx.from_flat_state(flat))
        bert._tokenizer = Tokenizer.read(source)
        return bert

    def tokenize(
        self,
        texts: Sequence[str] | Sequence[tuple[str, str]],
        *,
        max_length: int | None = None,
        truncate: bool = False,
    ) -> tuple[np.ndarray, ...]:
        """(input_ids, attention_mask), and for pairs of texts any token types too.

        A text beyond `max_length` tokens, by default the model's limit, is an error unless
        `truncate` is true.
        """
        if isinstance(self._tokenizer, str):
            raise ValueError(self._tokenizer)
        limit = self.max_length if max_length is None else whole_number("max_length", max_length, 3)
        limit, padding_id = min(limit, self.max_length), self.padding_id or 0
        return self._tokenizer(texts, limit, truncate, padding_id)[: 2 + (self.token_types > 1)]

    def _check_inputs(
        self, input_ids: Any, attention_mask: Any = None, token_type_ids: Any = None
    ) -> None:
        """Raise ValueError unless the model can take these inputs."""
        sequences.check_sequences(
            input_ids, attention_mask, tokens=self.vocabulary_size, max_length=self.max_length
        )
        if token_type_ids is not None:
            types = max(self.token_types, 1)
            sequences.check_sequences(token_type_ids, attention_mask, tokens=types)

    def __call__(
        self, input_ids: Any, attention_mask: Any = None, token_type_ids: Any = None
    ) -> jax.Array:
        """The last hidden states, (rows, steps, width)."""
        self._check_inputs(input_ids, attention_mask, token_type_ids)
        ids, mask = sequences.without_padding(input_ids, attention_mask)
        if self.padding_id is None:
            # Padding after the text keeps its own positions, so that even its states match others'.
            places = jnp.arange(ids.shape[1])[None] - jnp.argmax(mask, axis=1, keepdims=True)
            places = jnp.where(mask, sequences.positions(mask), jnp.maximum(places, 0))
        else:
            ids = jnp.where(mask, ids, self.padding_id)
            counted = ids != self.padding_id
            places = self.padding_id + counted * jnp.cumsum(counted, axis=1)
        x = self.words(ids) + self.positions(places)
        if self.token_types:
            x += self.types(
                jnp.zeros_like(ids) if token_type_ids is None else token_type_ids * mask
            )
        x = self.norm(x)
        for layer in self.layers:
            x = layer(x, mask)
        return x


class BertClassifier(nnx.Module):
    """A linear `head` on BERT's pooled states, for classes or for regression.

    `adapter_rank` adds low-rank adapters (Hu et al., 2022) to the queries and values of the last
    `adapter_layers` layers, by default all. `nn.fit` makes the head and the adapters Bayesian, and
    runs the layers below them only once. `bert` is left as it was. `pooling` is "mean", "first"
    for the [CLS] token, or None for an output at every token.
    """

    def __init__(
        self,
        bert: Bert,
        out_features: int,
        *,
        adapter_rank: int = 0,
        adapter_layers: int | None = None,
        pooling: str | None = "mean",
        rngs: nnx.Rngs,
    ) -> None:
        self.bert = nnx.clone(bert)
        self.pooling = sequences.check_pooling(pooling, ("mean", "first", None))
        self.head = nnx.Linear(bert.width, whole_number("out_features", out_features), rngs=rngs)
        layers = list(self.bert.layers)
        if adapter_layers is not None:
            if not adapter_rank or whole_number("adapter_layers", adapter_layers) > len(layers):
                raise ValueError(
                    f"adapter_layers needs an adapter_rank, and can be at most {len(layers)}."
                )
            layers = layers[-adapter_layers:]
        for layer in layers if whole_number("adapter_rank", adapter_rank, 0) else ():
            for name in ("query", "value"):
                base = getattr(layer, name)
                adapted = nnx.LoRA(
                    bert.width, adapter_rank, bert.width, base_module=base, rngs=rngs
                )
                setattr(layer, name, adapted)

    def _check_inputs(self, *inputs: Any, **named: Any) -> None:
        """Raise ValueError unless the model can take these inputs."""
        self.bert._check_inputs(*inputs, **named)

    def __call__(
        self, input_ids: Any, attention_mask: Any = None, token_type_ids: Any = None
    ) -> jax.Array:
        states = self.bert(input_ids, attention_mask, token_type_ids)
        _, mask = sequences.without_padding(input_ids, attention_mask)
        return self.head(sequences.pool(states, mask, self.pooling))
