"""Each kind of record: its fields, and how an instance is taken apart and put together."""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from enum import Enum
from functools import cached_property
from typing import Annotated, Any, Final, NamedTuple

import msgspec
from msgspec import UNSET, Struct

from unknot.values import models
from unknot.values.detached import Detached
from unknot.values.families import cached_by_class, is_root, lineage_of
from unknot.values.hints import Bindings, hint_of, is_typed_dict, own_annotations, parts_of

_ATTRS_HASH: Final = "_attrs_cached_hash"
"""Where the `__init__` of an attrs class with `cache_hash` makes room for it."""


class Field(NamedTuple):
    name: str
    required: bool
    defaults_to_none: bool = False


class Layout:
    """`fields` is keyed by the names that are sent, which a Struct may set apart from its own."""

    positional = False
    """Whether it is sent as a list."""
    validates = False
    """Whether `make` checks the fields' values itself."""
    unknown = "drop"
    """What becomes of a field that it lacks: "drop", "keep" or "refuse"."""
    tag: tuple[str, object] | None = None
    """The key and value by which a tagged Struct names itself."""
    has_post_init = False
    """Whether `make` runs code of the class's that may set attributes beside the fields."""
    omittable: Collection[str] = ()
    """The fields that msgspec may leave out when it encodes the class."""

    def __init__(self, cls: Any, fields: Mapping[str, Field]) -> None:
        self.cls = cls
        self.lineage = lineage_of(cls)
        self.fields = fields
        self.keys = frozenset(fields)
        self.required = frozenset(key for key, field in fields.items() if field.required)
        self._names = {key: field.name for key, field in fields.items()}

    @cached_property
    def may_change_fields(self) -> bool:
        """Whether `make` runs code of the class's that is free to change the values."""
        return self.has_post_init or (self.validates and models.runs_own_code(self.cls))

    def hint(self, name: str, bindings: Mapping[type, Bindings]) -> Any:
        return hint_of(self.cls, name, bindings)

    def take_apart(self, value: Any) -> dict[str, Any]:
        """A field that has no value is given as `UNSET`."""
        return {key: getattr(value, name, UNSET) for key, name in self._names.items()}

    def other_attributes(self, value: object) -> list[str]:
        """Those that are not fields, and that the receiver would not get back by itself."""
        held = getattr(value, "__dict__", ())
        if self.has_post_init or len(held) <= len(self._names):
            return []
        return [name for name in attributes_of(value) if name not in self._names.values()]

    def omitted(self, fields: dict[str, Any]) -> list[str]:
        """The fields that msgspec would leave out of this instance. It can be sent without them."""
        return list(self.omittable)

    def has_own_form(self, key: str) -> bool:
        """Whether the class may send the field in another form than it holds it in."""
        return False

    def has_default(self, key: str) -> bool:
        """Whether the field gets a value other than `UNSET` if it is not sent."""
        return False

    def make(self, values: Any, unset: Collection[str] | None) -> Any:
        return self.cls(**{self._names[key]: value for key, value in values.items()})


def attributes_of(value: object) -> list[str]:
    """The names in its `__dict__`, apart from caches and what Python keeps there."""
    return [
        name
        for name in getattr(value, "__dict__", ())
        if not name.startswith(("__", _ATTRS_HASH))
        and not isinstance(inspect.getattr_static(type(value), name, None), cached_property)
    ]


class _AssignedLayout(Layout):
    """Made as msgspec makes one: `__init__` is skipped, and the hook that follows it runs."""

    def __init__(self, cls: Any, fields: Mapping[str, Field], derived: list[str]) -> None:
        super().__init__(cls, fields)
        self._derived = derived
        self._allocate: Any = (
            BaseException.__new__ if issubclass(cls, Exception) else object.__new__
        )

    def _restore_derived(self, made: object, values: Mapping[str, Any]) -> None:
        """A field with `init=False`, such as a count or an id, keeps the value that it had."""
        for name in self._derived:
            if name in values:
                object.__setattr__(made, name, values[name])


