"""Values between a model, which reads and writes JSON, and a handler."""

import dataclasses
import sys
import types
import typing
from collections.abc import Callable
from typing import Annotated, Any, Literal, get_args, get_origin

import msgspec

from unknot.actors.api.support import Actor, as_plain_data, as_ref, is_model, is_protocol
from unknot.bridges.outside.schemas import Schema, inlined
from unknot.core.errors import InvalidCall

_JSON_TYPES = (str, int, float, bool, type(None), list, dict, Any, Literal)
_COMBINERS = (typing.Union, types.UnionType)


def as_json_data(result: object, label: str) -> Any:
    """pydantic-ai cannot write a Struct or a ref, and LangGraph shows any object as its `repr`.

    What an agent library gives a meaning of its own, such as an image, is left as it is.
    """
    native = _native_results()
    if isinstance(result, native):
        return result
    if isinstance(result, list | tuple) and any(isinstance(each, native) for each in result):
        return [as_json_data(each, label) for each in result]
    try:
        return msgspec.to_builtins(result, str_keys=True, enc_hook=_encode_unknown)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidCall(
            f"the reply of {label} cannot be shown to a model: {error}", started=True
        ) from None


def _native_results() -> tuple[type, ...]:
    """No value can be of a library that is not loaded, so none is imported."""
    classes: list[type] = []
    if messages := sys.modules.get("pydantic_ai.messages"):
        classes += [*messages.MULTI_MODAL_CONTENT_TYPES, messages.ToolReturn]
    if messages := sys.modules.get("langchain_core.messages.tool"):
        classes.append(messages.ToolOutputMixin)  # a ToolMessage, or LangGraph's Command
    return tuple(classes)


def _encode_unknown(value: Any) -> object:
    if (ref := as_ref(value)) is not None:
        return ref.address
    if is_model(type(value)):
        return value.model_dump(mode="json")
    return as_plain_data(value)


def is_json_type(annotation: Any) -> bool:
    """Whether a value of this type is still one after `as_json_data`."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return all(type(value) in _JSON_TYPES for value in arguments)
    if origin is dict and arguments[:1] != (str,):
        return False
    return (origin or annotation) in _JSON_TYPES + _COMBINERS and all(map(is_json_type, arguments))


def can_be_written(annotation: Any) -> bool:
    """False if a value of this type is, or may hold, a ref or a function."""
    return not any(
        part is Callable or is_protocol(part) or _is_subclass(part, Actor)
        for part in _parts(annotation)
    )


def needs_msgspec(annotation: Any) -> bool:
    """Whether the annotation holds what pydantic does not understand, and msgspec does."""
    return any(
        _is_subclass(part, msgspec.Struct)
        or isinstance(part, msgspec.Meta)
        or (sys.version_info < (3, 12) and typing.is_typeddict(part))
        for part in _parts(annotation)
    )


def for_pydantic(annotation: Any) -> Any:
    """The annotation, with help for pydantic if it needs any."""
    if not needs_msgspec(annotation):
        return annotation
    # pydantic's own constraints go last, so that they apply to what msgspec has built.
    bare, *metadata = get_args(annotation) if get_origin(annotation) is Annotated else [annotation]
    return Annotated[(bare, _ByMsgspec(annotation), *metadata)]


class _ByMsgspec:
    """Has msgspec describe and check a value. pydantic finds these hooks by name."""

    def __init__(self, annotation: Any) -> None:
        self._annotation = annotation
        self._schema = msgspec.json.schema(annotation, schema_hook=_model_schema)

    def __get_pydantic_core_schema__(self, source: object, handler: object) -> Schema:
        return {"type": "function-plain", "function": {"type": "no-info", "function": self._check}}

    def __get_pydantic_json_schema__(self, schema: object, handler: object) -> Schema:
        return inlined(self._schema)

    def _check(self, value: object) -> object:
        try:
            return msgspec.convert(
                value,
                self._annotation,
                strict=False,
                str_keys=True,
                dec_hook=lambda model, data: model.model_validate(data),
            )
        except msgspec.ValidationError as error:
            raise ValueError(str(error)) from None  # which pydantic reports as a wrong argument


def _model_schema(cls: Any) -> Schema:
    if not is_model(cls):
        raise NotImplementedError  # how a hook declines a type; msgspec then names it in its error
    return inlined(cls.model_json_schema())


def _parts(annotation: Any) -> list[Any]:
    """Every type and constraint in an annotation, down through the fields of records."""
    parts: list[Any] = []
    pending = [annotation]
    while pending:
        each = pending.pop()
        pending += get_args(each)
        part = get_origin(each) or each
        if _is_record(part) and part not in parts:
            pending += _field_types(part)
        parts.append(getattr(part, "__value__", part))
        if parts[-1] is not part and parts.count(parts[-1]) == 1:  # `type X = ...`, maybe recursive
            pending.append(parts[-1])
    return parts


def _field_types(record: type) -> list[Any]:
    hints = typing.get_type_hints(record, localns={record.__name__: record}, include_extras=True)
    return [hint for hint in hints.values() if get_origin(hint) is not typing.ClassVar]


def _is_record(cls: object) -> bool:
    return isinstance(cls, type) and (
        issubclass(cls, msgspec.Struct | tuple | dict) or dataclasses.is_dataclass(cls)
    )


def _is_subclass(cls: object, base: type) -> bool:
    return isinstance(cls, type) and issubclass(cls, base)
