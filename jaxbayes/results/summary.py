"""The table of posterior summaries, for a terminal, a notebook or a program."""

import html
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from jaxbayes.results import diagnostics
from jaxbayes.results.problems import printable

_SHOWN = 60  # rows printed before the middle of a table is left out
_FORMULA = "=", "+", "-", "@"  # A spreadsheet runs a cell that starts with one of these.


class Summary(Mapping[str, dict[str, float]]):
    """A row for each scalar: `summary["beta[0]"]["mean"]`. It prints as a table."""

    def __init__(self, names: Sequence[str], table: Mapping[str, np.ndarray]) -> None:
        self._rows: dict[str, int] = {}
        for row, name in enumerate(names):
            while name in self._rows:  # An element of "b" beside a parameter called "b[0]".
                name += "'"
            self._rows[name] = row
        self._table = dict(table)

    def __getitem__(self, name: str) -> dict[str, float]:
        return {column: float(values[self._rows[name]]) for column, values in self._table.items()}

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def to_pandas(self) -> object:
        """The whole table as a pandas data frame.

        A name that a spreadsheet would run as a formula gets a leading apostrophe.
        """
        import pandas

        names = ["'" * n.lstrip().startswith(_FORMULA) + printable(n) for n in self._rows]
        return pandas.DataFrame(self._table, index=names)

    def _cells(self) -> list[list[str]]:
        names = list(self._rows)
        rows = [["", *self._table]]
        for name in names if len(names) <= _SHOWN else names[: _SHOWN - 10] + names[-10:]:
            row = self[name]
            rows.append([printable(name), *(_format(column, row) for column in row)])
        if len(names) > _SHOWN:
            rows.insert(-10, [f"({len(names) - _SHOWN} more)", *[""] * len(self._table)])
        return rows

    def __repr__(self) -> str:
        rows = self._cells()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join(
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
            for row in rows
        )

    def _repr_html_(self) -> str:
        header, *rows = [[html.escape(cell) for cell in row] for row in self._cells()]
        lines = ["<tr>" + "".join(f"<th>{cell}</th>" for cell in header) + "</tr>"]
        for name, *cells in rows:
            lines.append(f"<tr><th>{name}</th>{''.join(f'<td>{c}</td>' for c in cells)}</tr>")
        # The classes keep notebooks from reading a pair of dollar signs as mathematics.
        return f'<table class="tex2jax_ignore mathjax_ignore">{"".join(lines)}</table>'


def _format(column: str, row: Mapping[str, float]) -> str:
    value, spread = row[column], row.get("sd", 0.0)
    if np.isnan(value) and spread == 0 and "mean" in row:  # A constant has no diagnostics.
        return ""
    if column.startswith("ess"):
        return f"{value:.0f}"
    if column == "rhat":
        return f"{value:.3f}"
    if not 1e-6 < spread < 1e9 or abs(value) >= 1e12:
        return f"{value:.4g}"
    return f"{value:.{max(0, 2 - int(np.floor(np.log10(spread))))}f}"  # three digits of the sd


def summarise(
    names: Sequence[str],
    values: Sequence[np.ndarray],
    convergence: diagnostics.Convergence | None,
    weights: np.ndarray | None,
    interval: float,
    superchains: int | None = None,
) -> Summary:
    """Moments and quantiles, with diagnostics for chains or the ESS of normalised `weights`.

    Each of `values` has shape (chains, draws, scalars), and there is a name for every scalar.
    """
    levels = [round((1 - interval) / 2, 12), 0.5, round((1 + interval) / 2, 12)]
    headings = "mean", "sd", f"q{100 * levels[0]:.10g}", "median", f"q{100 * levels[2]:.10g}"
    blocks = [block for part in values for block in diagnostics.blocks(part) if block.size]
    with np.errstate(all="ignore"):
        moments = np.concatenate([_moments(block, weights, levels) for block in blocks], 1)
        table = dict(zip(headings, moments, strict=True))
        if convergence is not None:
            ess = np.concatenate([diagnostics.ess_mean(block, superchains) for block in blocks])
            table["mcse"] = table["sd"] / np.sqrt(ess)
            table |= {c: getattr(convergence, c) for c in ("ess_bulk", "ess_tail", "rhat")}
        elif weights is not None:
            table["ess"] = np.full(len(names), 1 / np.sum(weights**2))
    return Summary(names, table)


def _moments(block: np.ndarray, weights: np.ndarray | None, levels: list[float]) -> np.ndarray:
    values = block.reshape(-1, block.shape[-1]).astype(np.float64)
    if weights is None:
        spread = (values - values[0]).std(0, ddof=min(1, len(values) - 1))
        return np.vstack([values.mean(0), spread, np.quantile(values, levels, 0)])
    values, weights = values[weights.ravel() > 0], weights[weights > 0]
    mean = weights @ values
    quantiles = np.quantile(values, levels, 0, weights=weights, method="inverted_cdf")
    return np.vstack([mean, np.sqrt(weights @ (values - mean) ** 2), quantiles])
