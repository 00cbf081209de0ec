"""Pathfinder: the best Gaussian along each of several optimisation paths, and their mixture."""

import contextlib
import functools

import numpy as np

from jaxbayes.core import weights
from jaxbayes.core.keys import host_generator
from jaxbayes.core.problems import lists_early_problems
from jaxbayes.core.trees import Array, PyTree, to_device
from jaxbayes.estimation.approximate import annotations_for
from jaxbayes.estimation.gaussian import checked_fit, evaluator
from jaxbayes.estimation.lbfgs import Point, descend
from jaxbayes.estimation.objective import HostObjective
from jaxbayes.estimation.problem import FlatDensity, flatten_problem
from jaxbayes.estimation.quasi_newton import LowRankGaussian, along_path
from jaxbayes.results.derived import Derived
from jaxbayes.results.fit import Fit
from jaxbayes.results.labels import Coords, Dims
from jaxbayes.results.problems import warn
from jaxbayes.target import Model
from jaxbayes.target.density import LogDensity
from jaxbayes.target.inputs import whole_number

_RADIUS = 2.0  # of the scatter of the paths' starts, in unconstrained coordinates
_ELBO_DRAWS = 32
_CANDIDATES = 30  # points of a path at which the ELBO is estimated
_LARGEST_DENSE = 256  # parameters; a dense refinement takes twice as many gradients
_REFINEMENTS = 3
_PILOT_DRAWS = 256  # of each path's Gaussian, to weigh it by


