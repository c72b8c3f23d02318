"""Handlers as a model or an outside caller is shown them: descriptions and parameters."""

import inspect
import sys
import typing
from collections.abc import Callable, Iterable
from inspect import BoundArguments, Parameter, Signature
from types import NoneType, UnionType
from typing import Any, Literal, get_args, get_origin

from unknot import Actor
from unknot.actors.api.refs import (
    Handler,
    Ref,
    UntypedRef,
    annotation_of,
    handlers_behind,
    is_protocol,
)
from unknot.bridges.json_schemas import Schema, inlined, is_record, needs_msgspec, schema_of
from unknot.bridges.json_values import read_by_msgspec
from unknot.core.errors import InvalidCall
from unknot.values.hints import parts_of, walk

_SCALARS = (str, int, float, bool, NoneType)
_JSON_TYPES = (*_SCALARS, list, dict, Any, Literal, typing.Union, UnionType)


def handlers_of(ref: Ref) -> dict[str, Handler]:
    """The handlers of the ref's class, by name. Raises `TypeError` if it has no class."""
    if isinstance(ref, UntypedRef):
        raise TypeError(
            f"the ref to {ref.address} came with no class, so its handlers are unknown: "
            "annotate the parameter that it came in, or make one with ref(cls, ref.address)"
        )
    return handlers_behind(ref).all()


def description(handler: Handler, address: str) -> str:
    """The handler's docstring, its own or inherited. LangChain refuses a tool that has none."""
    for cls in handler.cls.__mro__:
        if handler.name in vars(cls) and (written := getattr(cls, handler.name).__doc__):
            return inspect.cleandoc(written)
    return f"Call {handler.name} of {address}."


def tool_signature(handler: Handler) -> Signature:
    """The parameters that a model can fill. Raises `TypeError` if the handler needs another."""
    parameters = []
    for parameter in handler.signature.parameters.values():
        if parameter.kind is Parameter.VAR_KEYWORD:
            continue
        if parameter.kind is Parameter.VAR_POSITIONAL:
            raise _unfit(handler, f"a model cannot fill *{parameter.name}. Take a list")
        try:
            annotation = annotation_of(handler, parameter.name)
            writable = not any(map(_is_ref_or_function, parts_of(annotation, is_record)))
            if writable and needs_msgspec(annotation):
                definitions: Schema = {}
                schema = schema_of(annotation, "validation", definitions)
                annotation = read_by_msgspec(annotation, inlined(schema | {"$defs": definitions}))
        except Exception as error:  # an annotation is code, and may raise anything
            raise _unfit(
                handler,
                f"the annotation of {parameter.name!r} cannot be read ({error}). "
                "Use a type that msgspec or pydantic supports, defined at module level",
            ) from None
        if writable:
            # LangChain passes every argument by name.
            kind = max(parameter.kind, Parameter.POSITIONAL_OR_KEYWORD)
            parameters.append(parameter.replace(annotation=annotation, kind=kind))
        elif parameter.default is Parameter.empty:
            raise _unfit(
                handler,
                f"{parameter.name!r} takes a ref or a function, which a model cannot give. "
                "Take an address or give it a default",
            )
    return Signature(parameters, return_annotation=_returned(handler))


def _is_ref_or_function(part: object) -> bool:
    is_actor = isinstance(part, type) and issubclass(part, Actor)
    return is_actor or is_protocol(part) or part is Callable


def _unfit(handler: Handler, why: str) -> TypeError:
    name = f"{handler.cls.__name__}.{handler.name}"
    return TypeError(f"{name} cannot be a tool: {why}, or leave it out with only=[...]")


def _returned(handler: Handler) -> Any:
    """A tool's return annotation. Its result is JSON data, or the text of an error."""
    try:
        result = annotation_of(handler, "return")
    except Exception:  # no model needs it, so it is no reason to refuse the handler
        return Any
    result = result if all(map(_stays_as_json, walk(result))) else Any
    if handler.streams:
        return list[result] | str  # type: ignore[valid-type]
    return result if result is Any else result | str


def _stays_as_json(node: Any) -> bool:
    """Whether this part of an annotation still holds once a value has become JSON data."""
    if get_origin(node) is dict:
        return get_args(node)[:1] == (str,)
    return (get_origin(node) or node) in _JSON_TYPES or type(node) in _SCALARS  # in a `Literal`


def not_offered(party: str, known: Iterable[str], name: str) -> str:
    return f"{party} does not offer {name[:80]!r}; it offers: {', '.join(known) or 'nothing'}"


def wrong_arguments(label: str, problem: str, names: Iterable[str]) -> InvalidCall:
    return InvalidCall(
        f"wrong arguments for {label}: {problem}. Its parameters are: {', '.join(names) or 'none'}"
    )


def handler_arguments(handler: Handler, label: str, given: dict[str, Any]) -> BoundArguments:
    """The arguments that a tool was given, as its handler takes them."""
    for parameter in handler.signature.parameters.values():
        if parameter.name not in given and _is_pydantic_field(field := parameter.default):
            if field.is_required():
                raise InvalidCall(f"{label} needs the argument {parameter.name!r}: add it")
            given[parameter.name] = field.get_default(call_default_factory=True, validated_data={})
        if parameter.kind is Parameter.POSITIONAL_ONLY:  # these can have no gap between them
            given.setdefault(parameter.name, parameter.default)
    return BoundArguments(handler.signature, given)


def _is_pydantic_field(default: object) -> bool:
    fields = sys.modules.get("pydantic.fields")
    return fields is not None and isinstance(default, fields.FieldInfo)
