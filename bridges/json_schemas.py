"""JSON Schemas: the one that an annotation has, and what a schema says of a value.

pydantic is optional, so it is imported only for an annotation that names one of its models.
"""

import itertools
import sys
import typing
from collections.abc import Callable, Iterable, Iterator
from dataclasses import is_dataclass
from functools import cache
from typing import Any, Literal

import msgspec

from unknot.values import is_model
from unknot.values.hints import parts_of

Json = Any
Schema = dict[str, Any]

_MAX_SCHEMA_NODES = 20_000
_MAX_SCHEMA_DEPTH = 100
_SCALARS = ("string", "integer", "number", "boolean", "null")


def schema_of(
    annotation: Any,
    mode: Literal["validation", "serialization"],
    definitions: Schema,
    prefix: str = "",
) -> Schema:
    """The schema of an annotation. Raises `TypeError` if JSON cannot carry the type.

    The classes that it refers to are added to `definitions`. `prefix` goes before their names,
    since two classes may be called the same.
    """

    def describe(cls: type) -> Schema:
        if cls is object:
            return {"description": "any value"}
        if not is_model(cls):
            raise TypeError(f"JSON cannot carry a {cls.__name__}")
        return schema_of(cls, mode, definitions, f"{prefix}{cls.__name__}.")

    if is_for_pydantic(annotation):
        from pydantic import TypeAdapter

        schema = TypeAdapter(annotation).json_schema(
            mode=mode, ref_template=f"#/$defs/{prefix}{{model}}", schema_generator=_generator()
        )
        found = schema.pop("$defs", {})
    else:
        (schema,), found = msgspec.json.schema_components(
            [annotation], schema_hook=describe, ref_template=f"#/$defs/{prefix}{{name}}"
        )
    definitions.update({prefix + key: each for key, each in found.items()})
    return schema


def is_for_pydantic(annotation: Any) -> bool:
    """Whether it names a pydantic model, and nothing that pydantic does not understand."""
    return any(map(is_model, parts_of(annotation))) and not needs_msgspec(annotation)


def needs_msgspec(annotation: Any) -> bool:
    """Whether it holds what msgspec understands and pydantic does not."""
    return any(
        isinstance(part, type(msgspec.Struct) | msgspec.Meta)
        or (sys.version_info < (3, 12) and typing.is_typeddict(part))
        for part in parts_of(annotation, is_record)
    )


def is_record(cls: type) -> bool:
    """Whether its fields are read by their annotations. A pydantic model reads its own."""
    return issubclass(cls, msgspec.Struct | tuple | dict) or is_dataclass(cls)


@cache
def _generator() -> Any:
    from pydantic.json_schema import GenerateJsonSchema

    class Generator(GenerateJsonSchema):
        """Has pydantic describe values as msgspec does."""

        # A default that JSON cannot show still applies.
        ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

        def field_title_should_be_set(self, schema: object) -> bool:
            return False

        def bytes_schema(self, schema: object) -> Schema:
            return {"type": "string", "contentEncoding": "base64"}

    return Generator


def alternatives(schemas: Iterable[Schema | bool | None], definitions: Schema) -> list[Schema]:
    """The schemas, with references followed and unions taken apart."""
    found, followed, pending = [], set(), list(schemas)
    while pending:
        schema = pending.pop()
        if not isinstance(schema, dict):
            continue
        if members := schema.get("anyOf") or schema.get("oneOf"):
            pending += members
        elif (reference := schema.get("$ref")) is None:
            found.append(schema)
        elif reference not in followed:
            followed.add(reference)
            pending.append(definitions.get(reference.removeprefix("#/$defs/")))
    return found


def takes_text(schema: Schema, definitions: Schema) -> bool:
    """Whether a string is the value itself, and cannot be JSON for a list or an object."""
    types = [each.get("type") for each in alternatives([schema], definitions)]
    return "string" in types and all(each in _SCALARS for each in types)


def holds_bytes(schema: Json) -> bool:
    return _holds(schema, is_bytes)


def holds_secret(schema: Json) -> bool:
    return _holds(schema, lambda each: each.get("writeOnly") is True)


def members(value: Json, options: list[Schema]) -> Iterator[tuple[int | str, Json, list[Json]]]:
    """Each index or key of a list or object, what is there, and the schemas that it may follow."""
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield index, item, [_item(each, index) for each in options]
    elif isinstance(value, dict):
        options = [each for each in options if _tags_match(each, value)]
        for key, item in value.items():
            yield key, item, [_property(each, key) for each in options]


def inlined(schema: Schema) -> Schema:
    """The schema with no `$ref`, since pydantic refuses one that it did not make.

    A type inside itself is shown by name. So is any once the schema has grown too large, which a
    foreign one could otherwise do exponentially.
    """
    nodes = itertools.count()

    def expand(node: Any, within: tuple[str, ...], depth: int) -> Any:
        is_full = next(nodes) > _MAX_SCHEMA_NODES
        if not isinstance(node, list | dict):
            return node
        if depth > _MAX_SCHEMA_DEPTH:
            return type(node)()
        if isinstance(node, list):
            return [expand(each, within, depth + 1) for each in node]
        node = {key: expand(value, within, depth + 1) for key, value in node.items()}
        if "anyOf" in node or "oneOf" in node:
            node.pop("discriminator", None)  # it maps tags to references
        if not isinstance(node.get("$ref"), str):
            return node
        reference = node.pop("$ref")
        target = _pointed_at(schema, reference)
        if reference in within or is_full or not isinstance(target, dict):
            name = reference.rpartition("/")[2].rpartition(".")[2]
            return {"title": name, "description": f"another {name}", **node}
        return {**expand(target, (*within, reference), depth + 1), **node}

    root = {key: schema[key] for key in schema if key not in ("$defs", "definitions")}
    return dict(expand(root, ("#",), 0))


def _pointed_at(schema: Any, reference: str) -> Any:
    """What a reference leads to. None if it leads nowhere, or to another document."""
    document, *steps = reference.split("/")
    for step in steps:
        key = step.replace("~1", "/").replace("~0", "~")
        schema = schema.get(key) if isinstance(schema, dict) else None
    return schema if document == "#" else None


def _holds(schema: Json, is_wanted: Callable[[Schema], bool]) -> bool:
    if isinstance(schema, dict):
        return is_wanted(schema) or _holds(list(schema.values()), is_wanted)
    return isinstance(schema, list) and any(_holds(each, is_wanted) for each in schema)


def is_bytes(schema: Schema) -> bool:
    """Whether it is base64 for us to decode. A type with a format does its own decoding."""
    return schema.get("contentEncoding") == "base64" and "format" not in schema


def _item(schema: Schema, index: int) -> Json:
    leading = schema.get("prefixItems", ())
    return leading[index] if index < len(leading) else schema.get("items")


def _property(schema: Schema, key: str) -> Json:
    return schema.get("properties", {}).get(key, schema.get("additionalProperties"))


def _tags_match(schema: Schema, value: dict[str, Json]) -> bool:
    return all(
        value[key] in each.get("enum", [each.get("const", value[key])])
        for key, each in schema.get("properties", {}).items()
        if key in value
    )
