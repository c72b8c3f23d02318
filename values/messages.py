"""What the messages of pydantic-ai and LangChain hold under `Any`, such as a tool's result.

An app cannot annotate those places, so no reader may build the app's classes there. The values are
written as the data that the library's own persistence would load. Neither library is imported.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, time
from functools import lru_cache
from operator import is_
from typing import Any, Final

from unknot.values import standard
from unknot.values.context import Refs
from unknot.values.expected import ANYTHING, KEY, Expected
from unknot.values.families import cached_by_class
from unknot.values.format import ATOMS, pack_if_plain
from unknot.values.layouts import layout_of
from unknot.values.records import AppClass, part_of, record_of

_PYDANTIC_AI: Final = "pydantic_ai.messages"
_LANGCHAIN: Final = "langchain_core.messages"


@cached_by_class
def open_fields(cls: type) -> dict[str, Expected]:
    """The fields with `Any` in them, if `cls` is one of a library's messages or parts."""
    is_message = _is_from(cls, _PYDANTIC_AI) or _is_from(cls, _LANGCHAIN)
    if not is_message or (record := record_of(cls)) is None:
        return {}
    return {key: field for key, field in record.fields.items() if _is_open(field, set())}


def _is_from(cls: type, module: str) -> bool:
    return any(base.__module__.startswith(module) for base in cls.__mro__)


def _is_open(expected: Expected, seen: set[Any]) -> bool:
    for part in expected.within(seen):
        record = part.record if isinstance(part, AppClass) and part.is_dict else None
        inside = record.fields.values() if record and record not in seen else ()
        seen.add(record)
        if part is ANYTHING or any(_is_open(field, seen) for field in inside):
            return True
    return False


def as_persisted(message: Any, fields: dict[str, Any], refs: Refs) -> dict[str, Any]:
    """Those of the message's `fields` that a reader could not rebuild whole, as data."""
    cls, changed = type(message), {}
    places = open_fields(cls)
    if extra := getattr(message, "__pydantic_extra__", None):
        places = places | dict.fromkeys(extra, ANYTHING)
    for key, expected in places.items():
        item = fields.get(key)
        if type(item) not in ATOMS and (data := _as_data(item, expected, refs)) is not item:
            changed[key] = data
    if changed and _is_from(cls, _PYDANTIC_AI):
        # It persists JSON, and knows which files to rebuild. What it refuses stays as made above.
        with suppress(Exception):
            adapter = _adapter(tuple[cls])  # type: ignore[valid-type]
            (loaded,) = adapter.validate_json(adapter.dump_json((message,), warnings=False))
            changed = {key: getattr(loaded, key) for key in changed}
    return changed


def _as_data(value: Any, expected: Expected, refs: Refs) -> Any:
    """`value` itself if it needs no change, and otherwise as in LangChain's `messages_to_dict`."""
    cls = type(value)
    if cls in ATOMS or (cls in (list, dict) and (not value or pack_if_plain(value) is not None)):
        return value
    if cls not in standard.COLLECTION_BY_CLASS:
        return value if _is_kept(value, expected, refs) else dump(value, refs)
    if not isinstance(value, dict):
        items = [_as_data(item, part_of(expected, i), refs) for i, item in enumerate(value)]
        if all(map(is_, items, value)):
            return value
        return tuple(items) if cls is tuple else items
    keys = [_as_data(key, part_of(expected, KEY), refs) for key in value]
    items = [_as_data(item, part_of(expected, (key,)), refs) for key, item in value.items()]
    is_same = all(map(is_, [*keys, *items], [*value, *value.values()]))
    if is_same and not (isinstance(value, defaultdict) and standard.loses_factory(value)):
        return value
    # A record that was a key is a dict by now, and JSON too makes text of such a key.
    keys = [str(key) if isinstance(key, dict | list) else key for key in keys]
    return dict(zip(keys, items, strict=True))


def _is_kept(value: Any, expected: Expected, refs: Refs) -> bool:
    if type(value) in standard.SCALAR_BY_CLASS:
        return not (isinstance(value, datetime | time) and standard.loses_zone(value))
    is_named = any(isinstance(each, AppClass) and each.holds(value) for each in expected.options)
    # To dump an iterator would use it up, so it is left for the writer to refuse.
    return is_named or isinstance(value, Iterator) or refs.describe(value) is not None


def dump(value: Any, refs: Refs) -> Any:
    """A value that has no form as data is returned, for the writer to refuse by its place."""
    for mode in ("python", "json"):
        with suppress(ValueError, TypeError):
            dumped = _adapter(Any).dump_python(value, mode=mode, warnings=False)
            if type(dumped) is not type(value):
                return _as_data(dumped, ANYTHING, refs)
    if isinstance(value, Exception):  # in a validation error's `ctx`, which pydantic shows as text
        return str(value)
    layout = layout_of(type(value))  # pydantic knows no Struct or attrs class
    if layout is None or layout.validates:  # a model's fields may hold what its dump would hide
        return value
    return _as_data(layout.take_apart(value), ANYTHING, refs)


@lru_cache(maxsize=256)
def _adapter(annotation: Any) -> Any:
    from pydantic import ConfigDict, TypeAdapter

    config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")
    return TypeAdapter(annotation, config=config)
