"""Handlers as an outside caller sees them: a description, two schemas, and JSON both ways."""

from inspect import Parameter
from typing import Any

from unknot.actors.api.refs import Handler, Ref, addresses_behind, annotation_of, handlers_behind
from unknot.bridges.json_schemas import Json, Schema, schema_of
from unknot.bridges.json_values import measure, writer_of
from unknot.bridges.outside.parameters import JsonParameter
from unknot.bridges.signatures import description, handlers_of, wrong_arguments
from unknot.core.errors import InvalidCall
from unknot.core.log import log, text_of
from unknot.values import MAX_DEPTH

Arguments = tuple[list[Any], dict[str, Any]]


class Skill:
    """One handler that is served, as a tool of MCP or a skill of A2A."""

    def __init__(self, address: str, handler: Handler, *, is_group: bool = False) -> None:
        self.name = handler.name
        self.streams = handler.streams
        self.is_run = handler.keep is not None and not is_group
        """Whether a call to it can be found again by an id. A group's goes to any member."""
        self.label = f"{address}.{handler.name}"
        self.description = description(handler, address)
        self._parameters: dict[str, JsonParameter] = {}
        self._others: JsonParameter | None = None
        definitions: Schema = {}
        for declared in handler.signature.parameters.values():
            if declared.kind is not Parameter.VAR_POSITIONAL:
                each = JsonParameter(declared, annotation_of(handler, declared.name), definitions)
                if each.kind is Parameter.VAR_KEYWORD:
                    self._others = each
                else:
                    self._parameters[each.key] = each
        self.input_schema = _document(self._describe_input(), definitions)
        self.reply_type = annotation_of(handler, "return")
        definitions = {}
        reply = schema_of(self.reply_type, "serialization", definitions, "result.")
        self._write = writer_of(self.reply_type)
        self.output_schema = _document(reply, definitions)
        """Of the reply, or of one item of a stream."""

    def text_parameter(self) -> str | None:
        """The parameter that a text fills, if a text alone makes a whole call."""
        required = self.input_schema["required"] or list(self._parameters)[:1]
        if len(required) != 1:
            return None
        takes_text = self._parameters[required[0]].bare_type in (str, str | None, Any)
        return required[0] if takes_text else None

    def read(self, arguments: dict[str, Json], *, unquote: bool = True) -> Arguments:
        """Check an outside caller's arguments. Raises `InvalidCall`.

        With `unquote`, a string of JSON may stand for the list or object that it spells.
        """
        named = {}
        for key, value in arguments.items():
            parameter = self._parameters.get(key, self._others)
            if parameter is None or (parameter is self._others and self._is_renamed(key)):
                problem = f"got an unexpected keyword argument {key[:80]!r}"
                raise wrong_arguments(self.label, problem, self._parameters)
            name = key if parameter is self._others else parameter.name
            named[name] = self._read(key, parameter, parameter.unquote(value) if unquote else value)
        positional = []
        for key, parameter in self._parameters.items():
            by_position = parameter.kind is Parameter.POSITIONAL_ONLY
            if key not in arguments:
                if parameter.required:
                    problem = f"missing a required argument: {key!r}"
                    raise wrong_arguments(self.label, problem, self._parameters)
                if by_position or not parameter.handler_has_default():
                    named[parameter.name] = parameter.default()
            if by_position:
                positional.append((key, named.pop(parameter.name)))
        while positional and self._can_be_left_out(positional[-1][0], arguments):
            positional.pop()
        return [value for _, value in positional], named

    def write(self, reply: Any) -> bytes:
        try:
            return self._write(reply)
        except Exception as error:  # a user's serialiser may raise anything
            problem = f"the reply of {self.label} cannot be sent as JSON: {text_of(error)[:1000]}"
            raise InvalidCall(problem, started=True) from None

    def _read(self, key: str, parameter: JsonParameter, value: Json) -> Any:
        if measure(value)[0] > MAX_DEPTH:
            raise InvalidCall(
                f"an argument of {self.label} is nested more than {MAX_DEPTH} levels deep: "
                "flatten it"
            )
        try:
            return parameter.read(value)
        except Exception as error:  # a user's validator may raise anything
            raise InvalidCall(
                f"argument {key[:80]!r} of {self.label} was refused: {text_of(error)[:1000]}"
            ) from None

    def _is_renamed(self, name: str) -> bool:
        """Whether a parameter with an alias has this name. `**kwargs` would bypass its checks."""
        return any(each.name == name for each in self._parameters.values())

    def _can_be_left_out(self, key: str, arguments: dict[str, Json]) -> bool:
        return key not in arguments and self._parameters[key].handler_has_default()

    def _describe_input(self) -> Schema:
        return {
            "type": "object",
            "properties": {key: each.schema for key, each in self._parameters.items()},
            "required": [key for key, each in self._parameters.items() if each.required],
            "additionalProperties": self._others is not None and self._others.schema,
        }


def _document(schema: Schema, definitions: Schema) -> Schema:
    """The schema with its definitions, and its own type at the top, where clients look for it."""
    if "$ref" in schema:
        schema = definitions[schema.pop("$ref").removeprefix("#/$defs/")] | schema
    return schema | {"$defs": definitions} if definitions else schema


def skills_of(ref: Ref) -> dict[str, Skill]:
    """The handlers whose values JSON can carry. Raises `TypeError` if there is none."""
    skills = {}
    for name, handler in sorted(handlers_of(ref).items()):
        try:
            skills[name] = Skill(ref.address, handler, is_group=len(addresses_behind(ref)) > 1)
        except Exception as error:  # such as a handler that passes refs between actors
            log.warning("%s.%s is not served: %s", ref.address, name, error)
    if not skills:
        raise TypeError(
            f"{ref.address} has nothing to serve: give {handlers_behind(ref).cls.__name__} a "
            "public `async def` method whose arguments and reply JSON can carry"
        )
    return skills
