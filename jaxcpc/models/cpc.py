"""CPC is an encoder, a context network and a predictor. This file joins them for any sequence."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike


class Pairs(NamedTuple):
    """A batch's predictions, and which latent of its own example each must pick."""

    queries: Array
    """(batch, predictions, features)"""
    keys: Array
    """(batch, latents, features)"""
    key_mask: Array
    """(batch, latents): False for padding."""
    positives: np.ndarray
    """(predictions,): an index into the latents, or -1 past their end."""
    ahead: np.ndarray
    """(predictions,): how many steps ahead the positive lies."""


class Recipe(NamedTuple):
    """The training settings that suit a model, used where none are given."""

    steps: int = 1000
    batch_size: int = 16
    learning_rate: float = 2e-3
    window: int | None = None
    """The most time steps of an example in a batch. Default: those of 64 latents."""
    negatives: str = "batch"
    weight_decay: float = 0.0
    epochs: int | None = None
    """If set, few data get fewer `steps`: those of this many epochs, rounded up to thousands."""


class CPC(nnx.Module):
    """Contrastive Predictive Coding (van den Oord, Li and Vinyals 2018) from three NNX modules.

    Args:
        encoder: Maps a batch to latents (batch, time, D). A `stride` attribute promises that
            latent t sees only the first (t + 1) × stride inputs, which lets `embed` pad.
        context: Maps latents to contexts (batch, time, C). Context t must not see a later latent.
        predictor: Maps contexts to predictions (batch, time, steps, D) of the next latents. If
            it has a `skip` attribute, its first prediction is for `skip + 1` steps ahead.

    >>> from jaxcpc import GRU, Predictor
    >>> rngs = nnx.Rngs(0)
    >>> model = CPC(
    ...     nnx.Linear(3, 8, rngs=rngs), GRU(8, 16, rngs=rngs), Predictor(16, 8, steps=4, rngs=rngs)
    ... )
    >>> latents, contexts = model.encode(np.ones((2, 10, 3)))
    >>> latents.shape, contexts.shape
    ((2, 10, 8), (2, 10, 16))
    """

    def __init__(self, encoder: Any, context: Any, predictor: Any) -> None:
        self.encoder, self.context, self.predictor = encoder, context, predictor

    def encode(self, batch: ArrayLike) -> tuple[Array, Array]:
        """The latents and the contexts of a batch."""
        latents = self._latents(jnp.asarray(batch))
        contexts = self.context(latents)
        if contexts.shape[:-1] != latents.shape[:-1]:
            raise ValueError(
                f"The context network must return one context for each latent, but turned "
                f"{latents.shape} into {contexts.shape}."
            )
        return latents, contexts

    def _latents(self, batch: Array) -> Array:
        latents = self.encoder(batch)
        if latents.ndim != 3:
            raise ValueError(
                f"The encoder must return (batch, time, features), but returned {latents.shape}."
            )
        return latents

    def stream(self, piece: ArrayLike, state: Any = None) -> tuple[Array, Any]:
        """The contexts that the next piece of some recordings completes, and the state after it.

        Pieces may have any lengths. Joined in time, their contexts are those of `encode` on the
        whole. The state is None at the start, and then a pytree of arrays.

        >>> from jaxcpc import SequenceCPC
        >>> model = SequenceCPC(3, stride=4, rngs=nnx.Rngs(0))
        >>> contexts, state = nnx.jit(SequenceCPC.stream)(model, np.ones((1, 10, 3)))
        >>> contexts.shape, jax.eval_shape(model.stream, np.ones((1, 2, 3)), state)[0].shape
        ((1, 2, 128), (1, 1, 128))
        """
        if not self._streams():
            raise TypeError(
                "stream needs an encoder with `stride` and `receptive_field`, a context with "
                "`carry(latents, state)`, and the `encode` of CPC itself."
            )
        piece, stride = jnp.asarray(piece), self.encoder.stride
        tail, memory = (piece[:, :0], None) if state is None else state
        inputs = jnp.concatenate([tail, piece], axis=1)
        done, total = tail.shape[1] // stride, inputs.shape[1] // stride
        spare = jnp.zeros_like(
            inputs, shape=(len(inputs), 0 if total else stride, *piece.shape[2:])
        )
        latents = self._latents(jnp.concatenate([inputs, spare], axis=1))[:, done:total]
        contexts, memory = self.context.carry(latents, memory)
        return contexts, (inputs[:, max(total - overlap(self.encoder), 0) * stride :], memory)

    def _streams(self) -> bool:
        bounded = hasattr(self.encoder, "stride") and hasattr(self.encoder, "receptive_field")
        return bounded and hasattr(self.context, "carry") and type(self).encode is CPC.encode

    def _frames(self, batch: Array) -> Array:
        """What `embed` gives for each frame, as (batch, frames, width)."""
        return self.encode(batch)[1]

    def features(self, batch: ArrayLike, lengths: ArrayLike | None = None) -> Array:
        """One vector an example: its contexts' mean and standard deviation, without padding."""
        latents, contexts = self.encode(batch)
        mask = self._latent_mask(batch, latents.shape[1], lengths)
        return jnp.concatenate(masked_moments(contexts, mask), axis=-1)

    def _latent_mask(self, batch: Any, time: int, lengths: ArrayLike | None) -> Array:
        """Which of `time` latents saw no padding, given each example's real length."""
        shape = np.shape(batch)
        if lengths is None:
            return jnp.ones((shape[0], time), bool)
        lengths = jnp.asarray(lengths)
        if lengths.shape != shape[:1]:
            raise ValueError(f"lengths must have shape {shape[:1]}, not {lengths.shape}.")
        if hasattr(self.encoder, "stride"):
            counts = lengths // self.encoder.stride
        else:
            # Counting back from the end is safe however the encoder pads.
            counts = time + (lengths - shape[1]) // latent_stride(self.encoder, batch)
        return jnp.arange(time)[None, :] < counts[:, None]

    def pairs(self, batch: ArrayLike, lengths: ArrayLike | None, keys: Array | None) -> Pairs:
        """The prediction task. `keys`, one an example, are for models that augment their input."""
        latents, contexts = self._training_encode(batch, keys)
        return self._pairs(latents, contexts, self._latent_mask(batch, latents.shape[1], lengths))

    def _pairs(self, latents: Array, contexts: Array, mask: Array) -> Pairs:
        predictions = self.predictor(contexts)
        examples, time, features = latents.shape
        if predictions.ndim != 4 or predictions.shape[::3] != (examples, features):
            raise ValueError(
                f"The predictor must return (batch, time, steps, {features}) for latents of "
                f"shape {latents.shape}, but returned {predictions.shape}."
            )
        skip = getattr(self.predictor, "skip", 0)
        if time < skip + 2:
            raise ValueError(
                f"An example gives {time} latent(s), and predicting needs at least {skip + 2}. "
                "Use longer examples, or an encoder with a smaller stride."
            )
        starts, ahead = np.indices(predictions.shape[1:3]).reshape(2, -1)
        ahead = ahead + skip + 1
        return Pairs(
            queries=predictions.reshape(examples, -1, features),
            keys=latents,
            key_mask=mask,
            positives=np.where(starts + ahead < time, starts + ahead, -1),
            ahead=ahead,
        )

    def _training_encode(self, batch: ArrayLike, keys: Array | None) -> tuple[Array, Array]:
        """The latents to predict, and the contexts that predict them."""
        return self.encode(batch)

    def _overlaps_by_design(self) -> int:
        """How many of the nearest predictions are meant to share inputs with their context."""
        return 0

    def recipe(self) -> Recipe:
        """What `train` uses where it is given no setting."""
        return Recipe()

    def arguments(self) -> dict[str, Any] | None:
        """The constructor's arguments as JSON values, or None if only the user can rebuild it."""
        return None

    def _adopt(self, arguments: dict[str, Any]) -> None:
        """Take from a stored run's `arguments` whatever `train` chose from the data."""


