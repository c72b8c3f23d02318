"""Reading a JSON Schema: following its references, and asking it about a value."""

import base64
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

Json = Any
Schema = dict[str, Any]

BASE64: Schema = {"type": "string", "contentEncoding": "base64"}

_MAX_SCHEMA_NODES = 20_000
_MAX_SCHEMA_DEPTH = 100
_SCALARS = ("string", "integer", "number", "boolean", "null")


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
    return _holds(schema, _is_bytes)


def holds_secret(schema: Json) -> bool:
    return _holds(schema, lambda each: each.get("writeOnly") is True)


def with_bytes(value: Json, schemas: Iterable[Schema | bool | None], definitions: Schema) -> Any:
    """The value, with base64 decoded wherever the schemas allow no other kind of string."""
    options = alternatives(schemas, definitions)
    if isinstance(value, str):
        strings = [each for each in options if each.get("type", "string") == "string"]
        if not strings or not all(map(_is_bytes, strings)):
            return value
        try:
            return base64.b64decode(value, altchars="-_", validate=True)
        except ValueError:
            raise ValueError("bytes must be sent as base64") from None
    inside = {key: with_bytes(each, its, definitions) for key, each, its in members(value, options)}
    if isinstance(value, list):
        return list(inside.values())
    return inside if isinstance(value, dict) else value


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
            name = reference.rpartition("/")[2]
            return {"title": name, "description": f"another {name}", **node}
        return {**expand(target, (*within, reference), depth + 1), **node}

    root = {key: schema[key] for key in schema if key not in ("$defs", "definitions")}
    return dict(expand(root, ("#",), 0))


def _pointed_at(schema: Any, reference: str) -> Any:
    """None if it leads nowhere, or to another document."""
    document, *steps = reference.split("/")
    for step in steps:
        key = step.replace("~1", "/").replace("~0", "~")
        schema = schema.get(key) if isinstance(schema, dict) else None
    return schema if document == "#" else None


def _holds(schema: Json, is_wanted: Callable[[Schema], bool]) -> bool:
    if isinstance(schema, dict):
        return is_wanted(schema) or _holds(list(schema.values()), is_wanted)
    return isinstance(schema, list) and any(_holds(each, is_wanted) for each in schema)


def _is_bytes(schema: Schema) -> bool:
    """A type with a format, such as pydantic's `Base64Bytes`, does its own decoding."""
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
