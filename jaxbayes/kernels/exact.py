"""A draw from a known conditional distribution."""

from collections.abc import Callable
from dataclasses import dataclass

from jaxbayes.core.trees import Array, PyTree
from jaxbayes.kernels.contract import Kernel
from jaxbayes.kernels.states import PositionState, as_position, like
from jaxbayes.target import as_target
from jaxbayes.target.density import LogDensity


@dataclass(frozen=True)
class Exact(Kernel):
    draw: Callable[..., PyTree]
    pass_data: bool

    def init(self, logdensity: LogDensity, position: PyTree) -> PositionState:
        return PositionState(as_position(position))

    def step(
        self, key: Array, logdensity: LogDensity, state: PositionState
    ) -> tuple[PositionState, tuple[()]]:
        target = as_target(logdensity)
        data = (target.data,) if self.pass_data else ()
        value = self.draw(key, target.complete(state.position), *data)
        return PositionState(like(value, state.position, "draw")), ()


def exact(draw: Callable[..., PyTree], *, pass_data: bool = False) -> Kernel:
    """Set a block to `draw(key, whole_position)`, a draw from its conditional distribution.

    With `pass_data=True` it is `draw(key, whole_position, data)`. A block of several names gets a
    dict back. Nothing here can tell a wrong conditional; `check_kernel` can.

    >>> import jax
    >>> kernel = exact(lambda key, params: params["mu"] + jax.random.normal(key))
    """
    if not callable(draw):
        raise TypeError(f"exact needs a function draw(key, whole_position), but got {draw!r:.60}.")
    return Exact(draw, pass_data)
