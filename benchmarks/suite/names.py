"""The name of each benchmark that has a command line of its own."""

from importlib.machinery import ModuleSpec
from importlib.util import find_spec, spec_from_file_location
from pathlib import Path

_FOLDER = Path(__file__).parents[1]
_PREFIXED = ("nn", "cpc")


def _name(path: Path) -> str:
    return f"{path.parent.name}_{path.stem}" if path.parent.name in _PREFIXED else path.stem


MODULES = {
    _name(path): ".".join(path.relative_to(_FOLDER.parent).with_suffix("").parts)
    for package in ("bayes", "cpc")
    for path in sorted((_FOLDER / package).rglob("*.py"))
    if '__name__ == "__main__"' in path.read_text(encoding="utf-8")
    and not path.stem.endswith(("worker", "_peer"))
}


class ShortNames:
    """An import finder, by which `python -m benchmarks.lda` finds `bayes/models/lda.py`."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        package, _dot, short = name.partition(".")
        module = (MODULES | {"sampling": "benchmarks.bayes.sampling"}).get(short)
        spec = find_spec(module) if package == "benchmarks" and module else None
        return spec and spec_from_file_location(name, spec.origin)
