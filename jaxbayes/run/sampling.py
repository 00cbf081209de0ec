"""`sample` and `extend`: from a log-density to a `Fit`."""

import functools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxbayes.adaptation.contract import tuned_parts
from jaxbayes.adaptation.hierarchy.plan import describe
from jaxbayes.adaptation.tuning import Tuning
from jaxbayes.core.keys import ON_THE_HOST, key_words
from jaxbayes.core.placement import Placement
from jaxbayes.core.problems import lists_early_problems
from jaxbayes.core.storage import PathLike
from jaxbayes.core.trees import PyTree, children, named_leaves, size_of, take
from jaxbayes.kernels import nuts
from jaxbayes.kernels.contract import Kernel, KernelLike, Wrapped, as_kernel
from jaxbayes.kernels.program import Job
from jaxbayes.kernels.reach import reach_problems
from jaxbayes.results import diagnostics
from jaxbayes.results.derived import FUNCTIONS, Annotations, Derived
from jaxbayes.results.fit import Fit, Restart, diagnosed
from jaxbayes.results.labels import Coords, Dims
from jaxbayes.results.parameters import passed_through
from jaxbayes.results.problems import Problem
from jaxbayes.run import given_starts, identity, legacy
from jaxbayes.run.driver import Earlier, Run, chain_seeds
from jaxbayes.run.loop import Loop
from jaxbayes.run.memory import memory_limit, require_room
from jaxbayes.run.progress import ProgressBar
from jaxbayes.run.scouting import doubts
from jaxbayes.run.starts import scattered_states
from jaxbayes.target import prepare_problem
from jaxbayes.target.density import LogDensity
from jaxbayes.target.generative import aliases_of, with_aliased
from jaxbayes.target.inputs import whole_number
from jaxbayes.target.supports import decode, encode, mirror, real, resolve

Keep = str | Sequence[str] | Callable[[PyTree], PyTree] | None