class DataclassLayout(_AssignedLayout):
    def __init__(self, cls: Any) -> None:
        self._declared = {field.name: field for field in dataclasses.fields(cls)}
        missing = dataclasses.MISSING
        fields = {
            name: Field(
                name,
                each.init and each.default is each.default_factory is missing,
                each.default is None,
            )
            for name, each in self._declared.items()
        }
        super().__init__(cls, fields, [n for n, each in self._declared.items() if not each.init])
        # The built-in is twice as quick, but would run a frozen class's refusal.
        self._assign: Any = setattr if cls.__setattr__ is object.__setattr__ else object.__setattr__
        # The arguments for an `InitVar` are gone, so such a class cannot be checked again.
        hook = getattr(cls, "__post_init__", None)
        self.has_post_init = hook is not None and not _needs_arguments(hook)

    def hint(self, name: str, bindings: Mapping[type, Bindings]) -> Any:
        hint = super().hint(name, bindings)
        checks = list(models.checks_in([self._declared[name].default]))
        return Annotated[(hint, *checks)] if checks else hint

    def has_default(self, key: str) -> bool:
        default = self._declared[key].default
        return default is not UNSET and default is not dataclasses.MISSING

    def make(self, values: Any, unset: Collection[str] | None) -> Any:
        made, assign = self._allocate(self.cls), self._assign
        complete = values if len(values) == len(self.fields) else self._defaults(values) | values
        for name, value in complete.items():
            assign(made, name, value)
        if self.has_post_init:
            made.__post_init__()
            self._restore_derived(made, values)
        return made

    def _defaults(self, given: Collection[str]) -> dict[str, Any]:
        defaults = {}
        for name, field in self._declared.items():
            if field.default_factory is not dataclasses.MISSING and name not in given:
                defaults[name] = field.default_factory()
            elif field.default is not dataclasses.MISSING:
                defaults[name] = field.default
        return defaults


def _needs_arguments(method: Callable[..., object]) -> bool:
    """Not by `inspect.signature`, which from Python 3.14 evaluates the annotations."""
    code = getattr(inspect.unwrap(method), "__code__", None)
    return code is not None and code.co_argcount + code.co_kwonlyargcount > 1


class UsageLayout(DataclassLayout):
    """pydantic-ai's usage, which keeps a provider's further counts as attributes."""

    unknown = "keep"

    def other_attributes(self, value: object) -> list[str]:
        return []

    def make(self, values: Any, unset: Collection[str] | None) -> Any:
        kept = {k: v for k, v in values.items() if k in self.keys or not hasattr(self.cls, k)}
        return super().make(self._defaults(kept) | kept, unset)


class PydanticDataclassLayout(DataclassLayout):
    validates = True
    is_root = writes_itself = False

    def __init__(self, cls: Any) -> None:
        super().__init__(cls)
        infos = self.infos = cls.__pydantic_fields__
        self.serialized = serialized_fields(cls, infos)
        self.unknown = unknown_fields_of(getattr(cls, "__pydantic_config__", {}))
        self.keys |= {alias for info in infos.values() for alias in models.aliases_of(info)}
        self.required = frozenset(key for key in self.required if infos[key].is_required())

    def take_apart(self, value: Any) -> dict[str, Any]:
        extra = attributes_of(value) if self.unknown == "keep" else []
        return super().take_apart(value) | {name: getattr(value, name) for name in extra}

    def other_attributes(self, value: object) -> list[str]:
        return [] if self.unknown == "keep" else super().other_attributes(value)

    def has_own_form(self, key: str) -> bool:
        return key in self.serialized

    def dump(self, value: Any, **options: Any) -> Any:
        return models.adapter_of(self.cls).dump_python(value, **options)

    def make(self, values: Any, unset: Collection[str] | None) -> Any:
        given = {key: value for key, value in values.items() if key not in self._derived}
        made = models.adapter_of(self.cls).validate_python(given, strict=False, by_name=True)
        derived = {
            name: models.validator_of(self.hint(name, {}), any_class=True)(values[name])
            for name in self._derived
            if name in values
        }
        self._restore_derived(made, derived)
        return made


class AttrsLayout(_AssignedLayout):
    def __init__(self, cls: Any) -> None:
        self._attr = sys.modules["attr"]
        declared, nothing = cls.__attrs_attrs__, self._attr.NOTHING
        fields = {
            each.name: Field(each.name, each.init and each.default is nothing, each.default is None)
            for each in declared
        }
        super().__init__(cls, fields, [each.name for each in declared if not each.init])
        self.omittable = [key for key in fields if key[0] == "_" and key not in self.required]
        self._types = {each.name: each.type for each in declared if each.type is not None}
        code = getattr(cls.__hash__, "__code__", None)
        self._caches_hash = _ATTRS_HASH in getattr(code, "co_names", ())
        self.has_post_init = hasattr(cls, "__attrs_post_init__")

    def hint(self, name: str, bindings: Mapping[type, Bindings]) -> Any:
        hint = super().hint(name, bindings)
        return self._types.get(name, Any) if hint is Any else hint  # as in `attr.ib(type=int)`

    def make(self, values: Any, unset: Collection[str] | None) -> Any:
        made = self._allocate(self.cls)
        getattr(made, "__attrs_pre_init__", lambda: None)()
        for each in self.cls.__attrs_attrs__:
            value = values.get(each.name, each.default)
            if isinstance(value, self._attr.Factory):
                value = value.factory(made) if value.takes_self else value.factory()
            if value is not self._attr.NOTHING:
                object.__setattr__(made, each.name, value)
        if self._caches_hash:
            object.__setattr__(made, _ATTRS_HASH, None)
        self._attr.validate(made)
        if self.has_post_init:
            made.__attrs_post_init__()
            self._restore_derived(made, values)
        return made


