"""Run a kernel from given starts: the driver as the models and the networks use it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbayes.adaptation import warmup as adaptation
from jaxbayes.kernels.protocol import Kernel, require_kernel
from jaxbayes.results.storage import PathLike
from jaxbayes.run import native, settings
from jaxbayes.run.checkpoint import Checkpoint
from jaxbayes.run.loop import Loop, Moment
from jaxbayes.run.placement import Placement, chain_of, stack, to_host
from jaxbayes.run.progress import ProgressBar
from jaxbayes.run.stepping import Stepper, pack
from jaxbayes.target import Target
from jaxbayes.target.density import LogDensity
from jaxbayes.target.identity import ProgramCache
from jaxbayes.target.inputs import float_dtype, whole_number
from jaxbayes.target.keys import key_words
from jaxbayes.target.trees import PyTree

PROGRAMS = ProgramCache()


class Run(NamedTuple):
    """NumPy arrays. `draws` and `stats` lead with (chains, draws), and `states` with chains."""

    draws: PyTree
    stats: dict[str, np.ndarray]
    states: PyTree
    interrupted: bool


def signature(tree: PyTree) -> Any:
    """What a compiled program needs to know of its arguments."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple((x.shape, x.dtype, getattr(x, "sharding", None)) for x in leaves)


def chain_seeds(words: list[int], chains: int) -> np.ndarray:
    """Two random words for each chain."""
    return np.random.SeedSequence(words).generate_state(2 * chains).reshape(chains, 2)


def initial_states(
    programs: dict[Any, Any],
    kernel: Kernel,
    target: Callable[[PyTree], Target],
    data: PyTree,
    positions: PyTree,
) -> PyTree:
    """`kernel.init` at each chain's position."""

    def init(data: PyTree, position: PyTree) -> PyTree:
        state = kernel.init(target(data), position)
        if not hasattr(state, "position"):
            raise TypeError(
                f"A kernel's state needs a `position`, but init returned {type(state).__name__}. "
                "Return a NamedTuple with that field."
            )
        return pack(state)

    if "init" not in programs:
        programs["init"] = native.set_up_program(init, data, chain_of(positions, 0))
    chains = len(jax.tree.leaves(positions)[0])
    return stack([to_host(programs["init"](data, chain_of(positions, c))) for c in range(chains)])


def _no_density(*_: Any) -> Any:
    raise ValueError("This kernel needs a logdensity, and none was given.")


def _position(state: Any) -> PyTree:
    return state.position


def run_kernel(
    key: jax.Array,
    kernel: Kernel,
    positions: PyTree,
    *,
    data: PyTree = None,
    logdensity: LogDensity | None = None,
    warmup: int | None,
    draws: int,
    thin: int = 1,
    keep: Callable[[Any], PyTree] | None = None,
    progress: bool | None = None,
    checkpoint: PathLike | None = None,
    label: str = "Sampling",
    devices: Sequence[Any] | None = None,
    identity: dict[str, Any] | None = None,
) -> Run:
    """Take `warmup` + `draws` × `thin` steps from `positions`, which lead with an axis of chains.

    `keep(state)` is what a draw records. `identity` holds further plain settings, by name, that a
    checkpoint must match.
    """
    require_kernel(kernel, "run_kernel")
    words, keep = key_words(key), keep or _position
    draws, thin = whole_number("draws", draws), whole_number("thin", thin)
    warmup = None if warmup is None else whole_number("warmup", warmup, 0)
    positions = to_host(positions)
    chains = len(jax.tree.leaves(positions)[0])
    placement = Placement.choose(chains, data, devices)
    data = placement.share(data)

    def target(data: PyTree) -> Target:
        return Target(logdensity or _no_density, data)

    saver = None
    if checkpoint is not None:
        described = {"key": words, "chains": chains, "warmup": warmup, "draws": draws, "thin": thin}
        described |= {"precision": float_dtype().name, "kernel": settings.describe(kernel)}
        described |= {"data": settings.digest(data), "start": settings.digest(positions)}
        saver = Checkpoint(checkpoint, (identity or {}) | described, jax.process_index() == 0)
    shapes = (placement, signature(data), signature(positions), warmup == 0)
    with PROGRAMS.entry((kernel, logdensity, keep), shapes) as programs:
        states = initial_states(programs, kernel, target, data, positions)
        plan, states = adaptation.begin(states, warmup)
        program = programs.setdefault(
            "steps", Stepper(kernel, target, keep, placement, report_density=False)
        )
        loop = Loop(
            program, data, chain_seeds(words, chains), Moment(states, plan, goal=draws), thin
        )
        loop.resume(saver)
        program.lower(data, states).compile()
    loop.run(ProgressBar(label, progress), saver)
    return Run(*loop.stored(), loop.moment.states, loop.interrupted)
