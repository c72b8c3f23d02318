"""A foreign tool or skill as a plain async function, whose signature comes from a JSON Schema."""

import base64
import keyword
import re
import sys
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from inspect import Parameter, Signature
from typing import Annotated, Any, Final

import msgspec
from msgspec import Struct

from unknot.actors.api.turns import certain_waits
from unknot.bridges.json_schemas import Json, Schema, inlined
from unknot.bridges.outside.replies import File, Reply
from unknot.bridges.signatures import not_offered
from unknot.bridges.tool_calls import Tool, as_tool, chosen_names

_MAX_NAME: Final = 64
"""The longest name of a tool that the models' APIs take."""
_RESERVED: Final = frozenset(
    {"args", "kwargs", "config", "callbacks", "run_manager", "runtime", "self"}
    | {"copy", "dict", "json", "schema", "construct", "validate"}
)
"""LangChain keeps the first for itself. The others would hide a method of pydantic's models."""


class ForeignTool(Struct, frozen=True):
    """A tool as its party describes it, and what calls it."""

    name: str
    description: str
    schema: Schema
    call: Callable[[dict[str, Json]], Awaitable[Any]]


def as_tools(
    party: str, offered: Iterable[ForeignTool], only: Iterable[str] | None, prefix: str
) -> list[Tool]:
    """The chosen tools of one party, as functions with names that the libraries take."""
    by_name = {each.name: each for each in offered}
    names = chosen_names(only, prefix, by_name, partial(not_offered, party, by_name))
    taken: set[str] = set()
    return [
        _tool(party, by_name[name], _identifier(prefix + name, taken, _MAX_NAME)) for name in names
    ]


def for_model(reply: Reply) -> Any:
    """The reply as a tool's result."""
    if any(isinstance(part, File) for part in reply.parts):
        return _with_files(reply.parts)
    if all(isinstance(part, str) for part in reply.parts):
        return reply.text if reply.text or reply.data is None else reply.data
    return reply.parts[0] if len(reply.parts) == 1 else list(reply.parts)


def _tool(party: str, foreign: ForeignTool, name: str) -> Tool:
    signature, keys = _signature(foreign.schema)

    async def send(given: dict[str, Any]) -> Any:
        # The libraries fill in defaults. Those are left to the other side, which may have none.
        arguments = {
            keys[each]: value
            for each, value in given.items()
            if not _is_same(value, signature.parameters[each].default)
        }
        with certain_waits():
            return await foreign.call(arguments)

    about = foreign.description or f"Call {foreign.name} of {party}."
    return as_tool(name, about, signature, f"{party}.{foreign.name}", send, foreign=True)


def _is_same(value: object, default: object) -> bool:
    return type(value) is type(default) and value == default


def _signature(schema: Schema) -> tuple[Signature, dict[str, str]]:
    """A schema as a signature, and each parameter's key in it, which need be no Python name."""
    schema = inlined(schema)
    properties, required = schema.get("properties"), schema.get("required")
    parameters, keys, taken = [], {}, set(_RESERVED)
    for key, described in properties.items() if isinstance(properties, dict) else ():
        described = described if isinstance(described, dict) else {}
        is_required = isinstance(required, list) and key in required
        name = _identifier(key, taken, sys.maxsize)
        keys[name] = key
        parameters.append(
            Parameter(
                name,
                Parameter.POSITIONAL_OR_KEYWORD,
                default=Parameter.empty if is_required else described.get("default"),
                annotation=Annotated[Any, _Described(described)],
            )
        )
    parameters.sort(key=lambda each: each.default is not Parameter.empty)
    return Signature(parameters), keys


class _Described:
    """Shows a model a schema. The other side does the checking. pydantic finds the hook by name."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema

    def __get_pydantic_json_schema__(self, schema: object, handler: object) -> Schema:
        return dict(self._schema)


def _identifier(name: str, taken: set[str], longest: int) -> str:
    """A Python name like `name` that is not in `taken`, to which it is added."""
    base = re.sub(r"\W", "_", name, flags=re.ASCII).lstrip("_")
    base = (base if base[:1].isalpha() else f"x{base}")[:longest]
    found, number = base, 1
    while found in taken or keyword.iskeyword(found):
        ending = "_" if number == 1 else f"_{number}"
        found, number = base[: longest - len(ending)] + ending, number + 1
    taken.add(found)
    return found


def _with_files(parts: Iterable[Any]) -> list[Any]:
    """The parts, with each file in the form of the library that is calling."""
    run = sys.modules.get("pydantic_ai._run_context")
    if run is not None and run.get_current_run_context() is not None:
        binary = sys.modules["pydantic_ai.messages"].BinaryContent
        return [
            binary(part.data, media_type=part.media_type or "application/octet-stream")
            if isinstance(part, File) and part.data is not None
            else _as_text(part)
            for part in parts
        ]
    return [_as_block(part) for part in parts]


def _as_block(part: Any) -> Json:
    """One of LangChain's standard content blocks, which is also plain JSON."""
    if not isinstance(part, File) or part.data is None:
        return {"type": "text", "text": _as_text(part)}
    return {
        "type": "image" if part.media_type.startswith("image/") else "file",
        "base64": base64.b64encode(part.data).decode(),
        "mime_type": part.media_type,
    }


def _as_text(part: Any) -> str:
    """A part as text. A link is one, or the agent's library would fetch what it leads to."""
    return part if isinstance(part, str) else msgspec.json.encode(part).decode()
