"""Each kind of record: its fields, and how an instance is taken apart and put together."""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import cached_property
from itertools import repeat
from operator import attrgetter, itemgetter
from types import GenericAlias
from typing import Annotated, Any, Final, NamedTuple

from msgspec import NODEFAULT, UNSET, Struct

from unknot.values import hints, models
from unknot.values.detached import Detached
from unknot.values.families import cached_by_class, is_root, lineage_of
from unknot.values.hints import Bindings

_ATTRS_HASH: Final = "_attrs_cached_hash"
"""Where the `__init__` of an attrs class with `cache_hash` makes room for it."""
_EXTRA: Final = attrgetter("__pydantic_extra__")
_PRIVATE: Final = attrgetter("__pydantic_private__")
_assign: Final = object.__setattr__
"""Sets an attribute, even on an instance of a frozen class."""


class Field(NamedTuple):
    name: str
    required: bool
    default: Any = NODEFAULT
    factory: Any = None


def _field(name: str, default: Any = NODEFAULT, factory: Any = None, init: bool = True) -> Field:
    """msgspec and attrs give a factory as a default that holds it."""
    default = NODEFAULT if default is dataclasses.MISSING else default
    factory = default.factory if type(default).__name__ == "Factory" else factory
    factory = factory if callable(factory) else None
    return Field(name, init and default is NODEFAULT and factory is None, default, factory)


def _pydantic_field(name: str, info: Any) -> Field:
    return Field(name, info.is_required(), info.default, info.default_factory)


class Layout:
    """How the instances of one record's class are taken apart and put together.

    `fields` is keyed by the names that are sent, which a Struct may set apart from its own.
    """

    positional = False
    """Whether it is sent as a list."""
    is_root = False
    """Whether it is sent as the value of its one field, as a `RootModel` is."""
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
    serialized: frozenset[str] = frozenset()
    """The fields that pydantic writes in a form of their own, which their validators expect."""
    may_write_any_class = False

    def __init__(self, cls: Any, fields: Mapping[str, Field]) -> None:
        self.cls = cls
        self.lineage = lineage_of(cls)
        self.fields = fields
        self.size = len(fields)
        self.keys = frozenset(fields)
        self.required = frozenset(key for key, field in fields.items() if field.required)
        self._names = {key: field.name for key, field in fields.items()}
        self._in_dict: list[str] | None = None
        """The fields, if an instance keeps them as they are in its `__dict__`."""

    def hint(self, name: str, bindings: Mapping[type, Bindings]) -> Any:
        return hints.hint_of(self.cls, name, bindings)

    def take_apart(self, value: Any) -> dict[str, Any]:
        """A new dict. A field that has no value is given as `UNSET`."""
        if self._in_dict and [*(held := value.__dict__)] == self._in_dict:
            return {**held}
        return {key: getattr(value, name, UNSET) for key, name in self._names.items()}

    def columns(self, items: list[Any]) -> dict[str, list[Any]] | None:
        """Each field's values. None if an instance has other attributes, or lacks a field."""
        if self.cls.__dictoffset__ and max(map(len, map(vars, items))) > self.size:
            return None
        tag = {self.tag[0]: [self.tag[1]] * len(items)} if self.tag else {}
        with suppress(AttributeError):
            return tag | {key: [*map(attrgetter(it), items)] for key, it in self._names.items()}
        return None

    def other_attributes(self, value: object) -> list[str]:
        """Those that are not fields, and that the receiver would not get back by itself."""
        if self.has_post_init or self.unknown == "keep":
            return []
        return [name for name in attributes_of(value) if name not in self._names.values()]

    def omitted(self, fields: dict[str, Any]) -> list[str]:
        """The fields that msgspec would leave out of this instance. It can be sent without them."""
        return list(self.omittable)

    def has_own_form(self, key: str) -> bool:
        """Whether the class may send the field in another form than it holds it in."""
        return self.may_write_any_class or key in self.serialized

    def has_default(self, key: str) -> bool:
        """Whether the field gets a value other than `UNSET` if it is not sent."""
        default = self.fields[key].default if key in self.fields else UNSET
        return default is not UNSET and default is not NODEFAULT

    def make(self, values: Any, unset: Collection[str] | None) -> Any:
        """It may take from `values` the fields that are `unset`."""
        return values

    def make_all(self, columns: dict[str, list[Any]], unsets: list[Any]) -> Iterable[Any]:
        """As `make` for each row. `columns` has every field."""
        return map(self.make, rows_of(columns), unsets)


