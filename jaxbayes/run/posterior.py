"""A user's density, checked and made ready to run: its starts, its states and its program."""

import contextlib
import gc
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxbayes.adaptation import warmup as adaptation
from jaxbayes.kernels import protocol
from jaxbayes.kernels.continuous import ContinuousState, Tuning
from jaxbayes.kernels.no_u_turn import NUTS
from jaxbayes.kernels.protocol import Kernel
from jaxbayes.run import native, settings, starts
from jaxbayes.run.driver import PROGRAMS, initial_states, signature
from jaxbayes.run.nuts_program import NutsProgram
from jaxbayes.run.placement import Placement, chain_of, in_background, stack, to_host
from jaxbayes.run.stepping import Stepper
from jaxbayes.target import Layout, Model, Target, checks, prepare_data, prepare_position
from jaxbayes.target.density import LogDensity
from jaxbayes.target.inputs import float_dtype
from jaxbayes.target.supports import discrete, resolve
from jaxbayes.target.trees import Array, PyTree, named_leaves


def _selector(keep: Any, position: PyTree) -> Callable[[PyTree], PyTree] | None:
    """`keep` as a function of the position."""
    if keep is None or callable(keep):
        return keep
    names = [keep] if isinstance(keep, str) else list(keep)
    known = list(position) if isinstance(position, dict) else []
    if not names or any(name not in known for name in names):
        raise ValueError(
            f"keep is {names}, but it must be a function or some of the names {known}."
        )
    return lambda position: {name: position[name] for name in names}


