"""Assemble a run and carry it out, for `sample`, `extend`, the models and the networks."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbayes.adaptation import schedule
from jaxbayes.adaptation.hierarchy.coordinates import Coordinates
from jaxbayes.adaptation.schedule import Warmup
from jaxbayes.core import batches, native
from jaxbayes.core.backend import float_dtype, full_precision
from jaxbayes.core.compile import Program
from jaxbayes.core.keys import key_words
from jaxbayes.core.placement import Placement
from jaxbayes.core.storage import PathLike
from jaxbayes.core.trees import Array, PyTree, count_of, take, to_host
from jaxbayes.kernels.contract import Kernel
from jaxbayes.kernels.program import ChainProgram, Job
from jaxbayes.results.problems import warn
from jaxbayes.run import identity, legacy, starts
from jaxbayes.run.checkpoint import Checkpoint
from jaxbayes.run.loop import Loop, Moment, Revise
from jaxbayes.run.memory import require_room
from jaxbayes.run.progress import ProgressBar
from jaxbayes.run.reparameterized import SETTLES_AFTER, Reparameterized, find_hierarchy
from jaxbayes.run.scouting import scout
from jaxbayes.run.stepping import Stepper
from jaxbayes.target.density import LogDensity
from jaxbayes.target.inputs import whole_number


def chain_seeds(words: list[int], chains: int) -> np.ndarray:
    """Two random words for each chain."""
    return np.random.SeedSequence(words).generate_state(2 * chains).reshape(chains, 2)


class Earlier(NamedTuple):
    """The run that a fit came from."""

    settings: dict[str, Any]
    moment: dict[str, Any]
    draws: PyTree
    stats: dict[str, np.ndarray]


@dataclass
class Run:
    """A kernel's run on a job. `carry_out` makes its `loop`, which holds the results."""

    kernel: Kernel
    job: Job
    start: Callable[[ChainProgram], PyTree]
    """Each chain's first state."""
    seeds: np.ndarray
    warmup: int | None
    draws: int
    thin: int
    settings: Callable[[], dict[str, Any]]
    """Further plain values, by name, that a continued run must share."""
    measures: dict[str, Callable[[PyTree, PyTree], Array]] = field(default_factory=dict)
    """For a kernel that holds its own objective: log-densities of (position, data), likewise."""
    most_draws: int | None = None
    reparameterize: bool = False
    search: bool = False
    """Look for modes that the chains have missed, and reopen warm-up if one turns up later."""
    restart: bool = True

    def carry_out(
        self,
        bar: ProgressBar,
        checkpoint: PathLike | None = None,
        earlier: Earlier | None = None,
        next_goal: Callable[[Loop], int] = lambda loop: 0,
    ) -> Loop:
        """Run to the goal, from the start or from where a checkpoint or an `earlier` fit stands."""
        with contextlib.ExitStack() as held:
            with self._tracing():
                saver = native.or_plain(functools.partial(self._set_up, checkpoint, earlier))
            self.loop.run(bar, saver and held.enter_context(saver), next_goal)
        return self.loop

    def _set_up(self, checkpoint: PathLike | None, earlier: Earlier | None) -> Checkpoint | None:
        self._plain = self._program(self.job)
        states, saved, saver = self.start(self._plain), None, None
        pieces: list[tuple[int, int, list[Any]]] = []
        subject = "The fit", "Pass the logdensity, data, kernel and keep that made it."
        if checkpoint is not None:
            saver = self._open(checkpoint)
            saved, subject = saver.restore(lambda *piece: pieces.append(piece)), saver.subject
        if earlier is not None:
            identity.require_same(earlier.settings, self.description, *subject)
            saved = earlier.moment | {"goal": self.draws}
        self.loop = self._assemble(states, saved)
        if earlier is not None:
            stats = {name: earlier.stats.get(name) for name in self.loop.example.stats}
            pieces.append((0, earlier.moment["rows"], jax.tree.leaves((earlier.draws, stats))))
        while pieces:  # Each is let go of once it is stored.
            first, end, leaves = pieces.pop(0)
            self._put(*subject, first, end, leaves)
        if saved:
            self._resume(saved, *subject)
        return saver

    def _open(self, path: PathLike) -> Checkpoint:
        first_host = min(device.process_index for device in self.job.placement.mesh.devices.flat)
        return Checkpoint(path, self.description, self.stored, jax.process_index() == first_host)

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        # Tracing makes many objects and little garbage, and collections would take a fifth of it.
        collecting = gc.isenabled()
        gc.disable()
        try:
            with full_precision():
                yield
        finally:
            if collecting:
                gc.enable()

    def _program(self, job: Job) -> ChainProgram:
        return self.kernel._program(job) or Stepper(self.kernel, job)

    def _assemble(self, states: PyTree, saved: dict[str, Any] | None) -> Loop:
        """A stored run goes on in its own coordinates, and a new one looks for a hierarchy."""
        program, coordinates, gradients = self._plain, None, 0
        warmup = Warmup.of(self.warmup, len(self.seeds))._replace(may_restart=self.restart)
        follows_gradients, revisions = self.kernel._takes_any_coordinates(), list[Revise]()
        if saved:
            coordinates = saved.get("coordinates") and Coordinates.restored(saved["coordinates"])
        elif self.reparameterize and follows_gradients:
            coordinates, gradients = find_hierarchy(program, states, warmup)
        if coordinates:
            program = Reparameterized(program, self._program, coordinates)
            states, revisions = program.start(self._plain.positions(states)), [program.refit]
            warmup = warmup._replace(unsettled_until=SETTLES_AFTER)
        if self.search and follows_gradients:
            revisions.append(scout)
        states = states if warmup.done else schedule.begin(states)
        example = program.prepare(states)
        require_room(example[:2], len(self.seeds), self.most_draws or self.draws)
        program.executable.compile()
        moment = Moment(states, warmup, gradients, goal=self.draws, coordinates=coordinates)
        loop = Loop(program, example, self.seeds, moment, self.thin, revisions)
        loop.may_reopen = self.search
        return loop

    @functools.cached_property
    def description(self) -> dict[str, Any]:
        """What a continued run must share with this one, wherever its chains are."""
        job, found = self.job, self.settings()
        found |= {"precision": float_dtype().name, "data": identity.digest(job.data)}
        found["kernel"] = identity.describe(self.kernel)
        if job.logdensity is not None:
            points = starts.landmarks(job.position, job.supports)
            values = np.nan_to_num([float(self._plain.evaluate(point)) for point in points])
            found["logdensity"] = identity.log_densities(values, job.data)
        return found

    @functools.cached_property
    def _measures(self) -> dict[str, Program]:
        return {name: Program(function) for name, function in self.measures.items()}

    def _measure(self) -> dict[str, identity.Measurement]:
        """The user's functions, at the chains' last points."""
        program, states, data = self.loop.program, self.loop.moment.states, self.job.data
        found = {}
        with self._tracing(), np.errstate(all="ignore"):
            for name, function in self._measures.items():
                positions = program.positions(take(states, identity.probed_chains(states)))
                values = batches.map_draws(function, positions, data)
                found[name] = identity.log_densities(values, data)
            if self.job.logdensity is not None:
                found = identity.measure_density(program, states) | found
            return found | identity.measure_kernel(self.kernel, program, states, self.seeds)

    def stored(self) -> dict[str, Any]:
        """Where the run stands, as plain values."""
        return self.loop.moment.stored() | {"measurements": identity.stored(self._measure())}

    def _put(self, what: str, remedy: str, first: int, end: int, leaves: list[Any]) -> None:
        leaves = legacy.record_leaves(leaves, self.loop.example[:2])
        shapes = [
            [x.shape[2:] for x in each] for each in (leaves, jax.tree.leaves(self.loop.stored()))
        ]
        if shapes[0] != shapes[1]:
            raise identity.refuse(what, "keep", remedy, "its draws have other shapes")
        self.loop.put(first, end, leaves)

    def _resume(self, saved: dict[str, Any], what: str, remedy: str) -> None:
        loop, job, saved = self.loop, self.job, dict(saved)
        measurements, like = saved.pop("measurements", None), loop.moment.states
        saved["states"] = legacy.state_leaves(saved["states"], like)
        if list(map(np.shape, saved["states"])) != list(map(np.shape, jax.tree.leaves(like))):
            raise identity.refuse(what, "kernel", remedy, "its state has other shapes")
        loop.moment = moment = loop.moment.restored(saved, loop.example.seen)
        kept, stats = loop.stored()
        if measurements is not None:
            identity.require_same(measurements, self._measure(), what, remedy)
        elif job.logdensity is None and self.measures:
            names = " or the ".join(self.measures)
            warn([f"{what} is from the first release, so a change of the {names} cannot be seen."])
        elif job.logdensity is not None and not legacy.same_density(
            loop.program, moment.states, stats
        ):
            raise identity.refuse(
                what, "logdensity", remedy, "it had other values at its last points"
            )
        if moment.rows and job.keep_state is None:
            with np.errstate(all="ignore"):
                then, now = identity.measure_keep(loop.program, moment.states, kept)
            identity.require_same({"keep": then}, {"keep": now}, what, remedy)


