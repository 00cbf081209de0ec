"""A posterior on disk. A file holds numbers only, so the architecture's code must come from us or
from the user."""

import math
import operator
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxbayes.core import storage
from jaxbayes.core.compile import Program
from jaxbayes.nn import network
from jaxbayes.nn.architectures.lstm import LSTM
from jaxbayes.nn.architectures.mlp import MLP
from jaxbayes.nn.architectures.transformer import Transformer
from jaxbayes.nn.coding import Coding
from jaxbayes.nn.inputs import Units, convert, working
from jaxbayes.nn.likelihoods import NAMES, Likelihood
from jaxbayes.nn.predictor import Predictor
from jaxbayes.results.problems import Problem

_VERSION = 2  # adds string labels, and the likelihoods beyond Gaussian and categorical
_SIZES = ("in_features", "out_features", "tokens", "pooling")
_BUILT_IN: dict[str, tuple[Any, tuple[str, ...]]] = {
    "MLP": (MLP, ("in_features", "hidden", "out_features")),
    "LSTM": (LSTM, (*_SIZES, "hidden")),
    "Transformer": (Transformer, (*_SIZES, "width", "layers", "heads", "max_length", "causal")),
}
_ACTIVATIONS = {
    name: getattr(jax.nn, name)
    for name in ("relu", "gelu", "tanh", "silu", "elu", "softplus", "sigmoid", "leaky_relu")
}


def write(
    path: storage.PathLike,
    predictor: Predictor,
    method: str,
    stats: dict[str, np.ndarray],
    problems: list[Problem],
) -> None:
    """Store the parts of a posterior."""
    predictor.require_unchanged()
    coding = predictor.coding
    tree = {
        "architecture": type(predictor.module).__name__,
        "settings": _settings(predictor.module),
        "leaves": [[leaf.name, list(leaf.shape)] for leaf in predictor.network.leaves],
        "chosen": list(predictor.network.chosen),
        "likelihood": [predictor.likelihood.name, predictor.likelihood.noise],
        "coding": coding._asdict()
        | {
            "input_units": [unit and list(unit) for unit in coding.input_units],
            "target_units": list(coding.target_units),
        },
        "fixed": list(predictor.fixed),
        "weights": predictor.weights,
        "log_noise": predictor.log_noise,
        "center": predictor.center,
        "fingerprint": _fingerprint(predictor),
        "method": method,
        "stats": stats,
        "problems": [[problem.kind, str(problem)] for problem in problems],
    }
    storage.write(path, "nn", _VERSION, tree)


def read(
    path: storage.PathLike, module: nnx.Module | None, function: Any
) -> tuple[Predictor, str, dict[str, np.ndarray], list[Problem]]:
    """What `write` was given. `module` is needed unless the architecture is one of ours."""
    _, tree = storage.read(path, "nn", _VERSION)
    with storage.interpreting(path):
        name, stored = tree["architecture"], _checked_leaves(tree)
        coding = Coding(**tree["coding"])
        coding = coding._replace(
            input_units=[unit and Units(*unit) for unit in coding.input_units],
            target_units=Units(*coding.target_units),
        )
        coding.convert(coding.example)
        storage.require_axes((np.asarray(part), "...") for part in coding.target_units)
        problems = [Problem(*problem) for problem in tree["problems"]]
        likelihood, method, stats = Likelihood(*tree["likelihood"]), tree["method"], tree["stats"]
        if likelihood.name not in (*NAMES, "custom"):
            raise ValueError("its likelihood is unknown")
        if likelihood.name == "custom":
            likelihood = Likelihood("custom", "none", function)
        if module is None and tree["settings"] is not None:
            module = _rebuild_stored(name, tree["settings"], stored)
    if module is None:
        raise ValueError(
            f"{path} holds the weights of a {name}, but no code. Build one as you did for the "
            "fit, and pass it: load(path, module=module)."
        )
    module = network.evaluation_copy(module)
    net = network.split(module)[0].choosing(tree["chosen"])
    if (ours := [(leaf.name, leaf.shape) for leaf in net.leaves]) != stored:
        only_stored, only_ours = sorted({*stored} - {*ours}), sorted({*ours} - {*stored})
        raise ValueError(
            f"{path} was saved from a {name} of another architecture. Only the file has "
            f"{only_stored[:3]}, and only the module has {only_ours[:3]}. Build the module as you "
            "did for the fit."
        )
    fixed = tuple(map(working, tree["fixed"]))
    draws = (tree[field] for field in ("weights", "log_noise", "center"))
    try:
        predictor = Predictor(module, net, likelihood, coding, fixed, *draws)
    except (TypeError, ValueError) as error:
        raise ValueError(f"The module cannot take the inputs saved in {path}: {error}") from error
    expected, found = tree["fingerprint"], _fingerprint(predictor)
    # The tolerance allows for accelerators, which multiply in low precision.
    if found.shape != expected.shape or not np.allclose(
        found, expected, rtol=0, atol=0.03 * np.abs(np.nan_to_num(expected)).max(), equal_nan=True
    ):
        raise ValueError(
            f"The module has the weights' shapes, but with them it computes another function than "
            f"the {name} saved in {path}. Check its activations and other settings."
        )
    return predictor, method, stats, problems


