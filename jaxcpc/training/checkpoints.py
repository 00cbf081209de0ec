"""Orbax checkpoints: one folder a step, which appears whole or not at all."""

import hashlib
import json
import logging
import os
import shutil
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxcpc.data.source import printable
from jaxcpc.training.devices import is_first_host, like, on_any_host, to_host
from jaxcpc.training.step import TrainState

KEEP = 2
_CHECKSUMS, _FINGERPRINT = "checksums.json", "fingerprint."


def saved_steps(folder: Path) -> list[int]:
    names = [path.name for path in folder.iterdir()] if folder.is_dir() else []
    return sorted(int(name) for name in names if name.isdecimal())


def save(
    folder: Path, state: TrainState, fingerprint: Mapping[str, np.ndarray] = {}, *, keep: int = KEEP
) -> None:
    """Save, and only then remove older checkpoints."""
    arrays = {name: to_host(leaf) for name, leaf in _named(state).items()}
    arrays |= {_FINGERPRINT + name: values for name, values in fingerprint.items()}
    step = int(arrays["step"])
    draft = folder / f"{step}.new"
    logging.getLogger("absl").addFilter(_is_news)
    try:
        _checkpointer().save(draft, args=_orbax().args.PyTreeSave(arrays))
        if is_first_host():
            with open(draft / _CHECKSUMS, "w") as file:
                json.dump(_checksums(draft), file, indent=1)
                file.flush()
                os.fsync(file.fileno())
            draft.rename(folder / str(step))
    except (OSError, ValueError) as error:  # TensorStore raises ValueError on a full disk.
        clear_unfinished(folder)
        raise OSError(
            f"Could not save step {step} in {printable(folder)}: {_first_line(error)}. Earlier "
            "checkpoints are intact. Free some space, then train again to resume."
        ) from error
    finally:
        logging.getLogger("absl").removeFilter(_is_news)
    if is_first_host():
        for old in saved_steps(folder)[:-keep]:
            (folder / str(old)).rename(folder / f"{old}.old")
        clear_unfinished(folder)
    on_any_host(False)  # No host goes on before the checkpoint has its name.


def clear_unfinished(folder: Path) -> None:
    if is_first_host():
        for path in [*folder.glob("[0-9]*.old"), *folder.glob("[0-9]*.new*")]:
            shutil.rmtree(path, ignore_errors=True)


def restore(folder: Path, state: TrainState) -> TrainState:
    """The newest checkpoint, in the structure of `state`."""
    return jax.tree.unflatten(jax.tree.structure(state), _matched(folder, _named(state))[0])


def restore_model(folder: Path, model: nnx.Module) -> dict[str, np.ndarray]:
    """Give a model the newest checkpoint's weights, and return that checkpoint's fingerprint."""
    variables = nnx.state(model)
    leaves, fingerprint = _matched(folder, model_leaves(variables))
    nnx.update(model, jax.tree.unflatten(jax.tree.structure(variables), leaves))
    return fingerprint


def shapes(model: nnx.Module) -> dict[str, list[int]]:
    return {name: list(np.shape(leaf)) for name, leaf in model_leaves(nnx.state(model)).items()}


def model_leaves(variables: Any) -> dict[str, Any]:
    """Leaves by attribute path, which does not depend on the version of Flax."""
    return {
        ".".join(map(str, ("model", *path, *([index] if index else [])))): leaf
        for path, variable in nnx.to_flat_state(variables)
        for index, leaf in enumerate(jax.tree.leaves(variable))
    }


def _named(state: TrainState) -> dict[str, Any]:
    """The leaves of `state`, in their order."""
    moments = {f"optimizer.{n}": x for n, x in enumerate(jax.tree.leaves(state.optimizer_state))}
    model = model_leaves(state.params) | model_leaves(state.buffers)
    return {**model, **moments, "key": state.key_data, "step": state.step}


def _matched(folder: Path, wanted: dict[str, Any]) -> tuple[list[Any], dict[str, np.ndarray]]:
    path = folder / str(saved_steps(folder)[-1])
    # Orbax may read a damaged array without a word, or fail in a thread of its own.
    try:
        stored = json.loads((path / _CHECKSUMS).read_bytes())
    except (OSError, ValueError):
        stored = None
    if stored != _checksums(path):
        raise ValueError(
            f"The checkpoint {printable(path)} is damaged: its files fail their checksums. "
            "Move it away to fall back on the checkpoint before it, if there is one."
        )
    arrays = _checkpointer().restore(path, args=_orbax().args.PyTreeRestore())
    for name, leaf in wanted.items():
        if name not in arrays or arrays[name].shape != to_host(leaf).shape:
            raise ValueError(
                f"The checkpoint {printable(path)} has no {name} of shape {np.shape(leaf)}. "
                "It comes from another model or optimiser."
            )
    extra = {
        n.removeprefix(_FINGERPRINT): x for n, x in arrays.items() if n.startswith(_FINGERPRINT)
    }
    return [like(leaf, arrays[name]) for name, leaf in wanted.items()], extra


def _checksums(folder: Path) -> dict[str, str]:
    digests = {}
    for path in sorted(folder.rglob("[!.]*")):
        if path.is_file() and path.name != _CHECKSUMS:
            with open(path, "rb") as file:
                digest = hashlib.file_digest(file, "sha256")
            digests[path.relative_to(folder).as_posix()] = digest.hexdigest()
    return digests


def _orbax() -> Any:
    with warnings.catch_warnings():  # Orbax's own annotations use a name that JAX 0.12 deprecates.
        warnings.filterwarnings("ignore", ".*SingleDeviceSharding", DeprecationWarning)
        import orbax.checkpoint as ocp

    return ocp


def _checkpointer() -> Any:
    ocp = _orbax()
    # Orbax's OCDBT layout globs its own path: in a folder named "run [1]" it saves no arrays.
    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False, use_zarr3=True))


def _is_news(record: logging.LogRecord) -> bool:
    """Orbax warns at every save that it found no OCDBT files, though it was told to write none."""
    return "Skipping merge of OCDBT" not in str(record.msg)


def _first_line(error: Exception) -> str:
    return printable(str(error).partition("\n")[0].partition(" [source locations")[0][:300])
