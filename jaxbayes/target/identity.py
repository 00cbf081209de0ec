"""A bounded cache of compiled programs that notices when a function's surroundings change.

`jax.jit` knows a function by identity, so it goes on using the old value of a global that has been
reassigned, as happens in every notebook. Here a function is known by its identity and by a
snapshot of all that it can reach: its closure, the globals it names, and their contents.
"""

import argparse
import dataclasses
import dis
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
_MOST_OBJECTS = 50_000
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
_PLAIN: tuple[Any, ...] = (
    str,
    int,
    float,
    complex,
    bytes,
    type(None),
    np.generic,
    np.dtype,
    range,
    jax.tree_util.PyTreeDef,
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


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Every name in the code, attributes too, and those that it reads as globals."""
    names, loads = list(code.co_names), ("LOAD_GLOBAL", "LOAD_NAME")
    read = [step.argval for step in dis.get_instructions(code) if step.opname in loads]
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            names += names_in(inner)[0]
            read += names_in(inner)[1]
    return tuple(dict.fromkeys(names)), tuple(dict.fromkeys(read))


def _members(kind: type) -> list[Any]:
    """The methods and constants of a user's class, with those that it inherits."""
    return [
        member
        for base in kind.__mro__
        if not _in_library(base.__module__)
        for name, member in vars(base).items()
        if name[:2] != "__" or name == "__call__" or isinstance(member, types.FunctionType)
    ]


def _slots(kind: type) -> list[str]:
    members = [member for base in kind.__mro__ for member in vars(base).values()]
    return [m.__name__ for m in members if isinstance(m, types.MemberDescriptorType)]


class _Snapshot:
    def __init__(self) -> None:
        self.seen: dict[int, int] = {}
        self.held: list[Any] = []  # An id means nothing unless its object stays alive.

    def __call__(self, value: Any, names: tuple[str, ...] = ()) -> Hashable:
        if isinstance(value, _PLAIN):
            kind: Any = type(value)
            return kind, value
        if isinstance(value, types.ModuleType):
            own = {} if _in_library(value.__name__) else vars(value)
            # A name is followed once along a path, since modules may import each other.
            return value.__name__, *(
                self(own[name], tuple(other for other in names if other != name))
                for name in names
                if name in own
            )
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
            return id(value), *map(self, _members(value))
        if isinstance(value, np.ndarray) or hasattr(type(value), "to_numpy"):
            return checksum(value)
        if isinstance(value, list | tuple | set | frozenset):
            return self(type(value)), *map(self, value)
        if isinstance(value, Mapping):
            return type(value), *((self(k), self(v)) for k, v in value.items())
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, types.MethodType):
            return self(value.__func__), self(value.__self__)
        if isinstance(value, functools.partial):
            return self(value.func), self(value.args), self(value.keywords)
        if isinstance(value, property | functools.cached_property):
            return self(value.fget if isinstance(value, property) else value.func)
        if dataclasses.is_dataclass(value):
            fields = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
            if not _in_library(type(value).__module__):  # It may have set further attributes.
                fields.append(getattr(value, "__dict__", None))
            return self(type(value)), *map(self, fields)
        module = type(value).__module__
        # Flax's layers and variables are a library's objects, but training changes them in place.
        holds = module.startswith("flax.nnx") or isinstance(value, _NAMESPACES)
        if _in_library(module) and not holds:
            return id(value), self(getattr(value, "__wrapped__", None))
        slots = [getattr(value, name, None) for name in _slots(type(value))]
        return id(value), self(type(value)), self(getattr(value, "__dict__", None)), self(slots)

    def _function(self, function: types.FunctionType) -> Hashable:
        names: tuple[str, ...] = ()
        reached = [function.__defaults__, function.__kwdefaults__]
        for cell in function.__closure__ or ():
            try:
                reached.append(cell.cell_contents)
            except ValueError:  # a variable that has no value yet
                reached.append(None)
        if not _in_library(function.__globals__.get("__name__")):
            names, read = names_in(function.__code__)
            reached += [function.__globals__[n] for n in read if n in function.__globals__]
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
