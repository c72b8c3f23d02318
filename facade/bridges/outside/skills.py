"""Handlers as an outside caller sees them: a description, two schemas, and JSON both ways."""

import inspect
from inspect import Parameter
from typing import Annotated, Any, get_args, get_origin

from unknot.actors.api.support import (
    MAX_DEPTH,
    Handler,
    Ref,
    UntypedRef,
    annotation_of,
    handlers_behind,
    log,
    text_of,
)
from unknot.bridges.outside.shapes import Json, Schema, Shape
from unknot.transport.errors import InvalidCall

Arguments = tuple[list[Any], dict[str, Any]]

_ANYTHING = Shape(Any)


class Skill:
    def __init__(self, address: str, handler: Handler) -> None:
        self.name = handler.name
        self.streams = handler.streams
        self.label = f"{address}.{handler.name}"
        self.description = inspect.getdoc(handler.function) or f"Calls {self.label}."
        self._signature = handler.signature
        self._parameters: list[Parameter] = []
        self._shapes: dict[str, Shape] = {}
        self._others: Shape | None = None
        for parameter in handler.signature.parameters.values():
            if parameter.kind is Parameter.VAR_KEYWORD:
                self._others = Shape(annotation_of(handler, parameter.name))
            elif parameter.kind is not Parameter.VAR_POSITIONAL:
                self._parameters.append(parameter)
                self._shapes[parameter.name] = Shape(annotation_of(handler, parameter.name))
        self._reply = Shape(annotation_of(handler, "return"))
        self.input_schema = self._describe_input()
        definitions: Schema = {}
        reply = self._reply.schema("result", "serialization", definitions)
        self.output_schema = _document(reply, definitions)
        """Of the reply, or of one item of a stream."""

    def text_parameter(self) -> str | None:
        """The parameter that a text fills, if a text alone makes a whole call."""
        required = self.input_schema["required"] or list(self._shapes)[:1]
        if len(required) != 1:
            return None
        annotation = self._shapes[required[0]].annotation
        if get_origin(annotation) is Annotated:
            annotation = get_args(annotation)[0]
        return required[0] if annotation in (str, str | None, Any) else None

    def read(self, arguments: dict[str, Json]) -> Arguments:
        """Names that are missing or unknown are left for the border to refuse."""
        depth, _ = measure(arguments)
        if depth > MAX_DEPTH + 1:
            raise InvalidCall(
                f"an argument of {self.label} is nested more than {MAX_DEPTH} levels deep: "
                "flatten it"
            )
        named = {}
        for name, value in arguments.items():
            try:
                named[name] = self._shapes.get(name, self._others or _ANYTHING).read(value)
            except Exception as error:  # a user's validator may raise anything
                raise InvalidCall(
                    f"argument {name[:80]!r} of {self.label} was refused: {text_of(error)[:1000]}. "
                    f"It is declared as {self.name}{self._signature}"
                ) from None
        leading = [each for each in self._parameters if each.kind is Parameter.POSITIONAL_ONLY]
        positional = []
        while any(each.name in named for each in leading):
            parameter = leading.pop(0)
            positional.append(named.pop(parameter.name, parameter.default))
            if positional[-1] is Parameter.empty:
                raise InvalidCall(f"{self.label} needs the argument {parameter.name!r}: add it")
        return positional, named

    def write(self, reply: Any) -> bytes:
        try:
            return self._reply.write(reply)
        except Exception as error:  # a user's serialiser may raise anything
            problem = f"the reply of {self.label} cannot be sent as JSON: {text_of(error)[:1000]}"
            raise InvalidCall(problem, started=True) from None

    def _describe_input(self) -> Schema:
        definitions: Schema = {}
        properties, required = {}, []
        for parameter in self._parameters:
            name, shape = parameter.name, self._shapes[parameter.name]
            properties[name] = shape.schema(name, "validation", definitions)
            if parameter.default is Parameter.empty:
                required.append(name)
            else:
                properties[name] |= shape.default(parameter.default)
        others = self._others is not None and self._others.schema("_", "validation", definitions)
        schema = {"type": "object", "properties": properties, "required": required}
        return _document(schema | {"additionalProperties": others}, definitions)


def _document(schema: Schema, definitions: Schema) -> Schema:
    """Whole, and with its own type at the top, where clients look for it."""
    if "$ref" in schema:
        schema = definitions[schema.pop("$ref").removeprefix("#/$defs/")] | schema
    return schema | {"$defs": definitions} if definitions else schema


def skills_of(ref: Ref) -> dict[str, Skill]:
    if isinstance(ref, UntypedRef):
        raise TypeError(f"this ref has no class: make one with domain.ref(cls, {ref.address!r})")
    skills = {}
    for name, handler in sorted(handlers_behind(ref).all().items()):
        try:
            skills[name] = Skill(ref.address, handler)
        except Exception as error:  # such as a handler that passes refs between actors
            log.warning("%s.%s is not served: %s", ref.address, name, error)
    if not skills:
        raise TypeError(
            f"{ref.address} has nothing to serve: give {handlers_behind(ref).cls.__name__} a "
            "public `async def` method whose arguments and reply JSON can carry"
        )
    return skills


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
