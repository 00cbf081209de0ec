"""CPC for plain (batch, time, features) arrays, and the causal encoder that audio shares."""

import zlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from jaxcpc.models.convolution import Conv
from jaxcpc.models.cpc import CPC, Recipe, choose_preset, masked_moments
from jaxcpc.models.layers import GRU, LayerNorm, Predictor, Scale
from jaxcpc.models.signals import MultiscaleEncoder, TargetEncoder, view

STRIDES = 1, 2, 4, 8, 16
"""Those that `base` chooses from."""
QUIET = 0.01
"""The deviation of a filter below which `features` hardly tells it from a silent one."""


class CausalEncoder(nnx.Module):
    """Convolutions padded on the left only: latent t ends at input (t + 1) × stride − 1."""

    def __init__(
        self,
        in_features: int,
        width: int,
        kernels: Sequence[int],
        strides: Sequence[int],
        *,
        norm: bool,
        rngs: nnx.Rngs,
    ) -> None:
        self.in_features, self.stride, self.receptive_field = in_features, 1, 1
        self.layers, self.norms = nnx.List[Conv](), nnx.List[LayerNorm]()
        for kernel, stride in zip(kernels, strides, strict=True):
            padding = ((kernel - stride, 0),)
            self.layers.append(
                Conv(in_features, width, (kernel,), stride=stride, padding=padding, rngs=rngs)
            )
            if norm:
                self.norms.append(LayerNorm(width))
            self.receptive_field += (kernel - 1) * self.stride
            self.stride *= stride
            in_features = width

    def __call__(self, inputs: Array, *, minimal: bool = False) -> Array:
        if inputs.ndim == 2 and self.in_features == 1:
            inputs = inputs[..., None]
        if inputs.ndim != 3 or inputs.shape[2] != self.in_features or inputs.shape[1] < self.stride:
            raise ValueError(
                f"A batch must have shape (batch, time, {self.in_features}) with a time of at "
                f"least {self.stride}, not {inputs.shape}."
            )
        for index, layer in enumerate(self.layers):
            inputs = layer(inputs, minimal=minimal)
            inputs = jax.nn.relu(self.norms[index](inputs) if self.norms else inputs)
        return inputs


