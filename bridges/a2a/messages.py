"""From a message's parts to a call, and from replies and errors to parts."""

from collections.abc import Iterable
from typing import Any

import msgspec
from a2a.helpers import get_data_parts, get_text_parts, new_data_part, new_text_part
from a2a.types import Message, Part
from google.protobuf.json_format import MessageToDict  # type: ignore[import-untyped]

from unknot.bridges.a2a.parts import MAX_DEPTH, MAX_EXACT, part_from, with_integers
from unknot.bridges.json_schemas import Json, alternatives, members
from unknot.bridges.json_values import measure
from unknot.bridges.outside.failures import details_of, explain
from unknot.bridges.outside.gateway import Gateway
from unknot.bridges.outside.skills import Arguments, Skill
from unknot.core.errors import InvalidCall

RESULT = "result"
"""The id of the artifact that holds a reply."""

_SIGNAL_FORM = '{"signal": name, "value": ...}'
_FORM = '{"skill": name, "arguments": {...}}'


class _Choice(msgspec.Struct, forbid_unknown_fields=True):
    """The data part that chooses a handler."""

    skill: str
    arguments: dict[str, Any] = {}


def text_skill(gateway: Gateway, name: str | None) -> Skill | None:
    """The skill that takes plain text: the one named, or else the only one that can."""
    able = {key: skill for key, skill in gateway.skills.items() if skill.text_parameter()}
    if name is None:
        return next(iter(able.values())) if len(able) == 1 else None
    if name not in able:
        raise ValueError(
            f"text={name!r} must name a handler that can be called with one str; "
            f"those of {gateway.address} are: {', '.join(able) or 'none'}"
        )
    return able[name]


def read_call(
    message: Message, gateway: Gateway, for_text: Skill | None
) -> tuple[Skill, Arguments]:
    data, texts = get_data_parts(message.parts), get_text_parts(message.parts)
    advice = f"send one data part {_FORM}; the skills are: {', '.join(gateway.skills)}"
    if len(data) > 1 or len(data) + len(texts) < len(message.parts):
        raise InvalidCall(f"{gateway.address} takes one call a message: {advice}")
    if not data:
        if for_text is None:
            raise InvalidCall(f"{gateway.address} has no one skill for plain text: {advice}")
        text = {str(for_text.text_parameter()): "\n".join(texts)}
        return for_text, for_text.read(text, unquote=False)
    try:
        choice = msgspec.convert(with_integers(data[0]), _Choice)
    except msgspec.ValidationError as error:
        raise InvalidCall(f"the data part was refused ({str(error)[:200]}): {advice}") from None
    skill = gateway.skill(choice.skill)
    _refuse_rounded(skill, choice.arguments)
    return skill, skill.read(choice.arguments)


def read_signal(message: Message, awaited: list[str]) -> tuple[str, Json]:
    """The name and value of the signal that a message to a run's task stands for."""
    data, texts = get_data_parts(message.parts), get_text_parts(message.parts)
    if len(data) > 1 or len(data) + len(texts) < len(message.parts):
        raise InvalidCall("a task takes one answer a message: send text, or one data part")
    value = with_integers(data[0]) if data else "\n".join(texts)
    match value:
        case {"signal": str(name), "value": named} if name and len(value) == 2:
            return name, named
    if len(awaited) != 1:
        now = f"waits for {', '.join(awaited)}" if awaited else "is not waiting for input"
        raise InvalidCall(f"the task {now}: name a signal in a data part {_SIGNAL_FORM}")
    return awaited[0], value


def _refuse_rounded(skill: Skill, arguments: dict[str, Json]) -> None:
    """Refuse an integer that A2A may have rounded. pydantic would take any whole float for one."""

    def is_rounded(value: Json, schemas: Iterable[Json]) -> bool:
        options = alternatives(schemas, skill.input_schema.get("$defs", {}))
        if isinstance(value, float):
            types = [each.get("type") for each in options]
            return abs(value) > MAX_EXACT and "integer" in types and "number" not in types
        return any(is_rounded(each, inner) for _, each, inner in members(value, options))

    if is_rounded(arguments, [skill.input_schema]):
        raise InvalidCall(
            f"an argument of {skill.label} holds an integer from 2**53 up, which A2A rounds: "
            "send it as a string"
        )


def metadata_of(request: dict[str, Json], message: Message) -> Json:
    return with_integers(request | MessageToDict(message.metadata))


def reply_part(skill: Skill, reply: bytes) -> Part:
    value = msgspec.json.decode(reply)
    depth, _ = measure(value)
    if depth > MAX_DEPTH:
        raise InvalidCall(
            f"the reply of {skill.label} is nested more than {MAX_DEPTH} levels deep, "
            "which A2A cannot carry",
            started=True,
        )
    return part_from(value)


def error_parts(error: Exception) -> list[Part]:
    return [new_text_part(explain(error)), new_data_part(details_of(error))]