def rows_of(columns: dict[str, list[Any]]) -> Iterator[dict[str, Any]]:
    return map(dict, map(zip, repeat(columns), zip(*columns.values(), strict=True)))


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

    def __init__(self, cls: Any, fields: Iterable[Field], declared: Iterable[Any]) -> None:
        super().__init__(cls, {field.name: field for field in fields})
        self._derived = [each.name for each in declared if not each.init]
        self._allocate: Any = (BaseException if issubclass(cls, Exception) else object).__new__
        found = (inspect.getattr_static(cls, name, None) for name in self.fields)
        is_usual = cls.__dictoffset__ and cls.__getattribute__ is object.__getattribute__
        if is_usual and not any(map(inspect.isdatadescriptor, found)):
            self._in_dict = list(self.fields)
        self._blank = dict.fromkeys(self.fields)
        self._only_assigns = not self.validates

    def _fill(self, made: object, values: Mapping[str, Any]) -> None:
        for name, field in self.fields.items():
            if name in values:
                _assign(made, name, values[name])
            elif field.factory is not None:
                takes_self = getattr(field.default, "takes_self", False)
                _assign(made, name, field.factory(made) if takes_self else field.factory())
            elif field.default is not NODEFAULT:
                _assign(made, name, field.default)

    def make_all(self, columns: dict[str, list[Any]], unsets: list[Any]) -> Iterable[Any]:
        if self.has_post_init or not self._only_assigns:
            return super().make_all(columns, unsets)
        made = [*map(self._allocate, repeat(self.cls, len(unsets)))]
        # The built-in is twice as quick, but would run a frozen class's refusal.
        assign = setattr if self.cls.__setattr__ is _assign else _assign
        for name in self.fields:
            for each, item in zip(made, columns[name], strict=True):
                assign(each, name, item)
        return made

    def _restore_derived(self, made: object, values: Mapping[str, Any]) -> None:
        """A field with `init=False`, such as a count or an id, keeps the value that it had."""
        for name in self._derived:
            if name in values:
                _assign(made, name, values[name])


class DataclassLayout(_AssignedLayout):
    def __init__(self, cls: Any) -> None:
        declared = dataclasses.fields(cls)
        fields = (_field(it.name, it.default, it.default_factory, it.init) for it in declared)
        super().__init__(cls, fields, declared)
        # The arguments for an `InitVar` are gone, so such a class cannot be checked again.
        hook = getattr(cls, "__post_init__", None)
        self.has_post_init = hook is not None and not _needs_arguments(hook)

    def hint(self, name: str, bindings: Mapping[type, Bindings]) -> Any:
        hint = super().hint(name, bindings)
        checks = list(models.checks_in([self.cls.__dataclass_fields__[name].default]))
        return Annotated[(hint, *checks)] if checks else hint

    def make(self, values: Any, unset: Collection[str] | None) -> Any:
        made = self._allocate(self.cls)
        if self._in_dict and len(values) == self.size:
            _assign(made, "__dict__", self._blank | values)  # with the class's own keys, in order
        else:
            self._fill(made, values)
        if self.has_post_init:
            made.__post_init__()
            self._restore_derived(made, values)
        return made


def _needs_arguments(method: Callable[..., object]) -> bool:
    """Not by `inspect.signature`, which from Python 3.14 evaluates the annotations."""
    code = getattr(inspect.unwrap(method), "__code__", None)
    return code is not None and code.co_argcount + code.co_kwonlyargcount > 1


class UsageLayout(DataclassLayout):
    """pydantic-ai's usage, which keeps a provider's further counts as attributes."""

    unknown = "keep"

    def make(self, values: Any, unset: Collection[str] | None) -> Any:
        if self.keys.issuperset(values):
            return super().make(values, unset)
        made = super().make({k: v for k, v in values.items() if k in self.keys}, unset)
        further = {k: v for k, v in values.items() if k not in self.keys and not hasattr(made, k)}
        vars(made).update(further)
        return made


class PydanticDataclassLayout(DataclassLayout):
    validates = True
    writes_itself = False

    def __init__(self, cls: Any) -> None:
        super().__init__(cls)
        infos = self.infos = cls.__pydantic_fields__
        self.serialized = models.serialized_fields(cls, infos)
        self.unknown = models.unknown_fields_of(getattr(cls, "__pydantic_config__", {}))
        self.keys |= {alias for info in infos.values() for alias in models.aliases_of(info)}
        self.required = frozenset(key for key in self.required if infos[key].is_required())
        own = {key: _pydantic_field(key, infos[key]) for key in self.fields if key in infos}
        self.fields = {**self.fields, **own}

    def take_apart(self, value: Any) -> dict[str, Any]:
        extra = attributes_of(value) if self.unknown == "keep" else []
        return super().take_apart(value) | {name: getattr(value, name) for name in extra}

    def dump(self, value: Any, **options: Any) -> Any:
        return models.adapter_of(self.cls).dump_python(value, **options)

    def make(self, values: Any, unset: Collection[str] | None) -> Any:
        given = {key: value for key, value in values.items() if key not in self._derived}
        made = models.adapter_of(self.cls).validate_python(given, strict=False, by_name=True)
        for name in filter(values.__contains__, self._derived):
            validate = models.validator_of(self.hint(name, {}), any_class=True)
            _assign(made, name, validate(values[name]))
        return made


