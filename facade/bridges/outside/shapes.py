"""An annotation as JSON sees it: its schema, and the way from and to JSON values."""

from contextlib import suppress
from typing import Any, Literal, get_args, get_origin

import msgspec
from pydantic import BaseModel, TypeAdapter

Json = Any
Schema = dict[str, Any]
Mode = Literal["validation", "serialization"]


class Shape:
    """As at the border, an annotation that names a pydantic model is pydantic's to check."""

    def __init__(self, annotation: Any) -> None:
        self.annotation = annotation
        self._adapter = TypeAdapter[Any](annotation) if _names_model(annotation) else None

    def schema(self, name: str, mode: Mode, definitions: Schema) -> Schema:
        """Adds to `definitions`, under `name`, since two classes may be called the same."""
        template = f"#/$defs/{name}.{{}}"
        if self._adapter is not None:
            schema = self._adapter.json_schema(mode=mode, ref_template=template.format("{model}"))
            found = schema.pop("$defs", {})
        else:

            def describe(cls: type) -> Schema:
                if cls is object:
                    return {"description": "any value"}
                if not _names_model(cls):
                    raise TypeError(f"JSON cannot carry a {cls.__name__}")
                return Shape(cls).schema(f"{name}.{cls.__name__}", mode, definitions)

            (schema,), found = msgspec.json.schema_components(
                [self.annotation], schema_hook=describe, ref_template=template.format("{name}")
            )
        definitions.update({f"{name}.{key}": value for key, value in found.items()})
        return schema

    def read(self, value: Json) -> Any:
        """What to hand to the border, whose msgpack has real bytes and keys of any type."""
        if self._adapter is not None:
            return value
        return msgspec.convert(value, self.annotation, str_keys=True, dec_hook=_read_model)

    def write(self, value: Any) -> bytes:
        if self._adapter is not None:
            return self._adapter.dump_json(value, by_alias=True)
        return msgspec.json.encode(value, enc_hook=_write_model)

    def default(self, value: Any) -> Schema:
        """A default that JSON cannot show still applies: the handler fills it in."""
        with suppress(TypeError, ValueError):
            return {"default": msgspec.json.decode(msgspec.json.encode(value))}
        return {}


def _names_model(annotation: Any) -> bool:
    cls = get_origin(annotation) or annotation
    is_model = isinstance(cls, type) and issubclass(cls, BaseModel)
    return is_model or any(map(_names_model, get_args(annotation)))


def _read_model(cls: Any, value: Json) -> Any:
    return value if cls is object else cls.model_validate(value, strict=False, by_name=True)


def _write_model(value: object) -> Json:
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json", by_alias=True)
    raise TypeError(f"JSON cannot carry {value!r}")
