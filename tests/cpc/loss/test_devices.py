import chex
import jax
import numpy as np
import pytest
from jax.sharding import AxisType, PartitionSpec

from jaxcpc.loss import info_nce, info_nce_with_metrics

pytestmark = pytest.mark.usefixtures("four_devices", "quick_compiles")


def spread(step, mode, devices):
    """Run step(shared, sharded) on several devices; every result must be replicated."""
    if mode == "pmap":
        mapped = jax.pmap(step, "devices", in_axes=(None, 0), out_axes=None)
        return lambda shared, sharded: mapped(
            shared, jax.tree.map(lambda a: a.reshape(devices, -1, *a.shape[1:]), sharded)
        )
    mesh = jax.make_mesh((devices,), ("devices",), (AxisType.Auto,))
    specs = {"in_specs": (PartitionSpec(), PartitionSpec("devices")), "out_specs": PartitionSpec()}
    return jax.jit(jax.shard_map(step, mesh=mesh, check_vma=mode == "checked", **specs))


def global_batch(problem, devices, negatives="all"):
    """Arrays with each device's own positives, and the same with global positives."""
    arrays = {k: v for k, v in problem(0, 16, 24, 4, negatives).items() if np.ndim(v)}
    arrays["positives"] %= 24 // devices
    arrays["weights"][: 16 // devices] = 0
    offsets = np.repeat(np.arange(devices), 16 // devices) * (24 // devices)
    return arrays, arrays | {"positives": arrays["positives"] + offsets}


def model_loss(parameters, arrays, axis_name=None, **options):
    projected = {name: arrays[name] @ parameters[name] for name in ("queries", "keys")}
    loss, metrics = info_nce_with_metrics(
        **arrays | projected, temperature=parameters["temperature"], axis_name=axis_name, **options
    )
    return loss, (metrics.accuracy, metrics.bound)


PARAMETERS = {"queries": np.eye(4), "keys": np.eye(4), "temperature": np.float32(0.7)}


@pytest.mark.parametrize(("mode", "devices"), [("pmap", 4), ("checked", 4), ("unchecked", 4)])
def test_pmean_of_the_gradients_is_the_gradient_of_the_global_loss(mode, devices, problem, dense):
    local, whole = global_batch(problem, devices, "other_groups")

    def step(parameters, arrays):
        values, gradients = jax.value_and_grad(model_loss, has_aux=True)(
            parameters, arrays, "devices", negatives="other_groups", block_size=3
        )
        return values, jax.lax.pmean(gradients, "devices")

    (loss, metrics), gradients = spread(step, mode, devices)(PARAMETERS, local)
    expected = dense(**whole, temperature=0.7, negatives="other_groups")
    np.testing.assert_allclose(
        [loss, *metrics], [expected.loss, expected.accuracy, expected.bound], 1e-5
    )
    wanted = {
        "queries": whole["queries"].T @ expected.gradients["queries"],
        "keys": whole["keys"].T @ expected.gradients["keys"],
        "temperature": expected.gradients["temperature"],
    }
    chex.assert_trees_all_close(jax.device_get(gradients), wanted, rtol=1e-4, atol=1e-6)


@pytest.mark.slow
def test_a_gradient_outside_shard_map_with_sampled_negatives_is_that_of_one_device(problem):
    local, whole = global_batch(problem, 4)
    options = {"num_negatives": 5, "key": jax.random.key(0)}
    mapped = spread(lambda p, arrays: model_loss(p, arrays, "devices", **options)[0], "checked", 4)
    many = jax.jit(jax.value_and_grad(mapped))(PARAMETERS, local)
    one = jax.jit(jax.value_and_grad(lambda p: model_loss(p, whole, **options)[0]))(PARAMETERS)
    chex.assert_trees_all_close(*jax.device_get((many, one)), rtol=1e-4, atol=1e-6)


def test_a_positive_beyond_its_own_device_gives_nan():
    def step(_, arrays):
        return info_nce(arrays[0], arrays[0], arrays[1], axis_name="devices")

    assert np.isnan(spread(step, "checked", 2)(0, (np.eye(4), np.arange(4))))


def test_arrays_sharded_under_plain_jit_need_no_axis_name(problem, fused, dense, agree):
    arguments = problem(0, 16, 24, 4)
    mesh = jax.make_mesh((4,), ("devices",), (AxisType.Auto,))
    sharding = jax.NamedSharding(mesh, PartitionSpec("devices"))
    placed = {k: jax.device_put(v, sharding) if np.ndim(v) else v for k, v in arguments.items()}
    agree(fused(**placed, block_size=4), dense(**arguments))


def test_a_mesh_axis_that_vmap_has_taken_is_left_to_it(dense):
    queries, keys = np.random.default_rng(0).normal(size=(2, 4, 12, 2))
    mesh = jax.make_mesh((4,), ("devices",), (AxisType.Auto,))
    with jax.set_mesh(mesh):
        placed = jax.device_put((queries, keys), PartitionSpec("devices"))
        losses = jax.jit(jax.vmap(info_nce, spmd_axis_name="devices"))(*placed)
    expected = [dense(*pair).loss for pair in zip(queries, keys, strict=True)]
    np.testing.assert_allclose(losses, expected, rtol=1e-5)