class AttrsLayout(_AssignedLayout):
    def __init__(self, cls: Any) -> None:
        self._attr = sys.modules["attr"]
        declared, nothing = cls.__attrs_attrs__, self._attr.NOTHING
        fields = (
            _field(it.name, NODEFAULT if it.default is nothing else it.default, None, it.init)
            for it in declared
        )
        super().__init__(cls, fields, declared)
        self.omittable = [key for key in self.fields if key[0] == "_" and key not in self.required]
        self._types = {each.name: each.type for each in declared if each.type is not None}
        code = getattr(cls.__hash__, "__code__", None)
        self._caches_hash = _ATTRS_HASH in getattr(code, "co_names", ())
        self._has_validators = any(each.validator for each in declared)
        self._only_assigns = not (
            self._caches_hash or self._has_validators or hasattr(cls, "__attrs_pre_init__")
        )
        self.has_post_init = hasattr(cls, "__attrs_post_init__")

    def hint(self, name: str, bindings: Mapping[type, Bindings]) -> Any:
        hint = super().hint(name, bindings)
        return self._types.get(name, Any) if hint is Any else hint  # as in `attr.ib(type=int)`

    def make(self, values: Any, unset: Collection[str] | None) -> Any:
        made = self._allocate(self.cls)
        if hasattr(made, "__attrs_pre_init__"):
            made.__attrs_pre_init__()
        self._fill(made, values)
        if self._caches_hash:
            _assign(made, _ATTRS_HASH, None)
        if self._has_validators:
            self._attr.validate(made)
        if self.has_post_init:
            made.__attrs_post_init__()
            self._restore_derived(made, values)
        return made


class StructLayout(Layout):
    def __init__(self, cls: Any) -> None:
        names, config = cls.__struct_fields__, cls.__struct_config__
        defaults = dict(zip(reversed(names), reversed(cls.__struct_defaults__), strict=False))
        fields = (_field(name, defaults.get(name, NODEFAULT)) for name in names)
        super().__init__(cls, dict(zip(cls.__struct_encode_fields__, fields, strict=True)))
        self._is_renamed = names != cls.__struct_encode_fields__
        self.positional = config.array_like
        self.has_post_init = hasattr(cls, "__post_init__")
        self.unknown = "refuse" if config.forbid_unknown_fields else "drop"
        if config.omit_defaults:
            self.omittable = [key for key in self.fields if key not in self.required]
        if config.tag is not None:
            self.tag = (config.tag_field, config.tag)
            self.keys |= {config.tag_field}

    def take_apart(self, value: Any) -> dict[str, Any]:
        fields = {self.tag[0]: self.tag[1]} if self.tag else {}
        for key, name in self._names.items():
            fields[key] = getattr(value, name, UNSET)
        return fields

    def omitted(self, fields: dict[str, Any]) -> list[str]:
        return [key for key in self.omittable if self._is_default(self.fields[key], fields[key])]

    def _is_default(self, field: Field, item: object) -> bool:
        is_empty = type(item) in (list, dict, set) and not item
        return item is field.default or (is_empty and field.factory is type(item))

    def make(self, values: Any, unset: Collection[str] | None) -> Any:
        if self._is_renamed:
            values = {self._names[key]: value for key, value in values.items()}
        return self.cls(**values)


class NamedTupleLayout(Layout):
    positional = True

    def __init__(self, cls: Any) -> None:
        defaults = cls._field_defaults
        super().__init__(cls, {n: _field(n, defaults.get(n, NODEFAULT)) for n in cls._fields})

    def make(self, values: Any, unset: Collection[str] | None) -> Any:
        """A subclass's `__new__` is skipped, since it has had its effect on the values."""
        complete = self.cls._field_defaults | values
        return tuple.__new__(self.cls, map(complete.__getitem__, self.fields))


