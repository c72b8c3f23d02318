"""A value as plain data that is the same for equal values, in any process that runs the app.

It does not depend on the order of a dict or a set, or on the module that a class is in.
"""

from collections import Counter, OrderedDict, deque
from collections.abc import Iterator
from enum import Enum
from typing import Any, Final

from msgspec import UNSET

from unknot.values import messages
from unknot.values.codec import encode
from unknot.values.context import Refs, Unfit
from unknot.values.detached import Detached
from unknot.values.format import ATOMS, pack
from unknot.values.hints import parts_of
from unknot.values.layouts import Field, Layout, layout_of
from unknot.values.untyped import to_json

_CONTAINERS: Final = (list, dict, set, frozenset, tuple, deque, OrderedDict, Counter, bytearray)
_UNORDERED: Final = (dict, set, frozenset)
_COLLECTIONS: Final = (list, tuple, deque, *_UNORDERED)
_AS_IT_IS: Final = ATOMS - {int}


def outline(value: Any, hint: Any, refs: Refs, *, lean: bool) -> Any:
    """The value must be one that can be encoded, and `hint` is its annotation.

    A `lean` outline leaves out what goes without saying: each field that holds its default, and
    the name of a class if the annotation names no other. So it is the same after a field has been
    added, or a class renamed.
    """
    return _Outliner(refs, lean).of(value, _named_in(hint) if lean and hint is not Any else set())


class _Outliner:
    """Outlines one value. `named` is always the names of the classes in a place's annotation."""

    def __init__(self, refs: Refs, lean: bool) -> None:
        self._refs, self._lean = refs, lean
        self._named: dict[tuple[Layout, str], set[str]] = {}

    def of(self, value: Any, named: set[str]) -> Any:
        cls = type(value)
        if cls in _AS_IT_IS or (cls is int and abs(value) < 2**63):
            return value
        if cls is list or cls is dict:
            return [cls.__name__, self._items(value, named)]
        refs = self._refs
        if (ref := refs.describe(value)) is not None:
            return ["ref", ref[0]]
        name = cls.__name__.partition("[")[0]
        if (layout := layout_of(cls)) is not None:
            return ["" if named == {name} else name, self._fields(layout, value)]
        if isinstance(value, Enum):
            return ["" if named == {name} else name, self.of(value.value, set())]
        if isinstance(value, int):  # it may be too large for msgpack
            return [name, hex(value)]
        if isinstance(value, _COLLECTIONS):
            return [name, self._items(value, named)]
        try:
            return [name, to_json(encode(value, refs))]
        except Unfit:  # it is in a message, which is written with its dump
            return [name, to_json(encode(messages.dump(value, refs), refs))]

    def _items(self, value: Any, named: set[str]) -> list[Any]:
        of = self.of
        if isinstance(value, dict):
            items = [["tuple", [of(key, named), of(item, named)]] for key, item in value.items()]
        elif not _AS_IT_IS.issuperset(map(type, items := list(value))):
            items = [of(item, named) for item in items]
        if isinstance(value, _UNORDERED) and not isinstance(value, OrderedDict):
            items.sort(key=pack)
        return items

    def _fields(self, layout: Layout, value: Any) -> list[list[Any]]:
        held, pairs = layout.take_apart(value), []
        if layout.tag is not None:
            del held[layout.tag[0]]  # it is the class's name again
        declared = layout.fields if self._lean else {}
        given = getattr(value, "model_fields_set", held) if declared else held
        for key in sorted(held):
            item, field = held[key], declared.get(key)
            if item is UNSET or (
                field and (_is_default(item, field) or (field.factory and key not in given))
            ):
                continue
            if type(item) not in _AS_IT_IS:
                if (named := self._named.get((layout, key))) is None:
                    named = _named_in(_hint(layout, key)) if self._lean else set()
                    self._named[layout, key] = named
                item = self.of(item, named)
            pairs.append([key, item])
        return pairs


def _is_default(value: Any, field: Field) -> bool:
    """False if that cannot be told without calling a factory, which might count or read a clock."""
    if field.factory is None:
        return type(value) is type(field.default) and (value == field.default) is True
    if type(value) is not field.factory:
        return False
    if (layout := layout_of(type(value))) is None:
        return type(value) in _CONTAINERS and not value
    held = layout.take_apart(value)
    return all(_is_default(held[key], own) for key, own in layout.fields.items() if key in held)


def has_varying_default(value: object) -> bool:
    """Whether it holds a record with a default that may come out differently each time."""
    factories = (field.factory for it in set(_layouts_in(value)) for field in it.fields.values())
    return any(
        not (isinstance(each, type) and (layout_of(each) or issubclass(each, Detached)))
        for each in factories
        if each is not None and each not in _CONTAINERS
    )


def _layouts_in(value: Any) -> Iterator[Layout]:
    if type(value) not in ATOMS and (layout := layout_of(type(value))) is not None:
        yield layout
        value = layout.take_apart(value)
    if isinstance(value, _CONTAINERS):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _layouts_in(item)


def _hint(layout: Layout, key: str) -> Any:
    try:
        return layout.hint(layout.fields[key].name, {})
    except Exception:  # an extra field, or an annotation that only the receiver can resolve
        return Any


def _named_in(hint: Any) -> set[str]:
    classes = (part for part in parts_of(hint) if isinstance(part, type))
    return {
        cls.__name__.partition("[")[0] for cls in classes if issubclass(cls, Enum) or layout_of(cls)
    }