class SequenceCPC(CPC):
    """CPC for sensor data and other arrays of shape (batch, time, features).

    `train` sets `mean` and `deviation` from the data, so features may come in any units.

    In "base", the encoder also sees the signals' saturated Haar differences at five scales, so
    small movements count beside large ones. The context and the targets see the signals mixed,
    scaled and shifted at random, and the targets have their own encoder, which shares no reading
    with the context. `features` joins the contexts' statistics, which suit few labels, to those of
    the first layer, which suit many.

    A short stride predicts only the next few readings, and a long one blurs a cycle. So `train`
    takes the largest of 1, 2, 4, 8 and 16 that is within the signals' time scale, as their
    variograms show it, and that leaves a typical example 32 latents.

    Args:
        features: How many values each time step has.
        preset: "base" learns the better features. It reads the signals at five time scales,
            predicts one augmented view from another, and masks NaN. "small" is two convolutions.
        stride: How many time steps make one latent. Default: 1, but for "base" `train` chooses
            it from how fast the signals change.
        width: Of the latents. The GRU is twice as wide.
        steps: How many latents it predicts, after those that overlap the context's input.
            Default: 12 for "base", and 8 for "small".
        columns: The features' titles in files and data frames. Default: `train` finds them.

    >>> model = SequenceCPC(6, stride=4, rngs=nnx.Rngs(0))
    >>> model.encode(jnp.ones((2, 100, 6)))[1].shape
    (2, 25, 128)
    """

    def __init__(
        self,
        features: int,
        preset: str = "small",
        *,
        stride: int | None = None,
        width: int = 64,
        steps: int | None = None,
        columns: Sequence[str] | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        usual_steps = choose_preset({"base": 12, "small": 8}, preset, "sequence")
        self.preset, self._chooses_stride = preset, stride is None and preset == "base"
        stride, steps = 1 if stride is None else stride, usual_steps if steps is None else steps
        if min(features, stride, width) < 1:
            raise ValueError(
                f"features, stride and width must be positive, not {features}, {stride}, {width}."
            )
        if columns is not None and (isinstance(columns, str) or len(set(columns)) != features):
            raise ValueError(f"columns must be {features} different titles, not {columns!r}.")
        self.columns = None if columns is None else tuple(map(str, columns))
        features, stride, width, steps = map(int, (features, stride, width, steps))
        self.sizes = features, stride, width, steps
        self.mean = Scale(jnp.zeros(features, jnp.float32))
        self.deviation = Scale(jnp.ones(features, jnp.float32))
        super().__init__(
            MultiscaleEncoder(features, stride, width, rngs=rngs)
            if preset == "base"
            else CausalEncoder(
                features, width, (2 * stride, 2), (stride, 1), norm=False, rngs=rngs
            ),
            GRU(width, 2 * width, rngs=rngs),
            Predictor(2 * width, width, steps=steps, skip=2, rngs=rngs),
        )
        if preset == "base":
            self.targets = TargetEncoder(features, stride, width, rngs=rngs)

    def features(self, batch: ArrayLike, lengths: ArrayLike | None = None) -> Array:
        """The contexts' mean and deviation; for "base", the wide layer's log deviation too."""
        pooled = super().features(batch, lengths)
        if not self._is_multiscale():
            return pooled
        filters = self.encoder.filters(self._standardised(batch))
        _, deviation = masked_moments(filters, self._latent_mask(batch, filters.shape[1], lengths))
        return jnp.concatenate([pooled, jnp.log(deviation + QUIET)], axis=-1)

    def recipe(self) -> Recipe:
        if self.preset == "base":
            return Recipe(
                steps=3_000,
                batch_size=8,
                learning_rate=5e-3,
                negatives="same_example",
                weight_decay=0.2,
                epochs=30,
            )
        return Recipe()

    def arguments(self) -> dict[str, Any]:
        found: dict[str, Any] = dict(
            zip(("features", "stride", "width", "steps"), self.sizes, strict=True)
        )
        found |= {} if self.preset == "small" else {"preset": self.preset}
        return found | ({"columns": list(self.columns)} if self.columns else {})

    def _is_multiscale(self) -> bool:
        """False for "small", and where the user has replaced the encoder."""
        return isinstance(self.encoder, MultiscaleEncoder)

    def _standardised(self, batch: ArrayLike) -> Array:
        inputs, features = jnp.asarray(batch), self.sizes[0]
        inputs = inputs[..., None] if inputs.ndim == 2 and features == 1 else inputs
        if inputs.ndim != 3 or inputs.shape[2] != features:
            raise ValueError(
                f"A batch must have shape (batch, time, {features}), not {inputs.shape}."
            )
        return (inputs - self.mean[None, None]) / self.deviation[None, None]

    def _latents(self, batch: Array) -> Array:
        return super()._latents(self._standardised(batch))

    def _training_encode(self, batch: ArrayLike, keys: Array | None) -> tuple[Array, Array]:
        if self.preset == "small":
            return self.encode(batch)
        past = future = self._standardised(batch)
        if keys is not None:
            pairs = jax.vmap(jax.random.split, out_axes=1)(keys)
            past, future = (jax.vmap(view)(each, past) for each in pairs)
        latents = super()._latents(past)
        targets = self.targets(future) if self._is_multiscale() else super()._latents(future)
        return targets, self.context(latents)

    def _latent_mask(self, batch: Any, time: int, lengths: ArrayLike | None) -> Array:
        """A latent whose own readings are all missing is masked too."""
        mask = super()._latent_mask(batch, time, lengths)
        if not self._is_multiscale():
            return mask
        present = ~jnp.isnan(self._standardised(batch)).all(-1)[:, : time * self.encoder.stride]
        return mask & present.reshape(*mask.shape, self.encoder.stride).any(-1)

    def _is_fresh(self) -> bool:
        return not np.any(self.mean[...]) and bool(np.all(np.asarray(self.deviation[...]) == 1))

    def _adapt(self, mean: np.ndarray, deviation: np.ndarray, sample: np.ndarray) -> None:
        """Take the scales from the data. `sample` is some of them, padded with NaN."""
        mean, deviation = (np.float32(each).reshape(-1) for each in (mean, deviation))
        self.mean.set_value(jnp.asarray(mean))
        self.deviation.set_value(jnp.asarray(deviation))
        if self._is_multiscale():
            self.encoder.adapt((sample - mean) / deviation)

    def _adopt(self, arguments: dict[str, Any]) -> None:
        """Take the columns and the stride, where they were left open."""
        if self.columns is None and arguments.get("columns"):
            self.columns = tuple(arguments["columns"])
        if self._chooses_stride and self._is_multiscale() and arguments.get("stride") in STRIDES:
            features, _, width, steps = self.sizes
            self.sizes = features, int(arguments["stride"]), width, steps
            # The new layers' seed follows from the one that the model was built with.
            rngs = nnx.Rngs(zlib.crc32(np.asarray(self.encoder.narrow.kernel[...]).tobytes()))
            self.encoder = MultiscaleEncoder(*self.sizes[:3], rngs=rngs)
            self.targets = TargetEncoder(*self.sizes[:3], rngs=rngs)
            self._chooses_stride = False
