"""A value as plain data that is the same for equal values, in any process that runs the app.

It does not depend on the order of a dict or a set, or on the module that a class is in.
"""

from collections import Counter, OrderedDict, deque
from collections.abc import Iterator
from enum import Enum
from typing import Any, Final

from msgspec import UNSET, msgpack

from unknot.values import messages
from unknot.values.codec import encode
from unknot.values.context import Refs, Unfit
from unknot.values.detached import Detached
from unknot.values.format import ATOMS
from unknot.values.hints import parts_of
from unknot.values.layouts import Field, Layout, layout_of
from unknot.values.untyped import to_json

_CONTAINERS: Final = (list, dict, set, frozenset, tuple, deque, OrderedDict, Counter, bytearray)


def outline(value: Any, hint: Any, refs: Refs, *, lean: bool) -> Any:
    """The value must be one that can be encoded, and `hint` is its annotation.

    A `lean` outline leaves out what goes without saying: each field that holds its default, and
    the name of a class if the annotation names no other. So it is the same after a field has been
    added, or a class renamed.
    """
    cls = type(value)
    if cls in (type(None), bool, float, str, bytes) or (cls is int and abs(value) < 2**63):
        return value
    if (ref := refs.describe(value)) is not None:
        return ["ref", ref[0]]
    name = cls.__name__.partition("[")[0]
    if (layout := layout_of(cls)) is not None or isinstance(value, Enum):
        name = "" if lean and _named_in(hint) == {name} else name
    if layout is not None:
        fields = _fields(layout, value, lean)
        pairs = ((key, _hint(layout, key)) for key in sorted(fields))
        return [name, [[key, outline(fields[key], it, refs, lean=lean)] for key, it in pairs]]
    if isinstance(value, Enum):
        return [name, outline(value.value, Any, refs, lean=lean)]
    if isinstance(value, int):  # it may be too large for msgpack
        return [name, hex(value)]
    if not isinstance(value, list | tuple | deque | dict | set | frozenset):
        try:
            return [name, to_json(encode(value, refs))]
        except Unfit:  # it is in a message, which is written with its dump
            return [name, to_json(encode(messages.dump(value, refs), refs))]
    held = value.items() if isinstance(value, dict) else value
    items = [outline(item, hint, refs, lean=lean) for item in held]
    if isinstance(value, dict | set | frozenset) and not isinstance(value, OrderedDict):
        items.sort(key=msgpack.encode)
    return [name, items]


def _fields(layout: Layout, value: Any, lean: bool) -> dict[str, Any]:
    fields = {key: item for key, item in layout.take_apart(value).items() if item is not UNSET}
    if layout.tag is not None:
        del fields[layout.tag[0]]  # it is the class's name again
    for key, field in layout.fields.items() if lean else ():
        is_given = key in getattr(value, "model_fields_set", fields)
        if key in fields and (_is_default(fields[key], field) or (field.factory and not is_given)):
            del fields[key]
    return fields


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