@contextlib.contextmanager
def _no_collections() -> Iterator[None]:
    """Tracing makes many objects and little garbage, and collections would take a fifth of it."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class Posterior:
    """Everything about a call of `sample` that does not depend on the key or the lengths."""

    def __init__(
        self,
        logdensity: LogDensity,
        init: PyTree,
        supports: PyTree,
        data: PyTree,
        kernel: Kernel,
        keep: Any,
        chains: int,
        devices: Sequence[Any] | None,
    ) -> None:
        if not callable(logdensity):
            raise TypeError(f"logdensity must be a function or a Model, not {logdensity!r:.60}.")
        protocol.require_kernel(kernel, "sample")
        if supports is None and isinstance(logdensity, Model | Target):
            supports = logdensity.supports
        if isinstance(logdensity, Target):
            logdensity = logdensity.function
        self.position = prepare_position(init, supports)
        protocol.check(kernel, self.position, supports)
        self._given = prepare_data(data, allow_nan=not isinstance(logdensity, Model))
        self.logdensity, self.supports, self.kernel, self.keep = logdensity, supports, kernel, keep
        self._select = _selector(keep, self.position)
        self.placement = Placement.choose(chains, self._given, devices)
        self.data = self.placement.share(self._given)
        self.layout = Layout.of(self.position, supports) if type(kernel) is NUTS else None

    @contextlib.contextmanager
    def programs(self, tuned: bool) -> Iterator[None]:
        """Within this, programs are traced or found in the cache."""
        supports = resolve(self.position, self.supports)
        shapes = (self.placement, signature(self.data), signature(self.position), supports, tuned)
        # TF32 would round a density's matrix products enough to bias the posterior.
        precision = jax.default_matmul_precision.value
        precision = precision if self.placement.on_cpu else precision or "highest"
        with (
            PROGRAMS.entry((self.logdensity, self.kernel, self.keep), shapes) as self._programs,
            jax.default_matmul_precision(precision),
        ):
            if not self._programs:
                with _no_collections():
                    self._build(tuned)
            yield

    def _build(self, tuned: bool) -> None:
        # The programs outlive this object, so they must not hold it, or its data.
        logdensity, supports, layout, select = (
            self.logdensity,
            self.supports,
            self.layout,
            self._select,
        )
        if isinstance(logdensity, Model):
            checks.check_model(logdensity, self.position, self.data)

        def checked(*args: PyTree) -> Array:
            value = logdensity(*args)
            checks.require_scalar(value)
            return jax.numpy.asarray(value, float)

        def target(data: PyTree) -> Target:
            return Target(checked, data, supports)

        built = self._programs
        built["target"] = target
        if layout is None:
            keep = (
                (lambda state: select(state.position)) if select else (lambda state: state.position)
            )
            built["program"] = Stepper(
                self.kernel, target, keep, self.placement, report_density=True
            )
            probe, start = lambda data, position: target(data).inside(position), self.position
        else:

            @jax.jit
            def probe(data: PyTree, point: Array) -> tuple[Array, Array]:
                return jax.value_and_grad(target(data).unconstrained(layout))(point)

            built["program"] = NutsProgram(probe, layout, select, self.placement)
            start = self._point(self.position)
        with checks.hints():
            built["probe"] = native.set_up_program(probe, self.data, start)
        if layout is not None:  # The sampler is traced while the check of the start compiles.
            compiling = in_background(built["probe"].compile)
            zeros = np.zeros_like(start)
            state = ContinuousState(None, zeros, zeros.sum(), zeros, self._first_tuning())
            states = adaptation.begin(stack([state] * self.placement.chains), int(tuned))[1]
            built["program"].lower(self.data, states)
            compiling.result()

    @property
    def program(self) -> Stepper | NutsProgram:
        return self._programs["program"]

    def _point(self, position: PyTree) -> np.ndarray:
        assert self.layout is not None
        with np.errstate(all="ignore"):
            point = self.layout.flatten(jax.tree.map(lambda leaf: leaf.astype(float), position))
        return point.astype(float_dtype())

    def _evaluate(self, position: PyTree) -> tuple[Array, Array | None]:
        """The density, with its gradient if the kernel is a lone NUTS."""
        if self.layout is None:
            return to_host(self._programs["probe"](self.data, position)), None
        return to_host(self._programs["probe"](self.data, self._point(position)))

    def _first_tuning(self) -> Tuning:
        assert isinstance(self.kernel, NUTS) and self.layout is not None
        return self.kernel.first_tuning(self.layout.size, float_dtype())

    def _states(self, positions: PyTree) -> PyTree:
        if self.layout is None:
            target = self._programs["target"]
            return initial_states(self._programs, self.kernel, target, self.data, positions)
        tuning = self._first_tuning()
        each = [chain_of(positions, c) for c in range(len(jax.tree.leaves(positions)[0]))]
        return stack(
            [ContinuousState(None, self._point(p), *self._evaluate(p), tuning) for p in each]
        )

    def _bad_gradient(self, position: PyTree) -> ContinuousState | None:
        """A part of the kernel's state at `position` whose gradient is not finite."""
        state = chain_of(self._states(stack([position])), 0)
        for part in jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, ContinuousState)):
            gradient = getattr(part, "gradient", None)
            if gradient is not None and not np.isfinite(gradient).all():
                return part
        return None

    def check(self) -> None:
        """Refuse a start at which the density or a gradient is not finite."""
        checks.check_value(lambda p: self._evaluate(p)[0], self.position, self._given)
        if self._bad_gradient(self.position) is None:
            return
        leaves = named_leaves(self.position)
        supports = dict(zip(leaves, resolve(self.position, self.supports), strict=True))
        smooth = {name: leaf for name, leaf in leaves.items() if supports[name] != discrete}
        structure, target = jax.tree.structure(self.position), self._programs["target"](self.data)
        gradient = jax.grad(
            lambda x: target.inside(jax.tree.unflatten(structure, (leaves | x).values()))
        )(smooth)
        checks.check_gradient(to_host(gradient), smooth)
        raise ValueError(
            "The gradient is not finite at init. Start further from the supports' bounds."
        )

    def start(self, words: list[int], groups: int) -> PyTree:
        """Each chain's first state. Equal runs of chains start from each of `groups` points."""

        def usable(position: PyTree) -> bool:
            return bool(np.isfinite(self._evaluate(position)[0])) and not self._bad_gradient(
                position
            )

        states = self._states(starts.scatter(words, self.position, self.supports, groups, usable))
        return jax.tree.map(
            lambda leaf: np.repeat(leaf, self.placement.chains // groups, 0), states
        )

    def identity(self) -> dict[str, Any]:
        """What a continued run must share with this one. The density is known by its values."""
        nearby = starts.scatter([0], self.position, self.supports, 2, lambda position: True)
        points = [self.position, chain_of(nearby, 0), chain_of(nearby, 1)]
        return {
            "precision": float_dtype().name,
            "init": settings.digest(self.position),
            "supports": repr(resolve(self.position, self.supports)),
            "data": settings.digest(self._given),
            "kernel": settings.describe(self.kernel),
            "keep": settings.describe(self.keep),
            "logdensity": [float(np.nan_to_num(self._evaluate(point)[0])) for point in points],
        }
