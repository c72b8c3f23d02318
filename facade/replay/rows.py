"""A CSV or JSON Lines file as rows of text, with their line numbers."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

import msgspec

from unknot.replay.trace import BadTrace

Row = dict[str, str]
"""Cells by the name of their column."""

MAX_ROW_CHARACTERS = 1_000_000
MAX_COLUMNS = 1000
HEADER_WITHIN_LINES = 30

_SEPARATORS = ",;\t|"
_LIST = re.compile(r"\s*\[\s*(\{|$)")
_OBJECT = msgspec.json.Decoder(dict[str, Any])


class BadRow(BadTrace):
    def __init__(self, path: Path, line: int, cause: object) -> None:
        super().__init__(f"{path}, line {line}: {cause}")


class Rows:
    """`score` says how much a line's cells look like the header, which may stand below a title."""

    def __init__(self, path: Path, score: Callable[[list[str]], int]) -> None:
        self._path, self._score = path, score
        self.separator: str | None = None
        """Known from the first row on. None for JSON Lines."""

    def __iter__(self) -> Iterator[tuple[int, Row]]:
        try:
            with self._path.open(encoding="utf-8-sig", newline="") as file:
                lines = itertools.dropwhile(lambda line: line[1].isspace(), self._lines(file))
                head = list(itertools.islice(lines, HEADER_WITHIN_LINES))
                line, opening = next((at for at in head if not _is_remark(at[1])), (0, ""))
                if opening.lstrip().startswith("{"):
                    yield from self._json_rows(itertools.chain(head, lines))
                elif _LIST.match(opening):
                    raise BadRow(self._path, line, "give one JSON object a line, not a list")
                elif head:
                    above, self.separator = self._find_header([text for _, text in head])
                    yield from self._csv_rows(itertools.chain(head[above:], lines), self.separator)
        except OSError as error:
            raise BadTrace(f"cannot read {self._path}: {error.strerror}") from None

    def _lines(self, file: TextIO) -> Iterator[tuple[int, str]]:
        line = 1
        try:
            while text := file.readline(MAX_ROW_CHARACTERS + 1):
                self._check_length(line, len(text))
                yield line, text
                line += 1
        except UnicodeDecodeError as error:
            line += error.object.count(b"\n", 0, error.start)  # decoding runs a block ahead
            cause = "it is not UTF-8 text: save the file as uncompressed CSV UTF-8 or JSON Lines"
            raise BadRow(self._path, line, cause) from None

    def _check_length(self, line: int, characters: int) -> None:
        if characters > MAX_ROW_CHARACTERS:
            cause = f"the row is over {MAX_ROW_CHARACTERS:,} characters: give one task a line"
            raise BadRow(self._path, line, f"{cause}, and drop long columns")

    def _check_width(self, line: int, columns: int) -> None:
        if columns > MAX_COLUMNS:
            raise BadRow(self._path, line, f"there are over {MAX_COLUMNS:,} columns: drop some")

    def _json_rows(self, lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, Row]]:
        for line, text in lines:
            if _is_remark(text):
                continue
            try:
                row = dict(_fields(_OBJECT.decode(text)))
            except (msgspec.DecodeError, RecursionError) as error:
                raise BadRow(self._path, line, f"{error}: give one JSON object a line") from None
            self._check_width(line, len(row))
            if row:
                yield line, row

    def _find_header(self, head: list[str]) -> tuple[int, str]:
        """Its place and separator: the first with the best score or, if none scores, the widest."""

        def merit(choice: tuple[int, str]) -> tuple[int, int]:
            cells = head[choice[0]].split(choice[1], MAX_COLUMNS)
            score = self._score(cells) if len(cells) > 1 else 0
            return score, 0 if score else sum(1 for cell in cells if cell.strip())

        return max(itertools.product(range(len(head)), _SEPARATORS), key=merit)

    def _csv_rows(
        self, lines: Iterable[tuple[int, str]], separator: str
    ) -> Iterator[tuple[int, Row]]:
        records = self._records(lines, separator)
        line, names = next(records, (0, []))
        self._check_width(line, len(names))
        for name, times in Counter(filter(None, names)).items():
            if times > 1:
                raise BadRow(self._path, line, f"two columns are called {name[:60]!r}: rename one")
        for line, cells in records:
            if any(cells[len(names) :]):
                cause = f"it has {len(cells)} cells and the header has {len(names)}"
                raise BadRow(self._path, line, f"{cause}: quote any value that holds {separator!r}")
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


def _fields(record: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """One level of nesting is opened, as in `usage.prompt_tokens`."""
    for name, value in record.items():
        if isinstance(value, dict) and len(name) < 100:
            yield from ((f"{name}.{inner}", _text(cell)) for inner, cell in value.items())
        else:
            yield name, _text(value)


def _text(value: object) -> str:
    return "" if value is None else str(value).strip()
