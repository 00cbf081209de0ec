"""Choose the sweep, its block size and its precision for the back end."""

from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxcpc.loss.checks import Inputs
from jaxcpc.loss.fused import Pulls, Softmax
from jaxcpc.loss.sweeps import sweep_all, sweep_sampled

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
        with jax.default_matmul_precision(jax.default_matmul_precision.value or "highest"):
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
    given = jnp.result_type(inputs.queries, inputs.keys)
    dtype = jnp.promote_types(given, jnp.float32)
    # float16 is widened: a query times weight ÷ normaliser would underflow in it.
    operand_dtype = given if given == jnp.bfloat16 and not on_cpu else dtype
    if num_negatives is not None:
        rows = (2**18 if on_cpu else 2**26) // (num_negatives * inputs.keys.shape[1])
        return Plan(sweep_sampled, block_size or max(rows, 1), dtype, operand_dtype)
    rows = 256 if on_cpu else max(2**26 // num_keys, 128)
    return Plan(sweep_all, block_size or rows, dtype, operand_dtype)
