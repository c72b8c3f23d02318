"""Each kind of record: its fields, and how an instance is taken apart and put together."""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from enum import Enum
from functools import lru_cache
from typing import Annotated, Any, Final, NamedTuple, TypeVar

import msgspec
from msgspec import UNSET, Struct

from unknot.actors.values import models
from unknot.actors.values.format import MAX_LINEAGE, full_name, short_name
from unknot.actors.values.hints import Bindings, hint_of

_LIBRARIES: Final = sys.stdlib_module_names | {"msgspec", "pydantic", "typing_extensions"}

T = TypeVar("T")


def cached_by_class(function: Callable[[type], T]) -> Callable[[type], T]:
    return lru_cache(maxsize=4096)(function)


class Field(NamedTuple):
    name: str
    required: bool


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

    def __init__(self, cls: Any, fields: Mapping[str, Field]) -> None:
        self.cls = cls
        self.lineage = lineage_of(cls)
        self.fields = fields
        self.keys = frozenset(fields)
        self.required = frozenset(key for key, field in fields.items() if field.required)

    def hint(self, name: str, bindings: Mapping[type, Bindings]) -> Any:
        return hint_of(self.cls, name, bindings)

    def take_apart(self, value: Any) -> dict[str, Any]:
        held = {}
        for key, (name, _) in self.fields.items():
            if (item := getattr(value, name, UNSET)) is not UNSET:
                held[key] = item
        return held

    def make(self, values: Any, unset: Collection[str] | None) -> Any:
        return self.cls(**{self.fields[key].name: value for key, value in values.items()})


class DataclassLayout(Layout):
    """Made as msgspec makes one: `__init__` is skipped, and `__post_init__` runs."""

    def __init__(self, cls: Any) -> None:
        self._declared = {field.name: field for field in dataclasses.fields(cls)}
        missing = dataclasses.MISSING
        fields = {
            name: Field(name, each.init and each.default is each.default_factory is missing)
            for name, each in self._declared.items()
        }
        super().__init__(cls, fields)
        # The built-in is twice as quick, but would run a frozen class's refusal.
        self._assign: Any = setattr if cls.__setattr__ is object.__setattr__ else object.__setattr__
        self._derived = [name for name, field in self._declared.items() if not field.init]
        # The arguments for an `InitVar` are gone, so such a class cannot be checked again.
        self._finishes = hasattr(cls, "__post_init__") and not _needs_arguments(cls.__post_init__)

    def hint(self, name: str, bindings: Mapping[type, Bindings]) -> Any:
        hint = super().hint(name, bindings)
        checks = list(models.checks_in([self._declared[name].default]))
        return Annotated[(hint, *checks)] if checks else hint

    def make(self, values: Any, unset: Collection[str] | None) -> Any:
        made, assign = object.__new__(self.cls), self._assign
        for name, field in self._declared.items():
            if name in values:
                assign(made, name, values[name])
            elif field.default_factory is not dataclasses.MISSING:
                assign(made, name, field.default_factory())
            elif field.default is not dataclasses.MISSING:
                assign(made, name, field.default)
        if self._finishes:
            made.__post_init__()
            self._restore_derived(made, values)
        return made

    def _restore_derived(self, made: object, values: Mapping[str, Any]) -> None:
        """A count or an id that `__post_init__` starts must keep the value that it had."""
        for name in self._derived:
            if name in values:
                object.__setattr__(made, name, values[name])


def _needs_arguments(method: Callable[..., object]) -> bool:
    parameters = list(inspect.signature(method).parameters.values())[1:]
    return any(each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters)


class PydanticDataclassLayout(DataclassLayout):
    validates = True

    def __init__(self, cls: Any) -> None:
        super().__init__(cls)
        infos = cls.__pydantic_fields__
        self.keys |= {alias for info in infos.values() for alias in models.aliases_of(info)}
        self.required = frozenset(key for key in self.required if infos[key].is_required())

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


class AttrsLayout(Layout):
    def __init__(self, cls: Any) -> None:
        self._attr = sys.modules["attr"]
        nothing = self._attr.NOTHING
        fields = {a.name: Field(a.name, a.default is nothing) for a in cls.__attrs_attrs__}
        super().__init__(cls, fields)

    def make(self, values: Any, unset: Collection[str] | None) -> Any:
        made = object.__new__(self.cls)
        getattr(made, "__attrs_pre_init__", lambda: None)()
        for each in self.cls.__attrs_attrs__:
            value = values.get(each.name, each.default)
            if isinstance(value, self._attr.Factory):
                value = value.factory(made) if value.takes_self else value.factory()
            object.__setattr__(made, each.name, value)
        self._attr.validate(made)
        getattr(made, "__attrs_post_init__", lambda: None)()
        return made


