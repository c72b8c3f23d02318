"""A CSV or JSON file as rows of text, with their line numbers."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from unknot.replay.layout import MAX_NAME_LENGTH
from unknot.replay.objects import Objects
from unknot.replay.trace import BadTrace

Row = dict[str, str]
"""Cells by the name of their column."""

MAX_ROW_CHARACTERS = 1_000_000
MAX_COLUMNS = 1000
HEADER_WITHIN_LINES = 30

_SEPARATORS = ",;\t|"
_JSON = re.compile(r"\s*(\{|\[\s*([{\]]|$))")


class BadRow(BadTrace):
    def __init__(self, path: Path, line: int, cause: object) -> None:
        super().__init__(f"{path}, line {line}: {cause}")


class Rows:
    """Yields each row, or what is wrong with it. What spoils the rest of the file is raised.

    `score` says how much some names look like a task's columns. It finds a header below a title.
    """

    def __init__(self, path: Path, score: Callable[[list[str]], int]) -> None:
        self._path, self._score = path, score
        self.separator: str | None = None
        """Known from the first row on. None for JSON."""

    def __iter__(self) -> Iterator[tuple[int, Row | ValueError]]:
        try:
            with self._path.open(encoding="utf-8-sig", newline="") as file:
                lines = itertools.dropwhile(lambda line: line[1].isspace(), self._lines(file))
                head = list(itertools.islice(lines, HEADER_WITHIN_LINES))
                if _JSON.match(next((text for _, text in head if not _is_remark(text)), "")):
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

    def _check_length(self, line: int, characters: int) -> None:
        if characters > MAX_ROW_CHARACTERS:
            cause = f"the row is over {MAX_ROW_CHARACTERS:,} characters: give one task a line"
            raise BadRow(self._path, line, f"{cause}, and drop long columns")

    def _check_width(self, line: int, columns: int) -> None:
        if columns > MAX_COLUMNS:
            raise BadRow(self._path, line, f"there are over {MAX_COLUMNS:,} columns: drop some")

    def _json_rows(
        self, first_line: int, lines: Iterable[tuple[int, str]]
    ) -> Iterator[tuple[int, Row | ValueError]]:
        objects = Objects((text for _, text in lines), first_line, MAX_ROW_CHARACTERS)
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

    def _rows_in(self, record: dict[str, Any]) -> Iterator[Row]:
        """The object itself or, if it only wraps lists of tasks as an API's answer does, those."""
        fields = dict(_fields(record, ""))
        lists = [value for value in fields.values() if isinstance(value, list)]
        inner = [each for values in lists for each in values if isinstance(each, dict)]
        if inner and self._score(list(fields)) < 2:
            for each in inner:
                yield from self._rows_in(each)
        elif fields:
            yield {name: _text(value) for name, value in fields.items()}

    def _find_header(self, head: list[str]) -> tuple[int, str]:
        """Its place and separator: the first with the best score or, if none scores, the widest."""

        def merit(choice: tuple[int, str]) -> tuple[int, int]:
            cells = head[choice[0]].split(choice[1], MAX_COLUMNS)
            score = self._score(cells) if len(cells) > 1 else 0
            return score, 0 if score else sum(1 for cell in cells if cell.strip())

        return max(itertools.product(range(len(head)), _SEPARATORS), key=merit)

    def _csv_rows(
        self, lines: Iterable[tuple[int, str]], separator: str
    ) -> Iterator[tuple[int, Row | ValueError]]:
        records = self._records(lines, separator)
        line, names = next(records, (0, []))
        self._check_width(line, len(names))
        for name, times in Counter(filter(None, names)).items():
            if times > 1:
                raise BadRow(self._path, line, f"two columns are called {name[:60]!r}: rename one")
        for line, cells in records:
            if any(cells[len(names) :]):
                cause = f"it has {len(cells)} cells and the header has {len(names)}"
                yield line, ValueError(f"{cause}: quote any value that holds {separator!r}")
                continue
            is_comment = _is_remark(cells[0]) and not any(cells[1:])
            if not is_comment and cells != names:  # files joined end to end repeat their header
                yield line, dict(itertools.zip_longest(names, cells[: len(names)], fillvalue=""))

    def _records(
        self, lines: Iterable[tuple[int, str]], separator: str
    ) -> Iterator[tuple[int, list[str]]]:
        """Each that is not empty, with the line that it starts on: a quoted cell can span lines."""
        start = length = 0

        def texts() -> Iterator[str]:
            nonlocal start, length
            for line, text in lines:
                start, length = start if length else line, length + len(text)
                self._check_length(start, length)
                yield text

        try:
            for raw in csv.reader(texts(), delimiter=separator, skipinitialspace=True, strict=True):
                cells = [cell.strip() for cell in raw]
                if any(cells):
                    yield start, cells
                length = 0
        except csv.Error as error:
            raise BadRow(self._path, start, f"{error}: check its quotes") from None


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
