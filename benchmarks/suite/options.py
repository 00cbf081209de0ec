"""What one run of the suite was asked to do."""

import time
from pathlib import Path
from typing import NamedTuple


class Options(NamedTuple):
    """The command line's options, with their defaults filled in; `--help` explains them."""

    out: Path
    data: Path | None
    quick: bool
    posteriors: list[str]
    libraries: list[str]
    metrics: list[str]
    every_metric: bool
    seeds: int
    draws: int
    float32: bool
    chain_method: str
    limit: float
    only_compile: bool
    deadline: float

    def out_of_time(self) -> bool:
        """Whether it is too late to start another job."""
        late = time.monotonic() > self.deadline
        if late:
            print("Out of time. Run the same command again to go on.")
        return late
