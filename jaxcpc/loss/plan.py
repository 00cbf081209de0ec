"""Choose the sweep, its block size and its precision for the back end."""

from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxcpc.loss.checks import Inputs
from jaxcpc.loss.fused import Pulls, Softmax
from jaxcpc.loss.kernels import fits_gpu, most_on_tpu, sweep_tiles, tpu_tile
from jaxcpc.loss.sweeps import sweep_all, sweep_sampled, sweep_whole

Implementation = Literal["xla", "pallas"]


class Plan(NamedTuple):
    """How to run a sweep. It is a static argument, so equal plans share a program."""

    function: Any
    block_size: int
    dtype: Any
    """Of scores, sums and the loss."""
    operand_dtype: Any
    """Of what goes into a matrix product."""

    def sweep(self, *arguments: Array | tuple | None) -> tuple[Softmax, Pulls | None]:
        # JAX's default rounds float32 products to TF32 or bfloat16 on an accelerator, and a low
        # temperature magnifies that. A precision that the user has set stands.
        exact = "default" if self.operand_dtype == jnp.bfloat16 else "highest"
        with jax.default_matmul_precision(jax.default_matmul_precision.value or exact):
            return self.function(*arguments, block_size=self.block_size)


def make_plan(
    inputs: Inputs,
    num_keys: int,
    num_negatives: int | None,
    implementation: str,
    block_size: int | None,
) -> Plan:
    """Plan a loss over `num_keys` keys, those of all devices together."""
    if implementation not in get_args(Implementation):
        raise ValueError(
            f"implementation must be one of {get_args(Implementation)}, not {implementation!r}."
        )
    on_cpu = jax.default_backend() == "cpu"
    features = inputs.keys.shape[1]
    given = jnp.result_type(inputs.queries, inputs.keys)
    dtype = jnp.promote_types(given, jnp.float32)
    # float16 is widened: a query times weight ÷ normaliser would underflow in it.
    narrow = given if given == jnp.bfloat16 else dtype
    if implementation == "pallas":
        _check_kernels_fit(narrow, features, num_negatives)
        return Plan(sweep_tiles, block_size or tpu_tile(narrow, features), dtype, narrow)

    operand_dtype = dtype if on_cpu else narrow
    if num_negatives is not None:
        rows = (2**18 if on_cpu else 2**26) // (num_negatives * features)
        return Plan(sweep_sampled, block_size or max(rows, 1), dtype, operand_dtype)
    count = len(inputs.queries)
    if block_size is None and count * num_keys <= (count + num_keys) * features:
        return Plan(sweep_whole, count, dtype, operand_dtype)
    # Each block reads the keys and rewrites their pull, which takes some hundreds of rows to repay.
    # On an accelerator, 256 MB of scores fill the device and leave the loop a few long steps.
    rows = 512 if on_cpu else max(2**26 // num_keys, min(features, 512), 128)
    return Plan(sweep_all, block_size or rows, dtype, operand_dtype)


def _check_kernels_fit(dtype: Any, features: int, num_negatives: int | None) -> None:
    if num_negatives is not None:
        problem = "score every key, so they cannot sample num_negatives"
    elif jax.enable_x64.value:
        problem = "work in 32 bits, but jax_enable_x64 is on"
    elif jax.default_backend() == "gpu" and not fits_gpu(dtype, features):
        problem = f"take at most 512 bfloat16 features on a GPU, not {features} of {dtype}"
    elif jax.default_backend() == "tpu" and features > most_on_tpu(dtype):
        problem = (
            f"take at most {most_on_tpu(dtype):,} features of {dtype} on a TPU, not {features:,}"
        )
    else:
        return
    raise ValueError(f'The Pallas kernels {problem}. Use implementation="xla".')
