"""Writes a value in the exact form. It needs no annotation, and changes nothing in the value."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Sized
from contextlib import suppress
from datetime import UTC, datetime, time
from enum import Enum
from itertools import filterfalse
from operator import attrgetter
from typing import Any, Final, NamedTuple

from msgspec import UNSET, Raw

from unknot.values import context, format, layouts, messages, models, standard
from unknot.values.context import (
    Loss,
    Place,
    Refs,
    TooMany,
    Trim,
    Unfit,
    UnknownType,
    attempt,
    refusal,
)
from unknot.values.detached import MISPLACED, Detached
from unknot.values.families import cached_by_class, lineage_of
from unknot.values.format import ATOMS, MAX_CLASSES, MAX_DEPTH, MAX_NOTES, PLAIN, TOO_DEEP, pack
from unknot.values.layouts import Layout, ModelLayout, PydanticLayout, attributes_of, layout_of
from unknot.values.serializers import OwnForm

_UNWRAP: Final[dict[type, Callable[[Any], object]]] = {
    str: str.__str__,
    int: int.__int__,
    float: float.__float__,
    bytes: bytes.__bytes__,
}
"""These ignore what a subclass has overridden."""
_BUILT_IN: Final = (*_UNWRAP, *standard.COLLECTION_BY_CLASS)
_IS_UNSET: Final = UnknownType("it is UNSET")
_FIELDS_SET: Final = attrgetter("__pydantic_fields_set__")
_NO_NAMES: Final[Any] = frozenset()
_MIN_TABLE: Final = 4
"""Fewer records than this are quicker to write one by one."""


class _Form(NamedTuple):
    layout: Layout
    adjusts: bool
    """Whether some of its fields may be written in another form, or left out."""


class Remembered:
    """Plain data that was read from an instance, and is written as one again. See `migration`."""

    lineages: tuple[tuple[str, ...], ...]
    """Of its class, and then of any root models around it."""
    is_record = False

    def content(self) -> tuple[Any, list[str]]:
        """Its fields or its one value, and the names of the fields that are unset."""
        raise NotImplementedError


class Writer:
    """Writes one value. A method that `_plan_of` names is given the form that it names."""

    def __init__(
        self,
        refs: Refs,
        verbatim: bool,
        detached: bool,
        careful: bool = False,
        items: float = math.inf,
        in_model: bool = False,
    ) -> None:
        """A `careful` one tests each scalar, since msgpack does not say which one it refuses."""
        self._refs, self._verbatim, self._detached = refs, verbatim, detached
        self._items_left = items
        self._trusted = frozenset() if careful else ATOMS
        self._in_model, self._is_version_2 = in_model, False
        self._makes_tables = True
        self._classes: dict[tuple[str, ...], int] = {}
        self._numbers: dict[Layout, int] = {}
        self._withheld: dict[str, Trim] = {}

    def document(self, value: object, at: Place = None) -> bytes:
        if type(value) in (list, tuple, set, frozenset, deque):
            self._detached = False  # it has no fields
        try:
            root = self._node(value, at, 0)
            body = pack((root, [*self._classes], [*self._withheld.values()]))
            return format.PREFIXES[self._is_version_2] + body
        except format.PACK_ERRORS as error:
            if isinstance(error, Unfit) or not self._trusted:
                raise
        return Writer(self._refs, self._verbatim, self._detached, careful=True).document(value, at)

    def _node(self, value: Any, at: Place, depth: int) -> Any:
        if type(value) in self._trusted:
            return value
        if type(value) is datetime and value.tzinfo is UTC and not value.fold:
            self._is_version_2 = True
            return value
        if depth > MAX_DEPTH:
            raise Unfit(TOO_DEEP)
        try:
            write, form = _plan_of(type(value))
        except Exception as error:  # a model that is not fully defined
            raise refusal(error, at) from None
        return write(self, form, value, at, depth)

    def write_atom(self, form: None, value: Any, at: Place, depth: int) -> Any:
        if type(value) is int and not -(2**63) <= value < 2**64:
            return self.write_scalar(standard.LARGE_INT, value, at, depth)
        attempt(at, pack, value)
        return value

    def write_scalar(self, scalar: standard.ScalarForm, value: Any, at: Place, depth: int) -> Any:
        if scalar.cls in (datetime, time) and standard.loses_zone(value):
            self._withhold(at, "its time zone has no name, so only its offset stays: use ZoneInfo")
        return [scalar.name, *attempt(at, scalar.split, value)]

    def write_list_or_dict(
        self, form: standard.Collection, value: Any, at: Place, depth: int
    ) -> Any:
        if not value:
            return ["plain", value]
        first = type(value[0]) if form.cls is list else dict
        if first in PLAIN and (data := format.pack_if_plain(value, depth)) is not None:
            return ["plain", Raw(data)]
        if first is tuple and self._trusted and format.are_rows(value, tuple):
            return ["rows", value]
        is_long = len(value) >= _MIN_TABLE and first not in PLAIN and self._makes_tables
        table = self._table(value, at, depth) if is_long and len({*map(type, value)}) == 1 else None
        return table or self.write_collection(form, value, at, depth)

    def _table(self, items: list[Any], at: Place, depth: int) -> Any:
        """Instances of one class, a field at a time. None if any needs more than its fields."""
        form = attempt((at, 0), _plan_of, type(items[0]))[1]
        if type(form) is not _Form or form.adjusts or depth >= MAX_DEPTH:
            return None
        layout, outer = form.layout, self._in_model
        if layout.is_root or layout.omittable or self._refs.is_actor_type(layout.cls):
            return None
        self._count(items)
        if not (columns := layout.columns(items)):
            return None
        self._in_model |= (is_model := type(layout) is ModelLayout)
        try:
            for key, column in columns.items():
                if not self._trusted.issuperset(map(type, column)):
                    for index, item in enumerate(column):
                        column[index] = self._node(item, ((at, index), key), depth + 2)
        except UnknownType:
            self._makes_tables = False  # or each list around this one would try it twice
            return None
        finally:
            self._in_model = outer
        self._is_version_2 = True
        given = [*map(_FIELDS_SET, items)] if is_model else [columns]
        given = given[:1] if given.count(given[0]) == len(given) else given
        unsets = [*map(sorted, map(set(columns).difference, given))]
        content = _in_order(items[0], columns) if layout.positional else columns
        return ["table", self._number(layout.lineage), content, unsets]

    def write_collection(self, form: standard.Collection, value: Any, at: Place, depth: int) -> Any:
        self._count(value)
        node, below, items = self._node, depth + 1, []
        if isinstance(value, dict):
            for key, item in value.items():
                here = (at, (key,))
                items += [node(key, here, below), node(item, here, below)]
            if isinstance(value, defaultdict) and standard.loses_factory(value):
                self._withhold(at, "the factory of a defaultdict is kept only if it is built in")
        else:
            if not self._trusted.issuperset(map(type, items := list(value))):
                for index, item in enumerate(items):
                    items[index] = node(item, (at, index), below)
            if isinstance(value, (set, frozenset)):
                items.sort(key=pack)  # so that an equal set has equal bytes in another process
        return [form.name, items, *form.options(value)] if form.options else [form.name, items]

    def _count(self, collection: Sized) -> None:
        self._items_left -= len(collection)
        if self._items_left < 0:
            raise TooMany("it has too many items")

    def write_record(self, form: _Form, value: Any, at: Place, depth: int) -> Any:
        layout, adjust = form
        # An actor may be a dataclass too, and it goes as a ref.
        if (number := self._numbers.get(layout)) is None and self._refs.is_actor_type(layout.cls):
            return self.write_other(None, value, at, depth)
        if len(getattr(value, "__dict__", ())) > layout.size:
            self._note_attributes(layout.other_attributes(value), at)
        fields = layout.take_apart(value)
        if adjust:
            self._adjust(layout, value, fields, at)
        omitted = layout.omitted(fields) if layout.omittable else ()
        if unsent := self._fields(fields, at, depth):
            for key, error in unsent.items():
                if fields.pop(key) is UNSET:
                    if layout.has_default(key):
                        self._withhold((at, key), "it is UNSET, and arrives as its default")
                elif key in omitted:
                    self._withhold((at, key), "it cannot be encoded, and arrives as its default")
                else:
                    raise error
        if number is None:
            number = self._numbers[layout] = self._number(layout.lineage)
        # With a field left out of a list, those after it would each move up one place.
        content = _in_order(value, fields) if layout.positional and not unsent else fields
        return [number, content, *omitted] if omitted else [number, content]

    def _adjust(self, layout: Layout, value: Any, fields: dict[str, Any], at: Place) -> None:
        """Put in `fields` what the class's library would write in their place."""
        if messages.open_fields(layout.cls) and not self._verbatim:
            fields |= messages.as_persisted(value, fields, self._refs)
        elif type(layout) is layouts.UsageLayout and not self._verbatim:
            fields |= vars(value)
        if type(layout) is layouts.PydanticDataclassLayout and layout.serialized:
            fields |= self._own_form(layout, value, fields, set(layout.serialized), at)

    def _fields(self, fields: dict[str, Any], at: Place, depth: int) -> dict[str, UnknownType]:
        """Turn the values into nodes. It returns the errors of those that have no form."""
        trusted, unsent = self._trusted, {}
        for key, item in fields.items():
            if type(item) not in trusted:
                try:
                    if item is UNSET:
                        unsent[key] = _IS_UNSET
                    else:
                        fields[key] = self._node(item, (at, key), depth + 1)
                except UnknownType as error:
                    unsent[key] = error
        return unsent

    def _all_fields(self, fields: dict[str, Any], at: Place, depth: int) -> dict[str, Any]:
        return {key: self._node(item, (at, key), depth + 1) for key, item in fields.items()}

    def write_model(self, form: tuple[ModelLayout, bool], model: Any, at: Place, depth: int) -> Any:
        layout, adjust = form
        if (number := self._numbers.get(layout)) is None:
            if self._refs.is_actor_type(layout.cls):
                return self.write_other(None, model, at, depth)
            number = self._numbers[layout] = self._number(layout.lineage)
        if (
            len(model.__dict__) > layout.size
            or model.__pydantic_extra__
            or model.__pydantic_private__
        ):
            self._note_attributes(layout.other_attributes(model), at)
        held = layout.take_apart(model)
        unset = [*filterfalse(model.__pydantic_fields_set__.__contains__, held)]
        outer, self._in_model = self._in_model, True
        try:
            own = self._prepare(layout, model, held, at) if adjust else _NO_NAMES
            nodes = {k: item for k, item in held.items() if k not in own} if own else held.copy()
            if not layout.is_root:
                own = own.union(unsent) if (unsent := self._fields(nodes, at, depth)) else own
            elif not own:
                with suppress(UnknownType):
                    return [number, self._node(held["root"], at, depth + 1), *unset]
                own = {"root"}
            if own or layout.writes_itself:
                dumped = self._own_form(layout, model, held, own, at)
                if layout.is_root or type(dumped) is not dict:
                    return [number, self._node(dumped, at, depth + 1)]
                nodes = {name: node for name, node in nodes.items() if name not in own}
                nodes |= self._all_fields(dumped, at, depth)
            return [number, nodes, *unset]
        finally:
            self._in_model = outer

    def _prepare(self, layout: ModelLayout, model: Any, held: dict[str, Any], at: Place) -> Any:
        """Take from `held` what the model excludes, and name the fields that it writes itself."""
        self._adjust(layout, model, held, at)
        for name, info in layout.excluding.items():
            excluded = name in held and (info.exclude or info.exclude_if(held[name]))
            if excluded and not models.is_same(held.pop(name), models.idle_value(info)):
                self._withhold((at, name), "its model excludes it")
        return attempt(at, layout.own_form, model, held)

    def write_member(self, lineage: tuple[str, ...], member: Enum, at: Place, depth: int) -> Any:
        content = self._node(member.value, at, depth + 1)
        return [self._number(lineage), content]

    def write_other(self, form: None, value: Any, at: Place, depth: int) -> Any:
        if isinstance(value, Detached):
            if not self._detached or depth != 1 or at is None:
                raise Unfit(MISPLACED, at)
            return ["log", value.handle()]
        if (ref := self._refs.describe(value)) is not None:
            return ["ref", *ref]
        if not isinstance(value, Remembered):
            content = self._content(value, at, depth)
            return [self._number(lineage_of(type(value))), content]
        content, unset = value.content()
        node = (self._all_fields if value.is_record else self._node)(content, at, depth)
        for lineage in value.lineages:
            node, unset = [self._number(lineage), node, *unset], []
        return node

    def _content(self, value: Any, at: Place, depth: int) -> Any:
        """The one node in an instance of a class that is not a record's."""
        if isinstance(value, _BUILT_IN):
            self._note_attributes(attributes_of(value), at)
        for base in type(value).__mro__:
            if base in _UNWRAP:
                return self._node(_UNWRAP[base](value), at, depth)
            if base in standard.COLLECTION_BY_CLASS:
                return self.write_collection(standard.COLLECTION_BY_CLASS[base], value, at, depth)
            if base in standard.SCALAR_BY_CLASS:
                return self.write_scalar(standard.SCALAR_BY_CLASS[base], value, at, depth)
        if models.is_secret(type(value)) and not self._in_model:
            raise Unfit("a secret would arrive masked: pass its get_secret_value()", at)
        if models.has_own_schema(type(value)):
            with suppress(Exception):  # its schema may need the arguments in a model's field
                dumped = models.adapter_of(type(value)).dump_python(value, mode="json")
                if models.is_secret(type(value)):
                    self._withhold(at, "a secret is masked: use a str to pass it on")
                return self._node(dumped, at, depth + 1)
        raise UnknownType(
            f"a value of type {type(value).__name__} cannot be encoded: "
            "send plain data, a dataclass, a msgspec Struct, a pydantic model or a ref",
            at,
        )

    def _own_form(
        self, layout: PydanticLayout, value: Any, held: dict[str, Any], names: set[str], at: Place
    ) -> Any:
        dumped, changed = OwnForm(layout, value, held, names, self._rehearse).dump(at)
        for name in changed:
            self._withhold((at, name), "its model's serializer changes it")
        return dumped

    def _rehearse(self, value: object, at: Place) -> bytes:
        writer = Writer(self._refs, self._verbatim, self._detached, careful=True, in_model=True)
        return writer.document(value, at)

    def _note_attributes(self, names: list[str], at: Place) -> None:
        for name in names:
            what = "a private attribute" if name[:1] == "_" else "an attribute that is not a field"
            self._withhold((at, name), f"{what} is not sent", "private")

    def _number(self, lineage: tuple[str, ...]) -> int:
        number = self._classes.setdefault(lineage, len(self._classes))
        if number >= MAX_CLASSES:
            raise Unfit(f"it holds instances of over {MAX_CLASSES} classes: split it")
        return number

    def _withhold(self, at: Place, reason: str, loss: Loss = "withheld") -> None:
        # Half of the room is kept for losses that strict reading must see.
        if len(self._withheld) < (MAX_NOTES // 2 if loss == "private" else MAX_NOTES):
            place = context.spell(at, general=True)
            self._withheld[place] = Trim(place, loss, reason)


def _in_order(value: object, fields: dict[str, Any]) -> list[Any]:
    return ["tuple" if isinstance(value, tuple) else "list", [*fields.values()]]


@cached_by_class
def _plan_of(cls: type) -> tuple[Callable[..., Any], Any]:
    """The method that writes the instances of `cls`, and the form to give it."""
    if cls in ATOMS:
        return Writer.write_atom, None
    if (collection := standard.COLLECTION_BY_CLASS.get(cls)) is not None:
        return Writer.write_list_or_dict if cls in PLAIN else Writer.write_collection, collection
    if (scalar := standard.SCALAR_BY_CLASS.get(cls)) is not None:
        return Writer.write_scalar, scalar
    if issubclass(cls, Enum):
        return Writer.write_member, lineage_of(cls)
    if (layout := layout_of(cls)) is None:
        return Writer.write_other, None
    adjust = bool(layout.serialized or layout.may_write_any_class or messages.open_fields(cls))
    if isinstance(layout, ModelLayout):
        return Writer.write_model, _Form(layout, adjust or bool(layout.excluding))
    return Writer.write_record, _Form(layout, adjust or type(layout) is layouts.UsageLayout)
