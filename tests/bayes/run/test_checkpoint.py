import errno
import itertools
import os
import signal
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbayes as jb
from jaxbayes.core import placement
from jaxbayes.run import checkpoint, loop

KEY = jax.random.key(0)
GIBBS = jb.gibbs({"mu": jb.mala(), "scale": jb.random_walk()})
pytestmark = [
    pytest.mark.long,
    pytest.mark.filterwarnings("ignore:.*(ESS|R-hat):jaxbayes.SamplingWarning"),
]


def logdensity(p, y):
    return -jnp.sum((y - p["mu"]) ** 2) / 2 + 3 * jnp.log(p["scale"]) - p["scale"]


def run(folder=None, key=KEY, density=logdensity, mu=0, **options):
    options = {
        "data": [1.0, 2.0],
        "draws": 300,
        "warmup": 120,
        "devices": jax.devices()[:1],
    } | options
    init = {"mu": [mu, 0], "scale": 1}
    return jb.sample(key, density, init, {"scale": jb.positive}, checkpoint=folder, **options)


def assert_same(fit, other):
    jax.tree.map(np.testing.assert_array_equal, (fit.draws, fit.stats), (other.draws, other.stats))
    assert (fit.warmup, fit.warmup_gradients) == (other.warmup, other.warmup_gradients)


@pytest.fixture
def fail_at(monkeypatch):
    """Save after every chunk of 30 steps, and raise an error at the nth compiled call."""
    monkeypatch.setattr(checkpoint.Checkpoint, "due", True)
    monkeypatch.setattr(loop.Loop, "_steps_a_chunk", property(lambda _: 30, lambda *_: None), False)
    real = placement.Placement.call

    def arm(nth, error):
        calls = itertools.count(1)

        def call(*args, **options):
            if next(calls) == nth:
                raise error
            return real(*args, **options)

        monkeypatch.setattr(placement.Placement, "call", call)
        return calls

    return arm


@pytest.mark.parametrize(
    "options",
    [{"warmup": None}, {"kernel": GIBBS, "thin": 2}, {"target_ess": 2000}],
    ids=["nuts", "gibbs", "target"],
)
def test_a_run_that_dies_again_and_again_ends_with_the_same_draws(
    options, fail_at, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(loop.Loop, "_steps_a_chunk", property(lambda _: 1000, lambda *_: None))
        whole = run(**options)
    for deaths in range(100):  # noqa: B007
        fail_at(4, SystemExit)
        try:
            resumed = run(tmp_path, **options)
            break
        except SystemExit:
            continue
    assert deaths > 5
    assert_same(resumed, whole)
    fail_at(1, SystemExit)
    assert_same(run(tmp_path, **options), whole)
    assert len(list(tmp_path.glob("state-*"))) == 2


def test_ctrl_c_keeps_the_draws_so_far(fail_at):
    whole = run()
    fail_at(2, KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        run()
    fail_at(18, KeyboardInterrupt)
    with pytest.warns(jb.SamplingWarning, match="interrupted after"):
        part = run()
    count = part.draws["mu"].shape[1]
    assert 0 < count < 300
    options = {"data": [1.0, 2.0], "devices": jax.devices()[:1]}
    assert_same(jb.extend(part, logdensity, draws=300 - count, **options), whole)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("key", {"key": jax.random.key(1)}),
        ("chains", {"chains": 2}),
        ("draws", {"draws": 301}),
        ("warmup", {"warmup": 100}),
        ("data", {"data": [1.0, 2.5]}),
        ("init", {"mu": 1}),
        ("kernel", {"kernel": jb.nuts(target_acceptance=0.9)}),
        ("logdensity", {"density": lambda p, y: logdensity(p, y) - p["mu"][0] ** 2 / 100}),
    ],
)
def test_a_checkpoint_of_another_run_is_refused_by_name(name, change, tmp_path):
    run(tmp_path)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(ValueError, match=f"another {name}:"):
        run(tmp_path, **change)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.parametrize("pattern", ["state-*", "draws-*"])
def test_damage_to_the_newest_file_costs_only_time(pattern, fail_at, tmp_path):
    whole = run(tmp_path)
    newest = max(tmp_path.glob(pattern))
    newest.write_bytes(newest.read_bytes()[:-40])
    with pytest.warns(jb.SamplingWarning, match="Resuming from the save before"):
        assert_same(run(tmp_path), whole)
    assert_same(run(tmp_path), whole)


def test_older_damage_and_other_folders_are_left_alone(fail_at, tmp_path):
    run(tmp_path)
    min(tmp_path.glob("draws-*")).write_text("lost")
    files = sorted(tmp_path.iterdir())
    with pytest.raises(ValueError, match="cannot resume"):
        run(tmp_path)
    assert sorted(tmp_path.iterdir()) == files
    with pytest.raises(ValueError, match="is not a checkpoint"):
        run(tmp_path.parent)


def test_a_full_disk_loses_nothing_already_saved(fail_at, tmp_path, monkeypatch):
    writes, real = itertools.count(), os.fsync

    def fsync(descriptor):
        if next(writes) == 20:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="No space left"):
        run(tmp_path)
    calls = fail_at(0, None)
    resumed = run(tmp_path)
    assert next(calls) < 12
    assert_same(resumed, run())


PROCESS = """
import sys, jax, jaxbayes as jb
from jaxbayes.run import checkpoint, loop
checkpoint.Checkpoint.due = True
loop.Loop._steps_a_chunk = property(lambda _: 50, lambda *_: None)
options = {"draws": 20000, "warmup": 3000, "checkpoint": sys.argv[1]}
jb.sample(jax.random.key(0), lambda x: -x @ x, [0, 0, 0], **options)
"""


@pytest.mark.slow
@pytest.mark.parametrize("kills", [2, 20])
def test_real_kills_at_random_moments(kills, tmp_path):
    folder, generator = tmp_path / "run", np.random.default_rng(kills)
    command = [sys.executable, "-c", PROCESS, folder]
    for _ in range(kills):
        before, process = set(folder.glob("state-*")), subprocess.Popen(command)
        while process.poll() is None and set(folder.glob("state-*")) <= before:
            time.sleep(0.002)
        time.sleep(generator.uniform(0, 0.06))
        process.kill()
        assert process.wait() == -signal.SIGKILL
    options = {"draws": 20000, "warmup": 3000, "devices": jax.devices()[:1]}
    arguments = (KEY, lambda x: -x @ x, [0, 0, 0])
    assert_same(
        jb.sample(*arguments, checkpoint=folder, **options), jb.sample(*arguments, **options)
    )
