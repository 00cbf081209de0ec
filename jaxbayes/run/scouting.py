"""Search once for missed modes during warm-up, and say what is left in doubt."""

from collections.abc import Iterator

import jax
import numpy as np

from jaxbayes.adaptation import history, modes
from jaxbayes.adaptation.contract import keep_tuning, tuned_parts
from jaxbayes.adaptation.history import History
from jaxbayes.core.trees import PyTree, count_of, element_names, named_leaves, take
from jaxbayes.results.fit import Fit
from jaxbayes.results.problems import Problem
from jaxbayes.run import identity
from jaxbayes.run.loop import Loop, Moment

_EARLIEST, _LATEST = 40, 100  # steps; between them it waits for the chains to agree
_DECISIVE = 10.0  # nats of mass, by which a mode must outweigh a chain's own to get that chain


@np.errstate(all="ignore")
def scout(loop: Loop, moment: Moment, seen: list[History]) -> tuple[Moment, list[History]]:
    """Send one chain to a far heavier mode. The others follow if their own prove negligible."""
    warmup, program = moment.warmup, loop.program_at(moment)
    elapsed, part = warmup.elapsed + seen[0].point.shape[1], tuned_parts(moment.states)[0]
    may_search = elapsed >= _EARLIEST and not (warmup.searched or warmup.closing)
    if not may_search or part.point.shape[1] > modes.LARGEST:
        return moment, seen
    if elapsed < _LATEST and not history.stationary(warmup.joined(seen)[0]):
        return moment, seen
    warmup = warmup._replace(searched=True)
    chains, levels = identity.probed_chains(part), seen[0].logdensity.mean(1, dtype=float)
    root = take(part.tuning.metric, levels.argmax()).root()
    points = part.point[chains].astype(float)
    search = modes.Search(program.probe, root, points, levels[chains])
    found = search.missed(np.random.default_rng(loop.seeds[0].tolist()))
    moment = moment._replace(warmup=warmup, warmup_gradients=moment.warmup_gradients + search.count)
    if found is None:
        return moment, seen
    peak, masses = found[0], np.array([own.log_mass for own in found[1]])
    state = program.states_at(peak.point[None])
    position = [np.ravel(leaf) for leaf in jax.tree.leaves(program.positions(state))]
    warmup = warmup._replace(missed=[np.concatenate(position), peak.log_mass - masses.max()])
    if warmup.may_restart and peak.log_mass > masses.max() + _DECISIVE:
        chain = int(chains[masses.argmin()])
        index = np.arange(count_of(part))
        index[chain] = len(index)
        state = keep_tuning(state, take(moment.states, [chain]))
        states = take(jax.tree.map(lambda *x: np.concatenate(x), moment.states, state), index)
        restart = [elapsed, chain, -1, peak.log_mass - masses.min()]
        warmup = warmup._replace(
            restarts=[*warmup.restarts, restart],
            unsettled_until=max(warmup.unsettled_until, elapsed + 1),
        )
        moment = moment._replace(states=states)
    return moment._replace(warmup=warmup), seen


def doubts(fit: Fit, moment: Moment, position: PyTree) -> Iterator[Problem]:
    """Modes that the search found and no draw is near, and chains left at different levels."""
    if moment.warmup.missed is not None:
        yield from _unvisited(fit, position, *moment.warmup.missed)
    if moment.warmup.lagging and len(values := fit.stats["logdensity"].astype(float)) > 1:
        gap = np.ptp(values.mean(1))
        if gap > 10 + 4 * values.std(1).max():
            yield Problem(
                "modes",
                f"The chains ended in regions whose log-densities differ by {gap:.0f}. The lower "
                "may be wider and hold as much mass, so the share of draws in each means nothing. "
                "Weigh them with jaxbayes.smc, or rule one out with a prior or with starts=.",
            )


def _unvisited(fit: Fit, position: PyTree, peak: np.ndarray, excess: float) -> Iterator[Problem]:
    draws, first, worst, where = named_leaves(fit.draws), 0, 0.0, ""
    for name, leaf in named_leaves(position).items():
        values, first = peak[first : first + leaf.size], first + leaf.size
        if leaf.size and name in draws and draws[name].shape[2:] == leaf.shape:
            rows = draws[name].reshape(-1, leaf.size)
            beyond = np.maximum(values - rows.max(0), rows.min(0) - values) / (rows.std(0) + 1e-30)
            if beyond.max() > worst:
                worst, index = beyond.max(), beyond.argmax()
                where = f'"{element_names(name, leaf.shape)[index]}" is {values[index]:.3g}'
    if where:
        yield Problem(
            "modes",
            f"A search found a mode that no chain reached, where {where}. Its mass is about "
            f"{np.exp(min(excess, 700)):.2g} times that of the chains' mode. If it is a mere "
            "relabelling, rule it out with a support such as jaxbayes.ordered. Otherwise start "
            "chains there with starts=, or use jaxbayes.smc.",
        )
