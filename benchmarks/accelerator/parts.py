"""What a part is, and the list of them, most important first."""

import time
from typing import Any, NamedTuple

Result = dict[str, Any]
"""One row of plain values. `case` names it, and a check has `passed`."""


class Scope(NamedTuple):
    """What a part is told: how large to be, and when it will be stopped."""

    size: str
    """It is "smoke" for CI, "cpu" for a rehearsal, or "full" on an accelerator."""
    deadline: float

    def pick(self, *, smoke: Any, cpu: Any, full: Any) -> Any:
        """The value for this size."""
        return {"smoke": smoke, "cpu": cpu, "full": full}[self.size]

    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()


class Part(NamedTuple):
    """A generator of results, `function(scope, *arguments)`, and its most seconds.

    The function is named as "module:name", so that a failed import is that part's failure alone.
    """

    function: str
    seconds: float
    arguments: tuple[str, ...] = ()


def _part(function: str, seconds: float, *arguments: str) -> Part:
    return Part(f"benchmarks.accelerator.{function}", seconds, arguments)


# The limits add up to more than the whole run may take. They are several times what a part should
# need, yet small enough that one which hangs leaves time for the rest.
PARTS = {
    "nuts": _part("bayes:check_nuts", 60),
    "hmc": _part("bayes:check_hmc", 60),
    "loo": _part("bayes:check_loo", 30),
    "evidence": _part("bayes:check_evidence", 40),
    "cpc_step": _part("cpc:check_step", 90),
    "info_nce_xla": _part("info_nce:check", 45, "xla"),
    "info_nce_pallas": _part("info_nce:check", 45, "pallas"),
    "info_nce_forms": _part("info_nce:check_forms", 60),
    "info_nce_xla_speed": _part("info_nce:measure", 60, "xla"),
    "info_nce_pallas_speed": _part("info_nce:measure", 60, "pallas"),
    "info_nce_forms_speed": _part("info_nce:measure_forms", 60),
    "chains_autoregression": _part("many_chains:measure", 90, "autoregression"),
    "chains_mixture": _part("many_chains:measure", 90, "mixture"),
    "chains_sparse_logistic": _part("many_chains:measure", 90, "sparse_logistic"),
}
NOT_IN_SMOKE = ("chains_mixture", "chains_sparse_logistic")
"""These run the same code as the part before them."""
