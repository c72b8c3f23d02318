"""The tree for an annotation: its classes, its unions, and `expect`, which builds it.

These refer to each other, since a record's fields are annotations in turn. `report_dropped` is here
for the same reason: a record calls it, and it walks the tree.
"""

import typing
from collections import Counter, deque
from collections.abc import Collection, Hashable, Iterable, Sequence
from enum import Enum
from functools import cached_property, lru_cache
from operator import is_
from pathlib import PurePath
from typing import Annotated, Any, Final, Literal, TypeVar, get_args, get_origin

from msgspec import Meta, UnsetType

from unknot.values import hints, models
from unknot.values.context import Place, Reading, Unfit, attempt, mismatch
from unknot.values.detached import Detached
from unknot.values.expected import (
    ANYTHING,
    MAPPINGS,
    SEQUENCES,
    Apart,
    Constrained,
    Entries,
    Expected,
    Items,
    OneOf,
    Row,
    Scalar,
    Unsupported,
    Wrapped,
    convert,
)
from unknot.values.format import ATOMS, full_name
from unknot.values.layouts import Layout, ModelLayout, layout_of
from unknot.values.standard import SCALAR_BY_CLASS

_CONTAINERS: Final = (dict, list, tuple, set, frozenset, deque)
_MUTABLE: Final = frozenset({dict, list, set})
_QUALIFIERS: Final = {"Final", "Required", "NotRequired", "ReadOnly"}


