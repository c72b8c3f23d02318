"""The tree for an annotation: its classes, its unions, and `expect`, which builds it.

These refer to each other, since a record's fields are annotations in turn. `report_dropped` is here
for the same reason: a record calls it, and it walks the tree.
"""

import typing
from collections import Counter, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from enum import Enum
from functools import cached_property, lru_cache
from itertools import compress
from pathlib import PurePath
from typing import Annotated, Any, Final, Literal, TypeVar, get_args, get_origin

from msgspec import Meta, UnsetType

from unknot.values import expected as kinds
from unknot.values import hints, models
from unknot.values.context import Place, Reading, Unfit, attempt, mismatch, refusal
from unknot.values.detached import Detached
from unknot.values.expected import ANYTHING, MAPPINGS, SEQUENCES, Apart, Expected, OneOf, convert
from unknot.values.format import ATOMS, LEAVES, full_name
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
        self.is_root = layout.is_root
        has_validators = layout.validates and models.runs_own_code(layout.cls)
        self.may_change = layout.has_post_init or has_validators
        """Whether making one runs code of the class's that is free to change the values."""
        self._exact: dict[str, frozenset[type]] | None = None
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
                expected = kinds.Unsupported(error)
            else:
                takes_none = field.default is None and not isinstance(self.layout, ModelLayout)
                if takes_none and not expected.holds(None):  # as in `size: int = None`
                    expected = Either([expected, expect(None)])
            fields[key] = expected
        return fields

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
        self,
        content: Any,
        at: Place,
        reading: Reading,
        unset: Collection[str] | None = None,
        read: Callable[[Any, Expected, Place, int], Any] | None = None,
        depth: int = 0,
    ) -> Any:
        """The record. `read` makes a value of a field's node, and is None if they are values.

        `unset` is None if the content was sent as plain data, and not as a record.
        """
        layout = self.layout
        if type(content) is not dict and not isinstance(content := self.by_name(content), dict):
            if not layout.validates:
                raise mismatch(self.name, content, at)
            return self._make(content, content, at, reading, unset)
        if (exact := self._exact) is None:
            exact = self._exact = {key: field.exact for key, field in self.fields.items()}
        values, doubtful = content, None
        for key, item in content.items():
            if type(item) in exact.get(key, ()):
                continue
            new = item
            if (field := self.fields.get(key)) is None:
                if not self._keeps(key, item, at, reading, unset):
                    values = {**values} if values is content else values
                    del values[key]
                    continue
            elif type(item) is str and item in field.texts:
                continue
            if read is not None and type(item) not in LEAVES:
                new = read(item, field or ANYTHING, (at, key), depth)
            if field is None or not (type(new) in field.exact or field.fits(new)):
                if layout.validates and type(field) is not Apart:
                    doubtful = doubtful or {}
                    doubtful[key] = new
                elif field is not None:
                    # A record stays as it was, with the int in `seconds: float = 0`.
                    stays = type(new) is int and float in field.exact and unset is not None
                    new = new if stays else field.check(new, (at, key), reading)
            if new is not item:  # an unchanged TypedDict stays itself, so a union sees that it fits
                values = {**values} if values is content and read is None else values
                values[key] = new
        if not (values.keys() >= layout.required or layout.validates):
            key = next(key for key in layout.fields if key in layout.required - values.keys())
            raise Unfit(f"Object missing required field `{key}`", at)
        if doubtful or self.may_change or self.is_root:
            return self._make(values, values if self.is_root else doubtful, at, reading, unset)
        try:
            return layout.make(values, unset)
        except Exception as error:
            raise refusal(error, at) from None

    def _keeps(
        self, key: Any, item: Any, at: Place, reading: Reading, unset: Collection[str] | None
    ) -> bool:
        """Whether a key that is not a field's is passed on to the class."""
        layout = self.layout
        if layout.validates or layout.unknown == "keep":
            return True
        if layout.tag is not None and key == layout.tag[0]:
            if item != layout.tag[1]:
                raise Unfit(f"Invalid value {item!r:.80}", (at, key))
        elif layout.unknown == "refuse" and key not in (unset or ()):
            raise Unfit(f"Object contains unknown field `{key!s:.80}`", at)
        else:
            self.drop(key, at, reading)
        return False

    def _make(
        self, values: Any, doubtful: Any, at: Place, reading: Reading, unset: Collection[str] | None
    ) -> Any:
        """Make it, and report what its own code changes, or pydantic drops from `doubtful`."""
        sent = None
        if self.may_change and unset is not None:
            sent = {"root": values} if self.is_root or type(values) is not dict else {**values}
            for key in compress(sent, map(_MUTABLE.__contains__, map(type, sent.values()))):
                sent[key] = sent[key].copy()  # since the code may change it in place
        made = attempt(at, self.layout.make, values, unset)
        if sent is not None and not _are_equal(sent, held := self.layout.take_apart(made)):
            for key, new in held.items():
                old = sent.get(key, new)
                if old is not new and self._was_changed(key, old, new, reading):
                    reason = f"{self.name} changed it when it was validated again"
                    reading.trim(at if self.is_root else (at, key), "changed", reason)
        if doubtful is not None:
            report_dropped(doubtful, made, self, at, reading)
            if unset is not None and type(doubtful) is dict:
                self._keep_classes(doubtful, made, reading)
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

    def _keep_classes(self, sent: dict[Any, Any], made: Any, reading: Reading) -> None:
        """Undo pydantic's copying of a value that fitted, such as a `defaultdict` into a dict."""
        for key in sent.keys() & self.fields.keys():
            old, new, field = sent[key], getattr(made, key, None), self.fields[key]
            if type(old) is type(new) or not isinstance(old, int | dict) or old != new:
                continue
            is_number = type(old) is int and type(new) is float
            if is_number or _fits_unchanged(old, field, reading):
                object.__setattr__(made, key, old)

    def drop(self, key: object, at: Place, reading: Reading) -> None:
        reading.trim((at, str(key)), "field", f"{self.name} has no field {key!r:.80}")


