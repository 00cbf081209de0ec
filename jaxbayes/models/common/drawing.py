"""What the models' pictures share."""

from typing import Any

from jaxbayes.core.extras import require


def subplots(*shape: int, **options: Any) -> tuple[Any, Any]:
    """A figure and a flat array of its axes."""
    pyplot = require("matplotlib.pyplot", extra="plot")
    figure, axes = pyplot.subplots(*shape, squeeze=False, layout="constrained", **options)
    return figure, axes.ravel()


def literal(text: Any, longest: int = 24) -> str:
    """A user's word or id as a label that Matplotlib will not read as mathematics."""
    text = "".join(c if c.isprintable() else " " for c in str(text))
    return (text if len(text) <= longest else text[: longest - 1] + "…").replace("$", r"\$")