class StructLayout(Layout):
    def __init__(self, cls: Any) -> None:
        names, config = cls.__struct_fields__, cls.__struct_config__
        defaults: dict[str, object] = dict.fromkeys(names, msgspec.NODEFAULT)
        defaults.update(zip(reversed(names), reversed(cls.__struct_defaults__), strict=False))
        fields = {
            key: Field(name, defaults[name] is msgspec.NODEFAULT, defaults[name] is None)
            for key, name in zip(cls.__struct_encode_fields__, names, strict=True)
        }
        super().__init__(cls, fields)
        self._defaults = defaults
        self.positional = config.array_like
        self.has_post_init = hasattr(cls, "__post_init__")
        self.unknown = "refuse" if config.forbid_unknown_fields else "drop"
        if config.omit_defaults:
            self.omittable = [key for key in fields if key not in self.required]
        if config.tag is not None:
            self.tag = (config.tag_field, config.tag)
            self.keys |= {config.tag_field}

    def take_apart(self, value: Any) -> dict[str, Any]:
        fields = super().take_apart(value)
        return (dict([self.tag]) | fields) if self.tag else fields

    def omitted(self, fields: dict[str, Any]) -> list[str]:
        return [key for key in self.omittable if self._is_default(key, fields[key])]

    def _is_default(self, key: str, item: object) -> bool:
        default, cls = self._defaults[self._names[key]], type(item)
        is_empty = cls in (list, dict, set) and not item
        return item is default or (is_empty and getattr(default, "factory", None) is cls)

    def has_default(self, key: str) -> bool:
        field = self.fields[key]
        return not field.required and self._defaults[field.name] is not UNSET


class NamedTupleLayout(Layout):
    positional = True

    def __init__(self, cls: Any) -> None:
        defaults = cls._field_defaults
        fields = {n: Field(n, n not in defaults, defaults.get(n, ()) is None) for n in cls._fields}
        super().__init__(cls, fields)

    def make(self, values: Any, unset: Collection[str] | None) -> Any:
        """A subclass's `__new__` is skipped, since it has had its effect on the values."""
        complete = self.cls._field_defaults | values
        return tuple.__new__(self.cls, (complete[name] for name in self.fields))


class ModelLayout(Layout):
    validates = True

    def __init__(self, cls: Any) -> None:
        cls.model_rebuild()  # does nothing if it is complete, and raises if it cannot be
        self.infos = cls.model_fields
        super().__init__(cls, {n: Field(n, info.is_required()) for n, info in self.infos.items()})
        self.keys |= {alias for info in self.infos.values() for alias in models.aliases_of(info)}
        self.unknown = unknown_fields_of(cls.model_config)
        self.is_root: bool = cls.__pydantic_root_model__
        self.writes_itself = bool(cls.__pydantic_decorators__.model_serializers)
        self.serialized = serialized_fields(cls, self.infos)
        self.excluding = {n: info for n, info in self.infos.items() if models.may_exclude(info)}
        self._aliases = models.needed_aliases(cls)
        self._overrides_dump = cls.model_dump is not models.base_dump()
        self.may_write_any_class = bool(
            self.writes_itself or self._overrides_dump or cls.model_config.get("json_encoders")
        )

    def own_form(self, model: Any, held: dict[str, Any]) -> set[str]:
        """Those of the fields in `held` that the model writes in a form of its own."""
        if self.writes_itself:
            return set(held)
        own = held.keys() & self.serialized
        if self._overrides_dump:
            usual, its = models.base_dump()(model), model.model_dump()
            own |= {name for name in held if its.get(name, UNSET) != usual.get(name, UNSET)}
        return own

    def has_own_form(self, key: str) -> bool:
        return self.may_write_any_class or key in self.serialized

    def hint(self, name: str, bindings: Mapping[type, Bindings]) -> Any:
        return self.infos[name].annotation

    def take_apart(self, value: Any) -> dict[str, Any]:
        held = vars(value)
        fields = {name: held[name] for name in self.infos if name in held}
        if extra := value.model_extra:
            fields |= {name: item for name, item in extra.items() if name not in fields}
        return fields

    def other_attributes(self, value: Any) -> list[str]:
        shadowed = [name for name in value.model_extra or () if name in self.infos]
        return super().other_attributes(value) + shadowed

    def dump(self, value: Any, **options: Any) -> Any:
        return value.model_dump(**options)

    def make(self, values: Any, unset: Collection[str] | None) -> Any:
        if unset and not self.is_root:
            # Leave these out, so that validators see the model as it was first given.
            idle = {n for n in self._known(unset, values) if self._is_default(n, values[n])}
            values = {key: value for key, value in values.items() if key not in idle}
        if self._aliases and unset is not None and type(values) is dict:
            values = {self._aliases.get(key, key): value for key, value in values.items()}
        made = self.cls.model_validate(values, strict=False, by_name=True)
        made.model_fields_set.difference_update(unset or ())
        return made

    def _known(self, names: Iterable[str], values: Mapping[str, Any]) -> Iterable[str]:
        return (name for name in names if name in self.infos and name in values)

    def _is_default(self, name: str, value: object) -> bool:
        return models.holds_default(self.infos[name], value)


