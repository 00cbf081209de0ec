"""Training in real processes: two hosts on loopback, and runs that are killed."""

import os
import socket
import subprocess
import sys
import time

import chex
import numpy as np
import pytest
from flax import nnx

import jaxcpc
from jaxcpc.training.checkpoints import saved_steps

SCRIPT = """
import sys, jax, numpy as np, optax
from flax import nnx
import jaxcpc

folder, steps, every, *host = sys.argv[1:]
if host:
    jax.distributed.initialize(host[0], num_processes=2, process_id=int(host[1]))
data = np.random.default_rng(0).normal(size=(40, 30, 2)).cumsum(1)
model = jaxcpc.SequenceCPC(2, width=8, steps=2, rngs=nnx.Rngs(0))
jaxcpc.train(
    jax.random.key(0), model, data, steps=int(steps), batch_size=5, window=16, validation=None,
    optimizer=optax.sgd(0.05, momentum=0.9), checkpoint=folder, checkpoint_every=int(every),
)
"""
pytestmark = pytest.mark.slow


def start(*arguments, cache=None):
    environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    if cache:
        environment["JAX_COMPILATION_CACHE_DIR"] = str(cache)
    return subprocess.Popen([sys.executable, "-c", SCRIPT, *map(str, arguments)], env=environment)


def weights(folder):
    return nnx.state(jaxcpc.load(folder))


def test_two_processes_on_loopback_give_the_same_update_as_one(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    processes = [start(tmp_path / "two", 20, 8, address, host) for host in range(2)]
    processes.append(start(tmp_path / "one", 20, 8))
    try:
        assert [process.wait(600) for process in processes] == [0, 0, 0]
    finally:
        for process in processes:
            process.kill()
    chex.assert_trees_all_close(weights(tmp_path / "two"), weights(tmp_path / "one"), atol=1e-5)


def test_a_run_killed_twenty_times_ends_with_identical_weights(tmp_path):
    steps, cache, killed = 600, tmp_path / "cache", tmp_path / "killed"
    assert start(tmp_path / "whole", steps, steps, cache=cache).wait() == 0
    generator, newest = np.random.default_rng(0), 0
    for _ in range(20):
        # Saving at every other step puts most kills inside a save.
        process = start(killed, steps, 2, cache=cache)
        while max(saved_steps(killed / "checkpoints"), default=0) <= newest:
            assert process.poll() is None
            time.sleep(0.02)
        time.sleep(generator.uniform(0, 1))
        process.kill()
        assert process.wait() != 0
        newest = saved_steps(killed / "checkpoints")[-1]
        chex.assert_tree_all_finite(weights(killed))
    assert start(killed, steps, steps, cache=cache).wait() == 0
    chex.assert_trees_all_equal(weights(killed), weights(tmp_path / "whole"))
