"""A posterior on disk. A file holds numbers only, so the architecture's code must come from us or
from the user."""

import math
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxbayes.montecarlo.batches import compiled
from jaxbayes.nn import network
from jaxbayes.nn.architectures.lstm import LSTM
from jaxbayes.nn.architectures.mlp import MLP
from jaxbayes.nn.architectures.transformer import Transformer
from jaxbayes.nn.inputs import Units, convert
from jaxbayes.nn.likelihoods import Likelihood
from jaxbayes.nn.posterior import Posterior
from jaxbayes.nn.predictor import Predictor
from jaxbayes.nn.task import Coding, working
from jaxbayes.results import storage
from jaxbayes.results.problems import Problem

_VERSION = 1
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


def save(posterior: Posterior, path: storage.PathLike) -> None:
    predictor = posterior._predictor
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
        "method": posterior.method,
        "stats": posterior.stats,
        "problems": [[problem.kind, str(problem)] for problem in posterior.problems],
    }
    storage.write(path, "nn", _VERSION, tree)


def load(path: storage.PathLike, module: nnx.Module | None = None) -> Posterior:
    """Read what `Posterior.save` wrote.

    `MLP`, `LSTM` and `Transformer` are rebuilt from the file. For any other network pass a
    `module` of the same architecture; its own weights are not used.
    """
    _, tree = storage.read(path, "nn", _VERSION)
    if not _is_complete(tree):
        raise storage.DamagedFileError(f"{path} is incomplete. Restore it from a copy.")
    name = tree["architecture"]
    if module is None:
        if tree["settings"] is None:
            raise ValueError(
                f"{path} holds the weights of a {name}, but no code. Build one as you did for the "
                "fit, and pass it: load(path, module=module)."
            )
        module = _rebuild(name, tree["settings"])
    module = network.evaluation_copy(module)
    net = network.split(module)[0].choosing(tree["chosen"])
    stored = [(leaf, tuple(shape)) for leaf, shape in tree["leaves"]]
    if (ours := [(leaf.name, leaf.shape) for leaf in net.leaves]) != stored:
        only_stored, only_ours = sorted({*stored} - {*ours}), sorted({*ours} - {*stored})
        raise ValueError(
            f"{path} was saved from a {name} of another architecture. Only the file has "
            f"{only_stored[:3]}, and only the module has {only_ours[:3]}. Build the module as you "
            "did for the fit."
        )
    coding = Coding(**tree["coding"])
    coding = coding._replace(
        input_units=[unit and Units(*unit) for unit in coding.input_units],
        target_units=Units(*coding.target_units),
    )
    fixed = tuple(map(working, tree["fixed"]))
    draws = (tree[field] for field in ("weights", "log_noise", "center"))
    predictor = Predictor(module, net, Likelihood(*tree["likelihood"]), coding, fixed, *draws)
    expected, found = tree["fingerprint"], _fingerprint(predictor)
    # The tolerance allows for accelerators, which multiply in low precision.
    if found.shape != expected.shape or not np.allclose(
        found, expected, rtol=0, atol=0.03 * np.abs(np.nan_to_num(expected)).max(), equal_nan=True
    ):
        raise ValueError(
            f"The module has the weights' shapes, but with them it computes another function than "
            f"the {name} saved in {path}. Check its activations and other settings."
        )
    problems = [Problem(*problem) for problem in tree["problems"]]
    return Posterior(predictor, tree["method"], tree["stats"], problems)


def _is_complete(tree: Any) -> bool:
    try:
        shapes = [tuple(shape) for _, shape in tree["leaves"]]
        fixed = [shape for i, shape in enumerate(shapes) if i not in tree["chosen"]]
        size = sum(math.prod(shapes[i]) for i in tree["chosen"])
        return tree["weights"].shape[2:] == (size,) and [a.shape for a in tree["fixed"]] == fixed
    except (AttributeError, IndexError, KeyError, TypeError):
        return False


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
    program = compiled(network.Network.__call__, net)
    return np.asarray(program(weights, predictor.fixed, inputs)).ravel()[:4096]