@lists_early_problems
def sample(
    key: jax.Array,
    logdensity: LogDensity,
    init: PyTree,
    supports: PyTree = None,
    *,
    data: PyTree = None,
    kernel: KernelLike | None = None,
    chains: int = 4,
    draws: int = 1000,
    warmup: int | None = None,
    thin: int = 1,
    keep: Keep = None,
    target_ess: float | None = None,
    target_rhat: float | None = None,
    max_draws: int | None = None,
    devices: Sequence[Any] | None = None,
    progress: bool | None = None,
    checkpoint: PathLike | None = None,
    starts: PyTree | Fit = None,
    derived: Derived | None = None,
    dims: Dims | None = None,
    coords: Coords | None = None,
    reparameterize: bool = True,
    restart: bool = True,
) -> Fit:
    """Draw from a posterior by Markov chain Monte Carlo.

    Args:
        key: a PRNG key. The same key gives the same draws on the same devices.
        logdensity: a pure function `logdensity(params)`, or `logdensity(params, data)` when `data`
            is given, that returns a scalar; or a `Model`.
        init: one point, as any pytree, in your own coordinates. Chains start scattered around it.
        supports: mirrors part of `init`, as in `{"tau": jaxbayes.positive}`.
        data: a pytree of arrays. New data of the same shapes compiles nothing.
        kernel: the default is `nuts()`. For hundreds of chains, pass `hmc()`.
        chains: from 64 on, groups of chains share a start and R-hat is nested.
        draws: how many each chain keeps.
        warmup: steps for tuning, which are discarded. By default a gradient kernel that moves
            all parameters stops once it has settled, and anything else takes the limit, 1,000.
        thin: keep one draw in this many steps.
        keep: names of the parameters to store, or a function of the parameters.
        target_ess: go on past `draws` until every bulk and tail ESS is this large.
        target_rhat: likewise, until every R-hat is this small; 1.01 if only `target_ess` is set.
        max_draws: the most that a chain keeps for these targets. The default is 100 × `draws`.
        devices: the default is all of them, on every host.
        progress: show a bar. By default it shows on a terminal and in a notebook.
        checkpoint: a folder. If the run is killed, the same call resumes it, with the same draws.
        starts: in place of scattering, one point a chain, like `init` with a leading axis; or a
            `Fit`, such as one by `pathfinder`, from whose draws they are taken.
        derived: `derived(params, data)` returns a dict of further quantities for one draw. They
            go into `fit.derived`, and into summaries and plots.
        dims: names for the axes of parameters and derived quantities, as `{"a": ["county"]}`.
        coords: labels along those axes, as `{"county": names}`, for rows such as "a[Aitkin]".
        reparameterize: let warm-up look for a hierarchy, and move a gradient kernel in coordinates
            that have no funnel. `fit.reparameterization` says what it found.
        restart: let warm-up move a chain out of a mode of negligible mass, as `fit.restarts`
            records. With False every chain stays where it arrives.

    Returns:
        A `Fit`. Each of its `problems` is also a `SamplingWarning`. After Ctrl-C it holds the
        draws so far.

    >>> import jaxbayes as jb
    >>> def logdensity(params):
    ...     return 2 * jax.numpy.log(params["rate"]) - params["rate"]  # Gamma(3, 1)
    >>> fit = sample(jax.random.key(0), logdensity, {"rate": 1}, supports={"rate": jb.positive})
    >>> fit.draws["rate"].shape, round(fit.summary()["rate"]["mean"]), fit.problems
    ((4, 1000), 3, [])
    """
    words = key_words(key)
    chains, draws = whole_number("chains", chains), whole_number("draws", draws)
    thin = whole_number("thin", thin)
    warmup = None if warmup is None else whole_number("warmup", warmup, 0)
    goal = _Goal(target_ess, target_rhat, max_draws, draws)
    kernel = as_kernel(nuts() if kernel is None else kernel, "sample")
    logdensity, init, supports = legacy.resumed(checkpoint, logdensity, init, supports, data)
    job = _job(logdensity, init, supports, data, kernel, keep, chains, devices, warmup != 0)
    job, annotations = _annotated(job, derived, dims, coords)
    if keep is None:
        require_room((job.position, annotations.shapes), chains, max_draws or draws)
    settings: dict[str, Any] = {"starts": None, "key": words}
    settings |= {"chains": chains, "draws": draws, "warmup": warmup, "thin": thin}
    settings |= {"target_ess": goal.ess, "target_rhat": goal.rhat, "max_draws": goal.most}
    settings |= {"reparameterize": bool(reparameterize), "restart": bool(restart)}
    superchains = next(iter(groupings := diagnostics.groupings(chains)), None)
    start = functools.partial(scattered_states, words, superchains or chains)
    if starts is not None:
        points = given_starts.checked(starts, job, words, superchains or chains)
        superchains = next((k for k in groupings if given_starts.are_shared(points, k)), None)
        start = functools.partial(given_starts.states, points)
        # An older checkpoint has no entry for starts, and is refused for its key.
        settings |= {"starts": identity.digest(points), "key": [words, "with starts"]}
    run = Run(
        kernel,
        job,
        start,
        chain_seeds(words, chains),
        warmup,
        draws,
        thin,
        lambda: settings | _parameters(job),
        most_draws=max_draws,
        reparameterize=reparameterize,
        search=starts is None,
        restart=bool(restart),
    )
    next_goal = functools.partial(goal.next, superchains)
    run.carry_out(ProgressBar("Sampling", progress), checkpoint, next_goal=next_goal)
    return _fit(run, keep, goal, superchains, annotations)