PydanticLayout = ModelLayout | PydanticDataclassLayout


class TypedDictLayout(Layout):
    def __init__(self, cls: Any) -> None:
        super().__init__(cls, {n: Field(n, _is_required(cls, n)) for n in own_annotations(cls)})
        self.unknown = unknown_fields_of(getattr(cls, "__pydantic_config__", {}))
        self.omittable = self.keys - self.required

    def make(self, values: Any, unset: Collection[str] | None) -> Any:
        return values


def _is_required(typed_dict: Any, key: str) -> bool:
    """`__required_keys__` misses a qualifier that is written in quotes."""
    for part in _parts_of_field(typed_dict, key):
        if (name := getattr(part, "__name__", None)) in ("Required", "NotRequired"):
            return bool(name == "Required")
    # It may name something that is imported only for type checkers.
    written = getattr(own_annotations(typed_dict)[key], "__forward_arg__", "")
    return key in typed_dict.__required_keys__ and "NotRequired[" not in written


def _parts_of_field(cls: type, name: str) -> list[Any]:
    try:
        return list(parts_of(hint_of(cls, name, {})))
    except Exception:  # it is reported if a value needs the field
        return []


def unknown_fields_of(config: Mapping[str, Any]) -> str:
    return {"allow": "keep", "forbid": "refuse"}.get(config.get("extra", ""), "drop")


def serialized_fields(cls: Any, infos: Mapping[str, Any]) -> frozenset[str]:
    """The fields that pydantic writes in a form of their own, which their validators expect."""
    named = models.fields_with_serializers(cls)
    return frozenset(
        name
        for name, info in infos.items()
        if named & {name, "*"} or _changes_form([*info.metadata, *parts_of(info.annotation)], set())
    )


def _changes_form(parts: list[Any], seen: set[type]) -> bool:
    """pydantic validates a TypedDict or named tuple again, with the model that holds it."""
    for part in parts:
        if models.changes_form(part):
            return True
        if (is_typed_dict(part) or _is_named_tuple(part)) and part not in seen:
            seen.add(part)
            names = own_annotations(part)
            if any(_changes_form(_parts_of_field(part, name), seen) for name in names):
                return True
    return False


def _is_named_tuple(cls: object) -> bool:
    return isinstance(cls, type) and issubclass(cls, tuple) and hasattr(cls, "_fields")


@cached_by_class
def layout_of(cls: type) -> Layout | None:
    """None if `cls` is not a record's class."""
    if issubclass(cls, Enum | Detached):
        return None
    if models.is_model(cls):
        return None if is_root(cls) else ModelLayout(cls)
    if issubclass(cls, Struct):
        return None if cls is Struct else StructLayout(cls)
    if "pydantic_ai.usage:UsageBase" in lineage_of(cls):
        return UsageLayout(cls)
    if dataclasses.is_dataclass(cls):
        return (PydanticDataclassLayout if models.is_pydantic_dataclass(cls) else DataclassLayout)(
            cls
        )
    if hasattr(cls, "__attrs_attrs__"):
        return AttrsLayout(cls)
    if is_typed_dict(cls):
        return TypedDictLayout(cls)
    return NamedTupleLayout(cls) if _is_named_tuple(cls) else None
