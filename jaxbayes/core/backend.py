"""What JAX is set to: its precision and its kind of device."""

from typing import Any

import jax
import numpy as np


def float_dtype() -> np.dtype:
    """JAX's current precision."""
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64))


def on_cpu() -> bool:
    """Whether programs traced now are meant for a CPU."""
    device = jax.default_device.value
    return (getattr(device, "platform", device) or jax.default_backend()) == "cpu"


def default_devices() -> list[Any]:
    """All of JAX's devices, or those that `jax.default_device` names."""
    device = jax.default_device.value
    return list(jax.devices(device)) if device is None or isinstance(device, str) else [device]


def full_precision() -> Any:
    """A context for tracing a density: TF32 would round its products enough to bias a posterior."""
    return jax.default_matmul_precision(jax.default_matmul_precision.value or "highest")