@lists_early_problems
def extend(
    fit: Fit,
    logdensity: LogDensity,
    *,
    draws: int,
    data: PyTree = None,
    kernel: KernelLike | None = None,
    keep: Keep = None,
    devices: Sequence[Any] | None = None,
    progress: bool | None = None,
    derived: Derived | None = None,
    dims: Dims | None = None,
    coords: Coords | None = None,
) -> Fit:
    """A new fit with `draws` more in each chain, as if `sample` had been asked for them all.

    A fit holds no code, so pass the `logdensity`, `data`, `kernel` and `keep` that made it. Its
    labels and derived quantities carry over, but a fit that was loaded needs its `derived` again.
    """
    saved, draws = fit._continuation, whole_number("draws", draws)
    if saved is None:
        raise ValueError(f"Only a fit from sample can be extended, and this is by {fit.method}.")
    init = saved["init"]
    if keep is None and list(named_leaves(init)) == list(named_leaves(fit.draws)):
        init = jax.tree.unflatten(jax.tree.structure(fit.draws), jax.tree.leaves(init))
    supports = jax.tree.unflatten(jax.tree.structure(init), map(decode, saved["supports"]))
    seeds, kernel = saved["seeds"], as_kernel(nuts() if kernel is None else kernel, "extend")
    logdensity = legacy.continued(saved["identity"], logdensity, data)
    job = _job(logdensity, init, supports, data, kernel, keep, len(seeds), devices, fit.warmup != 0)
    job, annotations = _annotated(job, derived or FUNCTIONS.get(fit), dims, coords, fit)
    if derived is None and (lost := [n for n in fit.derived if n not in annotations.shapes]):
        raise ValueError(f"The fit has the derived quantities {lost}. Pass derived= again.")
    start = functools.partial(given_starts.placeholders, len(seeds))
    lengths = fit.warmup, saved["moment"]["rows"] + draws, saved["thin"]
    run = Run(kernel, job, start, seeds, *lengths, lambda: _parameters(job))
    kept = fit._sampled(fit.draws) if keep is None else (fit.draws, fit.derived)
    earlier = Earlier(saved["identity"], saved["moment"], kept, fit.stats)
    run.carry_out(ProgressBar("Sampling", progress), earlier=earlier)
    return _fit(run, keep, _Goal(None, None, None, draws), fit.superchains, annotations)


def _job(
    logdensity: LogDensity,
    init: PyTree,
    supports: PyTree,
    data: PyTree,
    kernel: Kernel,
    keep: Keep,
    chains: int,
    devices: Sequence[Any] | None,
    tuned: bool,
) -> Job:
    logdensity, position, supports, data = prepare_problem(logdensity, init, supports, data)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((position, data))):
        raise TypeError(ON_THE_HOST)
    kernel.validate(position, supports)
    placement, select = (
        Placement.choose(chains, data, devices),
        _selector(keep, logdensity, position, data),
    )
    return Job(
        position, placement, placement.share(data), logdensity, supports, select, tuned=tuned
    )


def _annotated(
    job: Job,
    derived: Derived | None,
    dims: Dims | None,
    coords: Coords | None,
    earlier: Fit | None = None,
) -> tuple[Job, Annotations]:
    """Where only part of a position is kept, what derives from it is recorded during the run."""
    select, problem = job.keep, (job.logdensity, job.position, job.data)
    annotations = Annotations(*problem, derived, dims, coords, keep=select, earlier=earlier)
    if select is not None:
        job = replace(job, keep=lambda position: (select(position), annotations.of_draw(position)))
    return job, annotations


def _selector(
    keep: Keep, logdensity: LogDensity | None, position: PyTree, data: PyTree
) -> Callable[[PyTree], PyTree] | None:
    """`keep` as a function of the position."""
    if keep is None:
        return None
    if callable(keep):
        return lambda position: keep(with_aliased(logdensity, position, data))
    names = [keep] if isinstance(keep, str) else list(keep)
    known = [*position, *aliases_of(logdensity)] if isinstance(position, dict) else []
    if not names or any(name not in known for name in names):
        raise ValueError(
            f"keep is {names}, but it must be a function or some of the names {known}."
        )
    return _selector(
        lambda params: {name: params[name] for name in names}, logdensity, position, data
    )


def _parameters(job: Job) -> dict[str, str]:
    supports = repr(resolve(job.position, job.supports))
    return {"init": identity.digest(job.position), "supports": supports}