class Record:
    """A record's class, with what each of its fields expects."""

    def __init__(self, layout: Layout, annotated: Any) -> None:
        self.layout = layout
        self.name: str = layout.cls.__name__
        self.is_root = isinstance(layout, ModelLayout) and layout.is_root
        self.order = [*layout.tag[:1], *layout.fields] if layout.tag else list(layout.fields)
        self._annotated = annotated

    @cached_property
    def fields(self) -> dict[str, Expected]:
        cls = self.layout.cls
        bindings = hints.bindings_by_class(cls, self._annotated)
        fields = {}
        for key, field in self.layout.fields.items():
            try:
                expected = expect(hints.with_self(self.layout.hint(field.name, bindings), cls))
            except Exception as error:
                expected = Unsupported(error)
            else:
                if field.defaults_to_none and not expected.holds(None):  # as in `size: int = None`
                    expected = Either([expected, expect(None)])
            fields[key] = expected
        return fields

    @cached_property
    def _exact(self) -> dict[str, frozenset[type]]:
        """For each field, the classes whose instances fit it with no further check."""
        return {key: field.exact for key, field in self.fields.items()}

    @cached_property
    def apart(self) -> dict[str, Apart]:
        return {key: field for key, field in self.fields.items() if isinstance(field, Apart)}

    def by_name(self, content: Any) -> Any:
        """The content as a dict of fields, if it can be one."""
        if not (self.layout.positional and isinstance(content, list | tuple)):
            return content
        extra = (f"item {index}" for index in range(len(self.order), len(content)))
        return dict(zip([*self.order, *extra], content, strict=False))

    def may_be(self, content: Any) -> bool:
        """Judging only by the names of the fields, and by those with a fixed value."""
        content, layout = self.by_name(content), self.layout
        if not isinstance(content, dict) or not layout.required <= content.keys():
            return False
        if layout.tag is not None and content.get(layout.tag[0], layout.tag[1]) != layout.tag[1]:
            return False
        return all(
            field.holds(content[key])
            for key, field in self.fields.items()
            if isinstance(field, OneOf) and type(content.get(key, ())) in ATOMS
        )

    def build(
        self, content: Any, at: Place, reading: Reading, unset: Collection[str] | None = None
    ) -> Any:
        """`unset` is None if the content was sent as plain data, and not as a record."""
        layout = self.layout
        if layout.positional:
            content = self.by_name(content)
        if not layout.validates:
            if not isinstance(content, dict):
                raise mismatch(self.name, content, at)
            if not content.keys() >= layout.required:
                key = next(k for k in layout.fields if k in layout.required and k not in content)
                raise Unfit(f"Object missing required field `{key}`", at)
            if not self._all_fit(content):
                content = self._checked(content, at, reading, unset)
        elif self.apart and type(content) is dict:
            content = content | {
                key: field.check(content[key], (at, key), reading)
                for key, field in self.apart.items()
                if key in content
            }
        if layout.may_change_fields and unset is not None:
            made = self._make_and_compare(content, at, reading, unset)
        else:
            made = attempt(at, layout.make, content, unset)
        if layout.validates and not self._all_fit(content):
            report_dropped(content, made, self, at, reading)
            if unset is not None and type(content) is dict:
                self._keep_classes(content, made, reading)
        return made

    def _make_and_compare(
        self, values: Any, at: Place, reading: Reading, unset: Collection[str]
    ) -> Any:
        """Make the record, and report each field that its validators or hooks change."""
        layout = self.layout
        given = {"root": values} if self.is_root or type(values) is not dict else values
        # Copies, since the code may change a collection in place.
        sent = {key: old.copy() if type(old) in _MUTABLE else old for key, old in given.items()}
        made = attempt(at, layout.make, values, unset)
        for key, new in layout.take_apart(made).items():
            if (old := sent.get(key, new)) is not new and self._was_changed(key, old, new, reading):
                place = at if self.is_root else (at, key)
                reading.trim(
                    place, "changed", f"{self.name} changed it when it was validated again"
                )
        return made

    def _was_changed(self, key: str, old: Any, new: Any, reading: Reading) -> bool:
        """Converting a value that did not fit, or was sent in another form, is not a change."""
        if self.layout.has_own_form(key):
            return False
        try:
            is_different = bool(old != new and old == old)  # NaN differs from itself
            return is_different and _fits_unchanged(old, self.fields[key], reading)
        except Exception:  # it is an extra field, or its `!=` gives no bool, as with an array
            return False

    def _all_fit(self, content: Any) -> bool:
        """True if that can be seen from the classes alone, as in `Expected.all_fit`."""
        if type(content) is not dict:
            return False
        exact = self._exact
        for key, item in content.items():
            if key not in exact or type(item) not in exact[key]:
                return False
        return True

    def _checked(
        self, content: dict[Any, Any], at: Place, reading: Reading, unset: Collection[str] | None
    ) -> dict[Any, Any]:
        layout, fields, values = self.layout, self.fields, {}
        for key, item in content.items():
            if (field := fields.get(key)) is not None:
                # A record stays as it was, with the int in `seconds: float = 0`.
                fits = type(item) in field.exact or (
                    type(item) is int and float in field.exact and unset is not None
                )
                values[key] = item if fits else field.check(item, (at, key), reading)
            elif layout.tag is not None and key == layout.tag[0]:
                if item != layout.tag[1]:
                    raise Unfit(f"Invalid value {item!r:.80}", (at, key))
            elif layout.unknown == "keep":
                values[key] = item
            elif layout.unknown == "refuse" and key not in (unset or ()):
                raise Unfit(f"Object contains unknown field `{key!s:.80}`", at)
            else:
                self.drop(key, at, reading)
        # An unchanged TypedDict stays the same object, which tells a union that it fits exactly.
        whole = len(values) == len(content)
        return content if whole and all(map(is_, values.values(), content.values())) else values

    def _keep_classes(self, sent: dict[Any, Any], made: Any, reading: Reading) -> None:
        """Undo pydantic's copying of a value that fitted, such as a `defaultdict` into a dict."""
        for key, field in self.fields.items():
            old, new = sent.get(key), getattr(made, key, None)
            if type(old) is type(new) or not isinstance(old, int | dict) or old != new:
                continue
            is_number = type(old) is int and type(new) is float
            if is_number or _fits_unchanged(old, field, reading):
                object.__setattr__(made, key, old)

    def drop(self, key: object, at: Place, reading: Reading) -> None:
        reading.trim((at, str(key)), "field", f"{self.name} has no field {key!r:.80}")


