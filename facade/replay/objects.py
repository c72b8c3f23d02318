"""JSON objects out of a text of any length: one a line, indented one after another, or an array."""

import json
import re
from collections.abc import Iterator
from typing import Any

_BETWEEN = re.compile(r"(?:[\s,]+|(?:#|//|```).*)*+")
_AS_TEXT = json.JSONDecoder(parse_int=str, parse_float=str)


class Objects:
    """Yields each object, or what is wrong in its place, with the line on which it starts.

    It holds a window of the text, which reaches past any object of up to `limit` characters.
    """

    def __init__(self, pieces: Iterator[str], line: int, limit: int) -> None:
        self._pieces, self.line, self._limit = pieces, line, limit
        self._text, self._at = "", 0

    def __iter__(self) -> Iterator[tuple[int, dict[str, Any] | ValueError]]:
        in_array = False
        while self._fill():
            between = _BETWEEN.match(self._text, self._at)
            if between is not None and between.end() > self._at:
                self._move_to(between.end())
            elif self._text[self._at] == "[]"[in_array]:
                in_array = not in_array
                self._move_to(self._at + 1)
            else:
                yield self.line, self._take()
        if in_array:
            yield self.line, ValueError("the file ends before the ] of its array, so is cut short")

    def _take(self) -> dict[str, Any] | ValueError:
        text, start = self._text, self._at
        try:
            value, end = _AS_TEXT.raw_decode(text, start)
        except RecursionError:
            cause = "the object is nested too deeply"
        except json.JSONDecodeError as error:
            cause = self._explain(error)
        else:
            self._move_to(end)
            if end - start > self._limit:
                return ValueError(self._too_long())
            return value if isinstance(value, dict) else ValueError("it is not a JSON object")
        # The next object is taken to start on a later line, and no further in than this one.
        indent = start - text.rfind("\n", 0, start) - 1
        following = re.compile(rf"\n[ \t]{{0,{indent}}}(?=\{{)|\n(?=\])").search(text, start)
        if following is None and len(text) - start > self._limit:
            raise ValueError(cause)  # with no way to find the next object, nothing can be counted
        self._move_to(following.end() if following else len(text))
        return ValueError(cause)

    def _explain(self, error: json.JSONDecodeError) -> str:
        if error.pos >= len(self._text.rstrip()) or error.msg.startswith("Unterminated"):
            if len(self._text) - self._at > self._limit:
                return self._too_long()
            return "the file ends inside this object, so is cut short"
        line = self.line + self._text.count("\n", self._at, error.pos)
        problem = error.msg.removesuffix(" at")
        return f"it is not valid JSON ({problem} at line {line}, column {error.colno})"

    def _too_long(self) -> str:
        return f"the object is over {self._limit:,} characters: give each task an object of its own"

    def _move_to(self, place: int) -> None:
        self.line += self._text.count("\n", self._at, place)
        self._at = place

    def _fill(self) -> bool:
        if len(self._text) - self._at <= self._limit:
            pieces, size = [], 0
            while size <= 2 * self._limit and (piece := next(self._pieces, "")):
                pieces.append(piece)
                size += len(piece)
            if pieces:
                self._text, self._at = self._text[self._at :] + "".join(pieces), 0
        return self._at < len(self._text)
