"""An annotation as JSON sees it: its schema, and the way from and to JSON values."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, Literal, get_args, get_origin

import msgspec
from pydantic import BaseModel, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_jsonable_python

from unknot.bridges.outside.schemas import BASE64, Json, Schema, holds_bytes
from unknot.core.errors import InvalidCall

Mode = Literal["validation", "serialization"]


class _Generator(GenerateJsonSchema):
    """Has pydantic describe values as msgspec does."""

    # A default that JSON cannot show still applies.
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def field_title_should_be_set(self, schema: object) -> bool:
        return False

    def bytes_schema(self, schema: object) -> Schema:
        return dict(BASE64)


def pydantic_schema(annotation: Any, name: str, mode: Mode, definitions: Schema) -> Schema:
    """Adds to `definitions`, under `name`, since two classes may be called the same."""
    schema = TypeAdapter(annotation).json_schema(
        mode=mode, ref_template=f"#/$defs/{name}.{{model}}", schema_generator=_Generator
    )
    definitions.update({f"{name}.{key}": each for key, each in schema.pop("$defs", {}).items()})
    return schema


def msgspec_schema(annotation: Any, name: str, mode: Mode, definitions: Schema) -> Schema:
    """Like `pydantic_schema`. Raises `TypeError` if JSON cannot carry the type."""

    def describe(cls: type) -> Schema:
        if cls is object:
            return {"description": "any value"}
        if not names_model(cls):
            raise TypeError(f"JSON cannot carry a {cls.__name__}")
        return pydantic_schema(cls, f"{name}.{cls.__name__}", mode, definitions)

    (schema,), found = msgspec.json.schema_components(
        [annotation], schema_hook=describe, ref_template=f"#/$defs/{name}.{{name}}"
    )
    definitions.update({f"{name}.{key}": each for key, each in found.items()})
    return schema


def read_with_msgspec(annotation: Any, value: Json) -> Any:
    return msgspec.convert(value, annotation, strict=False, str_keys=True, dec_hook=_read_model)


def reply_shape(annotation: Any, definitions: Schema) -> tuple[Schema, Callable[[Any], bytes]]:
    """The schema of a reply, and what writes one as JSON."""
    if names_model(annotation):
        schema = pydantic_schema(annotation, "result", "serialization", definitions)
        return schema, _pydantic_writer(annotation)
    schema = msgspec_schema(annotation, "result", "serialization", definitions)
    return schema, msgspec.json.Encoder(enc_hook=_write_model).encode


def as_json(value: object, label: str) -> Json:
    """An argument for an outside party, as JSON data. Raises `InvalidCall`."""
    try:
        return msgspec.json.decode(msgspec.json.encode(value, enc_hook=_write_model))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidCall(f"what is sent to {label} must be JSON: {str(error)[:200]}") from None


def names_model(annotation: Any) -> bool:
    cls = get_origin(annotation) or annotation
    is_model = isinstance(cls, type) and issubclass(cls, BaseModel)
    return is_model or any(map(names_model, get_args(annotation)))


def _pydantic_writer(annotation: Any) -> Callable[[Any], bytes]:
    adapter = TypeAdapter[Any](annotation)
    if not holds_bytes(adapter.json_schema(mode="serialization", schema_generator=_Generator)):
        return lambda value: adapter.dump_json(value, by_alias=True)
    # pydantic would write the bytes as UTF-8, which most are not.
    encode = msgspec.json.Encoder(enc_hook=to_jsonable_python).encode
    return lambda value: encode(adapter.dump_python(value, by_alias=True))


_model_writer = lru_cache(maxsize=1024)(_pydantic_writer)


def _read_model(cls: Any, value: Json) -> Any:
    return value if cls is object else cls.model_validate(value, strict=False, by_name=True)


def _write_model(value: object) -> Json:
    if isinstance(value, BaseModel):
        return msgspec.Raw(_model_writer(type(value))(value))
    raise TypeError(f"JSON cannot carry {value!r}")