def _fits_unchanged(value: object, expected: Expected, reading: Reading) -> bool:
    try:
        return expected.check(value, None, reading.trial()) is value
    except Unfit:
        return False


def record_of(cls: type, annotated: Any = None) -> Record | None:
    """`annotated` is the annotation that allows `cls`, and may bind its type variables."""
    try:
        return _record_of(cls, annotated if get_origin(annotated) else None)
    except TypeError:  # an annotation's metadata need not be hashable
        return _record_of.__wrapped__(cls, annotated)


@lru_cache(maxsize=4096)
def _record_of(cls: type, annotated: Any) -> Record | None:
    layout = layout_of(cls)
    return None if layout is None else Record(layout, annotated)


class AppClass(Expected):
    """A class of the app's: a record, an enum, an actor, or a base of some of these."""

    def __init__(self, annotation: Any) -> None:
        self.annotation = annotation
        self.cls: type = get_origin(annotation) or annotation
        self.name = self.cls.__name__
        self.full_name = full_name(self.cls)
        self.is_dict = hints.is_typed_dict(self.cls)
        self.exact = frozenset() if self.is_dict else frozenset({self.cls})

    @cached_property
    def record(self) -> Record | None:
        return record_of(self.cls, self.annotation)

    def holds(self, value: object) -> bool:
        return self.cls in type(value).__mro__

    def part(self, step: object) -> Expected | None:
        """For a record that comes as a dict or a list, and holds records that name their class."""
        if (record := self.record) is None:
            return None
        if record.is_root:
            return part_of(record.fields["root"], step)
        if isinstance(step, int) and record.layout.positional and step < len(record.order):
            return record.fields.get(record.order[step])
        return record.fields.get(step[0]) if isinstance(step, tuple) else None

    def check(self, value: Any, at: Place, reading: Reading) -> Any:
        if self.holds(value):
            return value
        if reading.refs.is_actor_type(self.cls):
            if (ref := reading.refs.describe(value)) is None:
                raise mismatch(self.name, value, at)
            return reading.refs.make(*ref, self.cls)
        if (record := attempt(at, lambda: self.record)) is not None:
            return record.build(value, at, reading)
        if issubclass(self.cls, Enum):
            return attempt(at, self.cls, value)
        if models.has_own_schema(self.cls) and not models.is_model(self.cls):
            return attempt(at, lambda: models.adapter_of(self.cls).validate_python(value))
        for base in (str, int, float, bytes):
            if issubclass(self.cls, base):
                return attempt(at, self.cls, convert(value, base, at))
        raise mismatch(self.name, value, at)


class Either(Expected):
    """A union."""

    def __init__(self, members: Sequence[Expected]) -> None:
        self.members = members
        self.name = " | ".join(dict.fromkeys(member.name for member in members))[:300]
        self.exact = frozenset().union(*(member.exact for member in members))

    @cached_property
    def options(self) -> Sequence[Expected]:
        return [option for member in self.members for option in member.options]

    def holds(self, value: object) -> bool:
        return any(member.holds(value) for member in self.members)

    def check(self, value: Any, at: Place, reading: Reading) -> Any:
        if type(value) in self.exact:
            return value
        if not (isinstance(value, _CONTAINERS) and value):
            found = self._choose(value, at, reading)
        else:
            key = (self, id(value))
            if key not in reading.tried:  # the value is kept too, so that its id stays its own
                reading.tried[key] = (value, self._choose(value, at, reading))
            found = reading.tried[key][1]
        if isinstance(found, Unfit):
            raise found.with_traceback(None)
        for trim in found[1].trims.values():
            reading.add(trim)
        return found[0]

    def _choose(self, value: Any, at: Place, reading: Reading) -> tuple[Any, Reading] | Unfit:
        holders = [member for member in self.members if member.holds(value)]
        others = [member for member in self.members if member not in holders]
        failures: list[Unfit] = []
        found = _best_of(holders, value, at, reading, failures)
        # A dict becomes a record only if it fits no mapping.
        if found is None and (not holders or isinstance(value, dict)):
            found = _best_of(self._narrow(others, value, at), value, at, reading, failures)
        return found or (failures[0] if len(failures) == 1 else mismatch(self.name, value, at))

    def _narrow(self, members: list[Expected], value: object, at: Place) -> list[Expected]:
        """Of several records, only the one that the value's fields point to is tried."""
        members = [member for member in members if member.name != "None"]
        records = records_in(Either(members))
        if len(records) < 2 or not isinstance(value, dict | list | tuple):
            return members
        likely = likeliest(records, value)
        if typed_dicts := [each for each in likely if hints.is_typed_dict(each.layout.cls)]:
            likely = typed_dicts  # a dict is one of these already
        elif len(likely) > 1:
            raise ambiguous(likely, at)
        return [
            member
            for member in members
            if not (own := records_in(member)) or any(record in likely for record in own)
        ]