class _Goal:
    """When to stop drawing."""

    def __init__(self, ess: float | None, rhat: float | None, most: int | None, draws: int) -> None:
        if ess is not None and not 0 < ess < math.inf:
            raise ValueError(f"target_ess must be a positive number, but it is {ess!r}.")
        if rhat is not None and not rhat > 1:
            raise ValueError(f"target_rhat must be above 1, such as 1.01, but it is {rhat!r}.")
        self.active = ess is not None or rhat is not None
        if most is not None and not self.active:
            raise ValueError("max_draws is a cap for target_ess or target_rhat. Set one of them.")
        self.ess, self.rhat = float(ess or 0), float(rhat or 1.01)
        self.most = 100 * draws if most is None else whole_number("max_draws", most, draws)

    def shortfall(self, fit: Fit) -> float:
        """About how many times longer the run must be; at most 1 once the targets are met."""
        rhat, bulk, tail = fit._convergence
        if np.isnan(rhat).all():
            return 2.0
        ess = np.nanmin(np.fmin(bulk, tail))
        return float(max(self.ess / ess, min(2.0, (np.nanmax(rhat) - 1) / (self.rhat - 1))))

    def next(self, superchains: int | None, loop: Loop) -> int:
        if not self.active or loop.moment.warmup.runaway >= 0:
            return 0
        factor = self.shortfall(Fit(loop.stored()[0], superchains=superchains))
        if factor <= 1:
            return 0
        # Growing copies the draws once, and what is already drawn must never be lost to that.
        room = 0.4 * memory_limit() * loop.moment.rows / size_of(loop.stored())
        return int(
            min(self.most, room, math.ceil(loop.moment.rows * np.clip(1.1 * factor, 1.2, 10)))
        )


def _fit(
    run: Run, keep: Keep, goal: _Goal, superchains: int | None, annotations: Annotations
) -> Fit:
    loop, job, moment = run.loop, run.job, run.loop.moment
    (draws, stats), supports = loop.stored(), mirror(job.position, job.supports)
    draws, derived = (draws, None) if keep is None else draws
    select = _selector(keep, job.logdensity, job.position, job.data)
    continuation = {
        "identity": identity.stored(run.description),
        "moment": run.stored(),
        "seeds": loop.seeds,
        "thin": loop.thin,
        "init": job.position,
        "parameters": passed_through(select, job.position),
        "supports": [encode(support) for support in jax.tree.leaves(supports)],
        "tunings": [
            take(part.tuning, np.argmax(part.logdensity)).stored()
            for part in tuned_parts(moment.states)
            if isinstance(part.tuning, Tuning)
        ],
    }
    if keep is not None:
        supports = (
            None if callable(keep) else {n: children(supports)[0].get(n, real) for n in draws}
        )
    kind = type(run.kernel.kernel if isinstance(run.kernel, Wrapped) else run.kernel)
    fit = Fit(
        draws,
        stats,
        supports=supports,
        method=re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", kind.__name__).lower(),
        warmup=moment.discarded + moment.warmup.elapsed,
        restarts=[Restart(*restart) for restart in moment.warmup.restarts],
        warmup_gradients=moment.warmup_gradients,
        superchains=superchains,
        reparameterization=describe(moment.coordinates, job.layout) if moment.coordinates else "",
        _continuation=continuation,
    )
    fit = annotations.add_to(fit, derived)
    thinned = loop.thin > 1 and fit.method in ("nuts", "hmc")
    momenta = job.layout.size if thinned else None
    last = loop.program.positions(take(moment.states, np.arange(few := min(4, len(loop.seeds)))))
    positions = [take(last, chain) for chain in range(few)]
    found = [*_run_problems(fit, loop, job, goal)]
    found += reach_problems(run.kernel, job, loop.program.evaluate, positions)
    return diagnosed(fit, found, sampled=not callable(keep), momenta=momenta)


def _run_problems(fit: Fit, loop: Loop, job: Job, goal: _Goal) -> Iterator[Problem]:
    moment = loop.moment
    if loop.interrupted:
        yield Problem(
            "interrupted",
            f"Sampling was interrupted after {moment.rows} of {moment.goal} draws a chain. "
            "Continue with jaxbayes.extend, or repeat the call if it has a checkpoint.",
        )
    yield from doubts(fit, moment, job.position)
    if moment.warmup.runaway >= 0:
        index, coordinates = moment.warmup.runaway, moment.coordinates
        name = job.layout.names[coordinates.order[index] if coordinates else index]
        yield Problem(
            "improper",
            f'"{name}" grew without bound in warm-up, so the posterior is probably improper and '
            "the draws mean nothing. Give every parameter a proper prior.",
        )
    elif goal.active and not loop.interrupted and goal.shortfall(fit) > 1:
        yield Problem(
            "target",
            f"The run reached its cap, {moment.rows} draws a chain, before an ESS of {goal.ess:g} "
            f"and an R-hat of {goal.rhat:g}. Raise max_draws or thin, or reparameterise.",
        )