class StructLayout(Layout):
    def __init__(self, cls: Any) -> None:
        names, config = cls.__struct_fields__, cls.__struct_config__
        defaults = dict(zip(reversed(names), reversed(cls.__struct_defaults__), strict=False))
        fields = {
            key: Field(name, defaults.get(name, msgspec.NODEFAULT) is msgspec.NODEFAULT)
            for key, name in zip(cls.__struct_encode_fields__, names, strict=True)
        }
        super().__init__(cls, fields)
        self.positional = config.array_like
        self.unknown = "refuse" if config.forbid_unknown_fields else "drop"
        if config.tag is not None:
            self.tag = (config.tag_field, config.tag)
            self.keys |= {config.tag_field}

    def take_apart(self, value: Any) -> dict[str, Any]:
        return dict([self.tag] if self.tag else []) | super().take_apart(value)


class NamedTupleLayout(Layout):
    positional = True

    def __init__(self, cls: Any) -> None:
        super().__init__(cls, {n: Field(n, n not in cls._field_defaults) for n in cls._fields})


class ModelLayout(Layout):
    validates = True

    def __init__(self, cls: Any) -> None:
        cls.model_rebuild()  # does nothing if it is complete, and raises if it cannot be
        self.infos = cls.model_fields
        super().__init__(cls, {n: Field(n, info.is_required()) for n, info in self.infos.items()})
        self.keys |= {alias for info in self.infos.values() for alias in models.aliases_of(info)}
        self.unknown = {"allow": "keep", "forbid": "refuse"}.get(
            cls.model_config.get("extra"), "drop"
        )
        self.is_root: bool = cls.__pydantic_root_model__
        self.writes_itself = bool(cls.__pydantic_decorators__.model_serializers)
        self._serialized = models.serialized_fields(cls)
        self._aliases = models.needed_aliases(cls)
        self._overrides_dump = cls.model_dump is not models.base_dump()

    def own_form(self, model: Any, held: dict[str, Any]) -> set[str]:
        """Those of the fields in `held` that the model writes in a form of its own."""
        if self.writes_itself:
            return set(held)
        own = held.keys() & self._serialized
        if self._overrides_dump:
            usual, its = models.base_dump()(model), model.model_dump()
            own |= {name for name in held if its.get(name, UNSET) != usual.get(name, UNSET)}
        return own

    def hint(self, name: str, bindings: Mapping[type, Bindings]) -> Any:
        return self.infos[name].annotation

    def take_apart(self, value: Any) -> dict[str, Any]:
        held = vars(value)
        return {name: held[name] for name in self.infos if name in held} | (value.model_extra or {})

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


@cached_by_class
def layout_of(cls: type) -> Layout | None:
    """None if `cls` is not a record's class."""
    if issubclass(cls, Enum):
        return None
    if models.is_model(cls):
        return None if is_root(cls) else ModelLayout(cls)
    if issubclass(cls, Struct):
        return None if cls is Struct else StructLayout(cls)
    if dataclasses.is_dataclass(cls):
        return (PydanticDataclassLayout if models.is_pydantic_dataclass(cls) else DataclassLayout)(
            cls
        )
    if hasattr(cls, "__attrs_attrs__"):
        return AttrsLayout(cls)
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return NamedTupleLayout(cls)
    return None


def is_root(cls: type) -> bool:
    """Whether naming `cls` is too general to allow its subclasses, as is `object` or `Struct`."""
    if getattr(cls, "__pydantic_root_model__", False) and models.origin_of(cls) is not cls:
        return False  # `RootModel[int]`
    module = sys.modules.get(cls.__module__)
    # A class that is made by a call may claim the module of the function that made it.
    declared = getattr(module, cls.__name__, None) is cls
    return declared and cls.__module__.partition(".")[0] in _LIBRARIES


@cached_by_class
def lineage_of(cls: type) -> tuple[str, ...]:
    bases = [base for base in cls.__mro__[1:] if not is_root(base)]
    return tuple(map(full_name, [cls, *bases]))[:MAX_LINEAGE]


def family_of(cls: type) -> list[type]:
    """`cls` and those of its subclasses, loaded already, that an annotation with it allows."""
    family = {cls: None}
    waiting = [] if is_root(cls) else [cls]
    while waiting:
        subclass: type
        for subclass in type.__subclasses__(waiting.pop()):
            if subclass not in family:
                family[subclass] = None
                waiting.append(subclass)
    return list(family)


def find_class(lineage: Iterable[str], allowed: Iterable[type]) -> type | None:
    """The nearest class of `lineage` that is one of `allowed` or a loaded subclass of one."""
    family = {full_name(cls): cls for each in allowed for cls in family_of(each)}
    for name in lineage:
        namesakes = [cls for full, cls in family.items() if short_name(full) == short_name(name)]
        if name in family or len(namesakes) == 1:
            return family.get(name, namesakes[0])
    return None