def _best_of(
    members: list[Expected], value: object, at: Place, reading: Reading, failures: list[Unfit]
) -> tuple[Any, Reading] | None:
    """The value as it is, if some member takes it so, or else as the first one converts it."""
    converted = None
    for member in members:
        trial = reading.trial()
        try:
            checked = member.check(value, at, trial)
        except Unfit as error:
            failures.append(error)
            continue
        if checked is value:
            return checked, trial
        converted = converted or (checked, trial)
        if not isinstance(value, _CONTAINERS):
            break
    return converted


def records_in(expected: Expected) -> list[Record]:
    found = (option.record for option in expected.options if isinstance(option, AppClass))
    return list(dict.fromkeys(record for record in found if record is not None))


def detached_fields(cls: Any) -> dict[str, Any]:
    """The attribute name of each `Detached` field of a record, with the annotation of its items."""
    return {
        record.layout.fields[key].name: field.item_annotation
        for record in records_in(expect(cls))
        for key, field in record.apart.items()
    }


def likeliest(records: Iterable[Record], content: Any) -> list[Record]:
    """The records that `content` may be, and of those the ones that would drop the least."""
    dropped = {
        record: len(record.by_name(content).keys() - record.layout.keys)
        for record in records
        if record.may_be(content)
    }
    least = min(dropped.values(), default=0)
    return [record for record, count in dropped.items() if count == least]


def ambiguous(records: Iterable[Record], at: Place) -> Unfit:
    names = " or ".join(f"`{record.name}`" for record in records)
    return Unfit(f"it could be {names}: send one of these, or give each a Literal field", at)


def part_of(expected: Expected, step: object) -> Expected:
    parts = [part for option in expected.options if (part := option.part(step)) is not None]
    return parts[0] if len(parts) == 1 else Either(parts) if parts else ANYTHING


def report_dropped(
    given: Any, made: Any, expected: Expected | Record, at: Place, reading: Reading
) -> None:
    """Find what pydantic passed over, by comparing what it was given with what it made."""
    if given is made or not isinstance(given, dict | list | tuple):
        return
    record = expected if isinstance(expected, Record) else _record_made(given, made, expected)
    if record is not None and record.is_root:
        report_dropped(given, made.root, record.fields["root"], at, reading)
    elif record is not None:
        if isinstance(expected, Expected) and not isinstance(made, dict):
            rivals = likeliest(records_in(expected), given)
            if len(rivals) > 1:
                reading.trim(at, "class", f"it named no class, and was taken for {record.name}")
        _report_fields(record.by_name(given), made, record, at, reading)
    elif isinstance(expected, Record) or expected is ANYTHING or type(made) not in _WALKED:
        return
    elif isinstance(given, dict) and isinstance(made, dict):
        for (key, old), new in zip(given.items(), made.values(), strict=False):
            report_dropped(old, new, part_of(expected, (key,)), (at, (key,)), reading)
    elif not ATOMS.issuperset(map(type, given)):
        for index, (old, new) in enumerate(zip(given, made, strict=False)):
            report_dropped(old, new, part_of(expected, index), (at, index), reading)


