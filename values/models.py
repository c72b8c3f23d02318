"""What must be known about pydantic. It is imported only if the app has imported it."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, Final

from unknot.values.hints import (
    is_named_tuple,
    is_typed_dict,
    own_annotations,
    parts_of,
    parts_of_field,
)

_VALIDATORS: Final = {"AfterValidator", "BeforeValidator", "PlainValidator", "WrapValidator"}
_CONSTRAINTS: Final = {
    "StringConstraints",
    "UuidVersion",
    "AllowInfNan",
    "_PydanticGeneralMetadata",
}
_MARKERS: Final = {
    "Discriminator",
    "InstanceOf",
    "SerializeAsAny",
    "SkipValidation",
    "Strict",
    "Tag",
}


def is_model(cls: object) -> bool:
    """Whether `cls` is a pydantic model's class."""
    module = sys.modules.get("pydantic.main")
    return module is not None and isinstance(cls, type) and issubclass(cls, module.BaseModel)


def is_pydantic_dataclass(cls: type) -> bool:
    module = sys.modules.get("pydantic.dataclasses")
    return module is not None and bool(module.is_pydantic_dataclass(cls))


def has_own_schema(cls: type) -> bool:
    """Whether it tells pydantic how to read and write it, as `HttpUrl` and `SecretStr` do."""
    return "pydantic" in sys.modules and hasattr(cls, "__get_pydantic_core_schema__")


def is_secret(cls: type) -> bool:
    return hasattr(cls, "get_secret_value")


def knows(annotation: Any) -> bool:
    """Whether pydantic can check it without `arbitrary_types_allowed`."""
    try:
        validator_of(annotation)
    except Exception:
        return False
    return True


def _new_adapter(cls: Any) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(cls)


adapter_of: Callable[[Any], Any] = lru_cache(maxsize=1024)(_new_adapter)


def validator_of(annotation: Any, *, any_class: bool = False) -> Callable[[Any], Any]:
    """With `any_class`, a class that pydantic does not know is checked by `isinstance`."""
    from pydantic import ConfigDict, TypeAdapter

    if any_class:  # in a tuple, since a bare record may not be given a config
        config = ConfigDict(arbitrary_types_allowed=True)
        boxed = TypeAdapter(tuple[annotation], config=config)
        return lambda value: boxed.validate_python((value,), strict=False, by_name=True)[0]
    adapter = TypeAdapter(annotation)
    adapter.rebuild()  # raises if a name in it is still undefined
    return lambda value: adapter.validate_python(value, strict=False, by_name=True)


def checks_in(metadata: Iterable[Any]) -> Iterator[Any]:
    """The constraints and validators among the metadata of an `Annotated`."""
    if "pydantic" not in sys.modules:
        return
    for item in metadata:
        package, name = type(item).__module__.partition(".")[0], type(item).__name__
        if package == "pydantic" and name == "FieldInfo":
            yield from checks_in(item.metadata)
        elif package == "annotated_types" or (
            package == "pydantic" and name in _VALIDATORS | _CONSTRAINTS
        ):
            yield item


def has_validators(annotation: Any) -> bool:
    """Whether it has metadata through which pydantic runs code that may change a value."""
    return any(
        changes_form(part) or type(part).__name__ in _VALIDATORS for part in parts_of(annotation)
    )


def runs_own_code(cls: Any) -> bool:
    """Whether validating this model or pydantic dataclass calls a function of the app's."""
    found, fields = cls.__pydantic_decorators__, cls.__pydantic_fields__.values()
    return bool(
        found.field_validators
        or found.model_validators
        or found.validators
        or found.root_validators
        or getattr(cls, "__pydantic_post_init__", None)
        or getattr(cls, "__pydantic_custom_init__", None)
        or any(has_validators(field.rebuild_annotation()) for field in fields)
    )


def dump_alike(annotation: Any, one: object, other: object) -> bool:
    """Whether two values are the same in all that pydantic writes for `annotation` by itself."""
    if any(map(changes_form, parts_of(annotation))):
        return False
    dump = _new_adapter(annotation).dump_python
    return bool(dump(one) == dump(other))


def changes_form(part: object) -> bool:
    """Whether this part of an annotation has a form of its own, as `Base64Bytes` has."""
    name = part.__name__ if isinstance(part, type) else type(part).__name__
    if isinstance(part, type):
        return name == "Json" and part.__module__.startswith("pydantic")
    harmless = name in _VALIDATORS | _CONSTRAINTS | _MARKERS
    return hasattr(type(part), "__get_pydantic_core_schema__") and not harmless


def unknown_fields_of(config: Mapping[str, Any]) -> str:
    return {"allow": "keep", "forbid": "refuse"}.get(config.get("extra", ""), "drop")


def serialized_fields(cls: Any, infos: Mapping[str, Any]) -> frozenset[str]:
    serializers = cls.__pydantic_decorators__.field_serializers.values()
    named = {name for serializer in serializers for name in serializer.info.fields}
    return frozenset(
        name
        for name, info in infos.items()
        if named & {name, "*"} or _changes_form([*info.metadata, *parts_of(info.annotation)], set())
    )


def _changes_form(parts: list[Any], seen: set[type]) -> bool:
    """pydantic validates a TypedDict or named tuple again, with the model that holds it."""
    for part in parts:
        if changes_form(part):
            return True
        if (is_typed_dict(part) or is_named_tuple(part)) and part not in seen:
            seen.add(part)
            names = own_annotations(part)
            if any(_changes_form(parts_of_field(part, name), seen) for name in names):
                return True
    return False


def aliases_of(field: Any) -> Iterator[str]:
    """The other keys under which a field's value may be given."""
    alias = field.validation_alias or field.alias
    for choice in getattr(alias, "choices", [alias]):
        first = getattr(choice, "path", [choice])[0]
        if isinstance(first, str):
            yield first


def needed_aliases(cls: Any) -> dict[str, str]:
    """The aliases of fields that cannot be given by name.

    A model's own `__init__` accepts only aliases, and an alias may be another field's name.
    """
    if cls.model_config.get("validate_by_alias") is False:
        return {}
    fields = cls.model_fields
    declared = {name: field.validation_alias or field.alias for name, field in fields.items()}
    aliases = {
        name: choice
        for name, alias in declared.items()
        for choice in reversed(getattr(alias, "choices", [alias]))
        if isinstance(choice, str) and choice != name
    }
    return aliases if cls.__pydantic_custom_init__ or fields.keys() & aliases.values() else {}


def may_exclude(field: Any) -> bool:
    return bool(field.exclude or getattr(field, "exclude_if", None))  # since pydantic 2.12


def idle_value(field: Any) -> Any:
    """Its default. No factory of the app's is called, since it might count or read a clock."""
    return field.default_factory() if field.default_factory in (list, dict, set) else field.default


def is_same(value: object, default: object) -> bool:
    return value is default or (type(value) is type(default) and (value == default) is True)


def base() -> Any:
    return sys.modules["pydantic.main"].BaseModel


def origin_of(cls: type) -> type:
    """`Page` for `Page[int]`, which pydantic makes a subclass."""
    return getattr(cls, "__pydantic_generic_metadata__", {}).get("origin") or cls
