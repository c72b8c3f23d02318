"""Encoded values read with none of the app's classes: for people and for tools."""

import base64
import math
from collections import deque
from datetime import date, datetime, time, timedelta
from typing import Any, Final

from msgspec import Raw, msgpack, to_builtins

from unknot.values.context import NoRefs, Place, Reading, Refs, Unfit, attempt
from unknot.values.expected import ANYTHING, Expected
from unknot.values.format import TOO_DEEP, is_exact, open_document, short_name
from unknot.values.reader import Reader, Unset

_MAX_JSON_BITS: Final = 14_000
"""Python refuses to print an integer of over 4,300 digits."""


class Fields(dict[str, Any]):
    """A record as plain data. It knows the name of its class."""

    lineage: tuple[str, ...]

    def __hash__(self) -> int:  # type: ignore[override]
        """The record may have been a key, or a member of a set."""
        return hash(self.lineage)


class PlainReader(Reader):
    """A reader that makes none of the app's classes: a record is a dict."""

    def instance(
        self, number: int, content: Any, unset: Unset, expected: Expected, at: Place, depth: int
    ) -> Any:
        if type(content) is not dict:
            return self.node(content, ANYTHING, at, depth + 1)
        fields = Fields(self.fields(content, ANYTHING, at, depth))
        fields.lineage = self._document.classes[number]
        return fields

    def detached(self, handle: list[Any], expected: Expected, at: Place) -> Any:
        return {"$log": handle}


class _NamingReader(PlainReader):
    """Reads an enum's member as `Paid(1)`, so that it differs from another's with that value."""

    def instance(self, number: int, *rest: Any, **named: Any) -> Any:
        value = super().instance(number, *rest, **named)
        name = short_name(self._document.classes[number][0])
        return value if isinstance(value, Fields) else f"{name}({value!r})"


def read_untyped(data: bytes, refs: Refs, reader: type[PlainReader] = PlainReader) -> Any:
    try:
        if is_exact(data):
            document = attempt(None, open_document, data)
            return reader(document, Reading(refs, True, {})).read(ANYTHING)
        return attempt(None, msgpack.decode, data)
    except RecursionError:
        raise Unfit(TOO_DEEP) from None


def field_sizes(data: bytes) -> dict[str, int]:
    """The encoded size of each field of the root record. A field that has no name has its index."""
    node = open_document(data).root if is_exact(data) else ["plain", msgpack.decode(data)]
    while type(node) is list and type(node[0]) is int:  # a class, around its content
        node = node[1]
    kind, content = node[:2] if type(node) is list else ("plain", node)
    if "dict" in kind:
        content = dict(zip(map(str, content[::2]), content[1::2], strict=True))
    content = dict(enumerate(content)) if type(content) is list else content
    fields = content.items() if type(content) is dict else ()
    return {str(key): len(msgpack.encode(item)) for key, item in fields}


class _RefsAsText(NoRefs):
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
        if isinstance(value, int) and value.bit_length() > _MAX_JSON_BITS:
            return hex(value)
        finite = isinstance(value, float) and math.isfinite(value)
        return value if finite or isinstance(value, str | int | None) else str(value)

    try:
        return show(read_untyped(data, _RefsAsText()))
    except Unfit:  # two keys of a dict may differ only in their classes
        return show(read_untyped(data, _RefsAsText(), _NamingReader))
