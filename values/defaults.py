"""What a record's fields hold when they are not given.

No factory of the app's is ever called here, since it might count or read a clock.
"""

import dataclasses
from collections import Counter, OrderedDict, deque
from collections.abc import Iterable, Iterator
from typing import Any, Final, NamedTuple

from msgspec import Struct

from unknot.values import models
from unknot.values.detached import Detached
from unknot.values.families import cached_by_class
from unknot.values.format import ATOMS
from unknot.values.layouts import layout_of

_CONTAINERS: Final = (list, dict, set, frozenset, tuple, deque, OrderedDict, Counter, bytearray)


class Default(NamedTuple):
    value: object
    factory: object


@cached_by_class
def defaults_of(cls: Any) -> dict[str, Default]:
    """By the keys of the class's layout. `cls` is a record's class."""
    given: Iterable[tuple[str, Any]]
    if models.is_model(cls):
        given = cls.model_fields.items()
    elif dataclasses.is_dataclass(cls):
        declared = {each.name: each for each in dataclasses.fields(cls)}
        given = getattr(cls, "__pydantic_fields__", declared).items()
    else:
        if issubclass(cls, Struct):
            keys = reversed(cls.__struct_encode_fields__)
            given = zip(keys, reversed(cls.__struct_defaults__), strict=False)
        elif issubclass(cls, tuple):
            given = vars(cls).get("_field_defaults", {}).items()
        else:
            given = ((each.name, each.default) for each in cls.__attrs_attrs__)
        return {key: Default(each, getattr(each, "factory", None)) for key, each in given}
    return {
        key: Default(each.default, each.default_factory if callable(each.default_factory) else None)
        for key, each in given
    }


def is_default(value: Any, default: Default) -> bool:
    """False if that cannot be told."""
    if default.factory is None:
        return type(value) is type(default.value) and (value == default.value) is True
    if type(value) is not default.factory:
        return False
    if (layout := layout_of(type(value))) is None:
        return type(value) in _CONTAINERS and not value
    own = defaults_of(type(value))
    return all(
        is_default(item, own[key]) for key, item in layout.take_apart(value).items() if key in own
    )


def has_varying_default(value: object) -> bool:
    """Whether it holds a record with a default that may come out differently each time."""
    return any(
        each.factory is not None
        and each.factory not in _CONTAINERS
        and not (
            isinstance(each.factory, type)
            and (layout_of(each.factory) or issubclass(each.factory, Detached))
        )
        for cls in set(_record_classes(value))
        for each in defaults_of(cls).values()
    )


def _record_classes(value: Any) -> Iterator[type]:
    if (cls := type(value)) in ATOMS:
        return
    if (layout := layout_of(cls)) is not None:
        yield cls
        value = layout.take_apart(value)
    if isinstance(value, _CONTAINERS):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _record_classes(item)
