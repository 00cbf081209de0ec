import functools
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbayes as jb
from jaxbayes.core import placement
from jaxbayes.kernels.nuts_program import NutsProgram

pytestmark = pytest.mark.long
KEY = jax.random.key(0)
Y = np.random.default_rng(0).normal(3, 1, 64)


def location(mu, y):
    return -jnp.sum((y - mu) ** 2) / 2


def assert_right(fit):
    row = fit.summary()["params"]
    assert abs(row["mean"] - Y.mean()) < 4 * row["mcse"]
    assert row["sd"] == pytest.approx(1 / 8, rel=0.08)


@pytest.mark.parametrize(("chains", "used"), [(1, 1), (4, 4), (5, 3), (8, 4), (64, 4)])
@pytest.mark.usefixtures("four_devices")
def test_chains_take_as_many_devices_as_help(chains, used):
    assert placement.Placement.choose(chains, None, None).mesh.size == used


@pytest.mark.parametrize("kernel", [None, jb.mala()])
@pytest.mark.usefixtures("four_devices")
def test_chains_that_do_not_divide_among_devices_are_all_their_own(kernel):
    fit = jb.sample(KEY, location, 0, data=Y, chains=5, kernel=kernel)
    assert_right(fit)
    assert len(np.unique(fit.draws[:, -1])) == 5


def test_vmapped_ticks_follow_the_same_path_as_threads(x64, monkeypatch):
    options = {"data": Y, "warmup": 0, "kernel": jb.nuts(step_size=0.05), "thin": 3}
    threads = jb.sample(KEY, location, 3, devices=jax.devices()[:1], **options)
    monkeypatch.setattr(placement, "_MOST_THREADED", 0)
    ticks = jb.sample(KEY, location, 3, **options)
    np.testing.assert_allclose(ticks.draws, threads.draws, atol=1e-8)
    np.testing.assert_array_equal(ticks.stats["gradients"], threads.stats["gradients"])


def test_many_chains_of_nuts_make_their_noise_on_the_device_whatever_the_chunks(monkeypatch):
    monkeypatch.delattr(NutsProgram, "_noise")
    options = {"data": Y, "devices": jax.devices()[:1]}
    fit = jb.sample(KEY, location, 0, chains=64, draws=200, **options)
    assert_right(fit)
    assert len(np.unique(fit.draws[:, -1])) == 64
    shorter = jb.sample(KEY, location, 0, chains=64, draws=133, **options)
    np.testing.assert_array_equal(
        jb.extend(shorter, location, draws=67, **options).draws, fit.draws
    )


def test_many_chains_take_trajectories_of_equal_length():
    fit = jb.sample(KEY, location, 0, data=Y, kernel=jb.hmc(), chains=256, draws=30)
    assert_right(fit)
    assert fit.superchains == 8
    assert (fit.stats["gradients"] == fit.stats["gradients"][0]).all()
    assert np.ptp(fit.stats["gradients"][0]) > 0


@pytest.mark.parametrize("kernel", [jb.nuts(), jb.hmc()])
def test_many_chains_share_one_metric_and_a_buffer_of_bounded_size(kernel, monkeypatch):
    def measure(self, function, shared, own, *fixed):
        function = jax.vmap(functools.partial(function, *fixed), (None, 0))
        sizes = jax.tree.leaves((own, jax.eval_shape(function, shared, own)))
        raise InterruptedError(max(leaf.size for leaf in sizes))

    monkeypatch.setattr(placement.Placement, "lower", measure)
    options = {"kernel": kernel, "chains": 4096, "draws": 4, "devices": jax.devices()[:1]}
    with pytest.raises(InterruptedError) as stopped:
        jb.sample(KEY, lambda x: -x @ x, np.zeros(40), **options)
    assert stopped.value.args[0] < 4096 * 40 * 40 / 2


@pytest.mark.usefixtures("four_devices")
def test_sharded_data_gives_the_same_posterior():
    data = jb.shard(Y)
    assert {piece.data.shape for piece in data.addressable_shards} == {(16,)}
    assert_right(jb.sample(KEY, location, 0, data=data))
    with pytest.raises(ValueError, match="Add 1 rows"):
        jb.shard(Y[:-1])


@pytest.mark.parametrize(
    ("kernel", "loops"),
    [(jb.nuts(), 1), (jb.hmc(), 3), (jb.gibbs({"a": jb.hmc(), "b": jb.random_walk()}), 3)],
    ids=["ticks", "draws, thinning and leapfrog", "gibbs"],
)
def test_the_vmapped_programs_lower_with_no_inner_loop(kernel, loops, accelerator, monkeypatch):
    def export(self, function, shared, own, *fixed):
        function = jax.vmap(functools.partial(function, *fixed), (None, 0))
        exported = accelerator.lower(function, shared, own)
        raise InterruptedError(exported.mlir_module())

    monkeypatch.setattr(placement.Placement, "lower", export)
    monkeypatch.setattr(jax, "default_backend", lambda: accelerator.backend)
    init, options = {"a": np.zeros(60), "b": 0}, {"chains": 64, "devices": jax.devices()[:1]}
    with pytest.raises(InterruptedError, match=r"stablehlo\.while") as stopped:
        jb.sample(KEY, lambda p: -p["a"] @ p["a"] - p["b"] ** 2, init, kernel=kernel, **options)
    assert "callback" not in str(stopped.value)
    assert str(stopped.value).count("stablehlo.while") == loops


HOST = """
import sys, jax, numpy as np
port, number, folder = sys.argv[1:]
jax.config.update("jax_num_cpu_devices", 2)
address = f"127.0.0.1:{port}"
jax.distributed.initialize(address, 2, int(number), coordinator_bind_address=address)
import jaxbayes as jb
y = np.random.default_rng(0).normal(3, 1, 64)
location = lambda mu, y: -((y - mu) ** 2).sum() / 2
key = jax.random.key(0)
jb.sample(key, location, 0, data=y, checkpoint=f"{folder}/run").save(f"{folder}/chains{number}")
jb.sample(key, location, 0, data=jb.shard(y), draws=500).save(f"{folder}/rows{number}")
model, rows = jb.Model(lambda mu: 0.0, lambda mu, y: -((y - mu) ** 2) / 2), jb.shard(y)
fit, estimate = jb.load(f"{folder}/rows{number}"), jb.mle(model, 0, data=rows)
assert abs(estimate.params - y.mean()) < 0.01
assert abs(jb.loo(model, fit, data=rows).elpd - jb.loo(model, fit, data=y).elpd) < 0.01
for source in (fit, estimate):
    assert np.allclose(*(jb.log_predictive(model, source, x) for x in (rows, y)), atol=1e-4)
from jaxbayes.core.placement import Placement
assert [x.process_index for x in Placement.choose(1, None, None).mesh.devices] == [0, 1]
"""


@pytest.mark.slow
def test_two_hosts_give_the_draws_of_one(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-c", HOST, str(port)]
    hosts = [subprocess.Popen([*command, str(n), tmp_path]) for n in range(2)]
    try:
        assert [host.wait(400) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
    alone = jb.sample(KEY, location, 0, data=Y)
    for number in range(2):
        np.testing.assert_array_equal(jb.load(tmp_path / f"chains{number}").draws, alone.draws)
        assert_right(jb.load(tmp_path / f"rows{number}"))
    assert_right(jb.extend(jb.load(tmp_path / "chains0"), location, data=Y, draws=10))
