"""The public names are promised. `public_surface.txt` pins them, with their signatures.

After adding a name or a keyword, run `python tests/test_public_surface.py` to rewrite the file.
A line of its diff that drops or renames anything is a break.
"""

import dataclasses
import functools
import importlib
import inspect
import pkgutil
from pathlib import Path

PINNED = Path(__file__).with_name("public_surface.txt")
MODULES = [
    "jaxbayes",
    "jaxbayes.models.bpmf",
    "jaxbayes.models.lda",
    "jaxbayes.models.mmsb",
    "jaxbayes.nn",
    "jaxbayes.nn.metrics",
    "jaxcpc",
]
# Users never name these classes, but they read their fields.
RESULTS = {
    "jaxbayes.Fit.summary()": "jaxbayes.results.summary:Summary",
    "jaxbayes.bayes_factor()": "jaxbayes.estimation.comparison:BayesFactor",
    "jaxbayes.check_kernel()": "jaxbayes.montecarlo.calibration:Calibration",
    "jaxbayes.evidence()": "jaxbayes.estimation.marginal:Evidence",
    "jaxbayes.expectation()": "jaxbayes.montecarlo.averages:Expectation",
    "jaxbayes.loo()": "jaxbayes.estimation.cross_validation:Loo",
    "jaxcpc.mutual_information()": "jaxcpc.information:MutualInformation",
}


class Text(str):
    __repr__ = str.__str__


def signature(function):
    def bare(parameter):
        default = parameter.default
        if default is not parameter.empty and not isinstance(default, int | float | str | None):
            default = default if isinstance(default, tuple) else Text("...")
        return parameter.replace(annotation=parameter.empty, default=default)

    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([bare(p) for p in parameters if not p.name.startswith("_")]))


def ours(value):
    return getattr(value, "__module__", "").startswith(("jaxbayes", "jaxcpc"))


def describe(name, value):
    if not inspect.isclass(value):
        yield name + (signature(value) if inspect.isfunction(value) else "")
        return
    yield name + (signature(value.__init__) if ours(value.__init__) else "")
    fields = [f.name for f in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    members = dict.fromkeys([*fields, *getattr(value, "_fields", ())])
    for base in filter(ours, reversed(value.__mro__)):
        kinds = (property, functools.cached_property, classmethod, staticmethod)
        members |= {
            n: m for n, m in vars(base).items() if inspect.isfunction(m) or isinstance(m, kinds)
        }
    for member in sorted(members):
        if member == "__call__" or not member.startswith("_"):
            found = getattr(value, member, None)
            yield f"{name}.{member}{signature(found) if callable(found) else ''}"


def exported():
    for module in map(importlib.import_module, MODULES):
        for name in sorted(module.__all__):
            yield f"{module.__name__}.{name}", getattr(module, name)


def surface():
    lines = [line for name, value in exported() for line in describe(name, value)]
    for call, place in RESULTS.items():
        _constructor, *members = describe(call, pkgutil.resolve_name(place))
        lines += members
    return lines


def test_public_signatures_are_as_pinned():
    assert surface() == PINNED.read_text(encoding="utf-8").splitlines()


def test_every_public_function_and_class_has_a_docstring():
    assert not [name for name, value in exported() if callable(value) and not value.__doc__]


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n", encoding="utf-8")
