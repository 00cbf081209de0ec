"""`sample` and `extend`: from a log-density to a `Fit`."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxbayes.adaptation import warmup as adaptation
from jaxbayes.kernels import Kernel, nuts
from jaxbayes.results import problems
from jaxbayes.results.fit import Fit
from jaxbayes.results.problems import Problem
from jaxbayes.results.storage import PathLike
from jaxbayes.run import settings
from jaxbayes.run.checkpoint import Checkpoint
from jaxbayes.run.driver import chain_seeds
from jaxbayes.run.loop import Loop, Moment
from jaxbayes.run.memory import memory_limit, require_room, size_of
from jaxbayes.run.posterior import Posterior
from jaxbayes.run.progress import ProgressBar
from jaxbayes.target import Layout
from jaxbayes.target.density import LogDensity
from jaxbayes.target.inputs import whole_number
from jaxbayes.target.keys import key_words
from jaxbayes.target.supports import decode, encode, mirror
from jaxbayes.target.trees import PyTree, children, named_leaves

Keep = str | Sequence[str] | Callable[[PyTree], PyTree] | None


def sample(
    key: jax.Array,
    logdensity: LogDensity,
    init: PyTree,
    supports: PyTree = None,
    *,
    data: PyTree = None,
    kernel: Kernel | None = None,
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
        warmup: steps for tuning, which are discarded. By default a lone gradient kernel stops
            once it has settled, and anything else takes 1,000, which is also the limit.
        thin: keep one draw in this many steps.
        keep: names of the parameters to store, or a function of the parameters.
        target_ess: go on past `draws` until every bulk and tail ESS is this large.
        target_rhat: likewise, until every R-hat is this small; 1.01 if only `target_ess` is set.
        max_draws: the most that a chain keeps for these targets. The default is 100 × `draws`.
        devices: the default is all of them, on every host.
        progress: show a bar. By default it shows on a terminal and in a notebook.
        checkpoint: a folder. If the run is killed, the same call resumes it, with the same draws.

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
    kernel = nuts() if kernel is None else kernel
    posterior = Posterior(logdensity, init, supports, data, kernel, keep, chains, devices)
    if keep is None:
        require_room(posterior.position, chains, max_draws or draws)
    with posterior.programs(tuned=warmup != 0):
        posterior.check()
        plan, states = adaptation.begin(
            posterior.start(words, _superchains(chains) or chains), warmup
        )
        require_room(
            posterior.program.example(posterior.data, states)[:2], chains, max_draws or draws
        )
        moment = Moment(states, plan, goal=draws)
        loop = Loop(posterior.program, posterior.data, chain_seeds(words, chains), moment, thin)
        identity, saver = posterior.identity(), None
        if checkpoint is not None:
            described = {
                "key": words,
                "chains": chains,
                "draws": draws,
                "warmup": warmup,
                "thin": thin,
            }
            described |= {"target_ess": goal.ess, "target_rhat": goal.rhat, "max_draws": goal.most}
            saver = Checkpoint(checkpoint, described | identity, jax.process_index() == 0)
        loop.resume(saver)
        posterior.program.lower(posterior.data, states).compile()
    loop.run(ProgressBar("Sampling", progress), saver, goal.next)
    return _finish(loop, posterior, identity, goal)


def extend(
    fit: Fit,
    logdensity: LogDensity,
    *,
    draws: int,
    data: PyTree = None,
    kernel: Kernel | None = None,
    keep: Keep = None,
    devices: Sequence[Any] | None = None,
    progress: bool | None = None,
) -> Fit:
    """A new fit with `draws` more in each chain, as if `sample` had been asked for them all.

    A fit holds no code, so pass the `logdensity`, `data`, `kernel` and `keep` that made it.
    """
    saved, draws = fit._continuation, whole_number("draws", draws)
    if saved is None:
        raise ValueError(f"Only a fit from sample can be extended, and this is by {fit.method}.")
    init = saved["init"]
    if keep is None and list(named_leaves(init)) == list(named_leaves(fit.draws)):
        init = jax.tree.unflatten(jax.tree.structure(fit.draws), jax.tree.leaves(init))
    supports = jax.tree.unflatten(jax.tree.structure(init), map(decode, saved["supports"]))
    seeds, rows, kernel = (
        saved["seeds"],
        saved["moment"]["rows"],
        nuts() if kernel is None else kernel,
    )
    posterior = Posterior(logdensity, init, supports, data, kernel, keep, len(seeds), devices)
    with posterior.programs(tuned=fit.warmup != 0):
        remedy = "Pass the logdensity, data, kernel and keep that made it."
        settings.require_same(saved["identity"], posterior.identity(), "The fit", remedy)
        plan, states = adaptation.begin(posterior.start([0], 1), fit.warmup)
        moment = Moment(states, plan).restored(saved["moment"])._replace(goal=rows + draws)
        loop = Loop(posterior.program, posterior.data, seeds, moment, saved["thin"])
        names = loop.stored()[1]
        loop.put(0, rows, jax.tree.leaves((fit.draws, {name: fit.stats[name] for name in names})))
        posterior.program.lower(posterior.data, states).compile()
    loop.run(ProgressBar("Sampling", progress))
    return _finish(loop, posterior, saved["identity"], _Goal(None, None, None, draws))


def _superchains(chains: int) -> int | None:
    """How many groups share a start, where there are enough chains for nested R-hat."""
    options = [k for k in range(4, 33) if chains % k == 0 and chains // k >= 16]
    return min(options, key=lambda k: abs(k - 12), default=None)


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

    def next(self, loop: Loop) -> int:
        if not self.active or loop.moment.warmup.runaway >= 0:
            return 0
        factor = self.shortfall(Fit(loop.stored()[0], superchains=_superchains(len(loop.seeds))))
        if factor <= 1:
            return 0
        # Growing copies the draws once, and what is already drawn must never be lost to that.
        room = 0.4 * memory_limit() * loop.moment.rows / size_of(loop.stored())
        return int(
            min(self.most, room, math.ceil(loop.moment.rows * np.clip(1.1 * factor, 1.2, 10)))
        )


def _finish(loop: Loop, posterior: Posterior, identity: dict[str, Any], goal: _Goal) -> Fit:
    moment, (draws, stats), chains = loop.moment, loop.stored(), len(loop.seeds)
    for name, dtype in (("diverging", bool), ("gradients", np.int32)):
        stats.setdefault(name, np.zeros((chains, moment.rows), dtype))
    supports = mirror(posterior.position, posterior.supports)
    continuation = {"identity": identity, "moment": moment.stored(), "seeds": loop.seeds}
    continuation |= {"thin": loop.thin, "init": posterior.position}
    continuation["supports"] = [encode(support) for support in jax.tree.leaves(supports)]
    if posterior.keep is not None:
        supports = (
            None if callable(posterior.keep) else {n: children(supports)[0][n] for n in draws}
        )
    fit = Fit(
        draws,
        stats,
        supports=supports,
        method=re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", type(posterior.kernel).__name__).lower(),
        warmup=moment.warmup.elapsed,
        warmup_gradients=moment.warmup_gradients,
        superchains=_superchains(chains),
        _continuation=continuation,
    )
    leaves, sampled = named_leaves(draws), not callable(posterior.keep)
    fit.problems = [
        *_run_problems(fit, loop, posterior, goal),
        *problems.kernel_problems(leaves, stats),
        *problems.draw_problems(
            leaves, fit._screened(), sampled=sampled, nested=fit.superchains is not None
        ),
    ]
    problems.warn(fit.problems)
    return fit


def _run_problems(fit: Fit, loop: Loop, posterior: Posterior, goal: _Goal) -> Iterator[Problem]:
    moment = loop.moment
    if loop.interrupted:
        yield Problem(
            "interrupted",
            f"Sampling was interrupted after {moment.rows} of {moment.goal} draws a chain. "
            "Continue with jaxbayes.extend, or repeat the call if it has a checkpoint.",
        )
    if moment.warmup.runaway >= 0:
        name = Layout.of(posterior.position, posterior.supports).names[moment.warmup.runaway]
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
