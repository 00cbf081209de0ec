"""The map from the coordinates that a sampler moves in to the user's unconstrained ones.

Given its scales h and the effects e before it, an effect is close to normal, with

    precision = w p + q        mean = (w m(e) + n(e)) / precision        w = exp(a · h − offset)

where p and the linear m come from its prior, and q and the linear n from the data. The sampler
moves z = (effect − mean) √precision. With q = 0 that is the non-centred form, and with p = 0 the
centred one. The map is a bijection whatever its values, so a poor fit costs only speed.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxbayes.core.trees import Array, namespace

_LARGEST_MASK = 2**12  # Up to here a mask is cheaper than an index, whose gradient is a scatter.


def log_scale(values: Array, floors: Array | None) -> Array:
    """The log of a scale up to a constant, from its unconstrained value.

    The floor of a scale on an interval is low / (high − low), and any other's is negative.
    """
    if floors is None:
        return values
    xp = namespace(values, floors)
    inside = xp.log(xp.maximum(floors, 0) + xp.exp(-xp.logaddexp(0.0, -values)))
    return xp.where(floors < 0, values, inside)


def log_scale_slope(values: np.ndarray, floors: np.ndarray | None) -> Any:
    """The derivative of `log_scale`."""
    if floors is None:
        return 1.0
    share = np.exp(-np.logaddexp(0.0, -values))
    return np.where(floors < 0, 1.0, share * (1 - share) / (np.maximum(floors, 0) + share))


class Scaling(NamedTuple):
    """a · h for some effects: in one row for all of them, or in a row for each."""

    parents: Int[Array, "rows factors"]
    exponents: Float[Array, "rows factors"]
    """−2 for an sd, −1 for a variance, 1 for a precision, and 0 for padding."""

    def __call__(self, logs: Array) -> Array:
        xp, count = namespace(logs), logs.shape[-1]
        if xp is np or self.parents.size * count > _LARGEST_MASK:
            return (logs[..., self.parents] * self.exponents).sum(-1)
        # With the rows last, the product and its gradient both run along memory.
        chosen = self.parents.T[None] == xp.arange(count)[:, None, None]
        weights = xp.where(chosen, self.exponents.T[None], 0).sum(1)
        return logs @ weights if len(self.parents) > 1 else (logs[:, None] * weights).sum(0)

    def add_gradient(self, total: np.ndarray, gradient: np.ndarray) -> None:
        """Add to `total` what a `gradient` in each effect's a · h makes of the one in h."""
        if len(self.parents) == 1:
            gradient = gradient.sum(-1, keepdims=True)
        for row, values in zip(total, gradient, strict=True):
            weights = (values[:, None] * self.exponents).ravel()
            row += np.bincount(self.parents.ravel(), weights, len(row))


class Stage(NamedTuple):
    """Effects that are placed together: origin + basis @ (mean + z / √precision)."""

    origin: Float[Array, " size"]
    basis: Float[Array, "size size"] | Float[Array, " size"]
    """A vector stands for a diagonal matrix. Along the basis, p + q is 1."""
    data_intercept: Float[Array, " size"]
    data_slopes: Float[Array, "earlier size"] | None = None
    """In the earlier effects' distances from their origins. None in the first stage. The long
    axis comes last, where products are several times as fast."""
    scaling: Scaling | None = None
    """None for fixed effects, which have none of the fields below."""
    offset: Float[Array, " rows"] | None = None
    prior_precision: Float[Array, " size"] | None = None
    data_precision: Float[Array, " size"] | None = None
    prior_intercept: Float[Array, " size"] | None = None
    prior_slopes: Float[Array, "earlier size"] | None = None
    """None unless the prior's mean is among the earlier effects."""
    noncentred: Bool[Array, " size"] | None = None
    """Where the user's coordinate is the effect divided by its scale."""
    heavy_tailed: Bool[Array, ""] | None = None
    """Present if the prior is not normal, and p is that of a normal one like it."""
    noise: Scaling | None = None
    """A scale of the data's part, q and n, where it is as loosely known as the prior's."""
    noise_line: Float[Array, " 2"] | None = None
    """The log of that factor is the first of these, plus the second times a · h."""

    def given(self, logs: Array, earlier: Array) -> "_Conditional":
        """What is known of these effects before they are placed."""
        xp = namespace(logs, self.origin)

        def linear(intercept: Array, slopes: Array | None) -> Array:
            return intercept if slopes is None else intercept + xp.vecmat(earlier, slopes)

        data = linear(self.data_intercept, self.data_slopes)
        if self.scaling is None:
            return _Conditional(data)
        exponent, prior = self.scaling(logs), linear(self.prior_intercept, self.prior_slopes)
        weight = xp.exp(exponent - self.offset)
        data_weight: Any = 1.0
        if self.noise is not None and self.noise_line is not None:
            data_weight = xp.exp(self.noise_line[0] + self.noise_line[1] * self.noise(logs))
        precision = weight * self.prior_precision + data_weight * self.data_precision
        mean = (weight * prior + data_weight * data) / precision
        log_factor = None if self.noncentred is None else xp.where(self.noncentred, exponent / 2, 0)
        return _Conditional(mean, precision, weight, prior, log_factor, data, data_weight)