def _are_equal(one: dict[str, Any], other: dict[str, Any]) -> bool:
    try:
        return one == other
    except Exception:  # an array's `==` gives no bool
        return False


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

    fits = holds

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
        if (record := attempt(at, getattr, self, "record")) is not None:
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
        self.texts = frozenset().union(*(member.texts for member in members))
        self._inexact = [each for each in members if type(each) not in (kinds.Scalar, AppClass)]

    @cached_property
    def options(self) -> Sequence[Expected]:
        return [option for member in self.members for option in member.options]

    def holds(self, value: object) -> bool:
        return any(member.holds(value) for member in self.members)

    @cached_property
    def _names_a_class(self) -> bool:
        return any(isinstance(option, AppClass) for option in self.options)

    def fits(self, value: Any) -> bool:
        if type(value) is dict and self._names_a_class:
            return False  # pydantic may make a record of it
        return type(value) in self.exact or self._fits_a_member(value)

    def _fits_a_member(self, value: Any) -> bool:
        for member in self._inexact:  # noqa: SIM110, as it is twice as quick as `any`
            if member.fits(value):
                return True
        return False

    def check(self, value: Any, at: Place, reading: Reading) -> Any:
        if type(value) in self.exact or self._fits_a_member(value):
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
        for key, field in record.fields.items()
        if isinstance(field, Apart)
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
        return kinds.Scalar(type(None))
    if annotation is typing.LiteralString:
        return kinds.Scalar(str)
    if origin is Annotated:
        inner, metadata = expect(arguments[0]), arguments[1:]
        limits = [item for item in metadata if isinstance(item, Meta) and _constrains(item)]
        checks = list(models.checks_in(metadata))
        return kinds.Constrained(inner, arguments[0], limits, checks) if limits or checks else inner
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
        return kinds.Unsupported(f"{annotation!r:.80} is not supported")
    if head in ATOMS or head in SCALAR_BY_CLASS or issubclass(head, PurePath):
        return kinds.Scalar(head)
    if head is tuple and hasattr(annotation, "__args__") and arguments[-1:] != (...,):
        return kinds.Row([expect(argument) for argument in arguments])
    if issubclass(head, Detached):
        item = arguments[0] if arguments else Any
        return Apart(head, item, expect(item))
    if head in SEQUENCES:
        return kinds.Items(head, expect(arguments[0]) if arguments else ANYTHING)
    if head in MAPPINGS:
        key, value = (*arguments, int) if head is Counter and arguments else arguments or (Any, Any)
        return kinds.Entries(head, expect(key), expect(value))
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
            return kinds.Unsupported(error)

    return kinds.Wrapped(annotation.__name__, make)
