"""The bridges' codec: values as JSON for models and outside parties, and JSON as arguments.

msgspec does the work, and hands each pydantic model to pydantic. Bytes are base64 in both.
"""

import base64
import sys
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Annotated, Any, get_args, get_origin

import msgspec

from unknot.actors.api.refs import as_ref
from unknot.bridges.json_schemas import (
    Json,
    Schema,
    alternatives,
    holds_bytes,
    is_bytes,
    is_for_pydantic,
    members,
    schema_of,
)
from unknot.core.errors import InvalidCall
from unknot.values import is_model

_CONSTRAINABLE = (str, int, float, list, dict, tuple, set, frozenset)


def writer_of(annotation: Any) -> Callable[[Any], bytes]:
    """What writes a value of this type as the JSON that `schema_of` describes."""
    if not is_for_pydantic(annotation):
        return _write
    from pydantic import TypeAdapter
    from pydantic_core import to_jsonable_python

    adapter, definitions = TypeAdapter[Any](annotation), Schema()
    if not holds_bytes([schema_of(annotation, "serialization", definitions), definitions]):
        return lambda value: adapter.dump_json(value, by_alias=True)
    # pydantic would write the bytes as UTF-8, which most are not.
    encode = msgspec.json.Encoder(enc_hook=to_jsonable_python).encode
    return lambda value: encode(adapter.dump_python(value, by_alias=True))


def as_json(value: object, label: str) -> Json:
    """An argument for an outside party, as JSON data. Raises `InvalidCall`."""
    try:
        return msgspec.json.decode(_write(value))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidCall(f"what is sent to {label} must be JSON: {str(error)[:200]}") from None


def as_tool_result(result: object, label: str) -> Any:
    """A handler's reply as JSON data for an agent library. Raises `InvalidCall`.

    pydantic-ai cannot write a Struct or a ref, and LangGraph shows any object as its `repr`. What a
    library gives a meaning of its own, such as an image, is left as it is.
    """
    native = _native_results()
    if isinstance(result, native):
        return result
    if isinstance(result, list | tuple) and any(isinstance(each, native) for each in result):
        return [as_tool_result(each, label) for each in result]
    try:
        return msgspec.to_builtins(result, str_keys=True, enc_hook=_lower_for_tool)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidCall(
            f"the reply of {label} cannot be shown to a model: {error}", started=True
        ) from None


def _native_results() -> tuple[type, ...]:
    """The agent libraries' own results. One that is not loaded has no values, and is skipped."""
    classes: list[type] = []
    if messages := sys.modules.get("pydantic_ai.messages"):
        classes += [*messages.MULTI_MODAL_CONTENT_TYPES, messages.ToolReturn]
    if messages := sys.modules.get("langchain_core.messages.tool"):
        classes.append(messages.ToolOutputMixin)  # a ToolMessage, or LangGraph's Command
    return tuple(classes)


def _lower(value: object) -> object:
    """What stands in JSON for a value that msgspec does not know."""
    if is_model(type(value)):
        return msgspec.Raw(_model_writer(type(value))(value))
    for plain in (str, int, float):  # the `text` of a LangChain message is of a subclass
        if isinstance(value, plain):
            return plain(value)
    raise TypeError(
        f"a value of type {type(value).__name__} has no form in JSON: "
        "use plain data, a dataclass, a msgspec Struct or a pydantic model"
    )


def _lower_for_tool(value: Any) -> object:
    """Like `_lower`, but as objects. An address may be shown, since it stays in the program."""
    if (ref := as_ref(value)) is not None:
        return ref.address
    return value.model_dump(mode="json") if is_model(type(value)) else _lower(value)


_write = msgspec.json.Encoder(enc_hook=_lower).encode
_model_writer: Callable[[type], Callable[[Any], bytes]] = lru_cache(maxsize=1024)(writer_of)


def read_by_msgspec(annotation: Any, shown: Schema) -> Any:
    """An annotation that has pydantic leave a value to msgspec, and add `shown` to its schema.

    pydantic's own constraints in `annotation` apply to what msgspec has built.
    """
    bare, metadata = split_metadata(annotation)
    outer = get_origin(bare) or bare
    reader = _MsgspecReader(annotation, shown)
    return Annotated[(outer if outer in _CONSTRAINABLE else Any, *metadata, reader)]


def split_metadata(annotation: Any) -> tuple[Any, list[Any]]:
    bare, *metadata = get_args(annotation) if get_origin(annotation) is Annotated else [annotation]
    return bare, metadata


class _MsgspecReader:
    """A validator and a schema for pydantic, which finds these hooks by name."""

    def __init__(self, annotation: Any, shown: Schema) -> None:
        self._annotation = annotation
        self._shown = shown
        self._holds_bytes = holds_bytes(shown)

    def __get_pydantic_core_schema__(self, source: object, handler: Callable[..., Any]) -> Schema:
        function = {"type": "no-info", "function": self._read}
        return {"type": "function-wrap", "function": function, "schema": handler(source)}

    def __get_pydantic_json_schema__(self, schema: object, handler: Callable[..., Any]) -> Schema:
        return {**handler(schema), **self._shown}

    def _read(self, value: Json, constrain: Callable[[object], object]) -> object:
        from pydantic import ValidationError

        if self._holds_bytes:
            value = with_bytes(value, [self._shown], {})
        try:
            built = msgspec.convert(
                value, self._annotation, strict=False, str_keys=True, dec_hook=_read_model
            )
            return constrain(built)
        except ValidationError as error:  # it holds what was built, which pydantic cannot write
            raise ValueError("; ".join(each["msg"] for each in error.errors())) from None
        except msgspec.ValidationError as error:
            raise ValueError(str(error)) from None  # which pydantic reports as a wrong argument


def _read_model(cls: Any, value: Json) -> Any:
    return value if cls is object else cls.model_validate(value, strict=False, by_name=True)


def with_bytes(value: Json, schemas: Iterable[Schema | bool | None], definitions: Schema) -> Any:
    """The value, with base64 decoded wherever the schemas allow no other kind of string."""
    options = alternatives(schemas, definitions)
    if isinstance(value, str):
        strings = [each for each in options if each.get("type", "string") == "string"]
        if not strings or not all(map(is_bytes, strings)):
            return value
        try:
            return base64.b64decode(value, altchars="-_", validate=True)
        except ValueError:
            raise ValueError("bytes must be sent as base64") from None
    inside = {key: with_bytes(each, its, definitions) for key, each, its in members(value, options)}
    if isinstance(value, list):
        return list(inside.values())
    return inside if isinstance(value, dict) else value


def measure(value: Json) -> tuple[int, int]:
    """How deep its lists and objects are nested, and how many values they hold."""
    level, depth, count = [value], 0, 0
    while containers := [each for each in level if isinstance(each, dict | list)]:
        level = [
            inner
            for outer in containers
            for inner in (outer.values() if isinstance(outer, dict) else outer)
        ]
        depth, count = depth + 1, count + len(level)
    return depth, count