class _Conditional(NamedTuple):
    mean: Array
    precision: Array = None
    weight: Array = None
    prior: Array = None
    log_factor: Array = None
    """From the effect to the user's coordinate."""
    data: Array = None
    data_weight: Any = 1.0

    @property
    def sd(self) -> Any:
        # A power, and its gradient, would each cost many times a root.
        return 1.0 if self.precision is None else 1 / namespace(self.mean).sqrt(self.precision)

    @property
    def factor(self) -> Any:
        return 1.0 if self.log_factor is None else namespace(self.mean).exp(self.log_factor)


def _times(matrix: Array, vector: Array) -> Array:
    """`matvec` treats every vector alike, so draws do not depend on how a run is cut up."""
    return matrix * vector if matrix.ndim == 1 else namespace(matrix, vector).matvec(matrix, vector)


def _inverse(matrix: np.ndarray) -> np.ndarray:
    return 1 / matrix.astype(float) if matrix.ndim == 1 else np.linalg.inv(matrix.astype(float))


def _joined(earlier: Array | None, more: Array) -> Array:
    return more if earlier is None else namespace(more).concatenate([earlier, more], -1)


@jax.custom_vjp
def _permuted(values: Array, places: Array, order: Array) -> Array:
    return values.at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)


# JAX would transpose the gather into a scatter, which is slower and cannot always be native.
_permuted.defvjp(
    lambda values, places, order: (_permuted(values, places, order), (order, places)),
    lambda inverse, cotangent: (_permuted(cotangent, *inverse), None, None),
)