class _Paths:
    """The compiled density, and the noise on which all candidates are compared."""

    def __init__(
        self, generator: np.random.Generator, density: FlatDensity, start: Array, data: PyTree
    ) -> None:
        self.generator, self.start = generator, start
        self.objective = HostObjective(density, density.layout, start, data)
        self.logdensity = evaluator(density, data, size=_ELBO_DRAWS)
        noise = generator.standard_normal((_ELBO_DRAWS // 2, start.size))
        self.noise = np.concatenate([noise, -noise])

    def usable(self, point: np.ndarray) -> bool:
        return all(np.isfinite(x).all() for x in self.objective.value_and_gradient(point))

    def starts(self, count: int) -> list[np.ndarray]:
        """The user's own, and then opposite pairs around it, drawn in until they are usable."""
        offsets = self.generator.uniform(-_RADIUS, _RADIUS, (count // 2, 1, self.start.size))
        found = [self.start]
        for offset in np.hstack([offsets, -offsets]).reshape(-1, self.start.size)[: count - 1]:
            tries = ((self.start + offset / 2**n).astype(self.start.dtype) for n in range(12))
            found.append(next(filter(self.usable, tries), self.start))
        return found

    def elbo(self, gaussian: LowRankGaussian) -> float:
        points = gaussian.colour(self.noise)
        ratios = self.logdensity(points) - gaussian.log_density(points)
        # With a floor, of two that both reach outside the support the one that does so less wins.
        return float(np.where(np.isfinite(ratios), ratios, -1e30).mean())

    def best_along(self, start: np.ndarray, history: int, max_steps: int) -> LowRankGaussian:
        path: list[Point] = []
        descend(self.objective, start, None, max_steps=max_steps, target=0.01, visit=path.append)
        trial = max(along_path(path, history, _CANDIDATES), key=self.elbo)
        found, refine = [trial], self.refined if start.size <= _LARGEST_DENSE else self.rescaled
        with contextlib.suppress(np.linalg.LinAlgError):
            for _ in range(_REFINEMENTS):
                found.append(trial := refine(trial))
        return max(found, key=self.elbo)

    def rescaled(self, gaussian: LowRankGaussian) -> LowRankGaussian:
        """Independent coordinates, each with the variance sd(draws) / sd(gradients).

        This is exact for a posterior of independent Gaussians, and needs only a few gradients.
        """
        points = gaussian.colour(self.noise).astype(self.start.dtype)
        gradients = self.objective.at_rows(points)[1].astype(float)
        scale = np.sqrt(points.std(0, dtype=float) / gradients.std(0))
        diagonal = LowRankGaussian(gaussian.mean, scale, gaussian.basis[:, :0], np.eye(0))
        return diagonal.after_newton_step(gradients.mean(0))

    def refined(self, gaussian: LowRankGaussian) -> LowRankGaussian:
        """The secants that a path leaves out: one across each axis, from −1 to +1 sd.

        This is exact for a Gaussian posterior, of which a path learns only some directions.
        """
        identity = np.eye(len(gaussian.mean))
        axes = gaussian.colour(identity) - gaussian.mean
        points = gaussian.mean + np.vstack([0 * gaussian.mean, axes, -axes])
        gradients = self.objective.at_rows(points.astype(self.start.dtype))[1].astype(float)
        ahead, behind = np.split(gradients[1:] - gradients[0], 2)
        hessian = (ahead - behind) @ axes.T / 2
        curvatures, directions = np.linalg.eigh((hessian + hessian.T) / 2)
        root = axes.T @ directions / np.sqrt(np.where(curvatures > 0, curvatures, 1)) @ directions.T
        scale = np.linalg.norm(root, axis=1)
        dense = LowRankGaussian(gaussian.mean, scale, identity, root / scale[:, None])
        # The ELBO is highest where the mean gradient vanishes. This is that, to second order.
        return dense.after_newton_step(gradients[0] + (ahead + behind).sum(0) / 2)

    def draw(self, gaussians: list[LowRankGaussian], counts: np.ndarray) -> np.ndarray:
        noise = [self.generator.standard_normal((count, self.start.size)) for count in counts]
        return np.concatenate([g.colour(rows) for g, rows in zip(gaussians, noise, strict=True)])

    def shares(self, gaussians: list[LowRankGaussian]) -> np.ndarray:
        """The posterior mass that each accounts for, by importance sampling from them all."""
        points = self.draw(gaussians, np.full(len(gaussians), _PILOT_DRAWS))
        densities = np.stack([gaussian.log_density(points) for gaussian in gaussians], 1)
        ratios = self.logdensity(points) - weights.log_sum_exp(densities)
        shares = np.full(len(gaussians), 1 / len(gaussians))
        if np.isfinite(ratios).any():
            mass = weights.normalise(weights.smooth(ratios)[0])
            for _ in range(20):  # Expectation-maximisation, which empties a poor path's Gaussian.
                joint = densities + np.log(shares + 1e-300)
                shares = mass @ np.exp(joint - weights.log_sum_exp(joint)[:, None])
        return shares / shares.sum()


@lists_early_problems
def pathfinder(
    key: Array,
    model: Model | LogDensity,
    init: PyTree,
    supports: PyTree = None,
    *,
    data: PyTree = None,
    draws: int = 4000,
    paths: int = 4,
    history: int = 10,
    max_steps: int = 1000,
    derived: Derived | None = None,
    dims: Dims | None = None,
    coords: Coords | None = None,
) -> Fit:
    """Draws from the Gaussians that best match the posterior along several paths of L-BFGS.

    This is Pathfinder (Zhang, Carpenter, Gelman and Vehtari, 2022). It needs no mode and no
    Hessian, and its draws make good `starts` for `sample`. Each path gives the Gaussian with the
    highest ELBO, and these are mixed by the posterior mass that they account for. The mixture is
    checked as `laplace` is. `estimates` has `elbo`, `pareto_k` and `ess`.

    Unlike in the paper, each path's Gaussian is refined from nearby gradients, and whole paths are
    weighed in place of resampling draws, so no draw repeats.

    Args:
        key: the random key.
        model: a `Model`, or a log-density as `sample` takes it.
        init: the start of the first path. The others start scattered around it.
        supports: in place of the model's.
        data: passed to the model.
        draws: how many to return, as one chain.
        paths: more of them find more modes.
        history: the steps of a path that shape a covariance, beyond its diagonal.
        max_steps: of each path.
        derived: further quantities for each draw, as in `sample`.
        dims: the names of axes, as in `sample`.
        coords: the labels along them.

    >>> import jax
    >>> fit = pathfinder(jax.random.key(0), lambda x: -(x - 3) ** 2 / 8, 0.0)
    >>> f"{fit.draws.mean():.0f} ± {fit.draws.std():.0f}", fit.problems
    ('3 ± 2', [])
    """
    generator, draws = host_generator(key), whole_number("draws", draws, 100)
    paths, history = whole_number("paths", paths), whole_number("history", history)
    max_steps = whole_number("max_steps", max_steps)
    density, start, data = flatten_problem(
        model, init, data, supports, jacobian=True, caller="pathfinder"
    )
    annotations = annotations_for(density, start, data, derived, dims, coords)
    search = _Paths(generator, density, start, to_device(data))
    if not search.usable(start):
        density.refuse_start(start, data)
        raise ValueError("The gradient is not finite at init. Start further from the bounds.")
    with np.errstate(all="ignore"):
        follow = functools.partial(search.best_along, history=history, max_steps=max_steps)
        gaussians = list(map(follow, search.starts(paths)))
        shares = search.shares(gaussians)
        points = generator.permutation(search.draw(gaussians, generator.multinomial(draws, shares)))
        densities = np.stack([gaussian.log_density(points) for gaussian in gaussians], 1)
        proposal = weights.log_sum_exp(densities + np.log(shares))
    fit = checked_fit(density.layout, points, search.logdensity(points), proposal, "pathfinder")
    warn((fit := annotations.add_to(fit)).problems)
    return fit