class ModelLayout(Layout):
    validates = True

    def __init__(self, cls: Any) -> None:
        cls.model_rebuild()  # does nothing if it is complete, and raises if it cannot be
        infos = self.infos = cls.model_fields
        super().__init__(cls, {name: _pydantic_field(name, info) for name, info in infos.items()})
        self.keys |= {alias for info in infos.values() for alias in models.aliases_of(info)}
        self.unknown = models.unknown_fields_of(cls.model_config)
        self.is_root = cls.__pydantic_root_model__
        self.writes_itself = bool(cls.__pydantic_decorators__.model_serializers)
        self.serialized = models.serialized_fields(cls, infos)
        self.excluding = {name: info for name, info in infos.items() if models.may_exclude(info)}
        self._in_dict = list(infos)
        self._idle = {name: models.idle_value(info) for name, info in infos.items()}
        self._aliases = models.needed_aliases(cls)
        self._overrides_dump = cls.model_dump is not models.base().model_dump
        self.may_write_any_class = bool(
            self.writes_itself or self._overrides_dump or cls.model_config.get("json_encoders")
        )
        self._validate = cls.model_validate
        if inspect.getattr_static(cls, "model_validate") is vars(models.base())["model_validate"]:
            # Unless a class overrides it, `model_validate` only calls this.
            self._validate = cls.__pydantic_validator__.validate_python

    def own_form(self, model: Any, held: dict[str, Any]) -> set[str]:
        """Those of the fields in `held` that the model writes in a form of its own."""
        if self.writes_itself:
            return set(held)
        own = held.keys() & self.serialized
        if self._overrides_dump:
            usual, its = models.base().model_dump(model), model.model_dump()
            own |= {name for name in held if its.get(name, UNSET) != usual.get(name, UNSET)}
        return own

    def hint(self, name: str, bindings: Mapping[type, Bindings]) -> Any:
        return self.infos[name].annotation

    def take_apart(self, value: Any) -> dict[str, Any]:
        if [*(fields := {**value.__dict__})] != self._in_dict:
            fields = {name: fields[name] for name in self.infos if name in fields}
        if extra := value.__pydantic_extra__:
            fields |= {name: item for name, item in extra.items() if name not in fields}
        return fields

    def columns(self, items: list[Any]) -> dict[str, list[Any]] | None:
        held = [*map(vars, items)]
        if any(map(_EXTRA, items)) or any(map(_PRIVATE, items)) or max(map(len, held)) > self.size:
            return None
        with suppress(KeyError):
            return {name: [*map(itemgetter(name), held)] for name in self.infos}
        return None

    def other_attributes(self, value: Any) -> list[str]:
        others = [] if len(vars(value)) <= self.size else attributes_of(value)
        others = [name for name in others if name not in self.infos]
        others += [name for name in value.model_extra or () if name in self.infos]
        for name, item in (value.__pydantic_private__ or {}).items():
            declared = value.__private_attributes__.get(name)
            if declared is None or not models.is_same(item, models.idle_value(declared)):
                others.append(name)
        return others

    def dump(self, value: Any, **options: Any) -> Any:
        return value.model_dump(**options)

    def make(self, values: Any, unset: Collection[str] | None) -> Any:
        if unset and not self.is_root and type(values) is dict:
            # Leave out the defaults, so that validators see the model as it was first given.
            for name in unset:
                item, default = values.get(name, NODEFAULT), self._idle.get(name, UNSET)
                if item is default or models.is_same(item, default):
                    del values[name]
        if self._aliases and unset is not None and type(values) is dict:
            values = {self._aliases.get(key, key): value for key, value in values.items()}
        made = self._validate(values, strict=False, by_name=True)
        if unset:
            made.__pydantic_fields_set__.difference_update(unset)
        return made

    def make_all(self, columns: dict[str, list[Any]], unsets: list[Any]) -> Iterable[Any]:
        """In one call of pydantic's, if each field that is unset holds its default."""
        if self._aliases or self._validate == self.cls.model_validate:
            return super().make_all(columns, unsets)
        rows = list(rows_of(columns))
        with suppress(Exception):  # one by one, a refusal gets its place
            for row, unset in zip(rows, unsets, strict=True):
                for name in unset:
                    item, default = row.pop(name), self._idle[name]
                    if item is not default and not models.is_same(item, default):
                        return super().make_all(columns, unsets)
            validate = models.adapter_of(GenericAlias(list, self.cls)).validate_python
            return list(validate(rows, strict=False, by_name=True))
        return super().make_all(columns, unsets)


PydanticLayout = ModelLayout | PydanticDataclassLayout


class TypedDictLayout(Layout):
    def __init__(self, cls: Any) -> None:
        super().__init__(
            cls, {n: Field(n, hints.is_required(cls, n)) for n in hints.own_annotations(cls)}
        )
        self.unknown = models.unknown_fields_of(getattr(cls, "__pydantic_config__", {}))
        self.omittable = self.keys - self.required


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
    if models.is_pydantic_dataclass(cls):
        return PydanticDataclassLayout(cls)
    if dataclasses.is_dataclass(cls):
        return DataclassLayout(cls)
    if hasattr(cls, "__attrs_attrs__"):
        return AttrsLayout(cls)
    if hints.is_typed_dict(cls):
        return TypedDictLayout(cls)
    return NamedTupleLayout(cls) if hints.is_named_tuple(cls) else None