def _checked_leaves(tree: Any) -> list[tuple[str, tuple[int, ...]]]:
    """The names and shapes that a file lists, which must be those of the arrays that it holds."""
    leaves = [(str(name), tuple(map(operator.index, shape))) for name, shape in tree["leaves"]]
    arrays = [
        (tree["weights"], "chains draws weights"),
        (tree["log_noise"], "chains draws outputs"),
        (tree["fingerprint"], "values"),
        *((array, "...") for array in tree["fixed"]),
        *([] if tree["center"] is None else [(tree["center"], "weights")]),
    ]
    size = sum(math.prod(leaves[i][1]) for i in tree["chosen"])
    fixed = [shape for i, (_, shape) in enumerate(leaves) if i not in tree["chosen"]]
    if storage.require_axes(arrays)["weights"] != size or fixed != [a.shape for a in tree["fixed"]]:
        raise ValueError("its weights are incomplete")
    return leaves


def _rebuild_stored(
    name: str, settings: dict[str, Any], leaves: list[tuple[str, tuple[int, ...]]]
) -> Any:
    """Build nothing larger than the weights that the file holds."""
    if settings.get("layers", 0) <= len(leaves):
        planned = jax.tree.leaves(nnx.state(nnx.eval_shape(lambda: _rebuild(name, settings))))
        if sum(math.prod(a.shape) for a in planned) <= sum(math.prod(shape) for _, shape in leaves):
            return _rebuild(name, settings)
    raise ValueError("its settings describe a larger network than its weights")


def _settings(module: Any) -> dict[str, Any] | None:
    """The arguments that would build this module again, if it is one of ours and unaltered."""
    name = type(module).__name__
    architecture, fields = _BUILT_IN.get(name, (None, ()))
    if type(module) is not architecture:
        return None
    settings = {field: getattr(module, field) for field in fields}
    if architecture is MLP:
        names = [name for name, function in _ACTIVATIONS.items() if function is module.activation]
        if not names:
            return None
        settings["activation"] = names[0]
    rebuilt = nnx.eval_shape(lambda: _rebuild(name, settings))
    shapes = [jax.tree.map(np.shape, nnx.to_pure_dict(nnx.state(m))) for m in (module, rebuilt)]
    return settings if shapes[0] == shapes[1] else None


def _rebuild(name: str, settings: dict[str, Any]) -> Any:
    if "activation" in settings:
        settings = settings | {"activation": _ACTIVATIONS[settings["activation"]]}
    return _BUILT_IN[name][0](**settings, rngs=nnx.Rngs(0))


def _fingerprint(predictor: Predictor) -> np.ndarray:
    """One draw's outputs for made-up inputs. Shapes alone would not tell tanh from ReLU."""
    coding, net = predictor.coding, predictor.network
    arrays, structure = jax.tree.flatten(coding.example)
    made_up = []
    for array, unit in zip(arrays, coding.input_units, strict=True):
        shape = (2, *array.shape[1:])
        wave = np.sin(np.arange(np.prod(shape)) ** 2.0 + 1).reshape(shape)
        made_up.append((wave > -0.5).astype(array.dtype) if unit is None else wave)
    plain = [unit and Units.identity() for unit in coding.input_units]
    inputs = convert(jax.tree.unflatten(structure, made_up), plain, coding.dtype)
    weights = net.unflatten(working(predictor.weights[0, 0]))
    program = Program(network.Network.__call__, net)
    return np.asarray(program(weights, predictor.fixed, inputs)).ravel()[:4096]
