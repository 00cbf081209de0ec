"""Choose the sweep, its block size and its precision for the back end."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxcpc.loss.checks import Inputs
from jaxcpc.loss.devices import Layout, device_count, find_layout, split_queries
from jaxcpc.loss.fused import Features
from jaxcpc.loss.kernels import fits_gpu, most_on_tpu, sweep_tiles, tpu_tile
from jaxcpc.loss.options import Options, forms_in_use
from jaxcpc.loss.sweeps import sweep_all, sweep_sampled, sweep_whole
from jaxcpc.loss.symmetric import sweep_symmetric


class Plan(NamedTuple):
    """How to run a sweep. It is a static argument, so equal plans share a program."""

    function: Any
    block_size: int
    dtype: Any
    """Of scores, sums and the loss."""
    operand_dtype: Any
    """Of what goes into a matrix product."""
    axis_name: Any
    layout: Layout | None

    def sweep(self, *arguments: Any) -> tuple[Any, Features | None]:
        split = self.layout if self.layout and self.layout.axes else None
        sweep = partial(self.function, block_size=self.block_size)
        if self.function is sweep_symmetric:
            sweep = partial(sweep, axis_name=split.axes if split else self.axis_name)
        # JAX's default rounds float32 products to TF32 or bfloat16 on an accelerator, and a low
        # temperature magnifies that. A precision that the user has set stands.
        exact = "default" if self.operand_dtype == jnp.bfloat16 else "highest"
        with jax.default_matmul_precision(jax.default_matmul_precision.value or exact):
            return (split_queries(sweep, split) if split else sweep)(*arguments)


def make_plan(inputs: Inputs, options: Options) -> Plan:
    """Plan the loss for these shapes, on the back end and the mesh that are in use."""
    scored = inputs.queries, inputs.keys, inputs.shared_keys, inputs.hard_negatives
    given = jnp.result_type(*(array for array in scored if array is not None))
    dtype = jnp.promote_types(given, jnp.float32)
    # float16 is widened: a query times weight ÷ normaliser would underflow in it.
    narrow = given if given == jnp.bfloat16 else dtype
    if options.implementation == "pallas":
        _check_kernels_fit(inputs, options, narrow)
        function, rows = sweep_tiles, tpu_tile(narrow, inputs.keys.shape[1])
    else:
        function, rows = _choose_sweep(inputs, options)
        narrow = dtype if jax.default_backend() == "cpu" else narrow
    layout = find_layout(inputs, options.axis_name)
    if layout and function is sweep_symmetric:  # Its metrics do not line up with the queries.
        layout = layout._replace(query_axes=None)
    if layout and function is sweep_whole:  # With no loop, the partitioner splits it unaided.
        layout = layout._replace(axes=())
    return Plan(function, options.block_size or rows, dtype, narrow, options.axis_name, layout)


def _choose_sweep(inputs: Inputs, options: Options) -> tuple[Any, int]:
    on_cpu = jax.default_backend() == "cpu"
    count, features = inputs.queries.shape
    if options.num_negatives is not None:
        rows = (2**18 if on_cpu else 2**26) // (options.num_negatives * features)
        return sweep_sampled, max(rows, 1)
    num_keys = len(inputs.keys) * device_count(options.axis_name)
    if inputs.shared_keys is not None:
        num_keys += len(inputs.shared_keys)
    # Each block reads the keys and rewrites their gradient, which takes hundreds of rows to repay.
    # Narrow keys repay sooner, and with many of them a smaller block stays nearer the cache.
    rows = 256 if features <= 128 and num_keys > 8192 else 512
    if not on_cpu:  # 256 MB of scores fill the device and leave the loop a few long steps.
        rows = max(2**26 // num_keys, min(features, 512), 128)
    if options.symmetric:
        return sweep_symmetric, rows
    small = count * num_keys <= (count + num_keys) * features
    if small and options.block_size is None and inputs.shared_keys is None:
        return sweep_whole, count
    return sweep_all, rows


def _check_kernels_fit(inputs: Inputs, options: Options, dtype: Any) -> None:
    features = inputs.keys.shape[1]
    if options.num_negatives is not None:
        problem = "score every key, so they cannot sample num_negatives"
    elif forms := forms_in_use(inputs, options):
        problem = f"do not offer {' or '.join(forms)}"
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
