"""What a tool shows of its handler: a description, and the parameters that a model can fill."""

import inspect
import sys
from inspect import BoundArguments, Parameter, Signature
from typing import Any

from unknot.actors.api.support import Handler, annotation_of
from unknot.bridges.tool_values import can_be_written, for_pydantic, is_json_type
from unknot.core.errors import InvalidCall


def description(handler: Handler, address: str) -> str:
    """The handler's docstring, its own or inherited. LangChain refuses a tool that has none."""
    for cls in handler.cls.__mro__:
        if handler.name in vars(cls) and (written := getattr(cls, handler.name).__doc__):
            return inspect.cleandoc(written)
    return f"Call {handler.name} of {address}."


def tool_signature(handler: Handler) -> Signature:
    """Raises `TypeError` if the handler needs something that no model can give."""
    parameters = []
    for parameter in handler.signature.parameters.values():
        if parameter.kind is Parameter.VAR_KEYWORD:
            continue
        if parameter.kind is Parameter.VAR_POSITIONAL:
            raise _unfit(handler, f"a model cannot fill *{parameter.name}. Take a list")
        try:
            annotation = annotation_of(handler, parameter.name)
            writable = can_be_written(annotation)
            annotation = for_pydantic(annotation) if writable else annotation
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


def _unfit(handler: Handler, why: str) -> TypeError:
    name = f"{handler.cls.__name__}.{handler.name}"
    return TypeError(f"{name} cannot be a tool: {why}, or leave it out with only=[...]")


def _returned(handler: Handler) -> Any:
    """A result is JSON data, or the text of an error."""
    try:
        result = annotation_of(handler, "return")
    except Exception:  # no model needs it, so it is no reason to refuse the handler
        return Any
    if handler.streams:
        return list[result if is_json_type(result) else Any] | str  # type: ignore[misc]
    return result | str if result is not Any and is_json_type(result) else Any


def handler_arguments(
    handler: Handler, shown: Signature, label: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> BoundArguments:
    """The arguments of a tool, whose signature is `shown`, as its handler takes them."""
    try:
        given = shown.bind(*args, **kwargs).arguments
    except TypeError as error:
        names = ", ".join(shown.parameters) or "none"
        raise InvalidCall(
            f"wrong arguments for {label}: {str(error)[:200]}. Its parameters are: {names}"
        ) from None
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
