"""Write a model for programs that do not import jaxcpc: its weights, and its `features`."""

import json
import os

import jax
import numpy as np
from flax import nnx
from jax import Array

from jaxcpc.models.cpc import CPC
from jaxcpc.training.checkpoints import model_leaves
from jaxcpc.training.devices import to_host
from jaxcpc.training.files import atomic, local_path
from jaxcpc.training.folder import describe
from jaxcpc.training.kind import kind_of

FORMAT, VERSION = "jaxcpc export", 1
FILES = PROGRAM, WEIGHTS, RECORD = "features.jaxexport", "weights.safetensors", "model.json"


def export(model: CPC, folder: str | os.PathLike) -> str:
    """Write `FILES` into a new folder, or over an earlier export. Returns the input's type.

    The program holds its own copy of the weights, and takes any batch size and any length.
    """
    try:
        import flatbuffers  # noqa: F401  (JAX needs it to serialise a program)
        from safetensors.numpy import save
    except ImportError as error:
        raise ImportError(
            'Exporting needs flatbuffers and safetensors: pip install ".[export]" in a clone.'
        ) from error
    folder, kind = local_path(folder), kind_of(model)
    if folder.exists() and any(p.name not in FILES and p.name[0] != "." for p in folder.iterdir()):
        raise FileExistsError(f"{folder} holds other files. Export into a new folder.")
    frozen = nnx.clone(model)
    frozen.eval()
    graph, state = nnx.split(frozen)

    def features(batch: Array) -> Array:
        return nnx.merge(graph, state).features(kind.prepare(batch))

    shape, dtype, bounds = kind.batch_type(model)
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape, constraints=bounds), dtype)
    program = jax.export.export(jax.jit(features), platforms=("cpu", "cuda", "tpu"))(batch)
    weights = {
        name.removeprefix("model."): np.ascontiguousarray(to_host(leaf))
        for name, leaf in model_leaves(state).items()
    }
    accepted = f"{np.dtype(dtype)}[{shape}]"
    record = {"format": FORMAT, "version": VERSION, "input": accepted, "model": describe(model)}
    contents = program.serialize(), save(weights), json.dumps(record, indent=1).encode()
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in zip(FILES, contents, strict=True):
        with atomic(folder / name) as file:
            file.write(content)
    return accepted
