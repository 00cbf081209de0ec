"""One container for everything that jaxbayes stores.

A file is a zip archive of `header.json` and NumPy `.npy` arrays. The header holds the kind of
content, that kind's version, and the tree that the arrays belong in. Zip checksums catch damage,
and nothing in a file is ever executed.
"""

import collections
import dataclasses
import json
import math
import os
import re
import tokenize
import uuid
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxbayes.core.trees import PyTree, plain_path

PathLike: TypeAlias = str | os.PathLike[str]
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    tokenize.TokenError,  # NumPy reads an array's header as Python
    ArithmeticError,
    AttributeError,
    EOFError,
    IndexError,
    KeyError,
    MemoryError,
    OSError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
)


class DamagedFileError(ValueError):
    """A file is truncated, altered or not ours."""


def local_path(path: PathLike) -> Path:
    """Where to write. `Path` would take a URL for a folder named after its scheme."""
    if re.match(r"[\w+.-]{2,}:/", os.fspath(path)):
        raise ValueError(f"{path} is a URL. Name a place in a local or a mounted folder.")
    return Path(path).expanduser()


def write(path: PathLike, kind: str, version: int, tree: PyTree) -> None:
    """Write `tree` atomically: after any failure, what was at `path` is still there."""
    path = local_path(path).resolve()
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file to save to.")
    arrays: list[np.ndarray] = []
    header = {"format": "jaxbayes", "kind": kind, "version": version, "tree": _encode(tree, arrays)}
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with open(temporary, "xb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr(zipfile.ZipInfo("header.json"), json.dumps(header))
                for number, array in enumerate(arrays):
                    with archive.open(f"{number}.npy", "w", force_zip64=True) as member:
                        np.lib.format.write_array(member, array, allow_pickle=False)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    except OSError as error:
        raise OSError(
            error.errno, f"Could not write {path}: {error.strerror}. Earlier saves are intact."
        ) from error
    finally:
        temporary.unlink(missing_ok=True)


def kind_of(path: PathLike) -> str:
    """The kind of content in a file."""
    with _opened(path) as (_, header):
        return str(header["kind"])


def read(path: PathLike, kind: str, newest_version: int) -> tuple[int, PyTree]:
    """The version and the tree of a file that must be of this `kind`."""
    with _opened(path) as (archive, header):
        found, version = header["kind"], int(header["version"])
        if found == kind and version <= newest_version:
            return version, _decode(header["tree"], archive)
    if found != kind:
        raise ValueError(f'{path} holds a "{found}", not a "{kind}". Open it with jaxbayes.load.')
    raise ValueError(
        f"{path} has format version {version}, from a newer jaxbayes; this one reads up to "
        f"version {newest_version}. Upgrade jaxbayes."
    )


@contextmanager
def interpreting(path: PathLike) -> Iterator[None]:
    """Around code that makes sense of a file's content: whatever fails, the file is at fault."""
    try:
        yield
    except _DAMAGE as error:
        raise DamagedFileError(
            f"{path} is not a jaxbayes file, or it is truncated or damaged ({error!s:.200}). "
            "Check the path, or restore the file from a copy."
        ) from error


def require_axes(arrays: Iterable[tuple[Any, str]]) -> dict[str, int]:
    """The size of each axis in pairs such as `(array, "chains draws ...")`, which must agree."""
    sizes: dict[str, int] = {}
    for array, axes in arrays:
        names = axes.removesuffix("...").split()
        shape = array.shape[: len(names)] if axes.endswith("...") else array.shape
        if len(shape) != len(names) or array.dtype.kind in "OSUMm":
            raise ValueError(f"a {array.dtype} array of shape {array.shape} stands for ({axes})")
        for name, size in zip(names, shape, strict=True):
            if sizes.setdefault(name, size) != size:
                raise ValueError(f"its arrays have both {sizes[name]} and {size} {name}")
    return sizes


@contextmanager
def _opened(path: PathLike) -> Iterator[tuple[zipfile.ZipFile, dict[str, Any]]]:
    with (
        open(Path(path).expanduser(), "rb") as file,
        interpreting(path),
        zipfile.ZipFile(file) as archive,
    ):
        # We compress nothing, but another program may have packed the archive again.
        members, room = archive.infolist(), 2**28 + 100 * os.fstat(file.fileno()).st_size
        if any(member.compress_type > zipfile.ZIP_DEFLATED for member in members):
            raise ValueError("it is compressed in an unusual way")
        if sum(member.file_size for member in members) > room:
            raise ValueError("it claims to unpack to over a hundred times its size")
        header = json.loads(archive.read("header.json"))
        if header["format"] != "jaxbayes":
            raise ValueError("its header is of another format")
        yield archive, header


def _encode(node: Any, arrays: list[np.ndarray]) -> Any:
    if isinstance(node, jax.Array) and jax.dtypes.issubdtype(node.dtype, jax.dtypes.prng_key):
        node = jax.random.key_data(node)
    if isinstance(node, np.ndarray | np.generic | jax.Array):
        array = np.asarray(node)
        if array.dtype.kind == "O":
            return {"objects": [_encode(x, arrays) for x in array.flat], "shape": array.shape}
        if array.dtype.kind == "V":  # bfloat16 and its kin, which .npy cannot name
            arrays.append(array.view(f"u{array.itemsize}"))
            return {"array": len(arrays) - 1, "dtype": array.dtype.name}
        arrays.append(array)
        return {"scalar" if isinstance(node, np.generic) else "array": len(arrays) - 1}
    if node is None or isinstance(node, bool | int | float | str):
        return node
    if isinstance(node, Mapping):
        return {"dict": [[_encode(k, arrays), _encode(v, arrays)] for k, v in node.items()]}
    if isinstance(node, list):
        return [_encode(item, arrays) for item in node]
    if isinstance(node, tuple):
        encoded: dict[str, Any] = {"tuple": [_encode(item, arrays) for item in node]}
        if hasattr(node, "_fields"):
            encoded |= {"name": type(node).__name__, "fields": node._fields}
        return encoded
    # Another registered pytree: its class is code, so only its children and their names are kept.
    children = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)[0]
    if children and not children[0][0]:
        kind = "dataclass" if dataclasses.is_dataclass(node) else "object"
        raise TypeError(f"Cannot store the {kind} {node!r:.60}: it is not a pytree of arrays.")
    pairs = [[_encode(plain_path(p)[0], arrays), _encode(c, arrays)] for p, c in children]
    return {"dict": pairs, "ordered": True}


