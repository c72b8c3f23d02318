"""JSON objects out of a text of any length: one a line, indented one after another, or an array."""

import json
import re
from collections.abc import Iterator
from typing import Any

MAX_OBJECT_CHARACTERS = 32_000_000
"""One object may wrap all the tasks, as an export of traces does."""

_LOOK_AHEAD = 1_000_000
_LONGEST_TOKEN = len("-Infinity")
_BETWEEN = re.compile(r"(?:[\s,]+|(?:#|//|```).*)*+")
_OPENS_ARRAY = re.compile(r"\[[\s\[\]{]")
_TEXT = re.compile(r".*")
_AS_TEXT = json.JSONDecoder(parse_int=str, parse_float=str)


class Objects:
    """Yields each object, or what is wrong in its place, with the line on which it starts.

    It holds a window of the text, which grows only for an object that does not fit in it.
    """

    def __init__(self, pieces: Iterator[str], line: int) -> None:
        self._pieces, self.line = pieces, line
        self._text, self._at = "", 0

    def __iter__(self) -> Iterator[tuple[int, dict[str, Any] | ValueError]]:
        open_arrays = 0
        while self._ahead() > _LOOK_AHEAD or self._read_more() or self._ahead():
            text, at = self._text, self._at
            if (between := _BETWEEN.match(text, at)) and between.end() > at:
                self._move_to(between.end())
            elif _OPENS_ARRAY.match(text, at) or (open_arrays and text[at] == "]"):
                open_arrays += 1 if text[at] == "[" else -1
                self._move_to(at + 1)
            elif text[at] == "{" or open_arrays:
                yield self.line, self._take()
            elif rest := _TEXT.match(text, at):
                yield self.line, ValueError(f"it is not a JSON object, but starts {rest[0][:20]!r}")
                self._move_to(rest.end())
        if open_arrays:
            yield self.line, ValueError("the file ends before the ] of its array, so is cut short")

    def _take(self) -> dict[str, Any] | ValueError:
        try:
            value = self._decode()
        except RecursionError:
            cause = "the object is nested too deeply"
        except json.JSONDecodeError as error:
            cause = self._explain(error)
        else:
            return value if isinstance(value, dict) else ValueError("it is not a JSON object")
        # The next object is taken to start on a later line, and no further in than this one.
        text, start = self._text, self._at
        indent = start - text.rfind("\n", 0, start) - 1
        following = re.compile(rf"\n[ \t]{{0,{indent}}}(?=\{{)|\n(?=\])").search(text, start)
        if following is None and self._ahead() > _LOOK_AHEAD:
            raise ValueError(cause)  # with no way to find the next object, nothing can be counted
        self._move_to(following.end() if following else len(text))
        return ValueError(cause)

    def _decode(self) -> object:
        while True:
            try:
                value, end = _AS_TEXT.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                near_the_end = error.pos >= len(self._text) - _LONGEST_TOKEN
                if not (near_the_end or error.msg.startswith("Unterminated")):
                    raise
                if self._ahead() > MAX_OBJECT_CHARACTERS:
                    raise ValueError(
                        f"the object is over {MAX_OBJECT_CHARACTERS:,} characters: "
                        "give each task an object of its own"
                    ) from None
                if not self._read_more():
                    raise
            else:
                self._move_to(end)
                return value

    def _explain(self, error: json.JSONDecodeError) -> str:
        if error.pos >= len(self._text.rstrip()) or error.msg.startswith("Unterminated"):
            return "the file ends inside this object, so is cut short"
        line = self.line + self._text.count("\n", self._at, error.pos)
        problem = error.msg.removesuffix(" at")
        return f"it is not valid JSON ({problem} at line {line}, column {error.colno})"

    def _ahead(self) -> int:
        return len(self._text) - self._at

    def _move_to(self, place: int) -> None:
        self.line += self._text.count("\n", self._at, place)
        self._at = place

    def _read_more(self) -> bool:
        """At least doubles the window. False at the end of the file."""
        pieces, wanted = [], max(self._ahead(), 2 * _LOOK_AHEAD)
        while wanted > 0 and (piece := next(self._pieces, "")):
            pieces.append(piece)
            wanted -= len(piece)
        if pieces:
            self._text, self._at = self._text[self._at :] + "".join(pieces), 0
        return bool(pieces)
