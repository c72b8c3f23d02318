"""One parameter of a handler, described and checked as the MCP SDK does for its own tools.

pydantic does the work, so its constraints, defaults, aliases and coercions apply. A type that only
msgspec knows is converted by msgspec first.
"""

import json
from contextlib import suppress
from inspect import Parameter
from typing import Any

import msgspec
from pydantic import BaseModel, PydanticSchemaGenerationError, ValidationError, create_model

from unknot.bridges.json_schemas import (
    Json,
    Schema,
    holds_bytes,
    holds_secret,
    is_for_pydantic,
    needs_msgspec,
    schema_of,
    takes_text,
)
from unknot.bridges.json_values import read_by_msgspec, split_metadata, with_bytes

_FIELD = "value"
_MAX_PROBLEMS_NAMED = 5


class JsonParameter:
    """A parameter whose name in JSON is `key`. Its schema's references lead into `definitions`."""

    def __init__(self, parameter: Parameter, annotation: Any, definitions: Schema) -> None:
        self.name = parameter.name
        self.kind = parameter.kind
        self.bare_type = split_metadata(annotation)[0]
        self._definitions = definitions
        self._own_default = parameter.default
        others = set(definitions)
        self._model, msgspec_part = _model_for(parameter, annotation, definitions)
        self._field = self._model.model_fields[_FIELD]
        self.required = self._field.is_required()
        whole = schema_of(self._model, "validation", definitions, f"{self.name}.")
        ((self._model_key, pydantic_part),) = whole["properties"].items()
        self.key: str = self.name if self._field.validation_alias is None else self._model_key
        self.schema: Schema = pydantic_part | msgspec_part
        if not self.required and self._field.default_factory is None:
            with suppress(TypeError, ValueError):  # pydantic cannot show a Struct
                self.schema.setdefault("default", msgspec.to_builtins(self._field.default))
        self._takes_text = takes_text(self.schema, definitions)
        own = [self.schema, *(definitions[key] for key in definitions.keys() - others)]
        self._holds_bytes = holds_bytes(own)
        # The border builds such a value with pydantic. It must start from what the caller sent, or
        # a validator that changes a value would change it twice, and a secret would be masked.
        self._is_built_at_border = holds_secret(own) or is_for_pydantic(annotation)

    def unquote(self, value: Json) -> Json:
        """The list or object that a string of JSON spells, which some clients send in its place."""
        if isinstance(value, str) and not self._takes_text:
            with suppress(ValueError, RecursionError):
                if not isinstance(parsed := json.loads(value), str | int | float):
                    return parsed
        return value

    def read(self, value: Json) -> Any:
        """What to hand to the border. Raises `ValueError`, or whatever a user's validator does."""
        if self._holds_bytes:
            value = with_bytes(value, [self.schema], self._definitions)
        try:
            checked = self._model.model_validate({self._model_key: value}, by_name=True)
        except ValidationError as error:
            raise ValueError(_problems(error)) from None
        return value if self._is_built_at_border else getattr(checked, _FIELD)

    def handler_has_default(self) -> bool:
        """Whether Python's default will do. A `Field` will not, nor one yet to be checked."""
        return self._field.default is self._own_default and not self._field.validate_default

    def default(self) -> Any:
        return getattr(self._model(), _FIELD)


def _model_for(
    parameter: Parameter, annotation: Any, definitions: Schema
) -> tuple[type[BaseModel], Schema]:
    """A model with the parameter as its one field, and msgspec's part of the schema, if any."""

    def model(of: Any) -> type[BaseModel]:
        field: Any = of if parameter.default is Parameter.empty else (of, parameter.default)
        return create_model("Argument", value=field)

    if not needs_msgspec(annotation):
        with suppress(PydanticSchemaGenerationError):
            return model(annotation), {}
    schema = schema_of(annotation, "validation", definitions, f"{parameter.name}.")
    return model(read_by_msgspec(annotation, {})), schema


def _problems(error: ValidationError) -> str:
    """What is wrong and where, without the values, which may be secret."""
    problems = []
    for each in error.errors(include_url=False, include_input=False)[:_MAX_PROBLEMS_NAMED]:
        place = ".".join(map(str, each["loc"][1:]))
        problem = each["msg"].removeprefix("Value error, ")
        problems.append(f"{problem} at `{place}`" if place else problem)
    return "; ".join(problems)
