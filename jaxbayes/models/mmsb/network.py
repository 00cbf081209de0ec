"""Links as users have them, turned into the checked list of pairs that a sweep reads."""

from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxbayes.core.storage import PathLike
from jaxbayes.models.common import files, ids, matrix_market
from jaxbayes.models.common.tables import read_table

ABSENT, LINKED, HIDDEN = 0, 1, 2
MOST_BERNOULLI_NODES = 6000
MOST_GROUPS = 1024
_ROLES = {
    "source": "source|src|from|sender|node.?[1a]|id.?1|origin",
    "target": "target|dst|to|receiver|node.?[2b]|id.?2|destination",
}


@dataclass(frozen=True)
class Form:
    """Which model of the family it is."""

    directed: bool
    assortative: bool
    degree_corrected: bool
    link: str

    @property
    def sides(self) -> int:
        """A directed network gives each node one degree as a source and another as a target."""
        return 1 + self.directed

    def cells(self, num_groups: int) -> np.ndarray:
        """The free parameter behind each entry of the block matrix. The diagonal comes first."""
        rows, columns = np.indices((num_groups, num_groups))
        if not self.directed:
            rows, columns = np.minimum(rows, columns), np.maximum(rows, columns)
        between = num_groups + (not self.assortative) * (rows * num_groups + columns)
        cells = np.unique(np.where(rows == columns, rows, between), return_inverse=True)[1]
        return cells.reshape(num_groups, num_groups)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Network:
    """Pairs of nodes and their status. A pair that is not listed has no link."""

    sources: Any
    targets: Any
    status: Any
    alpha: Any
    density: Any
    """The share of pairs that are linked. It sets the scale of a vague hyperprior."""
    form: Form = field(metadata={"static": True})


def as_pairs(pairs: Any, name: str) -> np.ndarray:
    """Checked ids, (pairs, 2)."""
    if hasattr(pairs, "tocoo"):
        raise TypeError(f"{name} must list pairs of ids. Pass numpy.transpose(matrix.nonzero()).")
    if isinstance(pairs, str) or not hasattr(pairs, "__iter__"):
        raise TypeError(
            f"{name} must list pairs of ids, but it is {pairs!r:.60}. Read a file with read_edges."
        )
    if hasattr(pairs, "columns"):  # Column by column, so that one of floats cannot round the other.
        pairs = pairs.astype(object) if len(set(map(str, pairs.dtypes))) > 1 else pairs
    elif not hasattr(pairs, "__array__"):
        pairs = list(pairs)
    array = ids.as_ids(pairs, name)
    if array.size and (array.ndim != 2 or array.shape[1] != 2):
        raise ValueError(
            f"{name} must have one row of two ids for each pair, but its shape is {array.shape}. "
            "Leave out weights and other columns; join two columns with zip(sources, targets)."
        )
    return ids.checked(array.reshape(-1, 2), name)


def index_pairs(
    edges: Any, held_out: Any, nodes: Any, directed: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The sorted ids, then the distinct links and hidden pairs as rows of them.

    Self-links are dropped, and a link that is also held out is hidden.
    """
    links = as_pairs(edges, "edges")
    hidden = as_pairs([] if held_out is None else held_out, "held_out")
    others = ids.as_ids([] if nodes is None else nodes, "nodes").ravel()
    if links.size:
        for name, more in (("held_out", hidden), ("nodes", others)):
            if more.size and object in (more.dtype, links.dtype):
                ids.look_up(ids.encode(links)[0], more, name)  # Refuses "7" for 7.
    names, rows = ids.encode(ids.join(links.ravel(), hidden.ravel(), others))

    def distinct(rows: np.ndarray) -> np.ndarray:
        pairs = rows.reshape(-1, 2).astype(np.int64)
        first, second = (pairs if directed else np.sort(pairs, 1)).T
        return np.unique((first * len(names) + second)[first != second])

    unseen = distinct(rows[links.size : links.size + hidden.size])
    seen = np.setdiff1d(distinct(rows[: links.size]), unseen, assume_unique=True)
    if not seen.size:
        raise ValueError("edges holds no link between two different nodes that is not held out.")
    links, hidden = (np.stack(divmod(x, len(names)), 1).astype(np.int32) for x in (seen, unseen))
    return names, links, hidden


def build(size: int, links: np.ndarray, hidden: np.ndarray, alpha: Any, form: Form) -> Network:
    """The Poisson form lists only links and hidden pairs; the Bernoulli form lists all."""
    pairs = np.concatenate([links, hidden]).T
    status = np.repeat(np.array([LINKED, HIDDEN], np.int32), [len(links), len(hidden)])
    if form.link == "bernoulli":
        if size > MOST_BERNOULLI_NODES:
            raise ValueError(
                f'link="bernoulli" visits every pair, so it takes at most {MOST_BERNOULLI_NODES} '
                f'nodes, and there are {size}. Use link="poisson".'
            )
        table = np.full((size, size), ABSENT, np.int32)
        table[tuple(pairs)] = status
        listed = ~np.eye(size, dtype=bool) if form.directed else ~np.tri(size, dtype=bool)
        pairs, status = np.array(np.nonzero(listed), np.int32), table[listed]
    density = np.asarray(len(links) / (size * (size - 1) * form.sides / 2), alpha.dtype)
    return Network(pairs[0].copy(), pairs[1].copy(), status, alpha, density, form)


def read_edges(
    path: PathLike,
    *,
    columns: tuple[str | int, str | int] | None = None,
    separator: str | None = None,
    header: bool | None = None,
    comments: str | None = None,
    encoding: str | None = None,
) -> np.ndarray:
    """The pairs of ids in a delimited or Matrix Market file, plain or gzipped, as (rows, 2).

    Every option is detected; where the file is ambiguous, an error names the one to pass.

    Args:
        columns: The names or places (from 0) of the source and the target. By default, the
            columns with usual names such as `source`, or else the first two.
        separator: `" "` stands for any run of spaces and tabs. A comma, semicolon, tab, bar,
            spaces and `::` are detected, with CSV quoting.
        header: Whether the first row names the columns. A title, repeated headers, and row names
            from R or pandas are skipped.
        comments: The characters that start a comment line; by default `#` and `%`.
        encoding: By default Unicode, or else Windows-1252 with a warning.
    """
    matrix, lines = matrix_market.read(path, files.read_lines(path, encoding), mirror=False)
    if matrix is not None:
        return np.stack(matrix.coords, 1).astype(np.int64) + 1
    table = read_table(path, lines, _ROLES, columns, separator, header, comments)
    integers = all(column.integers() for column in table)
    return np.stack([column.ids(integers) for column in table], 1)