def _decode(node: Any, archive: zipfile.ZipFile) -> Any:
    if isinstance(node, list):
        return [_decode(item, archive) for item in node]
    if not isinstance(node, dict):
        return node
    if "dict" in node:
        # JAX sorts a plain dict's keys, which would reorder the leaves of a dataclass.
        mapping = collections.OrderedDict if node.get("ordered") else dict
        return mapping((_decode(k, archive), _decode(v, archive)) for k, v in node["dict"])
    if "tuple" in node:
        items = _decode(node["tuple"], archive)
        if "fields" in node:
            return collections.namedtuple(node["name"], node["fields"], rename=True)(*items)
        return tuple(items)
    if "objects" in node:
        return np.fromiter(_decode(node["objects"], archive), object).reshape(node["shape"])
    array = _read_array(archive, f"{node.get('array', node.get('scalar'))}.npy")
    if "dtype" in node:
        return array.view(jax.numpy.dtype(node["dtype"]))
    return array[()] if "scalar" in node else array


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    npy = np.lib.format
    with archive.open(name) as member:
        short = npy.read_magic(member) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if short else npy.read_array_header_2_0)(
            member
        )
        # NumPy allocates before it reads. And reading to the end is what verifies the checksum.
        size = member.tell() + math.prod(shape) * dtype.itemsize
        if size != archive.getinfo(name).file_size and not dtype.hasobject:
            raise ValueError("an array's length is not what its header says")
    with archive.open(name) as member:
        return npy.read_array(member, allow_pickle=False)
