"""Values as the parts of an A2A message, and back. Protobuf holds every number as a float."""

from collections.abc import Callable, Iterable
from typing import Any

from a2a.helpers import new_data_part, new_text_part
from a2a.types import Part
from google.protobuf.json_format import MessageToDict  # type: ignore[import-untyped]

from unknot.bridges.json_schemas import Json
from unknot.bridges.outside.replies import File, Reply

MAX_DEPTH = 30
"""Protobuf reads 100 levels of messages, and a level of JSON takes up to three."""
MAX_EXACT = 2**53 - 1


def part_from(value: Json | File) -> Part:
    if isinstance(value, File):
        return Part(raw=value.data, url=value.url, media_type=value.media_type, filename=value.name)
    return new_text_part(value) if isinstance(value, str) else new_data_part(_unrounded(value))


def value_of(part: Part) -> Json | File:
    match part.WhichOneof("content"):
        case "data":
            return with_integers(MessageToDict(part.data))
        case "raw":
            return File(data=part.raw, media_type=part.media_type, name=part.filename)
        case "url":
            return File(url=part.url, media_type=part.media_type, name=part.filename)
    return part.text


def reply_from(artifacts: Iterable[Iterable[Part]], task_id: str, context_id: str) -> Reply:
    """The artifacts as a reply. The text parts of one artifact are the chunks of one text."""
    values, texts, data = [], [], None
    for artifact in map(list, artifacts):
        texts.append("".join(part.text for part in artifact))
        for part in artifact:
            values.append(value_of(part))
            data = values[-1] if part.HasField("data") else data
    text = "\n".join(filter(None, texts))
    return Reply(text=text, data=data, parts=tuple(values), task_id=task_id, context_id=context_id)


def with_integers(value: Json) -> Json:
    """The value with its whole floats as integers, but for those that may have been rounded."""
    return _changed(value, float, lambda n: int(n) if n.is_integer() and abs(n) <= MAX_EXACT else n)


def _unrounded(value: Json) -> Json:
    """The value with strings for integers that a float would round, as in protobuf's own JSON."""
    return _changed(value, int, lambda n: str(n) if abs(n) > MAX_EXACT else n)


def _changed(value: Json, cls: type, change: Callable[[Any], Json]) -> Json:
    if isinstance(value, dict):
        return {key: _changed(each, cls, change) for key, each in value.items()}
    if isinstance(value, list):
        return [_changed(each, cls, change) for each in value]
    return change(value) if isinstance(value, cls) else value
