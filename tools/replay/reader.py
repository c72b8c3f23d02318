"""Reads the rows of trace files into a `Trace`."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from unicodedata import normalize

from unknot.replay.layout import MAX_NAME_LENGTH, NEEDED, UNIT_OPTIONS, Layout, plain
from unknot.replay.rows import BadRow, Row, Rows
from unknot.replay.trace import (
    MAX_NAMES,
    MAX_SECONDS,
    BadTrace,
    RecordedTrace,
    Skipped,
    Trace,
    token_cost,
)
from unknot.replay.values import Clock, Mark, Numbers
from unknot.replay.where import Where

_NO_VALUE = frozenset(["", "-", "na", "n/a", "#n/a", "nan", "null", "none", "\\n"])
_NOT_TEXT = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_SPREADSHEET_DAYS = (36_526, 73_051)  # the years 2000 to 2099


def read(paths: Sequence[Path], layout: Layout) -> RecordedTrace:
    """The tasks in these files.

    Where no column names a task's proposer or method, its file does.
    """
    trace, files, in_tokens, skipped = Trace(), [], {}, Skipped()
    names = [_Names("proposer", trace.proposers), _Names("method", trace.methods)]
    for path, name in zip(paths, _file_names(paths), strict=True):
        first = len(trace)
        tasks = _read_file(path, name, layout, trace, names, skipped)
        tasks.check_whole_file(trace.arrival[first:])
        files.append(range(first, len(trace)))
        in_tokens[tasks.in_tokens] = path
    if len(in_tokens) > 1:
        raise BadTrace(
            f"{in_tokens[True]} has tokens and {in_tokens[False]} has durations: "
            "replay files of one kind together"
        )
    return RecordedTrace(trace, files, True in in_tokens, skipped)


def _read_file(
    path: Path, name: str, layout: Layout, trace: Trace, names: list["_Names"], skipped: Skipped
) -> "_Tasks":
    rows, before = Rows(path, layout), len(trace)
    proposers, methods = names
    tasks = where = first_bad = None
    for line, row in rows:
        try:
            if isinstance(row, ValueError):
                raise row
            if where is None:
                layout = layout.for_tool(row)
                where = Where(layout.where)
            if where.keeps(row):
                tasks = tasks or _Tasks(path, layout, rows.separator, row)
                numbers = tasks.read(line, row)
                proposer = proposers.index(tasks.name("proposer") or name)
                trace.add(*numbers, proposer, methods.index(tasks.name("method") or name))
        except BadTrace as error:  # no fault of this row alone, so it is never skipped
            raise BadRow(path, line, error) from None
        except ValueError as error:
            if tasks is None and rows.separator is not None and error is not row:
                raise BadTrace(f"{path}: {error}") from None  # the header is at fault
            if not layout.skip_bad_rows:
                ways = "--skip-bad-rows" if tasks else "--where FIELD=VALUE or --skip-bad-rows"
                raise BadRow(path, line, f"{error}. To leave out such rows, give {ways}") from None
            first_bad = first_bad or BadRow(path, line, error)
            skipped.count += 1
            skipped.first = skipped.first or str(first_bad)
    if tasks is not None and len(trace) > before:
        return tasks
    if first_bad is not None:
        raise BadTrace(f"{first_bad}. No row is left when the bad ones are skipped")
    if where is not None:
        raise BadTrace(f"{path}: {where.explain_none()}")
    raise BadTrace(f"{path} holds no tasks: it needs a header and rows, or JSON objects")


def _file_names(paths: Sequence[Path]) -> list[str]:
    for place, path in enumerate(paths):
        if path in paths[:place]:
            raise BadTrace(f"{path} is given twice: name each file once")
    stems = [path.stem.casefold() for path in paths]
    names = [path.stem if stems.count(path.stem.casefold()) == 1 else str(path) for path in paths]
    return [_NOT_TEXT.sub("?", name)[-MAX_NAME_LENGTH:] for name in names]


class _Names:
    """Numbers the proposers, or the methods. Letter case makes no new one."""

    def __init__(self, role: str, names: list[str]) -> None:
        self._role, self._names = role, names
        self._known: dict[str, int] = {}

    def index(self, name: str) -> int:
        if len(name) > MAX_NAME_LENGTH or _NOT_TEXT.search(name):
            raise ValueError(
                f"the {self._role} {name[:60]!r} must be at most {MAX_NAME_LENGTH} characters, "
                "with no control codes"
            )
        if (key := normalize("NFKC", name).casefold()) not in self._known:
            if len(self._names) >= MAX_NAMES:
                raise BadTrace(
                    f"there are more than {MAX_NAMES} {self._role}s: "
                    f"group them, or give --{self._role}-column ''"
                )
            self._known[key] = len(self._names)
            self._names.append(name)
        return self._known[key]


class _Tasks:
    """Reads one file's rows as tasks."""

    def __init__(self, path: Path, layout: Layout, separator: str | None, first: Row) -> None:
        self._path, self._layout = path, layout
        # Files have semicolons where the comma is the decimal mark, so there a dot is in doubt.
        self._usual_mark: Mark | None = None if separator == ";" else "."
        self._numbers: dict[str, Numbers] = {}
        self._doubted_at: dict[str, int] = {}
        self._line, self._row = 0, first
        self._find_columns()
        self._has_end = "end" in self._names
        self.in_tokens = not (self._has_end or "duration" in self._names) or (
            layout.columns.keys().isdisjoint(("duration", "end"))
            and bool(layout.columns.get("input") or layout.columns.get("output"))
        )
        self._check_columns(all_known=separator is not None)
        if self._has_end:  # so that a later row with tokens is still timed by its end
            self._layout = replace(layout, columns=layout.columns | {"end": self._names["end"]})
        self._unfilled = {role for role, name in layout.columns.items() if name} - set(self._names)
        self._clock = Clock(layout.time_format)

    def _find_columns(self) -> None:
        self._keys = set(self._row)
        self._names: dict[str, str] = {}
        self._units: dict[str, float | None] = {}
        for role, names in self._layout.candidates(self._row).items():
            if len(names) > 1:
                alike = plain(names[0]) == plain(names[1])
                fix = "rename one" if alike else f"choose with --{role}-column"
                raise ValueError(f"{names[0]!r} or {names[1]!r} could be the {role}: {fix}")
            self._names[role], self._units[role] = names[0], self._layout.unit(role, names[0])
            self._numbers.setdefault(role, Numbers(self._layout.decimal, self._usual_mark))

    def _check_columns(self, *, all_known: bool) -> None:
        has = "Its columns are " + ", ".join(map(repr, filter(None, self._row)))[:300]
        for role, name in self._layout.columns.items():
            if name and (all_known or role in NEEDED) and role not in self._names:
                raise ValueError(f"there is no column {name!r} for --{role}-column. {has}")
        if "time" not in self._names:
            raise ValueError(f"there is no arrival time: name it with --time-column. {has}")
        if self.in_tokens and not {"input", "output"} <= self._names.keys():
            raise ValueError(
                "there is no service time: name it with --duration-column or --end-column, "
                f"or name tokens with --input-column and --output-column. {has}"
            )

    def read(self, line: int, row: Row) -> tuple[float, float, float, float]:
        """Its arrival, service time, size and deadline."""
        self._line, self._row = line, row
        if row.keys() != self._keys:  # in JSON, fields come and go
            self._find_columns()
            self._unfilled -= self._names.keys()
        arrival = self._moment("time")
        size = deadline = math.nan
        if self.in_tokens or self._has("input"):
            size = self._value("input", Numbers.count)
        if self.in_tokens:
            service = token_cost(size, self._value("output", Numbers.count))
        elif self._has_end:
            service = self._time_until_end(arrival)
        else:
            service = self._seconds("duration")
        if self._has("size"):
            size = self._value("size", Numbers.number)
        if self._has("deadline") and not (deadline := self._seconds("deadline")):
            raise ValueError("the deadline is 0: give the time allowed, or leave it empty")
        return arrival, service, size, deadline

    def name(self, role: str) -> str:
        return " ".join(self._cell(role).split())

    def check_whole_file(self, arrivals: Sequence[float]) -> None:
        for role, line in self._doubted_at.items():
            if doubt := self._numbers[role].doubt:
                whole = doubt[:-4] + doubt[-3:]
                cause = f"the {role} {doubt!r} may be {whole} or a fraction"
                raise BadRow(self._path, line, f"{cause}: give the decimal mark with --decimal")
        if role := min(self._unfilled, default=""):
            name = self._layout.columns[role]
            raise BadTrace(f"{self._path}: no line has a field {name!r} for --{role}-column")
        if unitless := [role for role, numbers in self._numbers.items() if numbers.all_whole]:
            names = " and ".join(repr(self._names.get(role, role)) for role in unitless)
            options = " and ".join(sorted({f"--{UNIT_OPTIONS[role]}-unit" for role in unitless}))
            raise BadTrace(
                f"{self._path}: the whole numbers in {names} have no unit, so are ambiguous: "
                f"give {options}, such as s or ms, or end a column's name with its unit, as in _ms"
            )
        first, last = min(arrivals), max(arrivals)
        in_days = _SPREADSHEET_DAYS[0] <= first < last <= _SPREADSHEET_DAYS[1] and last - first < 60
        if in_days and not self._units.get("time") and self._layout.time_format is None:
            raise BadTrace(
                f"{self._path}: times such as {first:.5f} may be a spreadsheet's days: "
                "give --time-unit d, or --time-unit s"
            )

    def _moment(self, role: str) -> float:
        unit = self._units.get(role) or self._units.get("time")
        return self._value(role, partial(self._clock.seconds, unit=unit))

    def _time_until_end(self, start: float) -> float:
        end = self._moment("end")
        if not 0 <= end - start <= MAX_SECONDS:
            when = "before" if end < start else f"over {MAX_SECONDS / 86_400:g} days after"
            raise ValueError(f"{self._names['end']!r} is {when} {self._names['time']!r}")
        return round(end - start, 6)  # as a float, a date is exact only to the microsecond

    def _seconds(self, role: str) -> float:
        seconds = self._value(role, partial(Numbers.seconds, unit=self._units.get(role)))
        if seconds > MAX_SECONDS:
            raise ValueError(
                f"the {role} is over {MAX_SECONDS / 86_400:g} days: "
                "give a length of time, and its unit with --duration-unit"
            )
        return round(seconds, 12)  # so that 473 ms is 0.473 s to the last bit

    def _cell(self, role: str) -> str:
        return self._row[self._names[role]] if role in self._names else ""

    def _has(self, role: str) -> bool:
        return role in self._names and self._cell(role).lower() not in _NO_VALUE

    def _value(self, role: str, parse: Callable[[Numbers, str], float]) -> float:
        if not (text := self._cell(role)):
            name = self._names.get(role, role)
            raise ValueError(f"{name!r} is empty: fill it in, or remove the row")
        numbers = self._numbers[role]
        try:
            if len(text) > MAX_NAME_LENGTH:
                raise ValueError(f"is over {MAX_NAME_LENGTH} characters long")
            value = parse(numbers, normalize("NFKC", text))
        except ValueError as error:
            raise type(error)(f"{text[:60]!r} in {self._names[role]!r} {error}") from None
        if numbers.doubt:
            self._doubted_at.setdefault(role, self._line)
        return value