def overlap(encoder: Any) -> int:
    """How many earlier latents a latent shares inputs with."""
    return (encoder.receptive_field - 1) // encoder.stride


def latent_stride(encoder: Any, batch: Any) -> int:
    """The encoder's inputs for each latent, from its output shapes if it does not say."""
    if hasattr(encoder, "stride"):
        return encoder.stride
    shape, dtype = np.shape(batch), jax.dtypes.canonicalize_dtype(batch.dtype)

    def time(size: int) -> int:
        inputs = jax.ShapeDtypeStruct((1, size, *shape[2:]), dtype)
        return nnx.eval_shape(lambda encoder, x: encoder(x), encoder, inputs).shape[1]

    latents, more = time(shape[1]), 2**14 * 315
    try:
        return max(round(more / (time(shape[1] + more) - latents)), 1)
    except (TypeError, ValueError, ZeroDivisionError):  # It takes one length only.
        return max(shape[1] // latents, 1)


def masked_moments(values: Array, mask: Array) -> tuple[Array, Array]:
    """The mean and the standard deviation of (batch, time, features), where `mask` is true."""
    mean = masked_mean(values, mask)
    return mean, jnp.sqrt(masked_mean((values - mean[:, None]) ** 2, mask) + 1e-12)


def masked_mean(values: Array, mask: Array) -> Array:
    """The mean of (…, time, features) over the times where `mask` is true, or 0 if it never is."""
    total = jnp.where(mask[..., None], values, 0).sum(-2, dtype=jnp.float32)
    return total / jnp.maximum(mask.sum(-1, keepdims=True), 1)


def choose_preset(presets: dict[str, Any], name: str, kind: str) -> Any:
    if name not in presets:
        raise ValueError(f"There is no {kind} preset {name!r}. Choose from {', '.join(presets)}.")
    return presets[name]
