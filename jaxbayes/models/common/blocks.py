"""How a model's sweep finds its data, and its place inside `jaxbayes.gibbs`."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxbayes.target import as_target

Data = TypeVar("Data")


def data_of(logdensity: Any, kind: type[Data], model: str) -> Data:
    """The model's data, which the driver hands over with the density."""
    data = as_target(logdensity).data
    if not isinstance(data, kind):
        raise TypeError(
            f"{model}.gibbs() needs the data that {model}.prepare returns. Pass it as "
            "jaxbayes.sample(..., data=data)."
        )
    return jax.tree.map(jnp.asarray, data)


def whole_of(logdensity: Any, position: Any) -> dict[str, Array]:
    """All of the model's parameters, of which `position` may be one block."""
    return jax.tree.map(jnp.asarray, dict(as_target(logdensity).complete(position)))


def names_in(logdensity: Any, position: Any) -> list[str]:
    """The parameters that are the sweep's to move. A block of one name is a bare array."""
    return list(as_target(logdensity).block or position)


def restrict(logdensity: Any, position: Any, whole: dict[str, Array]) -> Any:
    """The part of `whole` that `position` stands for."""
    part = {name: whole[name] for name in names_in(logdensity, position)}
    return part if isinstance(position, dict) else next(iter(part.values()))
