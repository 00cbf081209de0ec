"""Models side by side, by their evidence or by leave-one-out."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxbayes.core.weights import normalise
from jaxbayes.estimation.cross_validation import Loo
from jaxbayes.estimation.marginal import Evidence
from jaxbayes.results.summary import Summary


class BayesFactor(NamedTuple):
    """The log of a ratio of evidences, with its standard error."""

    log_value: float
    standard_error: float


def bayes_factor(first: Evidence, second: Evidence) -> BayesFactor:
    """How strongly the data favour the first model: positive `log_value` is for it.

    >>> bayes_factor(Evidence(-10.0, 0.03, "bridge"), Evidence(-12.0, 0.04, "bridge"))
    BayesFactor(log_value=2.0, standard_error=0.05)
    """
    if not isinstance(first, Evidence) or not isinstance(second, Evidence):
        raise TypeError("bayes_factor needs two results of jaxbayes.evidence.")
    error = math.hypot(first.standard_error, second.standard_error)
    return BayesFactor(first.log_value - second.log_value, error)


class _Comparison(Summary):
    def _cells(self) -> list[list[str]]:
        """Fixed decimals, since the fourth digit of a log-density is where models differ."""
        header, *rows = super()._cells()
        if len(rows) == len(self):
            for row, values in zip(rows, self.values(), strict=True):
                row[1:] = [f"{v:.{0 if c == 'problems' else 3}f}" for c, v in values.items()]
        return [header, *rows]


def compare(results: Mapping[str, Evidence] | Mapping[str, Loo]) -> Summary:
    """A table of named models, the best first. `difference` is each one's from the best.

    With evidences, `probability` is each model's posterior probability at equal prior odds. With
    `loo` results, `difference_error` pairs the observations, so it is what to judge a gap by.
    `problems` counts those of each result.

    >>> table = compare({"a": Evidence(-12.0, 0.04, "smc"), "b": Evidence(-10.0, 0.03, "smc")})
    >>> list(table), round(table["b"]["probability"], 2)
    (['b', 'a'], 0.88)
    """
    kinds = {type(r) for r in results.values()} if isinstance(results, Mapping) else set()
    if kinds not in ({Evidence}, {Loo}):
        raise TypeError(
            'compare needs a dict such as {"name": result}, whose values are all from '
            "jaxbayes.evidence or all from jaxbayes.loo."
        )
    score = "log_value" if kinds == {Evidence} else "elpd"
    names = sorted(results, key=lambda name: -getattr(results[name], score))
    ranked: list[Any] = [results[name] for name in names]
    best, scores = ranked[0], np.array([getattr(result, score) for result in ranked])
    if kinds == {Evidence}:
        gaps = [0.0, *(bayes_factor(best, result).standard_error for result in ranked[1:])]
        extra = {"probability": normalise(scores)}
    else:
        sizes = {name: result.pointwise.size for name, result in zip(names, ranked, strict=True)}
        if len(set(sizes.values())) > 1:
            raise ValueError(f"The models must predict the same observations, but have {sizes}.")
        differences = [best.pointwise.ravel() - result.pointwise.ravel() for result in ranked]
        gaps = [math.sqrt(d.size) * d.std() for d in differences]
        extra = {"effective_parameters": np.array([r.effective_parameters for r in ranked])}
    table = {
        "log_evidence" if kinds == {Evidence} else "elpd": scores,
        "standard_error": np.array([result.standard_error for result in ranked]),
        "difference": scores - scores[0],
        "difference_error": np.array(gaps),
        **extra,
        "problems": np.array([len(result.problems) for result in ranked]),
    }
    return _Comparison([str(name) for name in names], table)
