"""What a kernel is."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import jax

from jaxbayes.adaptation.contract import keep_tuning
from jaxbayes.core import native
from jaxbayes.core.compile import Program
from jaxbayes.core.trees import Array, PyTree
from jaxbayes.kernels.program import ChainProgram, Job, record_steps
from jaxbayes.target.density import LogDensity


class Kernel:
    """A Markov transition for one chain that leaves `logdensity` invariant.

    The state is a pytree with a `position`; the info is any pytree of small arrays. Only `init`
    and `step` are required, and any object with those two serves as a kernel without inheriting
    from this class. To be tuned, a state holds a `tuning` and an `Adaptation`.
    """

    def init(self, logdensity: LogDensity, position: PyTree, /) -> Any:
        """The state at `position`."""
        raise NotImplementedError

    def step(self, key: Array, logdensity: LogDensity, state: Any, /) -> tuple[Any, Any]:
        """The next state, and what happened on the way."""
        raise NotImplementedError

    def refresh(self, logdensity: LogDensity, state: Any, position: PyTree, /) -> Any:
        """`state` at `position`, with all that it caches computed anew and its tuning kept.

        A combinator calls this before each step, since another kernel may have moved.
        """
        return keep_tuning(self.init(logdensity, position), state)

    def validate(self, position: PyTree, supports: PyTree, /) -> None:
        """Raise an error for a start that cannot work, on the host, before anything is traced."""
        for part in self.parts():
            part.validate(position, supports)

    def parts(self) -> tuple["Kernel", ...]:
        """The kernels that this one is made of."""
        return ()

    def _refresh_gradients(self) -> int:
        """The gradients that `refresh` takes, which a combinator adds to the info's count."""
        return 0

    def _takes_any_coordinates(self) -> bool:
        """Whether it follows the gradient and tunes itself, so that warm-up may reparameterise."""
        return False

    def _run(
        self,
        key: Array,
        logdensity: LogDensity,
        state: Any,
        steps: Any,
        capacity: int,
        record: Callable[[Any, Any], PyTree],
    ) -> tuple[Any, PyTree]:
        """Take `steps` steps in pure JAX, and put `record(state, info)` in `capacity` rows."""

        def run(key: Array, state: Any, steps: Array) -> tuple[Any, PyTree]:
            def step(state: Any, number: Array) -> tuple[Any, Any]:
                return self.step(jax.random.fold_in(key, number), logdensity, state)

            return record_steps(Program(step), record, state, 0, steps, 1, capacity)

        return native.call_if_small(run, key, state, steps) or run(key, state, steps)

    def _program(self, job: Job) -> ChainProgram | None:
        """A faster way for `sample` to run this kernel than by calling `step`, if there is one."""
        return None


@runtime_checkable
class KernelLike(Protocol):
    """Any object with a kernel's two required methods."""

    def init(self, logdensity: Any, position: Any, /) -> Any: ...

    def step(self, key: Any, logdensity: Any, state: Any, /) -> tuple[Any, Any]: ...


@dataclass(frozen=True)
class Wrapped(Kernel):
    """A kernel that does not inherit from `Kernel`, with the defaults for what it lacks."""

    kernel: KernelLike

    def init(self, logdensity: LogDensity, position: PyTree) -> Any:
        return self.kernel.init(logdensity, position)

    def step(self, key: Array, logdensity: LogDensity, state: Any) -> tuple[Any, Any]:
        return self.kernel.step(key, logdensity, state)

    def refresh(self, logdensity: LogDensity, state: Any, position: PyTree) -> Any:
        return getattr(self.kernel, "refresh", super().refresh)(logdensity, state, position)


def as_kernel(kernel: Any, where: str) -> Kernel:
    """`kernel` with the whole contract. Anything without `init` and `step` is refused."""
    if isinstance(kernel, Kernel):
        return kernel
    if isinstance(kernel, type) or not isinstance(kernel, KernelLike):
        hint = " Did you forget to call it?" if callable(kernel) else ""
        raise TypeError(
            f"{where} needs a kernel, an object with init and step such as nuts(), "
            f"but got {kernel!r:.80}.{hint}"
        )
    return Wrapped(kernel)
