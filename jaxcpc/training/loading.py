"""Build a stored run's model again, and give it a checkpoint's weights."""

import os
from typing import Any

from flax import nnx

from jaxcpc.models.cpc import CPC
from jaxcpc.training import checkpoints, identity
from jaxcpc.training.folder import RunFolder, computes_something_else, describe, differences
from jaxcpc.training.kind import all_kinds

_SIZES = ("features", "stride", "width", "steps", "vocabulary_size")


def untrained(folder: RunFolder) -> CPC:
    """The run's model with fresh weights."""
    stored = folder.record()["model"]
    classes: dict[str, Any] = {kind.model.__name__: kind.model for kind in all_kinds()}
    if str(stored.get("class")) not in classes:
        raise _only_the_user_can_build(folder)
    # Each size is at most some weight's length, unless the user replaced the part that has it.
    longest = max((size for shape in stored["weights"].values() for size in shape), default=0)
    for name in _SIZES:
        if (
            isinstance(size := (stored["arguments"] or {}).get(name), int | float)
            and size > longest
        ):
            raise ValueError(
                f"{folder.name}/run.json gives {name} as {size}, more than its weights allow. "
                "It is damaged, or the model has parts of your own: then build that model again "
                "and call jaxcpc.load(path, model)."
            )
    try:
        model = classes[stored["class"]](**stored["arguments"], rngs=nnx.Rngs(0))
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"{folder.name}/run.json is damaged: {error!s:.200}") from error
    built = describe(model)
    if any(built[part] != stored.get(part) for part in ("parts", "weights")):
        raise _only_the_user_can_build(folder)
    return model


def _only_the_user_can_build(folder: RunFolder) -> ValueError:
    return ValueError(
        f"{folder.name} holds a model with parts of your own, and a run stores no code. "
        "Build that model again and call jaxcpc.load(path, model)."
    )


def load(path: str | os.PathLike, model: CPC | None = None, *, best: bool = False) -> CPC:
    """The model of a run's newest checkpoint, as an NNX module. No code is loaded.

    A model with parts of your own must be built again and passed as `model`, which is filled in.
    It is refused if it computes something else than the model that was trained.
    With `best`, the weights are those that `train(keep_best=True)` kept.
    """
    folder = RunFolder(path)
    stored = folder.record()["model"]
    if not checkpoints.saved_steps(folder.checkpoints):
        raise ValueError(f"{folder.name} has no checkpoint yet. Train it again to go on.")
    if best and not checkpoints.saved_steps(folder.best):
        raise ValueError(f"{folder.name} kept no best checkpoint. Train with keep_best=True.")
    # Work on a copy, so that a model that is refused stays as it was.
    loaded = untrained(folder) if model is None else nnx.clone(model)
    loaded._adopt(stored["arguments"] or {})
    if changes := differences(stored, describe(loaded)):
        raise ValueError(f"{folder.name} holds another model: {'; '.join(changes)}.")
    fingerprint = checkpoints.restore_model(folder.best if best else folder.checkpoints, loaded)
    if not identity.computes_the_same(loaded, fingerprint, training=False):
        raise (_only_the_user_can_build if model is None else computes_something_else)(folder)
    if model is None:
        return loaded
    model._adopt(stored["arguments"] or {})
    nnx.update(model, nnx.state(loaded))
    return model
