"""Turn whatever a user passes as data into a `Source` that suits the model."""

import os
from typing import Any

from flax import nnx

from jaxcpc.data.checks import check_signal
from jaxcpc.data.source import DEFAULT_READING, Reading, Source
from jaxcpc.data.streams import OnDemand, is_on_demand, open_on_demand
from jaxcpc.models.cpc import CPC, choose_preset
from jaxcpc.training.kind import kind_named, kind_of


def open_data(
    model: CPC, data: Any, *, adapt: bool = False, reading: Reading = DEFAULT_READING
) -> Source:
    """With `adapt`, a fresh model takes its vocabulary or its input scale from the data."""
    kind = kind_of(model)

    def opener(examples: list, is_head: bool) -> Source:
        return kind.open(model, examples, reading, adapt=adapt and is_head)

    data = kind.gather(data) if is_on_demand(data) else data
    if is_on_demand(data):
        data = open_on_demand(data, opener, kind.axes(model))
    source = data if isinstance(data, OnDemand) else kind.open(model, data, reading, adapt=adapt)
    held = source.head if isinstance(source, OnDemand) else source
    check_signal(held)
    held.warn_of_damage()
    return source


def model_for_files(
    kind: str,
    path: str | os.PathLike,
    preset: str | None,
    seed: int,
    reading: Reading = DEFAULT_READING,
    **options: Any,
) -> tuple[CPC, Source]:
    """A fresh model whose sample rate, image shape, vocabulary or columns suit the files."""
    chosen = kind_named(kind)
    if preset is not None:
        choose_preset(dict.fromkeys(chosen.presets), preset, kind)
    options = {name: value for name, value in options.items() if value is not None}
    if others := options.keys() - set(chosen.options):
        raise ValueError(f"--{others.pop()} does not apply to {kind}.")
    return chosen.for_files(path, preset, reading, nnx.Rngs(seed), **options)
