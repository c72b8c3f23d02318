"""A stored value as plain data for a migration to edit, which remembers the classes that it had.

A record is a dict, and an enum's member is its value. Each is of a subclass that carries the stored
class's name, so whatever the migration keeps, wherever it puts it, is written as it was read.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import lru_cache
from typing import Any, Final

from unknot.values.context import Place, Refs
from unknot.values.detached import Detached
from unknot.values.expected import ANYTHING, Expected
from unknot.values.format import short_name
from unknot.values.reader import Unset
from unknot.values.standard import COLLECTION_BY_NAME
from unknot.values.untyped import PlainReader, read_untyped
from unknot.values.writer import Remembered

_TIMES: Final = (date, datetime, time, timedelta)
_COLLECTIONS: Final = (list, tuple, set, frozenset, dict, OrderedDict, Counter)
_COPIED: Final = (str, int, float, bytes, Decimal, *_COLLECTIONS)


def migrated(data: bytes, migrate: Callable[[Any], Any], refs: Refs) -> Any:
    """What `migrate` makes of the value in `data`, for `Codec.from_plain`. Raises `Unfit`."""
    before = read_untyped(data, refs, _Reader)
    names = set(before) if isinstance(before, _Record) else None
    after = migrate(before)
    if names is not None and type(after) is dict and after.keys() >= names:
        after = type(before)(after)  # as in `{**data, "cents": 0}`
        vars(after).update(vars(before))
    return after


class _Record(Remembered, dict[str, Any]):
    is_record = True
    unset: dict[str, Any]
    """The fields that a model was not given, with the values that they had."""

    def content(self) -> tuple[Any, list[str]]:
        fields = {_bare(key): item for key, item in self.items()}
        return fields, [key for key, item in self.unset.items() if self.get(key, self) is item]

    def __hash__(self) -> int:  # type: ignore[override]
        """The record may have been a key, or a member of a set."""
        return id(self)


class _Value(Remembered):
    """Mixed with the class of an enum's value, or of what a subclass or a root model holds."""

    base: Any
    unset: list[str]
    is_apart = False
    """Whether it must differ from an equal key or member beside it."""

    def content(self) -> tuple[Any, list[str]]:
        return _copy(self, self.base), self.unset

    def __hash__(self) -> int:
        is_apart = self.is_apart or self.base.__hash__ is None
        return id(self) if is_apart else self.base.__hash__(self)


class _Box(_Value):
    """Acts as a value whose class cannot be mixed with, such as `None` or `True`."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def content(self) -> tuple[Any, list[str]]:
        return self._value, self.unset

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._value, name)

    def __eq__(self, other: object) -> bool:
        return bool(other == self._value)

    def __hash__(self) -> int:
        return id(self) if self.is_apart else hash(self._value)

    def __bool__(self) -> bool:
        return bool(self._value)

    def __str__(self) -> str:
        return str(self._value)


class _Handle(Detached[Any]):
    """A stored `Detached` collection, which a migration can only keep or move."""

    def __init__(self, handle: list[Any]) -> None:
        self._handle = handle

    def handle(self) -> list[Any]:
        return self._handle


def _bare(value: Any) -> Any:
    return value.content()[0] if isinstance(value, _Value) else value


def _copy(value: Any, cls: Any) -> Any:
    return cls(*value.__reduce_ex__(4)[1]) if isinstance(value, _TIMES) else cls(value)


@lru_cache(maxsize=4096)
def _class_for(lineage: tuple[str, ...], base: type) -> Any:
    """It has the stored class's name, by which a migration can tell equal values apart."""
    bases = (base,) if issubclass(base, Remembered) else (_Value, base)
    body = {"base": base, "lineages": (lineage,), "unset": []}
    return type(short_name(lineage[0]), bases, body)


class _Reader(PlainReader):
    _is_apart = False

    def instance(
        self, number: int, content: Any, unset: Unset, expected: Expected, at: Place, depth: int
    ) -> Any:
        lineage = self._document.classes[number]
        if type(content) is dict:
            record = _class_for(lineage, _Record)(self.fields(content, ANYTHING, at, depth))
            record.unset = {key: record[key] for key in unset if key in record}
            return record
        value = self.node(content, ANYTHING, at, depth + 1)
        if isinstance(value, Remembered):  # a root model of a record, say
            value.lineages = (*value.lineages, lineage)
            return value
        base: Any = type(value)
        if base in (*_COPIED, *_TIMES):
            made = _copy(value, _class_for(lineage, base))
        else:
            made = _class_for(lineage, _Box)(value)
        made.unset, made.is_apart = list(unset), self._is_apart
        return made

    def detached(self, handle: list[Any], expected: Expected, at: Place) -> Any:
        return _Handle(handle)

    def _collection(self, node: list[Any], expected: Expected, at: Place, depth: int) -> Any:
        """Members of two enums may have one value, and both be keys or be in one set."""
        if self._is_apart or not self._has_equal_keys(node, at, depth):
            return super()._collection(node, expected, at, depth)
        self._is_apart = True
        try:
            return super()._collection(node, expected, at, depth)
        finally:
            self._is_apart = False

    def _has_equal_keys(self, node: list[Any], at: Place, depth: int) -> bool:
        cls = COLLECTION_BY_NAME[node[0]].cls
        keys = node[1][::2] if issubclass(cls, dict) else node[1] if cls in (set, frozenset) else []
        return len({self.node(key, ANYTHING, at, depth + 1) for key in keys}) < len(keys)