class Result(NamedTuple):
    """NumPy arrays. `draws` and `stats` lead with (chains, draws), and `states` with chains."""

    draws: PyTree
    stats: dict[str, np.ndarray]
    states: PyTree
    interrupted: bool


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
    settings: dict[str, Any] | None = None,
    measures: dict[str, Callable[[PyTree, PyTree], Array]] | None = None,
) -> Result:
    """Take `warmup` + `draws` × `thin` steps from `positions`, which lead with an axis of chains.

    `keep(state)` is what a draw records. `settings` and `measures` are those of `Run`.
    """
    words, positions, chains = key_words(key), to_host(positions), count_of(positions)
    draws, thin = whole_number("draws", draws), whole_number("thin", thin)
    warmup = None if warmup is None else whole_number("warmup", warmup, 0)
    placement = Placement.choose(chains, data, devices)
    first, data = take(positions, 0), placement.share(data)
    lengths = {"key": words, "chains": chains, "warmup": warmup, "draws": draws, "thin": thin}
    loop = Run(
        kernel,
        Job(first, placement, data, logdensity, keep_state=keep, tuned=warmup != 0),
        lambda program: program.start(positions),
        chain_seeds(words, chains),
        warmup,
        draws,
        thin,
        lambda: (settings or {}) | lengths,
        measures or {},
    ).carry_out(ProgressBar(label, progress), checkpoint)
    return Result(*loop.stored(), loop.moment.states, loop.interrupted)
