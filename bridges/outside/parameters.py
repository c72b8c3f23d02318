"""One parameter of a handler, described and checked as the MCP SDK does for its own tools.

pydantic does the work, so its constraints, defaults, aliases and coercions apply. A type that only
msgspec knows is converted by msgspec first.
"""

import json
from contextlib import suppress
from functools import partial
from inspect import Parameter
from typing import Annotated, Any, get_args, get_origin

import msgspec
from pydantic import (
    BaseModel,
    BeforeValidator,
    PydanticSchemaGenerationError,
    ValidationError,
    create_model,
)

from unknot.bridges.outside.schemas import (
    Json,
    Schema,
    holds_bytes,
    holds_secret,
    takes_text,
    with_bytes,
)
from unknot.bridges.outside.shapes import (
    msgspec_schema,
    names_model,
    pydantic_schema,
    read_with_msgspec,
)
from unknot.bridges.tool_values import needs_msgspec

_FIELD = "value"
_CONSTRAINABLE = (str, int, float, list, dict, tuple, set, frozenset)
_MAX_PROBLEMS_NAMED = 5


class JsonParameter:
    """`key` is its name in JSON. Its schema's references lead into `definitions`."""

    def __init__(self, parameter: Parameter, annotation: Any, definitions: Schema) -> None:
        self.name = parameter.name
        self.kind = parameter.kind
        self.bare_type = _split(annotation)[0]
        self._definitions = definitions
        self._own_default = parameter.default
        others = set(definitions)
        self._model, msgspec_part = _model_for(parameter, annotation, definitions)
        self._field = self._model.model_fields[_FIELD]
        self.required = self._field.is_required()
        whole = pydantic_schema(self._model, self.name, "validation", definitions)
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
        self._is_built_at_border = holds_secret(own) or (
            names_model(annotation) and not msgspec_part
        )

    def unquote(self, value: Json) -> Json:
        """Some clients send a list or an object as a string of JSON."""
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
        """False if Python would pass something else: a `Field`, or a default yet to be checked."""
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
    schema = msgspec_schema(annotation, parameter.name, "validation", definitions)
    bare, metadata = _split(annotation)
    outer = get_origin(bare) or bare
    convert = BeforeValidator(partial(read_with_msgspec, annotation))
    constrained = [outer if outer in _CONSTRAINABLE else Any, *metadata, convert]
    return model(Annotated[tuple(constrained)]), schema


def _split(annotation: Any) -> tuple[Any, list[Any]]:
    bare, *metadata = get_args(annotation) if get_origin(annotation) is Annotated else [annotation]
    return bare, metadata


def _problems(error: ValidationError) -> str:
    """Without the values, which may be secret."""
    problems = []
    for each in error.errors(include_url=False, include_input=False)[:_MAX_PROBLEMS_NAMED]:
        place = ".".join(map(str, each["loc"][1:]))
        problem = each["msg"].removeprefix("Value error, ")
        problems.append(f"{problem} at `{place}`" if place else problem)
    return "; ".join(problems)