class Coordinates(NamedTuple):
    """The sampler's vector holds a head, which is left as it is, and then each stage's z.

    The scales are in the head. `forward` takes JAX or NumPy arrays, and the rest only NumPy's, with
    one leading axis.
    """

    order: Int[Array, " size"]
    """The user's coordinate at each of the sampler's."""
    places: Int[Array, " size"]
    """The inverse of `order`."""
    floors: Float[Array, " head"] | None
    stages: tuple[Stage, ...]

    @property
    def spans(self) -> list[slice]:
        """Where the head lies in the sampler's vector, and each stage."""
        sizes = [len(stage.origin) for stage in self.stages]
        ends = np.cumsum([0, len(self.order) - sum(sizes), *sizes]).tolist()
        return list(map(slice, ends[:-1], ends[1:]))

    def _placed(self, z: Array) -> Iterator[tuple[_Conditional | None, Array]]:
        """The head's values, and then each stage's conditional and values."""
        head, *parts = namespace(z).split(z, [span.stop for span in self.spans[:-1]], -1)
        logs, earlier = log_scale(head, self.floors), None
        yield None, head
        for stage, part in zip(self.stages, parts, strict=True):
            known = stage.given(logs, earlier)
            distance = _times(stage.basis, known.mean + part * known.sd)
            yield known, (stage.origin + distance) * known.factor
            earlier = _joined(earlier, distance)

    def forward(self, z: Array) -> tuple[Array, Array]:
        """The user's unconstrained point, and the log Jacobian up to a constant."""
        xp, log_jacobian = namespace(z), 0.0
        conditionals, values = zip(*self._placed(z), strict=True)
        for known in filter(None, conditionals):
            if known.precision is not None:
                terms = xp.log(known.precision) / -2
                log_jacobian += (
                    terms if known.log_factor is None else terms + known.log_factor
                ).sum(-1)
        joined = xp.concatenate(values, -1)
        point = joined[..., self.places] if xp is np else _permuted(joined, self.places, self.order)
        return point, log_jacobian

    def inverse(self, points: np.ndarray) -> np.ndarray:
        """The sampler's vectors at these points."""
        z, (head, *spans) = points[:, self.order].astype(float), self.spans
        logs, earlier = log_scale(z[:, head], self.floors), None
        for stage, span in zip(self.stages, spans, strict=True):
            known = stage.given(logs, earlier)
            distance = z[:, span] / known.factor - stage.origin
            z[:, span] = (_times(_inverse(stage.basis), distance) - known.mean) / known.sd
            earlier = _joined(earlier, distance)
        return z

    def gradient(self, z: np.ndarray, other: np.ndarray, *, of_sampler: bool) -> np.ndarray:
        """The gradient of the sampler's density from that of the user's, or the reverse.

        Either way the chain rule runs from the last stage to the first. It is written out so that
        warm-up can change coordinates without compiling anything.
        """
        other = (other[:, self.order] if of_sampler else other).astype(float)
        (head, *spans), placed = self.spans, list(self._placed(z))[1:]
        result, through_later = other.copy(), np.zeros_like(other)
        for stage, span, (known, values) in [*zip(self.stages, spans, placed, strict=True)][::-1]:
            assert known is not None
            if of_sampler:
                users = other[:, span]
                along = _times(stage.basis.T, users * known.factor + through_later[:, span])
                result[:, span] = along * known.sd
            else:
                along = other[:, span] / known.sd
                total = _times(_inverse(stage.basis).T, along)
                result[:, span] = users = (total - through_later[:, span]) / known.factor
            pull, earlier = along * known.sd**2, through_later[:, head.stop : span.start]
            if stage.data_slopes is not None:
                earlier += (known.data_weight * pull) @ stage.data_slopes.T
            if stage.prior_slopes is not None:
                earlier += (known.weight * pull) @ stage.prior_slopes.T
            if stage.scaling is not None:
                shrunk = pull * (known.mean + z[:, span] * known.sd / 2) + known.sd**2 / 2
                slope = known.weight * (pull * known.prior - stage.prior_precision * shrunk)
                if stage.noncentred is not None:
                    slope += stage.noncentred * (values * users + 1) / 2
                stage.scaling.add_gradient(through_later[:, head], slope)
                if stage.noise is not None and stage.noise_line is not None:
                    slope = known.data_weight * (pull * known.data - stage.data_precision * shrunk)
                    stage.noise.add_gradient(through_later[:, head], stage.noise_line[1] * slope)
        change = through_later[:, head] * log_scale_slope(z[:, head], self.floors)
        result[:, head] += change if of_sampler else -change
        return result if of_sampler else result[:, self.places]

    def neutral(self) -> "Coordinates":
        """The same stages, with values that leave every coordinate as the user wrote it."""

        def reset(stage: Stage) -> Stage:
            blank = jax.tree.map(np.zeros_like, stage)
            ones = blank.origin + 1
            blank = blank._replace(basis=np.diag(ones) if stage.basis.ndim == 2 else ones)
            if stage.scaling is None:
                return blank
            prior = ones * (stage.noncentred is not None and stage.noncentred)
            return blank._replace(
                scaling=stage.scaling,
                prior_precision=prior,
                data_precision=1 - prior,
                noncentred=stage.noncentred,
                noise=stage.noise,
            )

        return self._replace(stages=tuple(map(reset, self.stages)))

    def is_neutral(self) -> bool:
        """Whether it leaves every coordinate as the user wrote it."""
        return all(map(np.array_equal, jax.tree.leaves(self), jax.tree.leaves(self.neutral())))

    def stored(self) -> dict[str, Any]:
        """As plain values."""
        stages = [
            {name: list(x) if isinstance(x, Scaling) else x for name, x in stage._asdict().items()}
            for stage in map(_slopes_transposed, self.stages)
        ]
        return {"order": self.order, "floors": self.floors, "stages": stages}

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> "Coordinates":
        """The inverse of `stored`."""
        given = (
            Stage(**{name: Scaling(*x) if isinstance(x, list) else x for name, x in stage.items()})
            for stage in stored["stages"]
        )
        order, stages = stored["order"], tuple(map(_slopes_transposed, given))
        return cls(order, np.argsort(order).astype(order.dtype), stored["floors"], stages)


def _slopes_transposed(stage: Stage) -> Stage:
    """A stored run has a row of slopes for each effect."""
    data, prior = jax.tree.map(lambda x: x.T.copy(), (stage.data_slopes, stage.prior_slopes))
    return stage._replace(data_slopes=data, prior_slopes=prior)
