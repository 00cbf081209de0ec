"""InfoNCE on the device, in both implementations and all forms: checked, then timed."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import special

import jaxcpc
from benchmarks.accelerator.parts import Result, Scope
from benchmarks.cpc.loss.info_nce import race
from benchmarks.cpc.loss.info_nce_forms import forms, in_float64, program

_TEMPERATURE = 0.1
_TOLERANCES = {"float32": 1e-4, "bfloat16": 3e-2}  # TF32 products would fail the first.


def _features(queries: int, keys: int, width: int, dtype: str) -> tuple[jax.Array, jax.Array]:
    """Rows of about unit length, with each query a little like its positive."""
    rng = np.random.default_rng(0)
    first, second = (rng.standard_normal((n, width), np.float32) for n in (queries, keys))
    first += 0.25 * second[:queries]
    return tuple(jnp.asarray((x / width**0.5).astype(jnp.dtype(dtype))) for x in (first, second))


def _in_float64(queries: Any, keys: Any, allowed: Any = True) -> tuple[np.ndarray, ...]:
    """The loss and its two gradients by the dense formula, where query i must pick key i."""
    queries, keys = np.asarray(queries).astype(float), np.asarray(keys).astype(float)
    positive = np.eye(len(queries), len(keys), dtype=bool)
    scores = np.where(positive | allowed, queries @ keys.T / _TEMPERATURE, -np.inf)
    log_shares = special.log_softmax(scores, axis=1)
    slopes = (np.exp(log_shares) - positive) / _TEMPERATURE / len(queries)
    return -log_shares[positive].mean(), slopes @ keys, slopes.T @ queries


def _error(found: Any, wanted: Any) -> float:
    """The worst error in any array, as a share of that array's largest value. NaN is kept."""
    pairs = zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True)
    pairs = ([np.asarray(x).astype(np.float32) for x in pair] for pair in pairs)
    return float(np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in pairs]))


def _fused(implementation: str, **options: Any) -> Callable:
    return functools.partial(
        jaxcpc.info_nce, temperature=_TEMPERATURE, implementation=implementation, **options
    )


def _dense(queries: jax.Array, keys: jax.Array) -> jax.Array:
    scores = jnp.dot(queries, keys.T, preferred_element_type=jnp.float32) / _TEMPERATURE
    return optax.softmax_cross_entropy_with_integer_labels(scores, jnp.arange(len(keys))).mean()


def _compile(loss: Callable, *arrays: jax.Array) -> Any:
    return jax.jit(jax.value_and_grad(loss, (0, 1))).lower(*arrays).compile()


def check(scope: Scope, implementation: str) -> Iterator[Result]:
    """Sizes that fill no tile exactly, with and without padding and groups."""
    count, total = scope.pick(smoke=(70, 150), cpu=(300, 700), full=(1_000, 3_001))
    cases = [("bfloat16", 96, True), ("bfloat16", 512, False)]
    if implementation == "xla":  # The GPU's kernel takes bfloat16 only.
        cases.insert(0, ("float32", 96, True))
    for dtype, width, masked in cases[: scope.pick(smoke=1, cpu=3, full=3)]:
        arrays, options, allowed = _features(count, total, width, dtype), {}, True
        if masked:
            groups, real = np.arange(total) % 7, np.arange(total) < total - 20
            options = {"negatives": "other_groups", "key_groups": groups, "key_mask": real}
            allowed = (groups[:count, None] != groups) & real
        found = _compile(_fused(implementation, **options), *arrays)(*arrays)
        wanted = _in_float64(*arrays, allowed)
        loss_error, error = _error(found[0], wanted[0]), _error(found[1], wanted[1:])
        yield {
            "case": f"{count} × {total} × {width}, {dtype}{', masked' * masked}",
            "passed": loss_error < _TOLERANCES[dtype] / 10 and error < _TOLERANCES[dtype],
            "loss's error": loss_error,
            "gradients' error": error,
        }


