"""Which columns of a recording are its signals, whether it is a file or a data frame."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxcpc.data.delimited import Column, ColumnParser, iso_seconds
from jaxcpc.data.source import Damaged

Role = Literal["signal", "empty", "time", "label", "text"]
DISORDER = "Time goes backwards, and rows are taken in the order given. Sort or split them."
GAPS = (
    "Time jumps by over ten of its usual steps, and rows are taken as evenly spaced. "
    "Split the recording there, or add rows of missing values."
)
STRAY = "A row without a time is used as a reading. If it is a total or a remark, remove it."
_UNIT = r"([ _]?[(\[]?(s|ms|us|µs|ns|secs?|seconds|utc)[)\]]?)?"
_TIME = re.compile(rf"(time|time[ _]?stamp|date|date[ _]?time){_UNIT}", re.IGNORECASE)
_MAYBE_TIME = re.compile(
    rf"(.*time.*|.*elapsed.*|ts?|ms|secs?|seconds|epoch|index|sample|step|frame|row|year|"
    rf"unnamed: 0|){_UNIT}",
    re.IGNORECASE,
)
_LABEL = re.compile(
    r"(labels?|class|activity|is_anomaly|subject|user|person|id)([ _]?id)?", re.IGNORECASE
)


class Layout(NamedTuple):
    """A recording's columns. Those without titles are called "1", "2" and so on."""

    roles: dict[str, Role]
    titled: bool
    faults: dict[str, str]
    incomplete: set[str]
    """The columns that have missing values."""
    rows: int

    def signals(self) -> list[str]:
        return [title for title, role in self.roles.items() if role in ("signal", "empty")]

    def find(self, wanted: Sequence[str], *, missing: bool) -> list[int]:
        """The places of the wanted columns: by title, or in order where there are no titles."""
        if not self.titled and not set(wanted) <= set(self.roles):
            if len(self.signals()) != len(wanted):
                raise Damaged(
                    f"it has {len(self.signals())} signals and no titles, and {len(wanted)} are "
                    "needed"
                )
            wanted = self.signals()
        for title in wanted:
            if title not in self.roles:
                raise Damaged(f"it has no column {title!r}, only {list(self.roles)!s:.200}")
            if self.roles[title] == "text" or title in self.faults:
                raise Damaged(self.faults.get(title, f"its column {title!r} does not hold numbers"))
            if title in self.incomplete and not missing:
                raise Damaged(
                    f'its column {title!r} has missing values, which only preset "base" masks'
                )
        places = {title: place for place, title in enumerate(self.roles)}
        return [places[title] for title in wanted]


def lay_out(columns: list[Column], titled: bool, note: Callable[[str, str], None]) -> Layout:
    """Give each column its role. `note` is told of a time column that is out of order."""
    roles: dict[str, Role] = {}
    faults, incomplete = {}, set()
    rows = max((len(column.values) for column in columns if column.values is not None), default=0)
    numeric = sum(column.values is not None for column in columns)
    for place, column in enumerate(columns):
        title = column.title if titled else str(place + 1)
        role = _role(column._replace(title=title), titled, first=place == 0 and numeric > 1)
        if title in roles or not title:
            if role == "signal" and title:
                raise Damaged(f"two of its columns are called {title!r}; rename one")
            title = f"{title}({place + 1})"
        if role == "time" and column.values is not None and "time" not in roles.values():
            _check_time(title, column.values, note)
            if column.fault and np.isfinite(column.values).any():
                note(STRAY, column.fault.partition(";")[0])
        roles[title] = role
        if column.fault:
            faults[title] = column.fault
        elif column.values is not None and (abs(column.values) > np.finfo(np.float32).max).any():
            faults[title] = f"its column {title!r} holds infinity; leave such cells empty"
        if column.values is not None and np.isnan(column.values).any():
            incomplete.add(title)
    return Layout(roles, titled, faults, incomplete, rows)


def common_signals(layouts: Sequence[Layout]) -> list[str]:
    """The signals of the commonest layout, so that a stray table does not decide."""
    votes = Counter(frozenset(each.roles) for each in layouts)
    chosen = max(layouts, key=lambda each: (votes[frozenset(each.roles)], each.rows))
    alike = [each.roles for each in layouts if each.roles.keys() == chosen.roles.keys()]

    def is_signal(title: str) -> bool:
        roles = Counter(each[title] for each in alike if each[title] != "empty")
        return 2 * roles["signal"] > roles.total()

    return list(filter(is_signal, chosen.roles))


def is_frame(data: Any) -> bool:
    """Whether it is a data frame, of pandas or Polars."""
    return hasattr(data, "columns") and hasattr(data, "to_numpy")


def frame_columns(frame: Any) -> list[Column]:
    if len(set(frame.columns)) < len(frame.columns):
        raise Damaged("two of its columns have the same name; rename one")
    return [_series(str(title), frame[title].to_numpy()) for title in frame.columns]


def _series(title: str, values: np.ndarray) -> Column:
    if values.dtype.kind in "mM":
        ticks = np.where(np.isnat(values), np.nan, values.view(np.int64))
        return Column(title, ticks, dated=True)
    if values.dtype.kind in "iuf":
        return Column(title, values.astype(np.float64))
    # A column of objects may be numbers with a stray word, so read it as a file's is read.
    parser = ColumnParser(title, "row")
    parser.add([str(cell).strip() for cell in values], range(len(values)))
    return parser.column(parser.has_decimal_commas())


def _role(column: Column, titled: bool, *, first: bool) -> Role:
    if column.values is None:
        return "text"
    values = column.values[np.isfinite(column.values)]
    if column.dated or _TIME.fullmatch(column.title):
        return "time"
    if column.fault and not len(values):  # Numbers with units are refused, and not passed over.
        return "signal"
    if not len(values):
        return "empty" if column.title and titled else "text"
    steps = np.diff(values)
    rising = len(steps) > 0 and (steps >= 0).all() and values[-1] > values[0]
    if rising and _MAYBE_TIME.fullmatch(column.title):
        return "time"
    # A first column under any other title must also be evenly spaced.
    if first and len(steps) >= 7 and (steps > 0).all():
        even = np.ptp(steps) <= 0.01 * steps.mean()
        if even or (not titled and len(steps) >= 63):
            return "time"
    return "label" if _LABEL.fullmatch(column.title) and (values % 1 == 0).all() else "signal"


def _check_time(title: str, values: np.ndarray, note: Callable[[str, str], None]) -> None:
    times = values[np.isfinite(values)]
    if ((times > 1e7) & (times < 3e7) & (times % 1 == 0)).all():  # Dates such as 20240131 jump.
        dates = np.array([iso_seconds(f"{time:.0f}") for time in times])
        times = dates if np.isfinite(dates).all() else times
    steps = np.diff(times)
    if (steps < 0).any():
        note(DISORDER, f"{title!r} after {np.argmax(steps < 0) + 1} rows")
    elif steps.any() and steps.max() > 10 * np.median(steps[steps > 0]):
        note(GAPS, f"{title!r} after {steps.argmax() + 1} rows")
