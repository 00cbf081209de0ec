import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

from jaxcpc.loss import encode_in_chunks, info_nce
from jaxcpc.loss.chunks import scan_chunks

pytestmark = pytest.mark.usefixtures("quick_compiles")


def network(matrices, examples):
    for matrix in matrices:
        examples = jnp.tanh(examples @ matrix)
    return examples.mean(axis=1)


def objective(matrices, batch, chunk_size, axis_name=None):
    def encode(views):
        return [network(matrices, view) for view in views]

    features = (
        encode_in_chunks(encode, batch, chunk_size=chunk_size) if chunk_size else encode(batch)
    )
    return info_nce(*features, temperature=0.1, axis_name=axis_name)


gradients = jax.jit(jax.value_and_grad(objective, (0, 1)), static_argnums=(2, 3))
GENERATOR = np.random.default_rng(0)
MATRICES = list(GENERATOR.normal(size=(2, 4, 4)).astype(np.float32))
VIEWS = list(GENERATOR.normal(size=(2, 28, 3, 4)).astype(np.float32))


@pytest.mark.parametrize(
    "chunk_size", [6, *(pytest.param(size, marks=pytest.mark.slow) for size in (1, 100))]
)
def test_the_gradient_is_that_of_the_whole_batch(chunk_size):
    chunked, whole = (gradients(MATRICES, VIEWS, size) for size in (chunk_size, None))
    chex.assert_trees_all_close(chunked, whole, rtol=1e-4, atol=1e-6)


@pytest.mark.usefixtures("four_devices")
def test_chunks_work_inside_shard_map():
    mesh = jax.make_mesh((4,), ("devices",), (AxisType.Auto,))
    spread = jax.shard_map(
        jax.grad(lambda matrices, views: objective(matrices, views, 2, "devices")),
        mesh=mesh,
        in_specs=(jax.P(), jax.P("devices")),
        out_specs=jax.P(),
    )
    found, wanted = jax.jit(spread)(MATRICES, VIEWS), gradients(MATRICES, VIEWS, None)[1][0]
    chex.assert_trees_all_close(*jax.device_get((found, wanted)), rtol=1e-4, atol=1e-6)


@pytest.mark.usefixtures("four_devices")
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_examples_stay_on_their_devices(kind):
    def encode(examples):
        return encode_in_chunks(lambda chunk: network(MATRICES, chunk), examples, chunk_size=8)

    mesh = jax.make_mesh((4,), ("devices",), (kind,))
    placed = jax.device_put(VIEWS[0], jax.NamedSharding(mesh, jax.P("devices")))
    program = jax.jit(encode).lower(placed).compile()
    np.testing.assert_allclose(program(placed), network(MATRICES, VIEWS[0]), atol=1e-6)
    assert not any(word in program.as_text() for word in ("all-", "collective-permute"))


def test_state_passes_through_every_chunk_and_keys_follow_their_examples():
    def step(calls, keys):
        return calls + 1, jax.vmap(jax.random.uniform)(keys)

    keys = jax.random.split(jax.random.key(0), 10)
    calls, draws = scan_chunks(step, 0, keys, 4)
    assert calls == 3
    np.testing.assert_array_equal(draws, step(0, keys)[1])


def test_sixteen_times_the_batch_fits_in_the_same_activation_memory():
    def memory(count, chunk_size):
        views = [jax.ShapeDtypeStruct((count, 256, 64), jnp.float32)] * 2
        matrices = [jax.ShapeDtypeStruct((64, 64), jnp.float32)] * 4
        step = jax.jit(jax.grad(objective), static_argnums=2)
        return step.lower(matrices, views, chunk_size).compile().memory_analysis()

    assert memory(512, 32).temp_size_in_bytes < 1.25 * memory(32, None).temp_size_in_bytes


@pytest.mark.parametrize(
    ("encode", "batch", "chunk_size", "message"),
    [
        (jnp.sum, np.ones((6, 2)), 2, "one row for each example"),
        (jnp.sin, (np.ones((6, 2)), np.ones(5)), 2, r"shapes are \[\(6, 2\), \(5,\)\]"),
        (jnp.sin, 1.0, 2, "leading axis"),
        (jnp.sin, np.ones(6), 0, "chunk_size must be"),
    ],
)
def test_what_cannot_be_chunked_is_refused(encode, batch, chunk_size, message):
    with pytest.raises(ValueError, match=message):
        encode_in_chunks(encode, batch, chunk_size=chunk_size)
