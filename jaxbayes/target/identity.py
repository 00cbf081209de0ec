"""A bounded cache of compiled programs that notices when a function's surroundings change.

`jax.jit` knows a function by identity, so it goes on using the old value of a global that has been
reassigned, as happens in every notebook. Here a function is known by its identity and by a
snapshot of all that it can reach: its closure, the globals it names, and their contents.
"""

import dataclasses
import functools
import sys
import sysconfig
import types
import zlib
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

_STANDARD = sysconfig.get_path("stdlib")
_TRUSTED = {"blackjax", "flax", "jax", "jaxbayes", "numpy", "numpyro", "optax", "scipy"}
_MOST_OBJECTS = 20_000
_PLAIN: tuple[Any, ...] = (
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    type(None),
    np.generic,
    np.dtype,
    range,
)


def checksum(array: Any) -> tuple[tuple[int, ...], str, int]:
    """The shape, type and CRC of an array."""
    array = np.asarray(array)
    content = repr(array.tolist()).encode() if array.dtype.hasobject else array.ravel().view("u1")
    return array.shape, array.dtype.name, zlib.crc32(content)


def _in_library(module_name: str | None) -> bool:
    module = sys.modules.get(module_name or "")
    if module is None or module_name == "__main__":
        return False
    if module.__name__.split(".")[0] in _TRUSTED:
        return True
    file = getattr(module, "__file__", None)
    if not file:
        return module_name in sys.builtin_module_names
    # Packages may be installed outside this environment, so the folder's name is what tells.
    return file.startswith(_STANDARD) or "site-packages" in file or "dist-packages" in file


def _names(code: types.CodeType) -> list[str]:
    inner = [name for c in code.co_consts if isinstance(c, types.CodeType) for name in _names(c)]
    return [*code.co_names, *inner]


class _Snapshot:
    def __init__(self) -> None:
        self.seen: dict[int, int] = {}
        self.held: list[Any] = []  # An id means nothing unless its object stays alive.

    def __call__(self, value: Any, names: tuple[str, ...] = ()) -> Hashable:
        if isinstance(value, (*_PLAIN, jax.tree_util.PyTreeDef)):
            return type(value), value
        if isinstance(value, types.ModuleType):
            own = {} if _in_library(value.__name__) else vars(value)
            used = [n for n in names if n in own and not isinstance(own[n], types.ModuleType)]
            return value.__name__, *(self(own[name]) for name in used)
        if id(value) in self.seen:
            return "again", self.seen[id(value)]
        if len(self.held) > _MOST_OBJECTS:
            return object()  # Too much to watch: this equals nothing, so nothing is reused.
        self.seen[id(value)] = len(self.held)
        self.held.append(value)
        return self._contents(value)

    def _contents(self, value: Any) -> Hashable:
        if isinstance(value, jax.Array | jax.core.Tracer):
            return id(value)
        if isinstance(value, type):
            own = {} if _in_library(value.__module__) else vars(value)
            plain = [v for name, v in own.items() if name == "__call__" or name[:2] != "__"]
            return id(value), *map(self, plain)
        if isinstance(value, np.ndarray) or hasattr(type(value), "to_numpy"):
            return checksum(value)
        if isinstance(value, list | tuple | set | frozenset):
            return type(value), *map(self, value)
        if isinstance(value, Mapping):
            return type(value), *((self(k), self(v)) for k, v in value.items())
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, types.MethodType):
            return self(value.__func__), self(value.__self__)
        if isinstance(value, functools.partial):
            return self(value.func), self(value.args), self(value.keywords)
        if dataclasses.is_dataclass(value):
            fields = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
            return self(type(value)), *map(self, fields)
        if _in_library(type(value).__module__) and not isinstance(value, types.SimpleNamespace):
            return id(value), self(getattr(value, "__wrapped__", None))
        return id(value), self(type(value)), self(getattr(value, "__dict__", None))

    def _function(self, function: types.FunctionType) -> Hashable:
        names = tuple(dict.fromkeys(_names(function.__code__)))
        reached = [function.__defaults__, function.__kwdefaults__]
        for cell in function.__closure__ or ():
            try:
                reached.append(cell.cell_contents)
            except ValueError:  # a variable that has no value yet
                reached.append(None)
        if not _in_library(function.__globals__.get("__name__")):
            reached += [function.__globals__[n] for n in names if n in function.__globals__]
        return id(function), *(self(value, names) for value in reached)


class ProgramCache:
    """Keeps what was compiled for the few most recent functions and settings."""

    def __init__(self, size: int = 16) -> None:
        self._size = size
        self._entries: OrderedDict[Hashable, tuple[dict[Any, Any], list[Any]]] = OrderedDict()

    @contextmanager
    def entry(self, watched: Any, settings: Hashable = None) -> Iterator[dict[Any, Any]]:
        """A dict to keep programs in. It is empty unless `watched` is as it was last left.

        `watched` holds functions and kernels, and `settings` holds whatever compares by value.
        """
        config: Any = jax.config
        settings = settings, config.jax_enable_x64, config.jax_default_matmul_precision
        programs = self._entries.pop((_Snapshot()(watched), settings), ({}, []))[0]
        yield programs
        # Tracing may itself change what a function reaches, so look again now.
        snapshot = _Snapshot()
        self._entries[snapshot(watched), settings] = programs, snapshot.held
        while len(self._entries) > self._size:
            self._entries.popitem(last=False)
