"""The settings that decide a run's weights, checked, and the optimiser that they describe."""

import math
import numbers
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jaxcpc.data.batches import empty_batch
from jaxcpc.data.source import Source
from jaxcpc.data.streams import Stream
from jaxcpc.models.cpc import CPC, Recipe, latent_stride
from jaxcpc.models.objective import check_negatives
from jaxcpc.training.step import check_dtype

if TYPE_CHECKING:
    import optax


class Settings(NamedTuple):
    """The options of `train` with the same names."""

    steps: int
    batch_size: int
    window: int
    negatives: str | int
    learning_rate: float
    schedule: str
    clip: float | None
    weight_decay: float
    dtype: str

    def checked(self) -> "Settings":
        """The same settings as plain Python values."""
        check_negatives(self.negatives)
        check_dtype(self.dtype)
        if self.schedule not in ("cosine", "constant"):
            raise ValueError(f'schedule must be "cosine" or "constant", not {self.schedule!r}.')
        return self._replace(
            steps=count("steps", self.steps),
            batch_size=count("batch_size", self.batch_size),
            window=count("window", self.window),
            negatives=self.negatives if isinstance(self.negatives, str) else int(self.negatives),
            learning_rate=positive("learning_rate", self.learning_rate),
            clip=None if self.clip is None else positive("clip", self.clip),
            weight_decay=positive("weight_decay", self.weight_decay) if self.weight_decay else 0.0,
        )

    def optimizer(self, params: Any) -> "optax.GradientTransformation":
        """AdamW with a linear warm-up, after clipping the gradient's norm."""
        import optax

        warmup = min(self.steps // 20, 1000)
        rate, last = self.learning_rate, 0.0 if self.schedule == "cosine" else self.learning_rate
        schedule = optax.warmup_cosine_decay_schedule(rate / 100, rate, warmup, self.steps, last)
        clip = optax.identity() if self.clip is None else optax.clip_by_global_norm(self.clip)
        optimizer = optax.chain(clip, optax.adamw(schedule, weight_decay=self.weight_decay))
        # One vector of all weights compiles faster, but costs a copy of them at every step.
        small = sum(leaf.size for leaf in jax.tree.leaves(params)) < 500_000
        return optax.flatten(optimizer) if small else optimizer


def default_window(model: CPC, source: Source) -> int:
    """The model's window, shortened where most examples would only fill it with padding."""
    if not source.timed:
        return 1
    typical = int(np.quantile(source.sizes, 0.7, method="higher"))
    stride = latent_stride(model.encoder, empty_batch(source, 0, typical).inputs)
    # A few long examples among many short ones still deserve room to predict in.
    typical = max(typical, min(int(source.sizes.max()), 8 * stride))
    return min(typical, model.recipe().window or 64 * stride)


def default_steps(recipe: Recipe, source: Source, settings: Settings) -> int:
    """The recipe's steps, or fewer where the model would only memorise a small data set."""
    if recipe.epochs is None or isinstance(source, Stream):
        return recipe.steps
    steps = recipe.epochs * int(source.sizes.sum()) / (settings.batch_size * settings.window)
    return min(recipe.steps, 1000 * math.ceil(steps / 1000))


def count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}.")
    if int(value) >= 2**31:
        raise ValueError(f"{name} must be below 2**31, not {value!r}.")
    return int(value)


def positive(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a positive number, not {value!r}.")
    return float(value)
