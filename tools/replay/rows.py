"""A CSV or JSON file as rows of text, with their line numbers."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from unknot.replay.layout import MAX_NAME_LENGTH, Layout
from unknot.replay.objects import Objects
from unknot.replay.trace import BadTrace

Row = dict[str, str]
"""Cells by the name of their column."""

MAX_ROW_CHARACTERS = 1_000_000
MAX_COLUMNS = 1000
HEADER_WITHIN_LINES = 30

_SEPARATORS = ",;\t|"
_JSON = re.compile(r"\s*(\{|\[[\s\[]*([{\]]|$))")
_OBJECT = re.compile(r'\{"\w')
_VALUE = re.compile(r"^\W*+\d[\d\W]*+$|\d:\d\d")  # a number or a time, which names no column
_ROWS_SAMPLED = 20


class BadRow(BadTrace):
    """One row that cannot be read, which may be skipped."""

    def __init__(self, path: Path, line: int, cause: object) -> None:
        super().__init__(f"{path}, line {line}: {cause}")


class Rows:
    """Yields each row, or what is wrong with it. What spoils the rest of the file is raised.

    The layout's names find a header below a title, and a list of tasks inside an object.
    """

    def __init__(self, path: Path, layout: Layout) -> None:
        self._path, self._layout = path, layout
        self.separator: str | None = None
        """Known from the first row on. None for JSON."""

    def __iter__(self) -> Iterator[tuple[int, Row | ValueError]]:
        try:
            with self._path.open(encoding="utf-8-sig", newline="") as file:
                lines = itertools.dropwhile(lambda line: line[1].isspace(), self._lines(file))
                head = list(itertools.islice(lines, HEADER_WITHIN_LINES))
                if self._is_json([text for _, text in head]):
                    yield from self._json_rows(head[0][0], itertools.chain(head, lines))
                elif head:
                    above, self.separator = self._find_header([text for _, text in head])
                    yield from self._csv_rows(itertools.chain(head[above:], lines), self.separator)
        except OSError as error:
            raise BadTrace(f"cannot read {self._path}: {error.strerror}") from None

    def _lines(self, file: TextIO) -> Iterator[tuple[int, str]]:
        line = 1
        try:
            while text := file.readline(MAX_ROW_CHARACTERS + 1):
                yield line, text
                line += text.endswith(("\n", "\r"))  # a longer line comes in pieces
        except UnicodeDecodeError as error:
            line += error.object.count(b"\n", 0, error.start)  # decoding runs a block ahead
            cause = "it is not UTF-8 text: save the file as uncompressed CSV UTF-8 or JSON"
            raise BadRow(self._path, line, cause) from None

    def _check_width(self, line: int, columns: int) -> None:
        if columns > MAX_COLUMNS:
            raise BadRow(self._path, line, f"there are over {MAX_COLUMNS:,} columns: drop some")

    def _json_rows(
        self, first_line: int, lines: Iterable[tuple[int, str]]
    ) -> Iterator[tuple[int, Row | ValueError]]:
        objects = Objects((text for _, text in lines), first_line)
        try:
            for line, found in objects:
                for row in [found] if isinstance(found, ValueError) else self._rows_in(found):
                    if isinstance(row, dict):
                        self._check_width(line, len(row))
                    yield line, row
        except BadTrace:
            raise
        except (ValueError, RecursionError) as error:
            raise BadRow(self._path, objects.line, error) from None

    def _rows_in(self, record: dict[str, Any]) -> list[Row]:
        """The object itself or, if it wraps tasks as an API's answer does, its likeliest list."""
        fields = dict(_fields(record, ""))
        lists = [value for value in fields.values() if isinstance(value, list)]
        if lists and not self._layout.is_task(names := list(fields)):
            inner = max(map(self._rows_of_list, lists), key=self._likelihood)
            own_score = self._layout.score(names)
            if inner and (not own_score or self._likelihood(inner)[0] > own_score):
                return inner
        return [{name: _text(value) for name, value in fields.items()}] if fields else []

    def _rows_of_list(self, values: list[Any]) -> list[Row]:
        return [row for each in values if isinstance(each, dict) for row in self._rows_in(each)]

    def _likelihood(self, rows: list[Row]) -> tuple[int, int]:
        scores = (self._layout.score(list(row)) for row in rows[:_ROWS_SAMPLED])
        return max(scores, default=0), len(rows)

    def _is_json(self, head: list[str]) -> bool:
        """A log may begin with text, or with the end of a line that was cut."""
        texts = [text for text in head if not _is_remark(text)]
        if not texts or _JSON.match(texts[0]):
            return bool(texts)
        above, separator = self._find_header(head)
        has_objects = _OBJECT.search(texts[0]) or any(text.startswith("{") for text in texts)
        return bool(has_objects) and not self._layout.score(head[above].split(separator))

    def _find_header(self, head: list[str]) -> tuple[int, str]:
        """Its place and separator: the first with the best score or, if none scores, the widest."""

        def merit(choice: tuple[int, str]) -> tuple[int, int]:
            cells = head[choice[0]].split(choice[1], MAX_COLUMNS)
            score = self._layout.score(cells) if len(cells) > 1 else 0
            return score, 0 if score else sum(1 for cell in cells if cell.strip())

        return max(itertools.product(range(len(head)), _SEPARATORS), key=merit)

    def _csv_rows(
        self, lines: Iterable[tuple[int, str]], separator: str
    ) -> Iterator[tuple[int, Row | ValueError]]:
        records = self._records(lines, separator)
        line, names = next(records, (0, []))
        if isinstance(names, ValueError):
            raise BadRow(self._path, line, names)
        self._check_width(line, len(names))
        if not self._layout.is_task(names) and any(map(_VALUE.search, names)):
            cause = f"it has no header, but values such as {separator.join(names)[:60]!r}"
            raise BadTrace(f"{self._path}: {cause}. Add a first line that names the columns")
        if len(names) == 1 and not self._layout.score(names):
            raise BadRow(self._path, line, "it is neither JSON nor CSV, or it has no header")
        for name, times in Counter(filter(None, names)).items():
            if times > 1:
                raise BadRow(self._path, line, f"two columns are called {name[:60]!r}: rename one")
        for line, cells in records:
            if isinstance(cells, ValueError):
                yield line, cells
                continue
            if any(cells[len(names) :]):
                cause = f"it has {len(cells)} cells and the header has {len(names)}"
                yield line, ValueError(f"{cause}: quote any value that holds {separator!r}")
                continue
            is_comment = _is_remark(cells[0]) and not any(cells[1:])
            if not is_comment and cells != names:  # files joined end to end repeat their header
                yield line, dict(itertools.zip_longest(names, cells[: len(names)], fillvalue=""))

    def _records(
        self, lines: Iterable[tuple[int, str]], separator: str
    ) -> Iterator[tuple[int, list[str] | ValueError]]:
        """Each that is not empty, with the line that it starts on: a quoted cell can span lines."""
        start = last = length = 0

        def texts() -> Iterator[str]:
            nonlocal start, last, length
            for line, text in lines:
                start, last, length = start if length else line, line, length + len(text)
                if length > MAX_ROW_CHARACTERS:
                    cause = f"the row is over {MAX_ROW_CHARACTERS:,} characters: give one task"
                    raise BadRow(self._path, start, f"{cause} a line, and drop long columns")
                yield text

        reader = csv.reader(texts(), delimiter=separator, skipinitialspace=True, strict=True)
        while True:
            length = 0
            try:
                cells = [cell.strip() for cell in next(reader)]
            except StopIteration:
                return
            except csv.Error as error:
                if last > start:  # an open quote has swallowed rows, which cannot be counted
                    raise BadRow(self._path, start, f"{error}: check its quotes") from None
                yield start, ValueError(f"{error}: check its quotes")
            else:
                if any(cells):
                    yield start, cells


def _is_remark(text: str) -> bool:
    return text.isspace() or text.lstrip().startswith(("#", "//", "```"))


def _fields(record: dict[str, Any], above: str) -> Iterator[tuple[str, object]]:
    """A nested field is named by its path, as in `usage.prompt_tokens`."""
    for name, value in record.items():
        if isinstance(value, dict) and len(above) + len(name) < MAX_NAME_LENGTH:
            yield from _fields(value, f"{above}{name}.")
        else:
            yield above + name, value


def _text(value: object) -> str:
    return "" if value is None else str(value).strip()