def _timed(implementation: str, size: int, width: int, patience: float) -> Result:
    """Ours against the dense loss where that fits in memory, and alone where it does not."""
    arrays = _features(size, size, width, "bfloat16")
    programs = {"ours": _compile(_fused(implementation), *arrays)}
    room = (jax.devices()[0].memory_stats() or {}).get("bytes_limit", 2**32)
    if 4 * size**2 < room:  # Otherwise even its compilation may run out of memory.
        programs["dense"] = _compile(_dense, *arrays)
    memory = {name: each.memory_analysis().temp_size_in_bytes for name, each in programs.items()}
    calls = {
        name: lambda program=program: jax.block_until_ready(program(*arrays))
        for name, program in programs.items()
        if name == "ours" or memory[name] < 0.9 * room
    }
    if "dense" in calls:
        race(calls, 1e-3)  # A first call also loads its program.
    seconds, found = race(calls, patience)
    rows = 16
    pull = found["ours"][1][0][:rows].astype(jnp.float32) * size / rows
    errors = [_error(pull, _in_float64(arrays[0][:rows], arrays[1])[1])]
    errors += [_error(found["ours"], found["dense"])] if "dense" in found else []
    return {
        "case": f"{size} × {width}",
        "passed": bool(np.max(errors) < _TOLERANCES["bfloat16"]),
        "ms": 1e3 * seconds["ours"],
        "× dense": seconds["dense"] / seconds["ours"] if "dense" in seconds else None,
        "TFLOP/s": 6 * size**2 * width / seconds["ours"] / 1e12,
        "MB": memory["ours"] / 2**20,
        "dense MB": memory["dense"] / 2**20 if "dense" in memory else None,
    }


def measure(scope: Scope, implementation: str) -> Iterator[Result]:
    """The loss and both gradients in bfloat16. A time counts only if its result is right."""
    sizes = scope.pick(
        smoke=[(128, 64)],
        cpu=[(1_024, 512), (1_024, 128)],
        full=[(65_536, 512), (65_536, 128), (8_192, 512), (2**20, 128)],
    )
    last = 0.0
    for size, width in sizes:
        if scope.seconds_left() < 1.5 * last:
            yield {"case": f"{size} × {width}", "skipped": "no time left"}
            continue
        began = time.monotonic()
        yield _timed(implementation, size, width, scope.pick(smoke=0.01, cpu=1, full=1))
        last = time.monotonic() - began


def check_forms(scope: Scope) -> Iterator[Result]:
    """The symmetric loss and each option, over several blocks that the last does not fill."""
    size, width = scope.pick(smoke=70, cpu=301, full=1_001), 96
    for dtype in ["float32", "bfloat16"][: scope.pick(smoke=1, cpu=1, full=2)]:
        arrays = _features(size, size, width, dtype)
        for name, options in forms(size, width, dtype).items():
            found = program(_fused("xla", block_size=size // 3), options, *arrays)[0]()
            error = _error(found, in_float64(*arrays, _TEMPERATURE, **options))
            case = f"{name}, {size} × {width}, {dtype}"
            yield {"case": case, "passed": error < _TOLERANCES[dtype], "error": error}


def measure_forms(scope: Scope) -> Iterator[Result]:
    """Each form's time in bfloat16 over the plain loss's. Two plain calls check the symmetric."""
    size, width = scope.pick(smoke=(128, 64), cpu=(1_024, 128), full=(32_768, 512))
    arrays, loss = _features(size, size, width, "bfloat16"), _fused("xla")
    plain, _ = program(loss, {}, *arrays)
    there, back = plain(), program(loss, {}, *arrays[::-1])[0]()
    both = jax.tree.map(lambda a, b: (a + b) / 2, there, (back[0], back[1][::-1]))
    chosen = list(forms(size, width, "bfloat16").items())
    for name, options in chosen[: scope.pick(smoke=1, cpu=None, full=None)]:
        call, megabytes = program(loss, options, *arrays)
        call()  # A first call also loads its program.
        seconds, found = race({name: call, "plain": plain}, scope.pick(smoke=0.01, cpu=1, full=1))
        result = {"case": f"{name}, {size} × {width}", "ms": 1e3 * seconds[name]}
        result |= {"÷ plain": seconds[name] / seconds["plain"], "MB": megabytes}
        if name == "symmetric":
            result["passed"] = _error(found[name], both) < _TOLERANCES["bfloat16"]
        yield result
