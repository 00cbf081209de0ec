"""A point estimate, and what its verdicts mean in words."""

import html
from dataclasses import dataclass, field

import jax
import numpy as np

from jaxbayes.core.trees import Array, PyTree, element_names
from jaxbayes.estimation.verdict import Verdict
from jaxbayes.results.problems import Problem
from jaxbayes.results.summary import Summary
from jaxbayes.target import Layout

_MESSAGES = {
    Verdict.NOT_FINITE: "The density or its gradient is not finite at init. Start elsewhere.",
    Verdict.UNBOUNDED: (
        "The optimum does not exist: the density grows without bound as {names} collapses to the "
        "edge of its support, as when a variance fits a single point. Use a prior that vanishes "
        "there, or restarts, which prefer a proper local optimum."
    ),
    Verdict.RUNAWAY: (
        "The optimum does not exist: the density keeps rising as {names} runs off to infinity, "
        "as with separable data. Use a proper prior with map_estimate or sample."
    ),
    Verdict.BOUNDARY: (
        "The optimum lies on the boundary of the support of {names}, where a standard error has "
        "no meaning. Fix it there, or use sample. If the constraint is not in supports, declare it."
    ),
    Verdict.UNIDENTIFIED: (
        "The optimum is not identified: the density is flat along a direction in {names}, as with "
        "collinear columns. Drop what is redundant, or add a prior. If columns are only nearly "
        "collinear, centre and scale them, or turn on jax_enable_x64."
    ),
    Verdict.SATURATED: (
        "The optimum may not exist: the density is still rising in {names} where its gradient "
        "turns NaN, as when separable data round a probability to 1. Write the likelihood in log "
        "space, as with jax.nn.log_sigmoid, and use a proper prior if the data are separable."
    ),
    Verdict.STALLED: (
        "The optimiser stalled in {names}, {distance} standard errors from where the Hessian puts "
        "the optimum. Either the density has a kink there, as abs(x) has, or rounding hides the "
        "slope: centre and scale the data, or turn on jax_enable_x64."
    ),
    Verdict.UNFINISHED: (
        "The optimiser ran out of steps with {names} still moving. Raise max_steps."
    ),
}


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Estimate:
    """The result of `mle` or `map_estimate`. It is a pytree, so `vmap` adds leading axes to it.

    Attributes:
        params: the pytree of `init`, at the optimum.
        converged: whether a unique optimum was shown to lie within the tolerance of `params`.
        standard_errors: like `params`, from the Hessian. NaN for a parameter that `problems`
            names, and None if no Hessian was formed.
        covariance: of all scalars in `params`, in the order of `names`; or None.
        logdensity: the maximised value: the log-likelihood, plus the log prior for a MAP.
        distance: how many standard errors the Newton step from `params` is long.
        steps: the steps that L-BFGS took.
    """

    params: PyTree
    converged: Array
    standard_errors: PyTree
    covariance: Array | None
    logdensity: Array
    distance: Array
    steps: Array
    _verdicts: Array
    _layout: Layout = field(metadata={"static": True})
    method: str = field(metadata={"static": True})

    @property
    def names(self) -> list[str]:
        """The name of every scalar in `params`."""
        pairs = zip(self._layout.leaf_names, self._layout.shapes, strict=True)
        return [element for name, shape in pairs for element in element_names(name, shape)]

    @property
    def problems(self) -> list[Problem]:
        """Why it did not converge, naming the parameters. Empty if it did."""
        if np.all(self.converged):
            return []
        names = np.array(self.names, object)
        verdicts = np.reshape(self._verdicts, (-1, len(names)))
        # Other parameters cannot settle while one collapses, and naming them would mislead.
        worst = verdicts.max(1, keepdims=True)
        verdicts = np.where((verdicts > Verdict.STALLED) | (verdicts == worst), verdicts, 0)
        verdicts = np.where((worst == Verdict.UNBOUNDED) & (verdicts < worst), 0, verdicts)
        problems = []
        for verdict, template in _MESSAGES.items():
            if (hit := verdicts == verdict).any():
                blamed = [f'"{name}"' for name in names[hit.any(0)]]
                listed = ", ".join(blamed[:8]) + f" and {len(blamed) - 8} more" * (len(blamed) > 8)
                distance = np.ravel(self.distance)[hit.any(1)].max()
                share = f"In {hit.any(1).sum()} of {len(hit)} fits: " * (len(hit) > 1)
                message = share + template.format(names=listed, distance=f"{distance:.2g}")
                problems.append(Problem(verdict.name.lower(), message))
        return problems

    def summary(self) -> Summary:
        """A row for each scalar. Over a batch of fits, their mean and spread."""
        count = np.size(self.converged)

        def columns(tree: PyTree) -> np.ndarray:
            return np.concatenate([np.reshape(x, (count, -1)) for x in jax.tree.leaves(tree)], 1)

        values = columns(jax.tree.map(np.asarray, self.params))
        if count > 1:
            return Summary(self.names, {"mean": values.mean(0), "sd": values.std(0, ddof=1)})
        table = {"estimate": values[0]}
        if self.standard_errors is not None:
            table["standard_error"] = columns(jax.tree.map(np.asarray, self.standard_errors))[0]
        return Summary(self.names, table)

    def _title(self) -> str:
        if np.ndim(self.converged):
            converged = np.asarray(self.converged)
            return f"{converged.size} estimates by {self.method}: {converged.sum()} converged"
        state = "converged" if self.converged else "not converged"
        return f"Estimate by {self.method}: {state}, logdensity {float(self.logdensity):.6g}"

    def __repr__(self) -> str:
        if isinstance(self.converged, jax.core.Tracer) or np.asarray(self.converged).dtype != bool:
            return f"Estimate(params={self.params!r}, ...)"
        return "\n".join([self._title(), repr(self.summary()), *(f"! {p}" for p in self.problems)])

    def _repr_html_(self) -> str:
        notes = "".join(f"<p>{html.escape(line)}</p>" for line in (self._title(), *self.problems))
        table = self.summary()._repr_html_()
        return f'<div class="tex2jax_ignore mathjax_ignore">{notes}{table}</div>'
