"""Write the samples of jaxbayes's formats with a release's code. See README.md beside this file."""

import contextlib
import itertools
import sys
import warnings
from pathlib import Path
from unittest import mock

import numpy as np

import jaxbayes as jb
from tests.formats import chains, models


@contextlib.contextmanager
def interrupted(folder, step):
    """Press Ctrl-C once `folder` holds a state from `step` or later.

    Runs follow the clock, so it is replaced. Every chunk seems to take the same time, which keeps
    chunks short, and the time is too large for a wait to add to it, so each chunk is saved.
    """
    pressed = False

    def now():
        nonlocal pressed
        saved = [int(file.stem.removeprefix("state-")) for file in folder.glob("state-*")]
        if not pressed and max(saved, default=0) >= step:
            pressed = True
            raise KeyboardInterrupt
        return 1e30

    with (
        mock.patch("time.monotonic", now),
        mock.patch("time.perf_counter", itertools.count(0, 0.125).__next__),
        contextlib.suppress(KeyboardInterrupt),
    ):
        yield
    assert pressed


def write_fits(root):
    for name, call in chains.FITS.items():
        fit = call.sample(draws=8 if call.chains >= 64 else 40)
        fit.save(root / "fits" / f"{name}.jaxbayes")
        np.savez(root / "fits" / f"{name}.npz", **fit.draws)


def write_checkpoints(root):
    for name, (call, step) in chains.CHECKPOINTS.items():
        folder, kept = root / "checkpoints" / name, {}
        with interrupted(folder, step):
            kept = call.sample(chains.CHECKPOINT_DRAWS, folder).draws
        if kept:
            np.savez(folder.with_suffix(".npz"), **kept)


def write_models(root):
    """Beside each checkpoint go the draws that it holds, and what the whole run predicts."""
    for name, (fit, stage, step) in models.CHECKPOINTS.items():
        folder, whole = root / "checkpoints" / name, fit(None)
        kept = whole["draws"][:, :0]
        with interrupted(folder / stage, step):
            kept = fit(folder)["draws"]
        np.savez(folder.with_suffix(".npz"), **whole | {"draws": kept})


if __name__ == "__main__":
    warnings.simplefilter("ignore", jb.SamplingWarning)
    for write in write_fits, write_checkpoints, write_models:
        write(Path(sys.argv[1]))
