"""CPC over sentences."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from jaxcpc.models.convolution import Conv, uniform
from jaxcpc.models.cpc import CPC, Recipe, choose_preset, masked_mean
from jaxcpc.models.layers import GRU, Predictor


class SentenceEncoder(nnx.Module):
    """Word vectors, a convolution, a ReLU and the mean over each sentence's words."""

    stride = receptive_field = 1

    def __init__(self, vocabulary_size: int, embedding: int, width: int, *, rngs: nnx.Rngs) -> None:
        self.vectors = nnx.Param(uniform(rngs.params(), (vocabulary_size, embedding), 0.1))
        self.convolution = Conv(embedding, width, (3,), gain=100.0, rngs=rngs)

    def __call__(self, ids: Array) -> Array:
        if ids.ndim != 3 or not jnp.issubdtype(ids.dtype, jnp.integer):
            raise ValueError(
                "A batch of text must be integer word ids of shape (batch, sentences, words), "
                f"with 0 for padding, not {ids.dtype}{list(ids.shape)}."
            )
        words = ids.reshape(-1, ids.shape[-1])
        # An id past the vocabulary gives NaN, where plain indexing would give the last word.
        vectors = jnp.take(self.vectors[...], words, axis=0, mode="fill")
        outputs = jax.nn.relu(self.convolution(jnp.where(words[..., None] != 0, vectors, 0)))
        return masked_mean(outputs, words != 0).reshape(*ids.shape[:2], -1)


class TextCPC(CPC):
    """CPC on word ids of shape (batch, sentences, words). It predicts three sentences ahead.

    Args:
        vocabulary_size: How many ids there are, with 0 for padding and 1 for an unknown word.
        preset: "small", or "v1" for the paper's width of 2,400.
        words: The words of ids 2 and up. `train` fills this in when it is given text.

    >>> model = TextCPC(1000, rngs=nnx.Rngs(0))
    >>> nnx.jit(TextCPC.encode)(model, jnp.ones((2, 5, 12), int))[0].shape
    (2, 5, 256)
    """

    def __init__(
        self,
        vocabulary_size: int,
        preset: str = "small",
        *,
        words: Sequence[str] | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        sizes = {"small": (64, 256, 128), "v1": (620, 2400, 2400)}
        embedding, width, context = choose_preset(sizes, preset, "text")
        if vocabulary_size < (least := max(len(words or ()), 1) + 2):
            raise ValueError(f"vocabulary_size must be at least {least}, not {vocabulary_size}.")
        self.vocabulary_size, self.preset = int(vocabulary_size), preset
        # One string, since NNX would walk a tuple word by word at every call.
        self._words = None if words is None else "\n".join(words)
        super().__init__(
            SentenceEncoder(vocabulary_size, embedding, width, rngs=rngs),
            GRU(width, context, rngs=rngs),
            Predictor(context, width, steps=3, rngs=rngs),
        )

    @property
    def words(self) -> list[str] | None:
        """The words of ids 2 and up."""
        return None if self._words is None else self._words.split("\n")

    def _set_words(self, words: Sequence[str]) -> None:
        """Give ids 2 and up their words."""
        self._words = "\n".join(words)

    def _adopt(self, arguments: dict[str, Any]) -> None:
        if self.words is None and arguments.get("words"):
            self._set_words(arguments["words"])

    def features(self, batch: ArrayLike, lengths: ArrayLike | None = None) -> Array:
        """The mean of a document's sentence latents."""
        latents = self.encoder(jnp.asarray(batch))
        return masked_mean(latents, self._latent_mask(batch, latents.shape[1], lengths))

    def _latent_mask(self, batch: Any, time: int, lengths: ArrayLike | None) -> Array:
        """A sentence without words is padding too."""
        return super()._latent_mask(batch, time, lengths) & jnp.any(jnp.asarray(batch) != 0, -1)

    def recipe(self) -> Recipe:
        if self.preset == "v1":
            return Recipe(steps=100_000, batch_size=64, learning_rate=2e-4, window=6)
        return Recipe(steps=1_500, batch_size=16, learning_rate=2e-3, window=12)

    def arguments(self) -> dict[str, Any]:
        return {"vocabulary_size": self.vocabulary_size, "preset": self.preset, "words": self.words}