_WALKED: Final = {*SEQUENCES.values(), *MAPPINGS.values()} - {set, frozenset}


def _record_made(given: Any, made: object, expected: Expected) -> Record | None:
    if type(made) is not dict:
        return record_of(type(made))
    typed = [record for record in records_in(expected) if hints.is_typed_dict(record.layout.cls)]
    return next(iter(likeliest(typed, given)), None)


def _report_fields(given: Any, made: Any, record: Record, at: Place, reading: Reading) -> None:
    if not isinstance(given, dict):
        return
    layout = record.layout
    for key, old in given.items():
        if key not in layout.keys:
            if layout.unknown != "keep" and not (isinstance(made, dict) and key in made):
                record.drop(key, at, reading)
        elif type(old) not in ATOMS and key in layout.fields:
            new = made.get(key) if isinstance(made, dict) else getattr(made, key, None)
            report_dropped(old, new, record.fields[key], (at, key), reading)


def expect(annotation: Any) -> Expected:
    """The tree that checks a value against `annotation`."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    head = origin or annotation
    if annotation is Any or annotation is object or head is Hashable:
        return ANYTHING
    if annotation is None or annotation is typing.NoReturn or annotation is typing.Never:
        return Scalar(type(None))
    if annotation is typing.LiteralString:
        return Scalar(str)
    if origin is Annotated:
        inner, metadata = expect(arguments[0]), arguments[1:]
        limits = [item for item in metadata if isinstance(item, Meta) and _constrains(item)]
        checks = list(models.checks_in(metadata))
        return Constrained(inner, arguments[0], limits, checks) if limits or checks else inner
    if origin is Literal:
        enums = dict.fromkeys(type(each) for each in arguments if isinstance(each, Enum))
        return OneOf(arguments, [AppClass(cls) for cls in enums])
    if hints.is_union(annotation):
        return Either([expect(member) for member in arguments if member is not UnsetType])
    if hints.is_alias(annotation):
        return _alias(annotation)
    if isinstance(annotation, TypeVar):
        return expect(hints.meaning_of(annotation))
    if isinstance(annotation, typing.NewType):
        return expect(annotation.__supertype__)
    if not isinstance(head, type):
        if getattr(head, "__name__", None) in _QUALIFIERS:
            return expect(arguments[0]) if arguments else ANYTHING
        return Unsupported(f"{annotation!r:.80} is not supported")
    if head in ATOMS or head in SCALAR_BY_CLASS or issubclass(head, PurePath):
        return Scalar(head)
    if head is tuple and hasattr(annotation, "__args__") and arguments[-1:] != (...,):
        return Row([expect(argument) for argument in arguments])
    if issubclass(head, Detached):
        item = arguments[0] if arguments else Any
        return Apart(head, item, expect(item))
    if head in SEQUENCES:
        return Items(head, expect(arguments[0]) if arguments else ANYTHING)
    if head in MAPPINGS:
        key, value = (*arguments, int) if head is Counter and arguments else arguments or (Any, Any)
        return Entries(head, expect(key), expect(value))
    return AppClass(annotation)


def _constrains(meta: Meta) -> bool:
    limits = ("gt", "ge", "lt", "le", "multiple_of", "pattern", "min_length", "max_length", "tz")
    return any(getattr(meta, limit) is not None for limit in limits)


def _alias(annotation: Any) -> Expected:
    """One tree for each alias, so that one which recurs is finite."""
    try:
        return _cached_alias(annotation)
    except TypeError:
        return _cached_alias.__wrapped__(annotation)


@lru_cache(maxsize=1024)
def _cached_alias(annotation: Any) -> Expected:
    def make() -> Expected:
        try:
            return expect(hints.expand_alias(annotation))
        except Exception as error:
            return Unsupported(error)

    return Wrapped(annotation.__name__, make)
