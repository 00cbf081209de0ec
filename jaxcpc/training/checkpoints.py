"""Orbax checkpoints: one folder a step, which appears whole or not at all."""

import shutil
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxcpc.data.source import printable
from jaxcpc.training.devices import is_first_host, like, to_host
from jaxcpc.training.step import TrainState

KEEP = 2


def saved_steps(folder: Path) -> list[int]:
    names = [path.name for path in folder.iterdir()] if folder.is_dir() else []
    return sorted(int(name) for name in names if name.isdecimal())


def save(folder: Path, state: TrainState) -> None:
    """Save, and only then remove older checkpoints."""
    arrays = {name: to_host(leaf) for name, leaf in _named(state).items()}
    step = int(arrays["step"])
    try:
        _checkpointer().save(folder / str(step), {**arrays, "checksum": _checksum(arrays)})
    except (OSError, ValueError) as error:  # TensorStore raises ValueError on a full disk.
        clear_unfinished(folder)
        raise OSError(
            f"Could not save step {step} in {printable(folder)}: {_first_line(error)}. Earlier "
            "checkpoints are intact. Free some space, then train again to resume."
        ) from error
    if is_first_host():
        for old in saved_steps(folder)[:-KEEP]:
            (folder / str(old)).rename(folder / f"{old}.old")
        clear_unfinished(folder)


def clear_unfinished(folder: Path) -> None:
    if is_first_host():
        for path in [*folder.glob("*.old"), *folder.glob("*.orbax-checkpoint-tmp*")]:
            shutil.rmtree(path, ignore_errors=True)


def restore(folder: Path, state: TrainState) -> TrainState:
    """The newest checkpoint, in the structure of `state`."""
    return jax.tree.unflatten(jax.tree.structure(state), _matched(folder, _named(state)))


def restore_model(folder: Path, model: nnx.Module) -> None:
    variables = nnx.state(model)
    leaves = _matched(folder, _model_leaves(variables))
    nnx.update(model, jax.tree.unflatten(jax.tree.structure(variables), leaves))


def shapes(model: nnx.Module) -> dict[str, list[int]]:
    return {name: list(np.shape(leaf)) for name, leaf in _model_leaves(nnx.state(model)).items()}


def _model_leaves(variables: Any) -> dict[str, Any]:
    """Leaves by attribute path, which does not depend on the version of Flax."""
    return {
        ".".join(map(str, ("model", *path, *([index] if index else [])))): leaf
        for path, variable in nnx.to_flat_state(variables)
        for index, leaf in enumerate(jax.tree.leaves(variable))
    }


def _named(state: TrainState) -> dict[str, Any]:
    """The leaves of `state`, in their order."""
    moments = {f"optimizer.{n}": x for n, x in enumerate(jax.tree.leaves(state.optimizer_state))}
    model = _model_leaves(state.params) | _model_leaves(state.buffers)
    return {**model, **moments, "key": state.key_data, "step": state.step}


def _matched(folder: Path, wanted: dict[str, Any]) -> list[Any]:
    path = folder / str(saved_steps(folder)[-1])
    remedy = "Move it away to fall back on the checkpoint before it, if there is one."
    try:
        arrays = dict(_checkpointer().restore(path))
        intact = arrays.pop("checksum") == _checksum(arrays)
    except Exception as error:  # Orbax raises plain Exception for an array it cannot read.
        message = f"The checkpoint {printable(path)} is damaged ({_first_line(error)}). {remedy}"
        raise ValueError(message) from error
    if not intact:
        raise ValueError(f"The checkpoint {printable(path)} fails its checksum. {remedy}")
    for name, leaf in wanted.items():
        if name not in arrays or arrays[name].shape != to_host(leaf).shape:
            raise ValueError(
                f"The checkpoint {printable(path)} has no {name} of shape {np.shape(leaf)}. "
                "It comes from another model or optimiser."
            )
    return [like(leaf, arrays[name]) for name, leaf in wanted.items()]


def _checksum(arrays: dict[str, np.ndarray]) -> np.ndarray:
    total = 0
    for name in sorted(arrays):
        total = zlib.crc32(np.asarray(arrays[name]).tobytes(), total)
    return np.asarray(total, np.uint32)


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp

    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler())


def _first_line(error: Exception) -> str:
    return printable(str(error).partition("\n")[0].partition(" [source locations")[0][:300])
