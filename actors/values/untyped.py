"""Encoded values read with none of the app's classes: for migrations, and for people."""

import base64
import math
from collections import deque
from datetime import date, datetime, time, timedelta
from functools import partial
from typing import Any

from msgspec import Raw, msgpack, to_builtins

from unknot.actors.values.context import NO_REFS, Place, Reading, Refs, Unfit, attempt
from unknot.actors.values.expected import ANYTHING, Expected
from unknot.actors.values.format import TOO_DEEP, Document, is_exact, open_document, short_name
from unknot.actors.values.legacy import read_extension
from unknot.actors.values.reader import Reader
from unknot.actors.values.writer import Fields


class _PlainReader(Reader):
    def __init__(self, document: Document, refs: Refs) -> None:
        super().__init__(document, Reading(refs))
        self._classes = document.classes

    def instance(
        self, number: int, content: Any, unset: list[str], expected: Expected, at: Place, depth: int
    ) -> Any:
        if type(content) is not dict:
            return self.node(content, ANYTHING, at, depth + 1)
        fields = Fields(self.fields(content, lambda key: None, at, depth))
        fields.lineage, fields.unset = self._classes[number], unset
        return fields


def _read(data: bytes, refs: Refs) -> Any:
    try:
        if is_exact(data):
            return _PlainReader(attempt(None, open_document, data), refs).read(ANYTHING)
        return attempt(None, msgpack.Decoder(ext_hook=partial(read_extension, refs)).decode, data)
    except RecursionError:
        raise Unfit(TOO_DEEP) from None


def to_plain(data: bytes, refs: Refs = NO_REFS) -> Any:
    """The value with each record as a dict, and each enum as its value. Raises `Unfit`.

    Dates, sets and the other standard types stay as they are. The dict of a nested record
    remembers its class, so `Codec.from_plain` gives the same subclass or member of a union.
    """
    value = _read(data, refs)
    return dict(value) if type(value) is Fields else value


class _RefsAsText:
    def describe(self, value: object, /) -> None:
        return None

    def is_actor_type(self, cls: type, /) -> bool:
        return False

    def make(self, address: str, streams: list[str], cls: type | None, /) -> Any:
        return address


def to_json(data: bytes, *, classes: bool = False) -> Any:
    """The value as data that `json.dumps` takes. Raises `Unfit`.

    Bytes are shown in base64, and a ref as its address. With `classes`, each record has its
    class's name under "$class".
    """

    def show(value: Any) -> Any:
        if isinstance(value, dict):
            named = classes and isinstance(value, Fields)
            head = {"$class": short_name(value.lineage[0])} if named else {}  # type: ignore[attr-defined]
            return head | {str(show(key)): show(item) for key, item in value.items()}
        if isinstance(value, set | frozenset):
            return sorted(map(show, value), key=str)
        if isinstance(value, list | tuple | deque):
            return [show(item) for item in value]
        if isinstance(value, bytes | bytearray | memoryview | Raw):
            return base64.b64encode(value).decode()
        if isinstance(value, datetime | date | time):
            return value.isoformat()
        if isinstance(value, timedelta):
            return to_builtins(value)
        finite = isinstance(value, float) and math.isfinite(value)
        return value if finite or isinstance(value, str | int | None) else str(value)

    return show(_read(data, _RefsAsText()))
